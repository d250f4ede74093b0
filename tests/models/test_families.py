import json
import re
import selectors

import gguf
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import editbuild
from editbuild import InputError
from editbuild.builds.lora import adapter_config
from editbuild.models.checkpoint import Checkpoint
from editbuild.models.head import Head
from editbuild.models.hub import locate
from editbuild.models.quantized import dequantize
from editbuild.models.runner import Runner
from editbuild.models.tree import grow_tree
from editbuild.models.weights import Weights
from examples.random_models import W4A16, quantize_w4a16, random_model, save, small_config
from tests import helpers

E2B = {
    "hidden_size_per_layer_input": 8,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "attention_k_eq_v": False,
}
CASES = {
    "gemma4-31b": ("gemma4", {}),
    "gemma4-w4a16": ("gemma4", {}),
    "gemma4-text": ("gemma4_text", {}),
    "gemma4-12b": ("gemma4_unified", {}),
    "gemma4-e2b": ("gemma4", E2B),
    "gemma4-e4b": ("gemma4", E2B | {"use_double_wide_mlp": False}),
    "gemma4-26b": (
        "gemma4",
        {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "gemma3": ("gemma3", {}),
    "gemma3-text": ("gemma3_text", {}),
    "gemma2": ("gemma2", {"attn_logit_softcapping": 0.05}),
    "gemma1": ("gemma", {}),
    "llama": ("llama", {}),
    "mistral": ("mistral", {"sliding_window": 40}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3.5": ("qwen3_5", {}),
    "qwen3.5-text": ("qwen3_5_text", {}),
}


@pytest.fixture(scope="module", params=[pytest.param(case, marks=pytest.mark.xdist_group(case)) for case in CASES])
def checkpoint(request, tmp_path_factory):
    model_type, extra = CASES[request.param]
    model, folder = random_model(small_config(model_type, hidden=128, **extra)), tmp_path_factory.mktemp(request.param)
    return (
        quantize_w4a16(save(model, folder)) if "w4a16" in request.param else save(model, folder, max_shard_size="1MB")
    )


def test_the_built_adapter_writes_the_wanted_shift(checkpoint, plain_thoughts, tmp_path):
    recipe = helpers.write_recipe(
        tmp_path, checkpoint, plain_thoughts, gate__tokens=2048, capture__dtype="float32", split__tune=0
    )
    build = editbuild.build(recipe, tmp_path / "out").path
    assert editbuild.verify(build, sha=True, rebuild=True, model=str(checkpoint)).problems == []
    model, dataset = helpers.load_model(checkpoint), helpers.statistics_of(build).dataset
    on, scalars = dataset.info.on, helpers.scalars_of(model)
    wanted = helpers.wanted_stream(helpers.shifts_by_task(model, dataset.part("fit"), on), scalars, 0.5)[-1]
    arrived = {
        arm: helpers.accumulate(
            helpers.local_writes(model, helpers.with_adapter(model, build / arm), dataset.part("fit"), on), scalars
        )[-1]
        for arm in ("edit", "control", "zero")
    }
    assert helpers.cosine(arrived["edit"], wanted) > 0.9  # E2B and E4B pass the write through one more branch
    assert np.linalg.norm(arrived["edit"]) / np.linalg.norm(wanted) == pytest.approx(1, abs=0.2)
    assert abs(helpers.cosine(arrived["control"], wanted)) < 0.4
    assert not arrived["zero"].any()
    assert_gguf_holds_the_adapter(build)


def assert_gguf_holds_the_adapter(build):
    """Under the names that the gguf package gives this architecture's matrices."""
    reader = gguf.GGUFReader(editbuild.export_gguf(build)["edit"])
    architecture = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}[
        reader.fields["general.architecture"].contents()
    ]
    names, exported = gguf.get_tensor_name_map(architecture, 60), {t.name: t.data for t in reader.tensors}
    for key, factor in load_file(build / "edit/adapter_model.safetensors").items():
        module, side = re.search(r"(layers\..*)\.lora_([AB])", key).groups()
        name = f"{names.get_name(f'model.{module}')}.weight.lora_{side.lower()}"
        np.testing.assert_array_equal(exported.pop(name), factor)
    assert not exported
    assert reader.fields["adapter.lora.alpha"].contents() == 2


@pytest.mark.parametrize("memory_gb", [None, 1e-9], ids=["resident", "streamed and spilled"])
@torch.no_grad()
def test_a_tree_in_chunks_equals_separate_forward_passes(checkpoint, memory_gb):
    rng = np.random.default_rng(0)
    trunk = rng.integers(107, 1000, 300)
    sequences = [trunk, trunk[:50], *(np.r_[trunk[:cut], rng.integers(107, 1000, 45)] for cut in (0, 10, 10, 280))]
    runner, tree = Runner(Weights(Checkpoint(checkpoint), "float32", memory_gb)), grow_tree(sequences)
    if memory_gb:
        runner.spill.rooms.clear()
    stream, model = runner.open(tree, chunk_tokens=200), helpers.load_model(checkpoint)
    runner.finish([(stream, {})])
    assert runner.weights.streamed == (runner.spill.spilled_bytes > 0) == (memory_gb is not None)
    for sequence, path in zip(sequences, tree.paths):
        expected = model(helpers.as_ids(sequence)).logits[0].log_softmax(-1)
        torch.testing.assert_close(Head(runner.weights)(stream.rows(path)), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_dequantizing_by_lookup_equals_the_librarys_unpacking(dtype, monkeypatch):
    from compressed_tensors.compressors import unpack_from_int32

    monkeypatch.setattr("editbuild.models.quantized._BLOCK_ELEMENTS", 1000)
    seeded = torch.Generator().manual_seed(0)
    packed = torch.randint(-(2**31), 2**31, (37, 12), dtype=torch.int32, generator=seeded)
    scale = torch.randn(37, 3, generator=seeded).to(dtype)
    expected = unpack_from_int32(packed, 4, torch.Size((37, 96))).to(dtype) * scale.repeat_interleave(32, 1)
    assert torch.equal(dequantize(packed, scale, 96), expected)
    assert torch.equal(dequantize(packed[5:6, 4:5], scale[5:6, 1:2], 8), expected[5:6, 32:40])


def int4_but(**changes):
    group = W4A16["config_groups"]["group_0"]
    return W4A16 | {"config_groups": {"g": group | {"weights": group["weights"] | changes}}}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "phi3"}, "phi3"),
        ({"model_type": "mixtral", "num_local_experts": 8}, "mixture of experts"),
        ({"model_type": "qwen3_5_moe", "text_config": {"num_experts": 8}}, "mixture of experts"),
        ({"model_type": "llama", "quantization": {"group_size": 64, "bits": 4}}, "MLX"),
        ({"model_type": "llama", "quantization_config": {"group_size": 64, "bits": 4, "mode": "affine"}}, "MLX"),
        ({"model_type": "llama", "mlp_bias": True}, "mlp_bias"),
        ({"model_type": "llama", "rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"model_type": "llama", "auto_map": {"AutoModel": "x.Y"}, "architectures": ["Y"]}, "remote code"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"model_type": "llama", "quantization_config": int4_but(num_bits=8)}, "num_bits = 8"),
        ({"model_type": "llama", "quantization_config": int4_but(symmetric=False)}, "symmetric = False"),
        ({"model_type": "llama", "quantization_config": int4_but(actorder="group")}, "actorder"),
    ],
)
def test_other_models_are_refused_by_name(config, named, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=named):
        Checkpoint(locate(str(tmp_path)))


def test_a_gated_model_gets_one_line(monkeypatch):
    import huggingface_hub

    def refuse(*_, **__):
        raise huggingface_hub.errors.GatedRepoError.__new__(huggingface_hub.errors.GatedRepoError)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(InputError, match=r"^model a/b is gated[^\n]*$"):
        locate("a/b")


@pytest.mark.parametrize(
    "name", ["gemma-4-31B-it", "gemma-4-26B-A4B", "gemma-4-12B", "gemma-4-E2B-it", "gemma-4-E4B-it", "qwen3-0.6B"]
)
def test_real_configs_resolve_to_the_text_mlps_alone(data, name, tmp_path):
    (tmp_path / "config.json").write_bytes((data / f"gemma4/config.{name}.json").read_bytes())
    checkpoint = Checkpoint(tmp_path)
    targets = adapter_config(checkpoint.family.text_path, checkpoint.layers_to_edit(None))["target_modules"]
    modules = [path for path, module in checkpoint.skeleton().named_modules() if isinstance(module, torch.nn.Linear)]
    matched = [path for path in modules if any(f".{path}".endswith(f".{target}") for target in targets)]  # PEFT's rule
    assert matched == [path for path in modules if re.search(r"\.mlp\.", path) and not re.search("vision|audio", path)]
    assert len(matched) == 3 * checkpoint.text_config.num_hidden_layers


def test_the_published_e2bs_unused_keys_and_values_do_not_make_it_another_model(tmp_path):
    folder = save(random_model(small_config("gemma4", hidden=128, **E2B)), tmp_path)
    before, tensors = Checkpoint(folder).fingerprint, load_file(folder / "model.safetensors")
    last = Checkpoint(folder).text_config.num_hidden_layers - 1
    unused = {
        name.replace("layers.0.", f"layers.{last}."): value
        for name, value in tensors.items()
        if re.search(r"language_model.layers\.0\.self_attn\.[kv]_", name)
    }
    assert unused and unused.keys().isdisjoint(tensors)
    save_file(tensors | unused, folder / "model.safetensors", {"format": "pt"})
    assert Checkpoint(folder).fingerprint == before == Checkpoint(None, helpers.load_model(folder)).fingerprint


@torch.no_grad()
def test_a_model_in_float16_is_run_in_a_type_that_holds_its_activations(tmp_path):
    model = random_model(small_config("gemma4", hidden=128))
    for layer in helpers.decoder(model).layers:
        layer.mlp.gate_proj.weight *= 3000
        layer.mlp.up_proj.weight *= 3000
    tokens = np.arange(200, 230)
    assert not model.half()(helpers.as_ids(tokens), use_cache=False).logits.isfinite().all()

    runner = Runner(Weights(Checkpoint(None, model)))
    stream = runner.open(grow_tree([tokens]))
    runner.finish([(stream, {})])
    found = Head(runner.weights)(stream.rows(np.arange(len(tokens))))
    expected = model.float()(helpers.as_ids(tokens), use_cache=False).logits[0].log_softmax(-1)
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0)


def test_a_timeout_beyond_what_a_socket_takes_is_shortened(monkeypatch, tmp_path):
    import huggingface_hub

    def download(*_, **__):
        with selectors.PollSelector() as selector, (tmp_path / "config.json").open() as ready:
            selector.register(ready, selectors.EVENT_READ)
            selector.select(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)
        return tmp_path

    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert locate("a/b", weights=False) == tmp_path

"""Checkpoints of transformers' own classes with RANDOM weights. They show that the mechanics work, nothing more."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from editbuild.models.families import FAMILIES
from examples.episodes import as_jsonl, episodes

# The 60 layer_scalar values of google/gemma-4-31B-it-qat-w4a16-ct, as published in xbill9/gemma4-dev.
GEMMA4_31B_SCALARS = [
    value / 4096
    for value in (
        404, 300, 4064, 3984, 4032, 3664, 3776, 3536, 3552, 3552, 3744, 3280, 2848, 3984, 4000, 3392, 4000, 3408,
        3968, 3664, 3664, 3888, 3664, 2832, 3328, 3168, 2672, 2576, 1864, 2304, 2864, 3120, 3168, 3248, 3136, 2768,
        3232, 3296, 3248, 2816, 2592, 2720, 3168, 3344, 3472, 3568, 3648, 3616, 3600, 3456, 3552, 3600, 3392, 3504,
        3680, 3600, 3520, 3248, 2848, 130,
    )
]  # fmt: skip
GEMMA4_TOKENS = {
    0: "<pad>", 1: "<eos>", 2: "<bos>", 3: "<unk>", 46: "<|tool>", 47: "<tool|>", 48: "<|tool_call>",
    49: "<tool_call|>", 50: "<|tool_response>", 51: "<tool_response|>", 52: '<|"|>', 98: "<|think|>",
    100: "<|channel>", 101: "<channel|>", 105: "<|turn>", 106: "<turn|>",
}  # fmt: skip
OTHER_TOKENS = {10: "<start_of_turn>", 11: "<end_of_turn>", 12: "<|im_start|>", 13: "<|im_end|>"}
VOCABULARY = 1024
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWERS: dict[str, dict[str, Any]] = {
    "gemma4": {"vision_config": _VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}},
    "gemma4_unified": {},
    "qwen3_5": {"vision_config": {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}},
    "gemma3": {"vision_config": _VISION | {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4},
}


@cache
def _trained_tokenizer() -> str:
    specials = [(GEMMA4_TOKENS | OTHER_TOKENS).get(number, f"<unused{number}>") for number in range(107)]
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(as_jsonl(episodes()).splitlines(), trainer)
    return core.to_str()


def gemma_style_tokenizer() -> Any:
    """A small BPE vocabulary with Gemma 4's special tokens at their real ids."""
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained_tokenizer()),
        bos_token="<bos>",
        eos_token="<eos>",
        pad_token="<pad>",
        chat_template=Path(__file__).with_name("gemma4_style.jinja").read_text(),
    )


def small_config(model_type: str, layers: int = 4, hidden: int = 64, **extra: Any) -> Any:
    text: dict[str, Any] = {
        "vocab_size": VOCABULARY,
        "hidden_size": hidden,
        "intermediate_size": 2 * hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 32768,
        "pad_token_id": 0,
        "eos_token_id": 1,
        "bos_token_id": 2,
    }
    if model_type.startswith(("gemma2", "gemma3", "gemma4")):
        period = 6 if layers >= 12 else 2
        kinds = ["full_attention" if (i + 1) % period == 0 else "sliding_attention" for i in range(layers)]
        text |= {"sliding_window": 8, "layer_types": kinds}
    if model_type.startswith("gemma4"):
        text |= {
            "global_head_dim": 32,
            "final_logit_softcapping": 30.0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        }
        text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": VOCABULARY}
    if model_type.startswith("qwen3_5"):
        text |= {"head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
        text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
        text["layer_types"] = ["full_attention" if i % 4 == 1 else "linear_attention" for i in range(layers)]
    text |= extra
    return transformers.AutoConfig.for_model(
        model_type, **({"text_config": text} | _TOWERS[model_type] if model_type in _TOWERS else text)
    )


def uneven_gain(size: int, median: float, spread: float) -> torch.Tensor:
    """Log-normal, with a few channels far above the rest."""
    gain = median * torch.exp(spread * torch.randn(size))
    gain[torch.randperm(size)[: max(1, size // 128)]] *= 4
    return gain


@torch.no_grad()
def random_model(config: Any, seed: int = 0, calm: bool = True) -> Any:
    """Fresh models have unit gains and scalars, which would hide mistakes; these do not.

    `calm` gives the stream a large common mean, as real ones have. Without it, 60 random layers are chaos that no
    gate can read.
    """
    family = FAMILIES[config.model_type]
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = getattr(transformers, family.model_class)(config).eval()
        layers = model.get_submodule(family.text_path).layers
        for index, layer in enumerate(layers):
            hidden = len(layer.input_layernorm.weight)
            if calm:
                layer.mlp.up_proj.weight[hidden:] = layer.mlp.gate_proj.weight[hidden:]
                layer.mlp.down_proj.weight[:, hidden : 2 * hidden] += 0.004 * torch.randn(hidden, 1)
            layer.mlp.up_proj.weight[torch.randint(hidden, ())] *= 0.02  # real layers have nearly dead neurons
            if family.gain_offset is not None:
                attention = 0.47 if layer.self_attn.sliding_window or len(layers) < 60 else 0.05
                faint = 0.02 if len(layers) == 60 and index in (5, 11) else 1.0
                layer.pre_feedforward_layernorm.weight.copy_(uneven_gain(hidden, 2.0, 0.5) - family.gain_offset)
                layer.post_feedforward_layernorm.weight.copy_(
                    faint * uneven_gain(hidden, 0.63, 0.5) - family.gain_offset
                )
                layer.post_attention_layernorm.weight.copy_(uneven_gain(hidden, attention, 0.2) - family.gain_offset)
            if hasattr(layer, "experts"):
                layer.post_feedforward_layernorm_1.weight.copy_(uneven_gain(hidden, 3.0, 0.3))
                layer.post_feedforward_layernorm_2.weight.copy_(uneven_gain(hidden, 1.5, 0.3))
            if hasattr(layer, "linear_attn"):  # a fresh one forgets within a token, which would hide a lost state
                layer.linear_attn.A_log.fill_(-4)
                layer.linear_attn.conv1d.weight.normal_(0, 0.5)
            if family.has_scalars:
                layer.layer_scalar.fill_(GEMMA4_31B_SCALARS[index if len(layers) == 60 else 23 + index % 20])
                layer.self_attn.q_norm.weight.fill_(
                    (0.3 if calm else 1) * layer.self_attn.head_dim**-0.5
                )  # Gemma 4 does not scale its scores
    return model


def save(model: Any, folder: Path, **options: Any) -> Path:
    model.save_pretrained(folder, **options)
    gemma_style_tokenizer().save_pretrained(folder)
    return folder


def narrow_gemma4(folder: Path) -> Path:
    """The 31B's depth, scalars and multimodal wrapper, at a width of 128."""
    return save(random_model(small_config("gemma4", layers=60, hidden=128)), folder)


W4A16 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head", "re:.*vision.*"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32},
        }
    },
}


def quantize_w4a16(folder: Path) -> Path:
    """Rewrite a saved checkpoint in compressed-tensors' packed format."""
    from compressed_tensors.compressors import pack_to_int32

    tensors = {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith("_proj.weight") and "vision" not in name:
            groups = weight.float().unflatten(1, (-1, 32))
            scale = (groups.abs().amax(-1) / 7).bfloat16()
            levels = (groups / scale[..., None]).round().clamp(-8, 7).flatten(1).to(torch.int8)
            tensors |= {
                f"{name}_packed": pack_to_int32(levels, 4).contiguous(),
                f"{name}_scale": scale,
                f"{name}_shape": torch.tensor(weight.shape),
            }
        else:
            tensors[name] = weight.bfloat16()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": W4A16, "dtype": "bfloat16"}))
    return folder


if __name__ == "__main__":
    import sys

    print(f"wrote {narrow_gemma4(Path(sys.argv[1]))}: a 60-layer Gemma 4 with RANDOM weights")

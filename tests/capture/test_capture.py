import copy
import errno
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import editbuild
from editbuild.capture import run
from editbuild.capture import units as capture_units
from editbuild.capture.merge import choose_neuron
from editbuild.capture.sampling import sample_tokens
from editbuild.capture.statistics import Statistics
from editbuild.models import units
from editbuild.models.spill import Spillable, SpillStore
from editbuild.models.tree import grow_tree
from editbuild.traces.examples import Example, Region
from examples.episodes import episodes
from examples.random_models import gemma_style_tokenizer, quantize_w4a16, random_model, save, small_config
from tests import helpers
from tests.helpers import write_recipe


@pytest.fixture
def small_units(monkeypatch):
    """Several units, and the list of those that were run."""
    ran, original = [], capture_units.run_unit
    monkeypatch.setattr(units, "UNIT_TOKENS", 2000)
    monkeypatch.setattr(
        capture_units,
        "run_unit",
        lambda runner, unit, *rest: (ran.append(unit.first), original(runner, unit, *rest))[1],
    )
    return ran


def captured(recipe, out, **options):
    return editbuild.capture_statistics(recipe, out / "build", **options)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=6))
def test_a_tree_has_each_prefix_once_and_each_node_sees_its_own(examples):
    tree = grow_tree([np.array(s) for s in examples])
    assert len(tree) == len({tuple(s[: n + 1]) for s in examples for n in range(len(s))})
    for example, path in zip(examples, tree.paths):
        for length, node in enumerate(path, 1):
            assert tree.tokens[np.flatnonzero(tree.ends[: node + 1] > node)].tolist() == example[:length]


def test_statistics_equal_those_of_one_plain_forward_pass_a_sequence(gemma, logs, tmp_path, small_units):
    statistics, model = Statistics(captured(write_recipe(tmp_path, gemma, logs), tmp_path)), helpers.load_model(gemma)
    fit, mlp, seen = statistics.dataset.part("fit"), helpers.decoder(model).layers[2].mlp, []
    expected = helpers.mean_shift(helpers.shifts_by_task(model, fit, helpers.ON_THOUGHT))
    np.testing.assert_allclose([layer.shift for layer in statistics.measured.values()], expected, atol=2e-5)
    mlp.register_forward_hook(lambda _, args, out: seen.append(args[0][0]))
    for example in fit:
        helpers.layer_outputs(model, example.plain)
    loudness = (mlp.act_fn(mlp.gate_proj(torch.cat(seen))) * mlp.up_proj(torch.cat(seen))).abs()
    assert statistics.layers[2].old.index == (loudness.amax(0) + 10 * loudness.mean(0)).argmin()
    sample, (features, scale, _) = sample_tokens(fit, helpers.ON_THOUGHT, 256, 256, 0), statistics.sample(2)
    inputs = np.array([seen[n][p].numpy() for n, p in zip(sample.examples, sample.positions)])
    assert (np.abs(features * scale - inputs) <= 1.1 * scale).all()
    assert Region.EARLIER not in sample.regions
    assert len(small_units) > 2


def test_the_neuron_is_the_quietest_over_all_units_though_it_is_in_none_alone():
    loudness = ([0.0, 2.0, 9.0], [9.0, 2.0, 0.0])
    parts = [{"0.largest": np.array(one), "0.total": np.array(one), "tokens": np.array([5])} for one in loudness]
    assert choose_neuron(parts, 0) == 1


@given(st.lists(st.sampled_from(Region), min_size=1, max_size=30))
def test_a_sample_with_room_for_all_takes_every_token_but_earlier_thoughts(regions):
    tokens, unmarked = np.arange(len(regions)), np.zeros(len(regions), np.uint8)
    example = Example("task", tokens, tokens, np.array(regions, np.uint8), unmarked, unmarked)
    sample = sample_tokens([example], helpers.ON_THOUGHT, 64, 64, 0)
    assert sample.positions.tolist() == [at for at, region in enumerate(regions) if region != Region.EARLIER]


def test_a_skipped_layers_scalar_is_recorded_with_the_next_edited_layer(gemma, logs, tmp_path):
    layers = Statistics(captured(write_recipe(tmp_path, gemma, logs, layers=[0, 3], split__fit=4), tmp_path)).layers
    scalars = helpers.scalars_of(helpers.load_model(gemma))
    assert [layers[0].through, layers[3].through, layers[3].scalar] == pytest.approx(
        [1, scalars[1:3].prod(), scalars[3]]
    )


def test_bfloat16_capture_stays_close_to_float32(logs, tmp_path):
    model = save(random_model(small_config("gemma4_text")).bfloat16(), tmp_path / "model")
    shifts = [
        Statistics(captured(write_recipe(tmp_path, model, logs, capture__dtype=dtype), tmp_path)).measured[3].shift
        for dtype in ("float32", "bfloat16")
    ]
    assert 0.995 < helpers.cosine(*shifts) < 1


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_an_interrupted_capture_resumes_to_the_same_bytes(failure, gemma, logs, tmp_path, small_units, monkeypatch):
    recipe, save_tensors = write_recipe(tmp_path, gemma, logs), run.save_tensors
    whole, every = captured(recipe, tmp_path / "a").read_bytes(), list(small_units)

    def failing(*arguments):
        if len(small_units) == len(every) + 3:
            raise failure
        save_tensors(*arguments)

    monkeypatch.setattr(run, "save_tensors", failing)
    with pytest.raises(type(failure)):
        captured(recipe, tmp_path / "b")
    assert captured(recipe, tmp_path / "b").read_bytes() == whole
    assert small_units == every + every[:3] + every[2:]


def launcher(name):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return {
        "torchrun": f"torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={port}",
        "accelerate": "accelerate.commands.launch --multi_gpu --num_processes=2 "
        f"--main_process_ip=127.0.0.1 --main_process_port={port}",
    }[name].split()


@pytest.mark.parametrize(("name", "command"), [("torchrun", "capture"), ("accelerate", "build")])
def test_two_processes_on_loopback_equal_one(name, command, gemma, tmp_path):
    logs = helpers.write_jsonl(
        tmp_path / "many.jsonl", [e | {"task_id": f"{e['task_id']}{n}"} for n in range(2) for e in episodes(n)]
    )
    recipe = write_recipe(tmp_path, gemma, logs, layers=[0, 1])
    alone = captured(recipe, tmp_path / "a")
    assert len(units.plan_units(Statistics(alone).dataset.part("fit"))) > 1
    done = helpers.run_module(
        "-m", *launcher(name), "-m", "editbuild", command, recipe, env={"GLOO_SOCKET_IFNAME": "lo"}, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("capture: done") == 2
    [shared] = tmp_path.glob("build/.editbuild/*/out/statistics.safetensors")
    assert shared.read_bytes() == alone.read_bytes()
    assert (tmp_path / "build/recipe/edit").is_dir() == (command == "build")


def test_only_changed_inputs_are_captured_again(gemma, logs, tmp_path, small_units):
    model, traces = shutil.copytree(gemma, tmp_path / "model"), shutil.copy(logs, tmp_path / "log.jsonl")

    def captures_again(**keys):
        small_units.clear()
        editbuild.build(write_recipe(tmp_path, model, traces, split__fit=4, **keys), tmp_path / "out")
        return bool(small_units)

    assert captures_again()
    assert not captures_again(write__dose=0.25)
    assert captures_again(instruction="Another.")
    traces.write_text(traces.read_text().replace("coding agent", "coding AGENT"))
    assert captures_again()
    (model / "chat_template.jinja").write_text((model / "chat_template.jinja").read_text().replace("value", "VALUE"))
    assert captures_again()
    save(random_model(small_config("gemma4"), seed=1), model)
    assert captures_again()
    for cached in tmp_path.glob(".editbuild/*/out/statistics.safetensors"):
        cached.write_bytes(b"damaged")
    assert captures_again()


def test_two_builds_at_once_leave_one_whole_build(gemma, logs, tmp_path):
    command = ["-m", "editbuild", "build", write_recipe(tmp_path, gemma, logs), "--out", tmp_path / "out", "--set"]
    with ThreadPoolExecutor() as pool:
        done = list(pool.map(lambda dose: helpers.run_module(*command, f"write.dose={dose}"), (1, 2)))
    assert [process.returncode for process in done] == [0, 0]
    assert editbuild.verify(tmp_path / "out", sha=True, rebuild=True).problems == []


def test_prompts_get_seeded_completions_from_model_and_teacher(gemma, tmp_path):
    (tmp_path / "prompts.txt").write_text("".join(f"Question {n}?\n" for n in range(10)))
    recipe = write_recipe(tmp_path, gemma, "prompts.txt", capture__completion_tokens=12, chat_template="builtin:chatml")
    first, second = captured(recipe, tmp_path / "a"), captured(recipe, tmp_path / "b")
    assert first.read_bytes() == second.read_bytes()
    dataset = Statistics(first).dataset
    assert dataset.info.region == "reply"
    assert 10 < len(dataset.examples) <= 20  # two for each prompt, unless they came out alike


def test_one_layer_at_a_time_gives_the_same_closed_loop_build(gemma, logs, built, tmp_path):
    recipe = write_recipe(
        tmp_path, gemma, logs, write__method="closed-loop", write__dose="auto", capture__memory_gb=1e-9
    )
    streamed, weights = editbuild.build(recipe, tmp_path / "out").path, "edit/adapter_model.safetensors"
    assert (streamed / weights).read_bytes() == (built / weights).read_bytes()
    assert editbuild.probe(streamed)["edit"]["recovered"] == pytest.approx(
        editbuild.probe(built)["edit"]["recovered"], abs=1e-4
    )


def test_a_loaded_model_is_used_and_left_unchanged(gemma, logs, tmp_path):
    model, tokenizer = helpers.load_model(gemma).train(), gemma_style_tokenizer()
    before, structure = copy.deepcopy(model.state_dict()), repr(model)
    recipe = write_recipe(tmp_path, "not/downloaded", logs, write__method="refine", write__epochs=1, split__fit=4)
    build = editbuild.build(recipe, tmp_path / "out", model=model, tokenizer=tokenizer)
    editbuild.probe(build, model, tokenizer)
    editbuild.try_prompts(build, "Hi", max_tokens=2, model=model, tokenizer=tokenizer)
    assert editbuild.verify(build, model=str(gemma)).problems == []
    assert (repr(model), model.training, helpers.decoder(model).config._attn_implementation) == (
        structure,
        True,
        "sdpa",
    )
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())
    assert not any(module._forward_hooks or "forward" in vars(module) for module in model.modules())


def test_a_w4a16_build_accepts_the_model_that_its_snippet_loads_and_not_the_original(logs, tmp_path):
    original = random_model(small_config("gemma4", hidden=128))
    packed = quantize_w4a16(save(original, tmp_path / "model"))
    build = editbuild.build(
        write_recipe(tmp_path, "not/downloaded", logs, split__fit=4), tmp_path / "out", model=packed
    )
    assert editbuild.probe(build, helpers.load_model(packed))["tasks"] == 4
    with pytest.raises(editbuild.InputError, match="another gate vector"):
        editbuild.probe(build, original)


def test_a_loaded_model_with_adapters_or_without_a_head_is_refused(built, gemma, logs, tmp_path):
    model = helpers.load_model(gemma)
    for given_model, cause in ((helpers.with_adapter(model, built / "edit"), "LoRA"), (model.model, "load it as a")):
        with pytest.raises(editbuild.InputError, match=cause):
            editbuild.build(write_recipe(tmp_path, gemma, logs), tmp_path / "out", model=given_model)


def test_the_spill_file_does_not_grow_with_the_number_of_streams(tmp_path):
    spill = SpillStore({}, tmp_path)
    for rows in range(600, 1000):
        tensor = torch.full((rows, 4), float(rows))
        assert torch.equal(Spillable(spill, tensor).get(), tensor)
    assert spill.spilled_bytes < 2 * tensor.nbytes

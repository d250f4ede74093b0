import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import editbuild
from editbuild.builds import folder
from editbuild.builds.checks.structure import read_arm, read_base
from editbuild.builds.manifest import read_manifest
from editbuild.capture.statistics import Statistics
from editbuild.methods.reference.gate import fit_gate
from editbuild.methods.reference.method import fit_gates
from examples.episodes import episodes
from examples.random_models import random_model, save, small_config
from tests.helpers import ROOT, load_model, run_module, snapshot, write_jsonl, write_recipe

AUDIT = ROOT / "recipes/spec-audit.toml"
WEIGHTS = "adapter_model.safetensors"


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[-3] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "env",
    [
        {"OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "1"},
        {"OPENBLAS_NUM_THREADS": "2", "OPENBLAS_CORETYPE": "Sandybridge", "PYTHONHASHSEED": "2"},
        {"OPENBLAS_CORETYPE": "Nehalem", "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX512_ICL AVX512_SPR"},
    ],
    ids=["one thread", "AVX", "SSE"],
)
def test_the_shipped_recipe_gives_its_pinned_bytes_offline_and_without_torch(env, built, tmp_path):
    script = (
        "import sys, editbuild\n"
        f"problems = editbuild.verify(editbuild.build({str(AUDIT)!r}), sha=True).problems\n"
        f"problems += editbuild.verify({str(built)!r}, rebuild=True).problems\n"
        "sys.exit(str(problems) if problems else 'torch' in sys.modules)"
    )
    done = run_module("-c", script, env=env | {"HF_HUB_OFFLINE": "1"}, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_the_primal_solve_is_also_the_same_under_every_kernel():
    script = (
        "import hashlib, numpy as np; from editbuild import exact; from editbuild.methods.reference import gate\n"
        "on = np.arange(900) % 3 == 0\n"
        "x = exact.gaussian(900 * 300, 0).reshape(900, 300) + 0.2 * np.outer(on - 0.5, exact.gaussian(300, 1))\n"
        "fit = gate.fit_gate(*exact.quantize(x), on, np.arange(900) % 7)\n"
        "print(fit.usable, hashlib.sha256(fit.row.tobytes() + fit.held_out.tobytes()).hexdigest())"
    )
    kernels = [{}, {"OPENBLAS_CORETYPE": "Sandybridge", "OPENBLAS_NUM_THREADS": "2"}, {"OPENBLAS_CORETYPE": "Nehalem"}]
    [output] = {run_module("-c", script, env=env).stdout for env in kernels}
    assert output.startswith("True ")


def test_a_stored_gram_matrix_gives_the_same_gates(logs, tmp_path):
    model = save(random_model(small_config("llama", layers=1, hidden=256)), tmp_path / "model")
    build = editbuild.build(write_recipe(tmp_path, model, logs, gate__tokens=64), tmp_path / "out").path
    statistics = Statistics(build / folder.STATISTICS)
    features, scale, gram = statistics.sample(0)
    assert gram is not None
    assert np.array_equal(fit_gates(statistics)[0].row, fit_gate(features, scale, statistics.on, statistics.tasks).row)


@pytest.mark.parametrize("name", [*folder.SUMMED_FILES, *folder.HASHED_INPUTS, folder.SUMS, folder.INPUT_SUMS])
@pytest.mark.parametrize("damage", [flip_a_byte, lambda path: path.unlink()], ids=["changed", "missing"])
def test_verify_names_a_damaged_file(name, damage, built, cli):
    damage(built / name)
    result = cli("verify", built, "--sha")
    assert result.code == 1
    assert name in result.out


def test_a_shared_build_verifies_and_holds_nothing_private(built, gemma, cli):
    shutil.rmtree(built / "inputs")
    shutil.rmtree(built / "evidence")
    assert cli("verify", built, "--sha").code == 0
    subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=built, check=True)
    shared = b"".join(snapshot(built).values())
    assert str(gemma.parent).encode() not in shared
    assert b"coding agent" not in shared
    assert cli("verify", built, "--rebuild").code == 1


@pytest.mark.parametrize(
    ("arm", "key", "change", "finding"),
    [
        ("edit", "gate_proj.lora_B", lambda a: a + 1, "alone"),
        ("control", "up_proj.lora_A", lambda a: a * 2, "gate or up rows differ"),
        ("control", "down_proj.lora_B", lambda a: a * 2, "differ in length"),
        ("zero", "down_proj.lora_B", lambda a: a + 1, "not zero"),
        ("edit", "up_proj.lora_A", lambda a: a * np.nan, "not finite"),
        ("edit", "up_proj.lora_A", lambda a: a[:, :5].copy(), "shape"),
    ],
)
def test_structure_is_checked_without_hashes(arm, key, change, finding, built):
    tensors = load_file(built / arm / WEIGHTS)
    name = next(name for name in tensors if key in name)
    save_file(tensors | {name: change(tensors[name])}, built / arm / WEIGHTS)
    [problem] = editbuild.verify(built).problems
    assert finding in problem
    assert f"{arm}/{WEIGHTS}" in problem
    assert any("differs from the rebuilt" in problem for problem in editbuild.verify(built, rebuild=True).problems)


def test_a_control_at_another_distance_from_the_old_column_fails(built):
    manifest = read_manifest(built)
    old, layer = read_base(built, manifest)[0], manifest.layers[0].layer
    length, column = np.linalg.norm(read_arm(built, manifest, "edit", old)[layer].down), old[layer].down
    along_the_old = column * length / np.linalg.norm(column)  # as long as the edit's, and orthogonal to it
    tensors = load_file(built / "control" / WEIGHTS)
    key = next(key for key in tensors if f"layers.{layer}.mlp.down_proj.lora_B" in key)
    tensors[key] = ((along_the_old - column) / 2).astype(np.float32)[:, None]
    save_file(tensors, built / "control" / WEIGHTS)
    assert "different distances" in editbuild.verify(built).problems[0]


def test_a_control_that_is_the_edit_fails(built):
    shutil.copy(built / "edit" / WEIGHTS, built / "control" / WEIGHTS)
    assert "not orthogonal" in editbuild.verify(built).problems[0]


def test_checksums_cannot_reach_outside_the_build(built, tmp_path):
    with (built / "SHA256SUMS").open("a") as sums:
        sums.write(f"{'0' * 64}  ../secret\n")
    assert "not a file of a build" in editbuild.verify(built, sha=True).problems[0]
    (built / "base.safetensors").rename(tmp_path / "outside")
    (built / "base.safetensors").symlink_to(tmp_path / "outside")
    assert "outside the build" in editbuild.verify(built).problems[0]


def test_verify_model_tells_checkpoints_apart(built, gemma, tmp_path):
    model = load_model(gemma)
    assert editbuild.verify(built, model=str(save(model, tmp_path / "resharded", max_shard_size="200KB"))).ok
    model.model.language_model.layers[1].self_attn.o_proj.weight.data[3, 3] += 1
    assert "weights differ" in editbuild.verify(built, model=str(save(model, tmp_path / "other"))).problems[0]


def test_pinned_inputs_and_checksums(gemma, logs, tmp_path, cli):
    model, traces = shutil.copytree(gemma, tmp_path / "model"), shutil.copy(logs, tmp_path / "log.jsonl")
    recipe = write_recipe(tmp_path, "model", traces, statistics="s.safetensors", checksums="pins.sha256")
    assert cli("verify").code == 1
    assert "editbuild capture" in cli("build", recipe).err
    assert cli("capture", recipe).code == 0
    shutil.rmtree(model)
    assert (cli("build", recipe).code, cli("verify", "--sha").code) == (0, 1)
    assert (cli("build", recipe, "--pin").code, cli("verify", "--sha").code) == (0, 0)
    assert cli("build", recipe, "--set", "write.dose=2").code == 0
    assert "does not match" in cli("verify", "--sha").out
    for key, value in [
        ("instruction", "Other."),
        ("model", "a/b"),
        ("gate.tokens", 64),
        ("chat_template", "builtin:chatml"),
    ]:
        refused = cli("build", recipe, "--set", f"{key}={value}")
        assert (refused.code, f"different {key};" in refused.err) == (2, True)
    flip_a_byte(traces)
    assert "different traces" in cli("build", recipe).err


def test_a_foreign_folder_is_never_replaced(tmp_path, cli):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/manifest.json").write_text("{}")
    assert cli("build", AUDIT, "--out", "mine").code == 2
    assert list(snapshot(tmp_path / "mine").values()) == [b"{}"]


def test_an_interrupted_rebuild_changes_nothing_and_a_finished_one_keeps_user_files(
    built, gemma, logs, tmp_path, monkeypatch
):
    (built / "edit/README.md").write_text("mine")
    editbuild.probe(built)
    before, recipe = snapshot(built), write_recipe(tmp_path, gemma, logs)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("editbuild.pipeline.write_report", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        editbuild.build(recipe, built)
    assert snapshot(built) == before
    assert not list(tmp_path.glob(".editbuild/running/*"))
    editbuild.build(recipe, built)
    assert (built / "edit/README.md").read_text() == "mine"
    assert not (built / "evidence/probe.json").exists()  # the old probe was of another edit
    assert len(list(built.glob("evidence/*/probe.json"))) == 1


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("gate.regoin=reply", "unknown key gate.regoin"),
        ("gate.region=answer", "bad value for gate.region"),
        ("write.dose=-1", "bad value for write.dose"),
        ("write.dose=nan", "bad value for write.dose"),
        ("write.dose=true", "bad value for write.dose"),
        ("instruction=' '", "bad value for instruction"),
        ("layers=[9]", "bad value for layers"),
        ("split.fit=500", "too few tasks"),
        ("traces=nowhere", "nothing found"),
        ("model=./nowhere", "no such checkpoint"),
    ],
)
def test_bad_keys_and_values_are_named(setting, named, gemma, logs, tmp_path, cli):
    result = cli("build", write_recipe(tmp_path, gemma, logs), "--set", setting)
    assert (result.code, result.err.count("\n")) == (2, 1)
    assert named in result.err


def test_the_31b_recipe_asks_for_logs_before_any_download(cli, monkeypatch):
    monkeypatch.setattr("editbuild.models.hub.locate", lambda *_, **__: pytest.fail("reached for the model"))
    result = cli("build", ROOT / "recipes/spec-audit-gemma4-31b.toml")
    assert (result.code, "your logs" in result.err) == (2, True)


def test_init_inspect_and_restricted_layers(gemma, logs, tmp_path, cli):
    light = shutil.copytree(gemma, tmp_path / "light", ignore=shutil.ignore_patterns("*.safetensors"))
    instruction = 'Say "héllo" 😀\nthen \\ stop'
    arguments = ["init", "sub/r.toml", "--model", "light", "--instruction", instruction, "--traces", logs]
    assert (cli(*arguments).code, cli(*arguments).code) == (0, 2)
    assert editbuild.Recipe.load("sub/r.toml").instruction == instruction
    assert editbuild.Recipe.load("sub/r.toml").model_location == str(light)
    seen = json.loads(cli("inspect", "sub/r.toml", "--json").out)
    assert [seen[key] for key in ("tasks", "calls", "thoughts", "tool_calls")] == [20, 80, 80, 80]
    assert "[thought ON]" in cli("inspect", "sub/r.toml").out
    result = cli("build", "sub/r.toml", "--model", gemma, "--set", "layers=[1,3]", "--set", "write.dose=1")
    assert editbuild.verify("build/r").matrices == 6
    scope = {}
    exec(result.out[result.out.index("from peft") : result.out.index("vllm serve")], scope)
    assert len(scope["model"].peft_config) == 3
    assert all(f"{name}=build/r/" in result.out for name in scope["model"].peft_config)


def test_a_templates_error_cannot_carry_trace_text_into_the_manifest(gemma, tmp_path):
    records = episodes()[:8]
    records[0]["messages"][1]["content"] = "a secret"
    refusal = "{% if 'secret' in messages[1].content %}{{ raise_exception(messages[1].content) }}{% endif %}"
    (tmp_path / "t.jinja").write_text(
        "{% if messages | length > 1 %}" + refusal + "{% endif %}" + (gemma / "chat_template.jinja").read_text()
    )
    recipe = write_recipe(tmp_path, gemma, write_jsonl(tmp_path / "log.jsonl", records), chat_template="t.jinja")
    assert "secret" in str(editbuild.inspect(recipe)["dropped"])
    manifest = editbuild.build(recipe, tmp_path / "out").manifest
    assert "secret" not in manifest.model_dump_json()
    assert manifest.dropped["the chat template refuses it"] > 0


def test_ctrl_c_prints_no_traceback_and_leaves_nothing_half_written(built, gemma, logs, tmp_path):
    before, recipe = snapshot(built), write_recipe(tmp_path, gemma, logs, write__method="refine", write__epochs=999)
    command = [sys.executable, "-m", "editbuild", "build", recipe, "--out", built]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline().startswith(("writing", "neurons", "note"))
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert snapshot(built) == before
    assert not list(tmp_path.rglob("*.part"))

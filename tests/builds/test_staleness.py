"""Change any one input, and the result equals a build with no cache."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import editbuild
from editbuild.capture.examples import label_examples
from editbuild.capture.run import capture
from editbuild.methods.closed_loop.method import close_the_loop
from editbuild.methods.dose import try_doses
from editbuild.recipe.new_file import keys
from editbuild.storage.stages import Stage, stage
from tests.helpers import snapshot

TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": {}}}]
OTHER_VALUES = {
    "model": "renamed",
    "revision": "v2",
    "seed": 1,
    "instruction": "Check every case.",
    "traces": ["copy.jsonl"],
    "placement": "system",
    "tools": "tools.json",
    "chat_template": "template.jinja",
    "layers": [1, 2],
    "checksums": "pins.sha256",
    "base_model": "some/name",
    "markers.end_turn": "<eos>",
    "split.fit": 4,
    "split.tune": 3,
    "split.test": 1,
    "split.exclude": ["synthetic-mean", "no such task"],
    "split.calls_per_task": 2,
    "split.vary": False,
    "split.edit_pattern": ".",
    "capture.max_tokens": 2000,
    "capture.completion_tokens": 5,
    "capture.dtype": "bfloat16",
    "capture.memory_gb": 1e-9,
    "gate.region": "thought",
    "gate.tokens": 96,
    "gate.target": 5.0,
    "write.method": "reference",
    "write.dose": 0.5,
    "write.gamma": 0.5,
    "write.eta_max": 0.01,
    "write.epochs": 1,
    "write.control_seed": 1,
    "compare.pass_at": 5.0,
}


def replace_text(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


def update_json(name, change):
    data = json.loads(Path(name).read_text())
    change(data)
    Path(name).write_text(json.dumps(data))


def change_weights():
    tensors = load_file("model/model.safetensors")
    name = next(name for name in tensors if "language_model" in name and name.endswith("1.self_attn.o_proj.weight"))
    save_file(tensors | {name: tensors[name] * 1.25}, "model/model.safetensors", {"format": "pt"})


MODEL_CHANGES = {
    "weights": change_weights,
    "config": lambda: update_json("model/config.json", lambda c: c["text_config"].update(sliding_window=5)),
    "tokenizer": lambda: update_json("model/tokenizer.json", lambda t: t["model"].update(merges=[])),
    "template": lambda: replace_text("model/chat_template.json", "value", "VALUE"),
    "newer template file": lambda: shutil.copy("template.jinja", "model/chat_template.jinja"),
}
FILE_CHANGES = MODEL_CHANGES | {
    "log": lambda: replace_text("log.jsonl", "coding agent", "coding AGENT"),
    "excluded ids": lambda: Path("excluded.txt").write_text("synthetic-mean\n"),
}


@pytest.fixture
def recipe(project):
    """Every stage runs. The model keeps its template in chat_template.json, as older ones do."""
    template = Path("model/chat_template.jinja").read_text()
    Path("model/chat_template.jinja").unlink()
    Path("model/chat_template.json").write_text(json.dumps({"chat_template": template}))
    Path("template.jinja").write_text(template.replace("<|turn>system", "<|turn>rules"))
    Path("tools.json").write_text(json.dumps(TOOLS))
    Path("excluded.txt").write_text("no such task\n")
    Path("renamed").symlink_to(shutil.copytree("model", "other-model"))
    shutil.copy("log.jsonl", "copy.jsonl")
    return project(write__method="closed-loop", write__dose="auto", split__exclude="excluded.txt", layers=[2, 3])


def outcome(capsys, recipe, out, overrides=None):
    """Every file of the build that does not depend on where it lies, and the notes that were printed."""
    capsys.readouterr()
    files = snapshot(editbuild.build(recipe, out, overrides).path)
    notes = [line for line in capsys.readouterr().err.splitlines() if line.startswith("note")]
    return notes, {path: content for path, content in files.items() if path.name not in ("source.json", ".lock")}


def test_every_key_is_covered_below():
    untried = {key for key, _ in keys(editbuild.Recipe)} - OTHER_VALUES.keys() - {"statistics"}
    assert {key.partition(".")[0] for key in untried} <= {"markers", "compare"}  # one key stands for each table


@pytest.mark.parametrize("part", range(4))
def test_after_a_change_of_one_key(part, recipe, capsys):
    outcome(capsys, recipe, "cached/out")
    for key in list(OTHER_VALUES)[part::4]:
        change = {key: OTHER_VALUES[key]}
        assert outcome(capsys, recipe, "cached/out", change) == outcome(capsys, recipe, f"{key}-new/out", change), key


def test_after_a_change_of_one_file(recipe, capsys):
    replace_text(recipe, '"auto"', "1")  # no dose would help a model that has been changed at will
    before = outcome(capsys, recipe, "cached/out")
    assert "1 of 1 excluded ids match no task" in before[0][0]
    assert outcome(capsys, recipe, "cached/out") == before
    for name, change in FILE_CHANGES.items():
        change()
        after = outcome(capsys, recipe, "cached/out")
        assert after == outcome(capsys, recipe, f"{name} anew/out"), name
        assert after != before, name
        before = after


@pytest.mark.parametrize("changed", [label_examples, capture, close_the_loop, try_doses], ids=lambda one: one.name)
def test_a_new_version_of_a_stage_runs_it_again(changed, recipe, monkeypatch):
    editbuild.build(recipe)
    key = Stage.key
    monkeypatch.setattr(
        Stage, "key", lambda one, *args: key(dataclasses.replace(one, version=one.version + (one is changed)), *args)
    )
    editbuild.build(recipe)
    assert [entry["stage"] for entry in editbuild.list_cache()["entries"]].count(changed.name) == 2


def test_a_stage_cannot_read_what_its_key_leaves_out():
    hidden = 1
    with pytest.raises(TypeError, match="closure"):
        stage("leaky", 1)(lambda work: hidden)
    with pytest.raises(TypeError, match="no key can be derived"):
        stage("by name", 1)(lambda work, path: None).key(Path("log.jsonl"))


@pytest.mark.parametrize("change", MODEL_CHANGES)
def test_pinned_statistics_are_refused_after_the_model_changed(change, recipe):
    pinned = {"statistics": "pinned.safetensors", "write.method": "reference", "write.dose": 1}
    editbuild.capture_statistics(recipe, overrides=pinned)
    Path("model/model.safetensors").touch()
    update_json("model/config.json", lambda config: config.update(transformers_version="9"))
    editbuild.build(recipe, overrides=pinned)

    MODEL_CHANGES[change]()
    with pytest.raises(editbuild.InputError, match=r"not captured on it as it is now.*editbuild capture"):
        editbuild.build(recipe, overrides=pinned)

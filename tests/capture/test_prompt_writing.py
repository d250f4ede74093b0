"""Builds with no traces, or few. The tiny model cannot write a list, so its lists are given."""

import itertools

import pytest

import editbuild
from editbuild.capture import prompt_writing
from editbuild.capture.prompt_writing import as_asked, listed
from editbuild.traces.written import parts_of
from examples.trained_gemma import INSTRUCTION
from tests import helpers

KEYS = {"gate.region": "thought", "capture.completion_tokens": 6, "write.epochs": 1, "write.dose": 1.0}
REAL = [f"Fix the parser in module {number}." for number in range(6)]


@pytest.mark.parametrize(
    ("instruction", "parts"),
    [
        ("Be brief.", ["Be brief."]),
        (
            "It costs 1.50 dollars, e.g. today. We open at 9!\n\n- no dogs",
            ["It costs 1.50 dollars, e.g. today.", "We open at 9!", "- no dogs"],
        ),
        ("Pick: a, b, c, d, e, f, g", ["Pick: a", "b", "c", "d", "e", "f", "g"]),
        ("简短回答。不要猜。", ["简短回答。", "不要猜。"]),
        ("42", ["42"]),
    ],
)
def test_the_parts_of_an_instruction(instruction, parts):
    assert parts_of(instruction) == parts


def test_every_sentence_of_a_long_instruction_gets_a_list():
    sentences = [f"Rule {number} holds." for number in range(300)]
    requests = prompt_writing._requests(" ".join(sentences), lists=10, turn=0)
    asked_about = [request.rpartition("concern this:")[2] for request in requests]
    assert all(any(sentence in text for text in asked_about) for sentence in sentences)
    assert any("Topic:" in request for request in requests)
    assert len(requests) < 110


def test_a_list_is_read_up_to_its_last_whole_item():
    text = '1. "One?"\n2) Two,  then\nchatter\n3. "..."\n4. "Cut sh'
    assert listed(text, is_finished=False) == ["One?", "Two, then"]
    assert listed(text, is_finished=True)[-1] == "Cut sh"


def test_echoes_of_the_instructions_examples_are_not_prompts():
    instruction = "Sort it.\nMessage: book a car\nLabel: car"
    items = ["Message: book a bus", "Message: Book a car.", "Label: car", "Note: it rains"]
    assert [as_asked(item, instruction) for item in items] == ["book a bus", None, None, "Note: it rains"]


@pytest.fixture
def lists(monkeypatch):
    numbers = itertools.count()

    def write_lists(runner, chat, requests, seed):
        return [[f"Why does test {next(numbers)} fail?" for _ in range(5)] for _ in requests]

    monkeypatch.setattr(prompt_writing, "_write_lists", write_lists)


def test_a_model_and_an_instruction_are_enough_and_the_prompts_serve_as_traces(gemma, lists, cli, tmp_path):
    assert cli("init", "r.toml", "--model", gemma, "--instruction", INSTRUCTION).code == 0
    assert cli("inspect", "r.toml").code == 0
    keys = KEYS | {"split.fit": 9, "split.tune": 2, "split.test": 3}
    first = editbuild.build(tmp_path / "r.toml", tmp_path / "first", keys).path
    written = (first / "inputs/prompts.txt").read_text().splitlines()
    assert len(set(written)) == 14
    assert editbuild.verify(first, sha=True, rebuild=True).ok
    assert set(editbuild.probe(first)["settings"]) == {"long_text", "later_turn", "other_system"}
    assert "Why does test" not in (first / "manifest.json").read_text()

    edited = tmp_path / "edited.txt"
    edited.write_text("\n".join(written).replace("fail", "pass"))
    second = editbuild.build(tmp_path / "r.toml", tmp_path / "second", keys | {"traces": [str(edited)]}).path
    assert helpers.statistics_of(second).dataset.info.counts["tasks"] == 14
    assert not (second / "inputs/prompts.txt").exists()


def test_a_few_real_prompts_are_the_test_and_written_ones_the_rest(gemma, lists, tmp_path, monkeypatch):
    monkeypatch.setattr("editbuild.traces.written.MOST_FIT", 2)
    monkeypatch.setattr("editbuild.traces.written.WRITTEN_TEST", 2)
    (tmp_path / "few.txt").write_text("\n".join(REAL))
    recipe = editbuild.Recipe(model=str(gemma), instruction=INSTRUCTION, traces=[str(tmp_path / "few.txt")])
    split = helpers.statistics_of(editbuild.build(recipe, tmp_path / "out", KEYS).path).dataset.info.split
    assert (len(split.test), any(task.startswith("written-") for task in split.test)) == (len(REAL), False)
    assert split.fit and all(task.startswith("written-") for task in split.fit + split.tune)


def test_a_model_that_writes_no_prompts_says_so(gemma, tmp_path, monkeypatch):
    monkeypatch.setattr(prompt_writing, "_write_lists", lambda *_: [[]])
    with pytest.raises(editbuild.InputError, match=r"wrote only 0 usable prompts.*traces"):
        editbuild.build(editbuild.Recipe(model=str(gemma), instruction=INSTRUCTION), tmp_path / "out")

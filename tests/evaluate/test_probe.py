import json
from itertools import product

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import editbuild
from editbuild.evaluate.figures import check_syntax
from editbuild.evaluate.positions import Positions
from editbuild.evaluate.verdict import judge_probe
from editbuild.models.checkpoint import Checkpoint
from editbuild.models.head import Head
from editbuild.models.runner import Runner
from editbuild.models.weights import Weights
from editbuild.report.probe import decisions
from editbuild.scoring.answers import count_decisions, read_answers
from editbuild.scoring.judge import Batch, final_states
from editbuild.traces.examples import PROTOCOL, Region
from tests import helpers
from tests.evaluate.choices import caused_and_kept


@torch.no_grad()
def test_probe_agrees_with_full_logits_through_peft(built, gemma, cli):
    result, plain = json.loads(cli("probe", built, "--json").out), helpers.load_model(gemma)
    edited, gap, left, closing = helpers.with_adapter(plain, built / "edit"), 0, 0, []
    for s in helpers.statistics_of(built).dataset.part("test"):
        at = np.flatnonzero(s.regions == Region.THOUGHT)
        teacher = plain(helpers.as_ids(s.teacher)).logits[0, at + s.offset].log_softmax(-1)
        before, after = (model(helpers.as_ids(s.plain)).logits[0].log_softmax(-1) for model in (plain, edited))
        gap += torch.nn.functional.kl_div(before[at], teacher, reduction="sum", log_target=True)
        left += torch.nn.functional.kl_div(after[at], teacher, reduction="sum", log_target=True)
        closing += after[np.flatnonzero(s.plain == 101) - 1, 101].exp().tolist()
    assert result["edit"]["recovered"] == pytest.approx(float(1 - left / gap), abs=2e-3)
    assert result["protocol"]["thought_close"]["edit"] == pytest.approx(np.mean(closing), rel=1e-3)
    assert result["edit"]["interval"][0] > result["control"]["interval"][1]
    assert result["instruction"]["moves_model"]


@torch.no_grad()
def test_decisions_equal_a_count_over_full_logits(sharp_build, sharp_model):
    built, plain = sharp_build, helpers.load_model(sharp_model)
    edited, caused, kept = helpers.with_adapter(plain, built / "edit"), 0, 0
    for s in helpers.statistics_of(built).dataset.part("test"):
        at = np.flatnonzero((s.regions[1:] > Region.EARLIER) & (s.starts[1:] == 0))
        teacher = plain(helpers.as_ids(s.teacher)).logits[0, at + s.offset].softmax(-1)
        unedited, after = (model(helpers.as_ids(s.plain)).logits[0, at].softmax(-1) for model in (plain, edited))
        for wanted, before, picked in zip(teacher, unedited, after.argmax(-1)):
            is_caused, is_kept = caused_and_kept(wanted, before, picked)
            caused, kept = caused + is_caused, kept + is_kept
    figures = editbuild.probe(built)["decisions"]
    assert caused > 0
    assert (figures["edit"]["kept"]["hits"], figures["edit"]["kept"]["total"]) == (kept, caused)


def test_the_stored_figures_alone_give_the_verdict(built, cli):
    done = cli("probe", built)
    stored = json.loads((built / "evidence/probe.json").read_text())
    verdict = stored.pop("verdict")
    assert judge_probe(stored)["verdict"] == verdict
    assert done.out.splitlines()[-1].startswith(f"verdict: {verdict}")


@pytest.fixture
def spoil(built, monkeypatch):
    """Scales the edit's change to the `gate`, `up` or `down` matrices, past the check of the build's structure."""
    monkeypatch.setattr("editbuild.evaluate.arms.require_intact", lambda _: None)

    def scale(**factors):
        path = built / "edit/adapter_model.safetensors"
        tensors = load_file(path)
        for key, (matrix, factor) in product(tensors, factors.items()):
            if f"{matrix}_proj.lora_B" in key:
                tensors[key] = tensors[key] * factor
        save_file(tensors, path)

    return scale


def test_an_edit_that_fires_on_tool_calls_harms_the_syntax(built, spoil, cli):
    spoil(gate=-1, up=-1, down=30)
    done = cli("probe", built, "--json")
    result = json.loads(done.out)
    assert (result["verdict"], done.code) == ("harms the syntax", 1)
    assert result["syntax"]["flips"] > 0


def test_an_edit_that_pushes_the_other_way_is_worse_than_none(built, spoil, cli):
    spoil(down=-1)
    done = cli("probe", built, "--json")
    assert (json.loads(done.out)["verdict"], done.code) == ("worse than none", 1)


def syntax_check(flips, confidence=0.95, teacher_flips=False, protocol=None, next_mark=0):
    """On 200 tokens of tool calls."""
    columns = {
        "region": np.full(200, Region.CALL),
        "mark": np.zeros(200),
        "next_mark": np.full(200, next_mark),
        "confidence": np.full(200, confidence),
        "prompted.flip": np.full(200, teacher_flips),
        "edit.flip": np.arange(200) < flips,
    }
    return check_syntax(Positions([columns], helpers.ON_THOUGHT), protocol or {})


def test_what_counts_as_harm_to_the_syntax():
    assert not syntax_check(flips=2)["harm"]
    assert "flips 3 of 200" in syntax_check(flips=3)["harm"]
    assert not syntax_check(flips=200, teacher_flips=True)["harm"]
    assert not syntax_check(flips=3, next_mark=PROTOCOL.index("end_turn") + 1)["harm"]
    closes = {"plain": 0.9, "prompted": 0.8, "edit": 0.3}
    assert "thought_close" in syntax_check(flips=0, protocol={"thought_close": closes})["harm"]
    assert not syntax_check(flips=0, protocol={"thought_close": closes | {"prompted": 0.4}})["harm"]


def test_a_syntax_check_that_scored_nothing_says_so(built):
    result = editbuild.probe(built)
    assert "did not run" not in decisions(result)[-1]
    assert "did not run" in decisions(result | {"syntax": syntax_check(flips=200, confidence=0.5)})[-1]


def test_a_build_is_scored_as_probe_scores_it(built, gemma):
    dataset = helpers.statistics_of(built).dataset
    runner = Runner(Weights(Checkpoint(gemma), "float32"))
    batch = Batch(dataset.part("test"))
    plain, teacher = final_states(runner, batch, [{}], teacher=True)
    unedited = count_decisions(read_answers(Head(runner.weights), batch, teacher, plain, plain), helpers.ON_THOUGHT)
    probed = editbuild.probe(built)["decisions"]["plain"]
    assert (unedited["whole"], unedited["kept"]) == (probed["whole"], probed["kept"])


def test_each_arm_the_gates_and_the_saving_are_reported_as_measured(built):
    result = editbuild.probe(built)
    example = helpers.statistics_of(built).dataset.part("test")[0]
    assert result["tokens_saved"] == len(example.teacher) - len(example.plain)
    assert result["gate"]["auc"] > 0.9
    assert result["edit"]["recovered"] > result["control"]["recovered"]


def test_no_choices_outweigh_an_instruction_that_is_lost_in_rounding(built):
    result = editbuild.probe(built)
    every = {"hits": 32, "total": 32, "tasks": 32, "share": 1, "interval": [0.89, 1]}
    result["decisions"]["edit"] |= {"changed": every, "carried": every, "teacher_like": every}
    assert judge_probe(result)["verdict"] == "works"
    result["instruction"]["moves_model"] = False
    assert judge_probe(result)["verdict"] == "too little to carry"


@pytest.mark.parametrize(("verdict", "code"), [("fails", 1), ("partial", 0), ("too little to carry", 0)])
def test_exit_codes(verdict, code, cli, monkeypatch):
    monkeypatch.setattr(editbuild, "probe", lambda *_, **__: {"verdict": verdict})
    assert cli("probe", ".", "--json").code == code

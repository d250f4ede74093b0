"""The probe's figures in other surroundings, against transformers' own forward pass."""

import numpy as np
import pytest
import torch

import editbuild
from editbuild.evaluate.verdict import judge_probe
from tests import helpers
from tests.evaluate.choices import caused_and_kept


@torch.no_grad()
def answer_chances(model, tokens, example):
    length = len(example.plain) - 1 - int(np.argmax(example.starts))
    return model(helpers.as_ids(tokens), use_cache=False).logits[0, -length - 1 : -1].log_softmax(-1)


def test_each_setting_is_scored_against_the_call_as_given(sharp_build, sharp_model):
    build, result, plain_model = sharp_build, editbuild.probe(sharp_build), helpers.load_model(sharp_model)
    edited, dataset = helpers.with_adapter(plain_model, build / "edit"), helpers.statistics_of(build).dataset
    given = {example.task: example for example in dataset.part("test")}
    shares = {}
    for variant in dataset.variants_of("test"):
        call = given[variant.task]
        teacher, plain = (answer_chances(plain_model, tokens, call) for tokens in (call.teacher, call.plain))
        picked = answer_chances(edited, variant.plain, call).argmax(-1)
        rows, (best, wanted) = torch.arange(len(teacher)), teacher.max(-1)
        caused, kept = torch.tensor(list(map(caused_and_kept, teacher.exp(), plain.exp(), picked))).T
        weights = (best - plain[rows, wanted]).clamp(1, 100) * caused
        if caused.any():
            shares.setdefault(variant.setting.name.lower(), []).append(float(weights[kept].sum() / weights.sum()))
    assert shares.keys() == result["settings"].keys() == {"long_text", "later_turn", "other_system"}
    for name, own in shares.items():
        assert 0 < np.mean(own) < 1
        assert result["settings"][name]["kept"]["share"] == pytest.approx(np.mean(own), abs=1e-3)


def test_the_verdict_names_a_setting_in_which_the_edit_fades(sharp_build):
    def setting(share):
        return {"tokens": 9, "kept": {"share": share}, "kept_as_given": {"share": 0.9}}

    result = editbuild.probe(sharp_build)
    good = {"hits": 30, "total": 30, "tasks": 30, "share": 1.0, "interval": [0.9, 1.0]}
    decisions = {"edit": result["decisions"]["edit"] | {"changed": good, "carried": good, "teacher_like": good}}
    settings = {"long_text": setting(0.3), "later_turn": setting(0.85)}
    unharmed = result["syntax"] | {"harm": None}
    reason = judge_probe(result | {"decisions": decisions, "settings": settings, "syntax": unharmed})["reason"]
    assert reason.endswith("it fades after long text")

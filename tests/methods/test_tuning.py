import numpy as np
import pytest
import torch

import editbuild
from editbuild.builds.checks.structure import read_arm, read_base
from editbuild.builds.manifest import read_manifest
from editbuild.edit import Neuron
from editbuild.methods.closed_loop.layer_doses import layer_doses, scaled
from editbuild.methods.dose import DosePoint, best_dose, search_dose
from editbuild.models.checkpoint import Checkpoint
from editbuild.models.head import Head
from editbuild.models.runner import Runner
from editbuild.models.tree import grow_tree
from editbuild.models.weights import Weights
from editbuild.scoring.judge import Judge, Score, as_tensors, divergences
from examples.episodes import episodes
from tests import helpers
from tests.helpers import write_recipe


def test_each_method_beats_the_last_on_held_out_tasks(gemma, logs, tmp_path):
    recovered = []
    for method in ("reference", "closed-loop", "refine"):
        build = editbuild.build(
            write_recipe(tmp_path, gemma, logs, write__method=method, write__dose="auto"), tmp_path / method
        ).path
        assert editbuild.verify(build, sha=True, rebuild=True).problems == []
        manifest = read_manifest(build)
        old = read_base(build, manifest)[0]
        for layer, new in read_arm(build, manifest, "edit", old).items():
            assert abs(new.down @ old[layer].down) <= 1e-4 * np.linalg.norm(new.down) * np.linalg.norm(old[layer].down)
        result = editbuild.probe(build)
        assert result["edit"]["interval"][0] > max(0, result["control"]["interval"][1])
        recovered.append(result["edit"]["recovered"])
    assert 0 < recovered[0] < recovered[1] < recovered[2]


def test_test_tasks_have_no_say_in_the_edit(gemma, built, tmp_path):
    records, test = episodes()[:20], helpers.statistics_of(built).header.dataset.split.test
    for record in records:
        if record["task_id"] in test:
            record["messages"][2]["reasoning_content"] = "Something else entirely."
    logs = helpers.write_jsonl(tmp_path / "log.jsonl", records)
    again = editbuild.build(
        write_recipe(tmp_path, gemma, logs, write__method="closed-loop", write__dose="auto"), tmp_path / "out"
    )
    assert again.manifest.served_name("edit") == read_manifest(built).served_name("edit")


def test_the_dose_is_scored_on_the_tuning_tasks(built, gemma):
    manifest, dataset = read_manifest(built), helpers.statistics_of(built).dataset
    plain, tune, on = helpers.load_model(gemma), dataset.part("tune"), dataset.info.on
    teacher, gaps = helpers.log_probabilities(plain, tune, on, instructed=True), []
    for model in (helpers.with_adapter(plain, built / "edit"), plain):
        gaps.append(float((teacher.exp() * (teacher - helpers.log_probabilities(model, tune, on))).sum()))
    [chosen] = [point for point in manifest.dose_curve if point.dose == manifest.dose]
    assert chosen.recovered == pytest.approx(1 - gaps[0] / gaps[1], abs=1e-3)


def test_an_instruction_that_changes_nothing_writes_no_adapters(gemma, logs, tmp_path, cli):
    template = (
        (gemma / "chat_template.jinja")
        .read_text()
        .replace("(message.content | trim) + '<turn", "message.content[:40] + '<turn")
    )
    (tmp_path / "cut.jinja").write_text(template)
    for dose in ("auto", 1):
        result = cli(
            "build", write_recipe(tmp_path, gemma, logs, chat_template="cut.jinja", write__dose=dose), "--out", "out"
        )
        assert (result.code, "the edit is empty" in result.err) == (1, True)
        assert not (tmp_path / "out").exists()


def test_a_dose_must_recover_more_than_it_leaks():
    assert best_dose([DosePoint(dose=2.0, recovered=0.3, leaked=0.2)]) == 2
    for points in ([], [DosePoint(dose=2.0, recovered=0.2, leaked=0.3)]):
        with pytest.raises(editbuild.CheckFailed, match="no dose beats no edit"):
            best_dose(points)


@pytest.mark.parametrize("best", [0.02, 0.5, 1, 20])
def test_the_dose_search_finds_a_peak_at_any_scale(best):
    def judge(doses):
        return [Score(max(1 - (dose / best - 1) ** 2, -5), 0) for dose in doses]

    assert next(iter(search_dose(judge, (2, 2**0.5)))) == pytest.approx(best, rel=0.25)


@torch.no_grad()
def test_layer_doses_silence_a_harmful_layer(built, gemma):
    statistics, runner = helpers.statistics_of(built), Runner(Weights(Checkpoint(gemma)))
    manifest = read_manifest(built)
    neurons = as_tensors(read_arm(built, manifest, "edit", read_base(built, manifest)[0]))
    harmful = scaled(neurons, {(last := max(neurons)): -1.0})
    doses = layer_doses(runner, statistics.dataset.part("fit"), helpers.ON_THOUGHT, harmful)
    before, after = Judge(runner, statistics.dataset.part("test"), helpers.ON_THOUGHT)(
        [harmful, scaled(harmful, doses)]
    )
    assert doses[last] == 0
    assert after.net > before.net + 0.05


@torch.no_grad()
def test_layer_doses_that_raise_the_kl_are_not_kept(built, gemma, monkeypatch):
    manifest, fit = read_manifest(built), helpers.statistics_of(built).dataset.part("fit")
    neurons = as_tensors(read_arm(built, manifest, "edit", read_base(built, manifest)[0]))
    monkeypatch.setattr(np.linalg, "solve", lambda _, downhill: np.full_like(downhill, -0.99))  # nearly no edit
    doses = layer_doses(Runner(Weights(Checkpoint(gemma))), fit, helpers.ON_THOUGHT, neurons)
    assert doses == dict.fromkeys(neurons, 1.0)


def test_a_bfloat16_head_keeps_a_small_divergence(gemma):
    weights, seeded = Weights(Checkpoint(gemma), "bfloat16"), torch.Generator().manual_seed(0)
    states = torch.randn(200, 64, generator=seeded)
    moved, exact = states + 0.002 * torch.randn(200, 64, generator=seeded), Head(weights)
    expected = torch.nn.functional.kl_div(
        *(exact(s).double().log_softmax(-1) for s in (moved, states)), reduction="sum", log_target=True
    )
    assert divergences(Head(weights, torch.bfloat16), states, [moved]).sum() == pytest.approx(float(expected), rel=0.05)


@torch.no_grad()
def test_a_rehearsed_step_and_a_hooked_neuron_equal_edited_weights(gemma):
    vectors = torch.randn(3, 64, generator=torch.Generator().manual_seed(0)) / 10
    runner, model, tokens = Runner(Weights(Checkpoint(gemma))), helpers.load_model(gemma), np.arange(200, 350)
    mlp = helpers.decoder(model).layers[1].mlp
    mlp.gate_proj.weight.data[7], mlp.up_proj.weight.data[7], mlp.down_proj.weight.data[:, 7] = vectors
    expected = helpers.decoder(model)(input_ids=helpers.as_ids(tokens)).last_hidden_state[0]
    stream = runner.open(grow_tree([tokens]))
    for index in runner.layers():
        if index == 1:
            runner.step(index, stream, rehearse=True)
        runner.step(index, stream, Neuron(7, *vectors) if index == 1 else None)
    got = runner.text.norm(stream.rows(np.arange(150)))
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)

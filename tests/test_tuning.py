import json

import numpy as np
import pytest
import torch

import editbuild
from editbuild.adapters.checks.structure import read_arm, read_base
from editbuild.adapters.manifest import read_manifest
from editbuild.evaluate.probe import verdict
from editbuild.evaluate.trying import has_unpaired_markers, is_repetitive
from editbuild.models import attention
from editbuild.models.checkpoint import Checkpoint
from editbuild.models.head import Head
from editbuild.models.runner import Neuron, Runner
from editbuild.models.tree import grow_tree
from editbuild.models.weights import Weights
from editbuild.traces.markers import PRESETS
from editbuild.traces.sequences import Region
from editbuild.tune.dose import search_dose
from editbuild.tune.layer_doses import layer_doses, scaled
from editbuild.tune.scoring import Judge, Score, as_neurons, divergences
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
        assert result["verdict"] == "works"
        recovered.append(result["edit"]["recovered"])
    assert 0 < recovered[0] < recovered[1] < recovered[2]


def test_test_tasks_have_no_say_in_the_edit(gemma, built, tmp_path):
    records, test = episodes()[:20], read_manifest(built).split.test
    for record in records:
        if record["task_id"] in test:
            record["messages"][2]["reasoning_content"] = "Something else entirely."
    logs = helpers.write_jsonl(tmp_path / "log.jsonl", records)
    again = editbuild.build(
        write_recipe(tmp_path, gemma, logs, write__method="closed-loop", write__dose="auto"), tmp_path / "out"
    )
    assert again.manifest.served_name("edit") == read_manifest(built).served_name("edit")


def test_an_instruction_that_changes_nothing_writes_no_adapters(gemma, logs, tmp_path, cli):
    template = (
        (gemma / "chat_template.jinja")
        .read_text()
        .replace("(message.content | trim) + '<turn", "message.content[:40] + '<turn")
    )
    (tmp_path / "cut.jinja").write_text(template)
    for dose, cause in (("auto", "no dose beats no edit"), (1, "the edit is empty")):
        result = cli(
            "build", write_recipe(tmp_path, gemma, logs, chat_template="cut.jinja", write__dose=dose), "--out", "out"
        )
        assert (result.code, cause in result.err) == (1, True)
        assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("best", [0.02, 0.5, 1, 20])
def test_the_dose_search_finds_a_peak_at_any_scale(best):
    def judge(doses):
        return [Score(max(1 - (dose / best - 1) ** 2, -5), 0) for dose in doses]

    assert next(iter(search_dose(judge, lambda dose: dose, (2, 2**0.5)))) == pytest.approx(best, rel=0.25)


@torch.no_grad()
def test_layer_doses_silence_a_harmful_layer(built, gemma):
    statistics, runner = helpers.statistics_of(built), Runner(Weights(Checkpoint(gemma)))
    manifest = read_manifest(built)
    neurons = as_neurons(read_arm(built, manifest, "edit", read_base(built, manifest)[0]))
    harmful = scaled(neurons, {(last := max(neurons)): -1.0})
    doses = layer_doses(runner, statistics.dataset.part("fit"), Region.THOUGHT, harmful)
    before, after = Judge(runner, statistics.dataset.part("test"), Region.THOUGHT)([harmful, scaled(harmful, doses)])
    assert doses[last] == 0
    assert after.net > before.net + 0.05


def test_a_bfloat16_head_keeps_a_small_divergence(gemma):
    weights, seeded = Weights(Checkpoint(gemma), "bfloat16"), torch.Generator().manual_seed(0)
    states = torch.randn(200, 64, generator=seeded)
    moved, exact = states + 0.002 * torch.randn(200, 64, generator=seeded), Head(weights)
    expected = torch.nn.functional.kl_div(
        *(exact(s).double().log_softmax(-1) for s in (moved, states)), reduction="sum", log_target=True
    )
    assert divergences(Head(weights, torch.bfloat16), states, [moved]).sum() == pytest.approx(float(expected), rel=0.05)


def test_a_rehearsed_step_and_a_hooked_neuron_equal_edited_weights(gemma, monkeypatch):
    monkeypatch.setattr(attention, "RECOMPUTE_FROM", 10)
    vectors = (torch.randn(3, 64, generator=torch.Generator().manual_seed(0)) / 10).requires_grad_()
    runner, model, tokens = Runner(Weights(Checkpoint(gemma))), helpers.load_model(gemma), np.arange(200, 350)
    mlp = helpers.decoder(model).layers[1].mlp
    mlp.gate_proj.weight.data[7], mlp.up_proj.weight.data[7], mlp.down_proj.weight.data[:, 7] = vectors.detach()
    expected = helpers.decoder(model)(input_ids=helpers.as_ids(tokens)).last_hidden_state[0]
    stream = runner.open(grow_tree([tokens]))
    for index in runner.layers():
        if index == 1:
            runner.step(index, stream, rehearse=True)
        runner.step(index, stream, Neuron(7, *vectors) if index == 1 else None)
    got = runner.text.norm(stream.rows(np.arange(150)))
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    (got[:, 0].sum() + expected[:, 0].sum()).backward()
    torch.testing.assert_close(vectors.grad[0], mlp.gate_proj.weight.grad[7], atol=1e-3, rtol=1e-3)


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
    assert cli("probe", built).out.strip().splitlines()[-1].startswith("verdict: works")


@pytest.mark.parametrize(
    ("moves", "harm", "edit", "control", "expected"),
    [
        (True, None, [0.2, 0.4], [-0.1, 0.1], "works"),
        (True, None, [-0.1, 0.4], [-0.5, -0.3], "unproven"),
        (True, None, [0.2, 0.4], [0.1, 0.3], "unproven"),
        (True, None, None, None, "unproven"),
        (False, None, [0.2, 0.4], [-0.1, 0.1], "unproven"),
        (True, "flips", [0.2, 0.4], [-0.1, 0.1], "harms the syntax"),
    ],
)
def test_verdicts(moves, harm, edit, control, expected):
    assert verdict(moves, harm, {"interval": edit}, {"interval": control})[0] == expected


def test_try_generates_what_peft_does_and_applies_the_users_check(built, gemma, tmp_path, cli):
    from examples.random_models import gemma_style_tokenizer

    tokenizer, prompts = gemma_style_tokenizer(), ["Fix it.", "A rather longer prompt, to be padded against."]
    ids = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompts[0]}], add_generation_prompt=True, enable_thinking=True, return_tensors="pt"
    )
    model = helpers.with_adapter(base := helpers.load_model(gemma), built / "edit")
    expected = tokenizer.decode(
        model.generate(**ids, max_new_tokens=8, do_sample=False)[0, ids["input_ids"].shape[1] :]
    )
    result = editbuild.try_prompts(built, prompts, lambda answer: False, max_tokens=8)
    assert (result["edit"]["answers"][0], result["edit"]["pass_rate"]) == (expected, 0)
    for arm, own in (("plain", base), ("control", helpers.with_adapter(base, built / "control"))):
        written = own.generate(**ids, max_new_tokens=8, do_sample=False)[0, ids["input_ids"].shape[1] :]
        assert result[arm]["answers"][0] == tokenizer.decode(written)
    (tmp_path / "p.txt").write_text("\n".join(prompts))
    assert (
        json.loads(cli("try", built, "--prompts", "p.txt", "--check", "(?s).", "--max-tokens", 4, "--json").out)[
            "plain"
        ]["pass_rate"]
        == 1
    )


def test_repetition_and_unpaired_markers():
    assert is_repetitive([1, 2, 3] * 10)
    assert not is_repetitive(list(range(30)))
    cases = {
        '<|tool_call>a<|"|>b<|"|><tool_call|>': False,
        '<|tool_call>a<|"|>b<tool_call|>': True,
        "a<channel|>": True,
        "<|channel>thought\na": True,
    }
    assert {text: has_unpaired_markers(text, PRESETS[0], finished=True) for text in cases} == cases
    assert not has_unpaired_markers("<|channel>thought\na", PRESETS[0], finished=False)


def test_trace_text_stays_text_in_the_report(gemma, tmp_path):
    records = episodes()[:8]
    for record in records:
        record["messages"][2]["reasoning_content"] = "<script>alert(1)</script> is a thought"
    recipe = write_recipe(
        tmp_path, gemma, helpers.write_jsonl(tmp_path / "log.jsonl", records), instruction="<img src=x>"
    )
    build = editbuild.build(recipe, tmp_path / "out")
    result, page = editbuild.probe(build), (build.path / "evidence/report.html").read_text()
    assert not any(markup in page for markup in ("<script", "<img", "<|channel"))
    assert page.index(result["verdict"]) < page.index("<svg") < page.index("A held-out call")

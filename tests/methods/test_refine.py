"""Refinement's shortcuts against the plain path, and its promises on memory and resuming."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy.stats import spearmanr

import editbuild
from editbuild.capture import completions
from editbuild.capture.job import Job
from editbuild.capture.model import Loaded
from editbuild.edit import Neuron
from editbuild.methods.refine import descent, groups, start, tool_cost
from editbuild.methods.refine.descent import Plan
from editbuild.methods.refine.gate import fit_gate
from editbuild.methods.refine.groups import Group
from editbuild.methods.refine.learner import Learner
from editbuild.methods.refine.student import Student
from editbuild.methods.refine.whitening import Whitening
from editbuild.models import placement, spill, tree_attention
from editbuild.models.checkpoint import Checkpoint
from editbuild.models.head import Head
from editbuild.models.runner import Runner
from editbuild.models.weights import Weights
from editbuild.scoring.judge import backward_divergence
from editbuild.scoring.teacher import Teacher
from editbuild.storage.cache import Cache
from editbuild.traces.examples import Example, Region
from examples.episodes import episodes
from tests import helpers
from tests.models.test_families import checkpoint  # noqa: F401

ADAPTER = "edit/adapter_model.safetensors"
SMALL = {"write__method": "refine", "write__dose": "auto", "write__epochs": 4, "split__fit": 10}


def random_examples(count=3, answer=12):
    rng = np.random.default_rng(0)
    system, instruction, examples = rng.integers(107, 1000, 20), rng.integers(107, 1000, 9), []
    for number in range(count):
        rest = rng.integers(107, 1000, 5 + number + answer)
        plain, blank = np.r_[system, rest], np.zeros(len(system) + len(rest), np.uint8)
        regions = blank.copy()
        regions[-answer:] = Region.REPLY
        examples.append(Example(str(number), plain, np.r_[system, instruction, rest], regions, blank, blank))
    return examples


def loss_with_perfect_gates(model, examples, neurons):
    """Transformers' forward pass, with the old neurons gone everywhere and the new ones acting on ON tokens alone."""
    losses = []
    for example in examples:
        at, on = example.predicting(helpers.ON_REPLY), torch.tensor(example.regions == Region.REPLY)
        with torch.no_grad():
            wanted = model(helpers.as_ids(example.teacher), use_cache=False).logits[0, at + example.offset]
        hooks = []
        for layer, new in neurons.items():

            def drop(_, inputs, new=new):
                return inputs[0] * (torch.arange(inputs[0].shape[-1]) != new.index)

            def add(mlp, inputs, output, new=new, on=on):
                x = inputs[0]
                return output + (mlp.act_fn(x @ new.gate) * (x @ new.up) * on)[..., None] * new.down

            mlp = helpers.decoder(model).layers[layer].mlp
            hooks += [mlp.down_proj.register_forward_pre_hook(drop), mlp.register_forward_hook(add)]
        found = model(helpers.as_ids(example.plain), use_cache=False).logits[0, at].log_softmax(-1)
        for hook in hooks:
            hook.remove()
        losses.append((wanted.softmax(-1) * (wanted.log_softmax(-1) - found)).sum(-1))
    return torch.cat(losses).mean()


@pytest.mark.parametrize("memory_gb", [None, 1e-9], ids=["resident", "streamed and spilled"])
@pytest.mark.parametrize("layers", [(0, 2), (2, 3)], ids=["below shared keys", "above them"])
@pytest.mark.parametrize("large", [False, True], ids=["small", "as if large"])
def test_running_on_tokens_alone_gives_the_gradient_of_a_whole_pass(checkpoint, memory_gb, layers, large, monkeypatch):  # noqa: F811
    if large:
        helpers.as_if_large(monkeypatch)
    monkeypatch.setattr(tree_attention, "QUERY_BLOCK", 16)
    monkeypatch.setattr(tree_attention, "RECOMPUTE_FROM", 50)  # some blocks of each kind
    runner = Runner(Weights(Checkpoint(checkpoint), "float32", memory_gb))
    if memory_gb:
        runner.spill.rooms.clear()
    vectors = (torch.randn(2, 3, 128, generator=torch.Generator().manual_seed(0)) / 20).requires_grad_()
    neurons = {layer: Neuron(5 + layer, *own) for layer, own in zip(layers, vectors)}
    examples = random_examples()
    expected = loss_with_perfect_gates(helpers.load_model(checkpoint), examples, neurons)
    [expected_gradient] = torch.autograd.grad(expected, vectors, retain_graph=True)

    group = Group(examples, helpers.ON_REPLY)
    removed = {layer: neuron.map(torch.zeros_like) for layer, neuron in neurons.items()}
    group.prepare(runner, removed, Teacher(runner))
    loss = backward_divergence(Head(runner.weights), group.targets(0), group.run(runner, 0, neurons, {}))

    assert loss == pytest.approx(expected.item(), rel=1e-3)
    torch.testing.assert_close(vectors.grad, expected_gradient, atol=1e-3 * expected_gradient.abs().max(), rtol=0)


def test_every_on_token_is_in_one_batch_and_no_batch_is_too_large(monkeypatch):
    monkeypatch.setattr(groups, "MOST_BATCH_TOKENS", 16)
    monkeypatch.setattr(groups, "GROUP_TOKENS", 100)
    for answer in (2, 12, 50):
        examples = random_examples(11, answer)
        found = groups.group_tasks(examples, helpers.ON_REPLY)
        assert [id(example) for group in found for example in group.examples] == list(map(id, examples))
        sizes = [len(batch.scored) for group in found for batch in group.batches]
        assert (sum(sizes), max(sizes) <= 16) == (11 * (answer - 1), True)


@pytest.fixture(scope="module")
def refined(tmp_path_factory, gemma, logs):
    """The adapter of an undisturbed build, in small groups so that there are several."""
    folder = tmp_path_factory.mktemp("refined")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(groups, "GROUP_TOKENS", 1000)
        build = editbuild.build(helpers.write_recipe(folder, gemma, logs, **SMALL), folder / "out")
        yield (build.path / ADAPTER).read_bytes()


def test_streamed_spilled_and_recomputed_it_gives_the_same_bytes(gemma, logs, refined, tmp_path, monkeypatch):
    forgotten, forget = [], Group.forget_constants
    monkeypatch.setattr(Group, "forget_constants", lambda group: forgotten.append(forget(group)))
    monkeypatch.setattr(placement, "LEAST_SPARE_BYTES", 0)
    monkeypatch.setattr(spill, "MOST_DISK_BYTES", 0)
    recipe = helpers.write_recipe(tmp_path, gemma, logs, capture__memory_gb=1e-9, **SMALL)
    assert (editbuild.build(recipe, tmp_path / "out").path / ADAPTER).read_bytes() == refined
    assert len(forgotten) > 10


def counted(monkeypatch, owner, name, dies_at=None):
    calls, real = [], getattr(owner, name)

    def wrapper(*arguments, **options):
        calls.append(arguments)
        if len(calls) == dies_at:
            raise KeyboardInterrupt
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, wrapper)
    return calls


@pytest.mark.parametrize(("owner", "name", "dies_at"), [(start, "fit_gate", 3), (Student, "gradients", 4)])
def test_a_killed_run_resumes_to_the_same_bytes(gemma, logs, refined, tmp_path, monkeypatch, owner, name, dies_at):
    monkeypatch.setattr(descent, "SAVE_EVERY_SECONDS", 0)
    recipe = helpers.write_recipe(tmp_path, gemma, logs, **SMALL)
    with monkeypatch.context() as patch:
        undisturbed = counted(patch, owner, name)
        editbuild.build(recipe, tmp_path / "other/out")

    calls = counted(monkeypatch, owner, name, dies_at)
    with pytest.raises(KeyboardInterrupt):
        editbuild.build(recipe, tmp_path / "out")
    assert (editbuild.build(recipe, tmp_path / "out").path / ADAPTER).read_bytes() == refined
    assert len(calls) == len(undisturbed) + 1  # only the piece that was cut off ran twice


@pytest.fixture
def prompts(tmp_path):
    return helpers.write_jsonl(tmp_path / "prompts.jsonl", [{"messages": row["messages"][:2]} for row in episodes()])


def test_killed_while_writing_it_keeps_the_finished_completions(gemma, prompts, tmp_path, monkeypatch):
    monkeypatch.setattr(completions, "PROMPTS_PER_GROUP", 4)
    keys = SMALL | {"gate__region": "thought", "split__tune": 1, "split__test": 1, "capture__completion_tokens": 8}
    recipe = editbuild.Recipe.load(helpers.write_recipe(tmp_path, gemma, prompts, **keys))
    expected = Job(recipe, Cache(tmp_path / "other"), Loaded()).examples.cache_key
    calls = counted(monkeypatch, completions, "write", dies_at=2)
    with pytest.raises(KeyboardInterrupt):
        _ = Job(recipe, Cache(tmp_path / "cache"), Loaded()).examples
    found = Job(recipe, Cache(tmp_path / "cache"), Loaded()).examples.cache_key
    assert ([file.sha256 for file in found], len(calls)) == ([file.sha256 for file in expected], 4)


def test_the_states_kept_from_writing_are_those_of_a_teacher_pass(gemma, prompts, tmp_path, monkeypatch):
    recipe = helpers.write_recipe(tmp_path, gemma, prompts, gate__region="thought", capture__dtype="float32", **SMALL)
    job = Job(editbuild.Recipe.load(recipe), Cache(tmp_path / "cache"), Loaded())
    examples, runner = job.examples.dataset.part("fit"), job.model.runner
    positions = [example.predicting(helpers.ON_THOUGHT) for example in examples]
    expected = Teacher(runner).states(examples, positions)

    passes = counted(monkeypatch, runner, "finish")
    found = Teacher(runner, job.examples.teacher_states).states(examples, positions)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
    assert sum(len(streams[0][0].tree.paths) for (streams,) in passes) <= len(examples) / 2


def test_the_tool_cost_ranks_neurons_as_their_removal_does(gemma, built, monkeypatch):
    monkeypatch.setattr(tool_cost, "WINDOW_TOKENS", 10**6)
    monkeypatch.setattr(tool_cost, "WINDOWS", 100)
    examples, runner = helpers.statistics_of(built).dataset.part("fit")[:8], Runner(Weights(Checkpoint(gemma)))
    with torch.no_grad():
        costs = tool_cost.tool_costs(runner, [Group(examples, helpers.ON_THOUGHT)], 1, 0)[2]
        model, example = helpers.load_model(gemma), examples[0]
        columns = helpers.decoder(model).layers[2].mlp.down_proj.weight

        def on_tool_tokens():
            return model(helpers.as_ids(example.plain)).logits[0, example.regions == Region.CALL].double()

        plain, measured, tried = on_tool_tokens(), [], costs.argsort()[:: len(costs) // 16]
        for neuron in tried:
            column = columns[:, neuron].clone()
            columns[:, neuron] = 0
            measured.append((plain.softmax(-1) * (plain.log_softmax(-1) - on_tool_tokens().log_softmax(-1))).sum())
            columns[:, neuron] = column
    assert spearmanr(costs[tried], measured).statistic > 0.5


def test_steps_follow_from_the_data_unless_epochs_limit_them():
    assert [Plan.of(batches, None).round_steps for batches in (2, 30, 5000)] == [12, 30, 64]
    assert [Plan.of(batches, 3).most_steps for batches in (2, 30, 5000)] == [6, 90, 15000]
    for plan in (Plan.of(30, None), Plan.of(5, 3)):
        assert all(0 < plan.pace(step) <= 1 for step in range(plan.most_steps))


@pytest.mark.parametrize(
    ("scores", "goes_on"),
    [
        ([5.88, 0.108, 0.084], True),  # 15 intents, with 88% right where the prompt got 93%
        ([5.88, 0.124, 0.078, 0.063, 0.059], False),
        ([0.175, 0.032, 0.028], False),  # a style that was carried
    ],
)
def test_measured_descents_go_on_only_while_that_helped_the_task(scores, goes_on):
    assert descent._Record(scores=scores).has_settled != goes_on


def test_descent_stops_and_goes_back_when_the_tuning_tasks_get_worse(gemma, logs, tmp_path, monkeypatch):
    scores, seen = iter([1.0, 0.5, 0.7]), []

    def remaining(student, _):
        seen.append(next(iter(student.edit().values())).up)
        return next(scores)

    monkeypatch.setattr(Student, "remaining", remaining)
    monkeypatch.setattr(descent, "FEWEST_STEPS", 1)
    recipe = helpers.write_recipe(tmp_path, gemma, logs, write__method="refine", split__fit=4)
    tuning = editbuild.build(recipe, tmp_path / "out").path / "inputs/tuning.safetensors"
    stored = load_file(tuning)
    assert len(seen) == 3
    assert torch.equal(stored[min(stored)][1], seen[1])


@pytest.mark.parametrize("spoilt", ["loss", "gradient"])
def test_descent_says_so_when_no_step_can_be_taken(gemma, logs, tmp_path, monkeypatch, spoilt):
    def gradients(student, *_, **__):
        values = [learner.values.detach() for learner in student.learners.values()]
        return (torch.inf, values) if spoilt == "loss" else (1.0, [own * torch.nan for own in values])

    monkeypatch.setattr(Student, "gradients", gradients)
    recipe = helpers.write_recipe(tmp_path, gemma, logs, **SMALL)
    with pytest.raises(editbuild.CheckFailed, match="not finite"):
        editbuild.build(recipe, tmp_path / "out")


def test_the_gate_stays_shut_on_off_tokens_however_it_is_pushed():
    noise = torch.Generator().manual_seed(0)
    side = torch.eye(48)[0] * 4
    on, off = torch.randn(200, 48, generator=noise) + side, torch.randn(300, 48, generator=noise) - side
    whitening = Whitening.of(torch.cat([on, off]))
    gate = fit_gate(on, off, whitening)
    found = start.Start(0, torch.eye(48)[1], gate, 1.0, whitening, on, torch.ones(200), off.bfloat16())
    learner = Learner(found, 1.0, None, noise)
    push = torch.stack([torch.randn(48, generator=noise) / 10, torch.zeros(48), torch.zeros(48)])
    for _ in range(30):
        learner.move(push)

    unguarded = gate + whitening.row(30 * push[0])
    assert (off @ gate > 0).sum() <= 1 < (off @ unguarded > 0).sum() / 10
    assert (off @ learner.neuron().gate > 0).sum() <= 1
    assert (on @ (learner.neuron().gate - gate)).std() > 0.3  # and yet it moved


def test_a_default_build_ends_with_what_it_carries_and_runs_no_needless_stage(gemma, logs, tmp_path, cli):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(f'model = "{gemma}"\ninstruction = "{helpers.INSTRUCTION}"\ntraces = ["{logs}"]\nsplit.fit = 6\n')
    first, cached = cli("build", recipe), cli("build", recipe)

    assert first.out.splitlines()[-1].startswith("carries ") and " tuning answers" in first.out.splitlines()[-1]
    assert (cached.out, "round 1" in first.err, "round 1" in cached.err) == (first.out, True, False)
    stages = {entry["stage"] for entry in editbuild.list_cache()["entries"]}
    assert stages == {"examples", "refine", "tuning score"}


def gate_strengths(model, build, examples):
    """By region, the new neurons' mean activation in transformers' forward pass."""
    edited, found, regions = helpers.with_adapter(model, build.path / "edit"), [], []
    for layer in build.manifest.layers:
        down = helpers.decoder(edited).layers[layer.layer].mlp.down_proj
        down.register_forward_pre_hook(lambda _, x, n=layer.neuron: found[-1].append(x[0][0, :, n].abs()))
    for example in examples:
        found.append([])
        with torch.no_grad():
            edited(helpers.as_ids(example.plain), use_cache=False)
        regions.append(example.regions)
    strengths, regions = torch.cat([torch.stack(layers) for layers in found], dim=1), np.concatenate(regions)
    return {region: strengths[:, regions == region].mean(1) for region in Region if (regions == region).any()}


@pytest.mark.parametrize("region", ["call", ["thought", "call"]])
def test_an_edit_fires_in_the_regions_that_are_named(region, gemma, logs, tmp_path):
    recipe = helpers.write_recipe(tmp_path, gemma, logs, **SMALL | {"gate__region": region, "write__dose": 1.0})
    build = editbuild.build(recipe, tmp_path / "out")
    assert editbuild.verify(build, sha=True, rebuild=True).ok
    strengths = gate_strengths(helpers.load_model(gemma), build, helpers.statistics_of(build).dataset.part("test"))
    assert (strengths[Region.CALL] / strengths[Region.PROMPT]).median() > 5
    assert ((strengths[Region.CALL] / strengths[Region.THOUGHT]).median() > 5) == (region == "call")
    assert editbuild.probe(build)["syntax"]["harm"] is None


@pytest.mark.parametrize("shows_the_place", [True, False])
def test_a_gate_shuts_on_replies_only_where_the_layer_shows_the_place(shows_the_place):
    noise = torch.Generator().manual_seed(0)

    def tokens(count, prose, in_thought):
        inputs = torch.randn(count, 32, generator=noise)
        inputs[:, :3] += torch.tensor([6.0, 6 * prose, 6 * in_thought * shows_the_place])
        return inputs

    fit = start._Evidence()
    fit.on, fit.off, fit.contrasts = [tokens(400, 1, 1)], [tokens(800, -1, -1)], [tokens(300, 1, -1)]
    gate = start._gate_against_replies(fit, tokens(100, 1, 1), Whitening.of(torch.cat(fit.on + fit.off)))
    assert (gate is not None) == shows_the_place
    if shows_the_place:
        assert (tokens(100, 1, -1) @ gate).max() < 0 < (tokens(100, 1, 1) @ gate).min()

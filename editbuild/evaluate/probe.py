"""Does the edit carry the instruction? Measured on tasks that no fit or tuning step saw."""

from collections import defaultdict
from pathlib import Path
from statistics import median_low

from editbuild.builds.evidence import held_out
from editbuild.builds.manifest import read_manifest
from editbuild.evaluate import figures
from editbuild.evaluate.arms import Model, Tokenizer, load_arms
from editbuild.evaluate.excerpts import gate_sample, worst_answers
from editbuild.evaluate.measure import PASSES, measure
from editbuild.evaluate.positions import Positions, labelled_columns
from editbuild.evaluate.settings import Settings
from editbuild.evaluate.verdict import judge_probe
from editbuild.models.head import Head
from editbuild.models.runner import Runner
from editbuild.progress import progress
from editbuild.recipe.settings import Precision
from editbuild.report.recording import record
from editbuild.results.probe import ArmDecisions, ProbeEvidence, ProbeFigures, ProbeResult, SampleToken
from editbuild.scoring.answers import Answer, count_decisions
from editbuild.scoring.judge import batches
from editbuild.traces.examples import by_task

PROMPT_POSITIONS = 64


def probe(
    build: str | Path, model: Model = None, tokenizer: Tokenizer = None, dtype: Precision = "float32"
) -> ProbeResult:
    """Score the written edit and control on the test tasks, and add the result to the build's report."""
    build = Path(build)
    manifest = read_manifest(build)
    dataset = held_out(build, manifest)
    examples, on, settings = dataset.part("test"), dataset.info.on, Settings(dataset.variants_of("test"))
    neurons = {layer.layer: layer.neuron for layer in manifest.layers}
    task_numbers = {task: number for number, task in enumerate(by_task(examples))}
    groups = batches(examples, prompt_positions=PROMPT_POSITIONS)
    work = len(PASSES) * sum(len(batch.plain) for batch in groups) + settings.tokens

    parts = []
    sample: list[SampleToken] = []
    answers: dict[str, list[Answer]] = defaultdict(list)
    with load_arms(build, manifest, model, tokenizer, dtype) as arms, progress("probe", work) as tick:
        runner, head = Runner(arms.weights, build / "inputs"), Head(arms.weights)
        for batch in groups:
            measured = measure(arms, runner, head, batch, neurons, tick)
            parts.append(labelled_columns(batch, measured, task_numbers))
            sample = sample or gate_sample(batch, measured.gates, on, arms.tokenizer)
            for arm, own in measured.answers.items():
                answers[arm] += own
            settings.remember(batch, measured.states["prompted"], measured.states["plain"])
        elsewhere = settings.score(arms, runner, head, answers["edit"], on, tick)

    table = Positions(parts, on)
    protocol = figures.protocol_chances(table)
    layers = [figures.layer_gate(table, layer) for layer in neurons]
    found = ProbeFigures(
        decisions=ArmDecisions(
            plain=count_decisions(answers["plain"], on),
            edit=count_decisions(answers["edit"], on),
            control=count_decisions(answers["control"], on),
        ),
        settings=elsewhere,
        syntax=figures.check_syntax(table, protocol),
        tokens_saved=median_low(example.offset for example in examples),
        instruction=figures.instruction_effect(table),
        dtype=str(arms.weights.dtype).removeprefix("torch."),
        tasks=len(task_numbers),
        on_positions=int(table.on.sum()),
        edit=figures.arm_figures(table, "edit"),
        control=figures.arm_figures(table, "control"),
        protocol=protocol,
        gate=figures.median_gate(layers),
        layers=layers,
    )
    result = ProbeResult(**judge_probe(found), **found)
    worst = worst_answers(answers["edit"], answers["plain"], arms.tokenizer)
    record(build, manifest, "probe", ProbeEvidence(**result, sample=sample, answers=worst))
    return result

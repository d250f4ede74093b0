"""One sweep up the layers: each neuron is fitted on the stream as edited below it, against the error still left."""

from dataclasses import dataclass

import numpy as np
import torch

from editbuild.capture.sampling import Sample, sample_tokens
from editbuild.capture.statistics import Statistics
from editbuild.capture.units import rms, sampled_nodes
from editbuild.edit import Edit, Figures
from editbuild.methods.closed_loop.regression import Evidence, fit_neuron
from editbuild.models.runner import Runner, Stream, View
from editbuild.models.tree import grow_tree
from editbuild.models.units import Unit, plan_units
from editbuild.progress import progress
from editbuild.traces.examples import Example, On

ON_TOKENS, OFF_TOKENS = 8192, 12288
OPENING_WEIGHT = 8


@dataclass(frozen=True)
class _Pair:
    """Some tasks with and without the instruction."""

    edited: Stream
    teacher: Stream
    nodes: np.ndarray  # of the sampled tokens
    twins: np.ndarray  # of the sampled ON tokens, in the teacher


def _open(runner: Runner, unit: Unit, sample: Sample, on: On) -> _Pair:
    plain = grow_tree([example.plain for example in unit.examples])
    teacher = grow_tree([example.teacher_through(on) for example in unit.examples])
    twins = sampled_nodes(sample.only(on.covers(sample.regions)), unit, teacher.paths, teacher=True)
    return _Pair(runner.open(plain), runner.open(teacher), sampled_nodes(sample, unit, plain.paths), twins)


def _importance(examples: list[Example], on_sample: Sample) -> torch.Tensor:
    """[ON tokens] An instruction acts most on the first tokens of a region; later ones mostly follow from those."""
    depths = []
    for number, position, region in zip(on_sample.examples, on_sample.positions, on_sample.regions):
        last_outside = np.flatnonzero(examples[number].regions[:position] != region).max(initial=-1)
        depths.append(position - last_outside)
    weights = 1 + OPENING_WEIGHT / torch.tensor(depths, dtype=torch.float32)
    return weights / weights.mean()


def _rehearse(runner: Runner, index: int, pair: _Pair) -> list[torch.Tensor]:
    """MLP input, rms of the MLP's output and layer output at the sampled tokens, then the teacher's output."""
    entries, seen = [], []

    def watch(view: View) -> None:
        found, rows = view.select(pair.nodes)
        entries.append(found)
        seen.append((view.mlp_input[rows].float(), rms(view.mlp_output[rows]), view.output[rows]))

    runner.step(index, pair.edited, watch=watch, rehearse=True)
    order = np.argsort(np.concatenate(entries))
    parts = [torch.cat(part)[order] for part in zip(*seen)]
    return [*parts, pair.teacher.rows(pair.twins).to(parts[0].device)]


def _evidence(
    runner: Runner, index: int, pairs: list[_Pair], sample: Sample, region: On, importance: torch.Tensor
) -> Evidence:
    """Run a layer without moving the edited stream on, and see what error it leaves."""
    rehearsals = [_rehearse(runner, index, pair) for pair in pairs]
    inputs, mlp_rms, outputs, taught = map(torch.cat, zip(*rehearsals))
    on = torch.from_numpy(region.covers(sample.regions)).to(inputs.device)
    variance = (taught / rms(taught)[:, None]).var(0)  # or a few huge channels would decide every fit
    return Evidence(
        inputs=inputs,
        mlp_rms=mlp_rms,
        on=on,
        tasks=sample.tasks,
        error=taught - outputs[on],
        importance=importance.to(inputs.device),
        channel_weights=1 / (variance / variance.mean() + 0.1),
    )


@torch.no_grad()
def sweep(
    runner: Runner, statistics: Statistics, target: float, eta_max: float, seed: int
) -> tuple[Edit[torch.Tensor], dict[int, Figures]]:
    """Fit every layer's neuron, from the lowest up."""
    fit, region, layers = statistics.dataset.part("fit"), statistics.dataset.info.on, statistics.layers
    sample = sample_tokens(fit, region, ON_TOKENS, OFF_TOKENS, seed)
    pairs = [_open(runner, unit, sample, region) for unit in plan_units(fit)]
    importance = _importance(fit, sample.only(region.covers(sample.regions)))

    neurons, figures = {}, {}
    with progress("closed loop", max(layers) + 1) as tick:
        for index in runner.layers(max(layers) + 1):
            for pair in pairs:
                runner.step(index, pair.teacher)
            installed = None
            if index in layers:
                evidence = _evidence(runner, index, pairs, sample, region, importance)
                new, figures[index] = fit_neuron(evidence, layers[index], runner.nonlinearity(index), target, eta_max)
                del evidence  # gigabytes, at a large model's width
                neurons[index] = new
                installed = new if new.down.any() else None
            for pair in pairs:
                runner.step(index, pair.edited, installed)
            tick(1)
    return Edit(neurons), figures

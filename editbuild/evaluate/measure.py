"""Running each arm over a batch of calls, and what is measured at each position."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from editbuild.evaluate.arms import Arms
from editbuild.models.head import Head, divergence
from editbuild.models.runner import Runner, View
from editbuild.scoring.answers import Answer, answers_in, stored_next
from editbuild.scoring.decisions import Choices, read_choices
from editbuild.scoring.judge import Batch, Tick

PASSES = ("plain", "floor", "edit", "control", "prompted")
"""`floor` is the plain model after one step of rounding in the embeddings."""
Columns = dict[str, np.ndarray]


@dataclass(frozen=True)
class Measured:
    """One batch."""

    columns: Columns  # each [scored positions]; see `_figures`
    gates: Columns  # `gate.<layer>` and `activation.<layer>` of the edit's neurons, each [plain nodes]
    answers: dict[str, list[Answer]]  # by arm, in the same order
    states: dict[str, torch.Tensor]  # by pass, [scored positions, hidden]


@torch.no_grad()
def measure(arms: Arms, runner: Runner, head: Head, batch: Batch, neurons: dict[int, int], tick: Tick) -> Measured:
    """Run every pass. `neurons` is the index of the edit's neuron, by layer."""
    gates: Columns = defaultdict(lambda: np.zeros(len(batch.plain), np.float32))
    states = {}
    for name in PASSES:
        states[name] = _final_states(arms, runner, batch, name, neurons, gates)
        tick(len(batch.plain))

    stored = stored_next(batch)
    pieces: dict[str, list[np.ndarray]] = defaultdict(list)
    choices: dict[str, list[Choices]] = defaultdict(list)
    for span in head.spans(len(stored)):
        chances = {name: head(states[name][span]) for name in PASSES}
        for key, values in _figures(chances, stored[span]).items():
            pieces[key].append(values.cpu().double().numpy())
        for arm in ("plain", "edit", "control"):
            choices[arm].append(read_choices(chances["prompted"], chances["plain"], chances[arm], stored[span]))

    columns = {key: np.concatenate(parts) for key, parts in pieces.items()}
    answers = {arm: answers_in(batch, Choices.joined(parts)) for arm, parts in choices.items()}
    return Measured(columns, dict(gates), answers, states)


def _final_states(
    arms: Arms, runner: Runner, batch: Batch, name: str, neurons: dict[int, int], gates: Columns
) -> torch.Tensor:
    """[scored positions, hidden] of one pass. The edit's pass also fills `gates`."""

    def watch(layer: int, view: View) -> None:
        nodes = slice(view.start, view.start + len(view.gate))
        gates[f"gate.{layer}"][nodes] = view.gate[:, neurons[layer]].float().cpu()
        gates[f"activation.{layer}"][nodes] = view.activation[:, neurons[layer]].float().cpu()

    stream = runner.open(batch.teacher if name == "prompted" else batch.plain)
    if name == "floor":
        runner.transform(stream, partial(_rounded, arms.weights.dtype, torch.Generator().manual_seed(0)))
    with arms.using(name):
        for layer in runner.layers():
            watched = name == "edit" and layer in neurons
            runner.step(layer, stream, watch=partial(watch, layer) if watched else None)
    return stream.rows(batch.twins if name == "prompted" else batch.nodes)


def _rounded(dtype: torch.dtype, noise: torch.Generator, states: torch.Tensor, _: slice) -> torch.Tensor:
    """The smallest change that the dtype can hold, which the rounding of each layer then amplifies."""
    signs = (torch.rand(states.shape, generator=noise) - 0.5).sign().to(states)
    return states * (1 + torch.finfo(dtype).eps * signs / 2)


def _figures(chances: dict[str, torch.Tensor], stored: torch.Tensor) -> dict[str, torch.Tensor]:
    """Each [positions], from every pass's log-probabilities [positions, vocabulary] and the tokens stored next."""
    plain, prompted = chances["plain"], chances["prompted"]
    confidence, top = plain.max(-1)
    wanted = _centred_shift(prompted, plain)
    figures = {
        "confidence": confidence.exp(),
        "prompted.shift": wanted.square().sum(-1),
        "prompted.flip": prompted.argmax(-1) != top,
        "plain.to_teacher": divergence(prompted, plain),
        "floor.kl": divergence(plain, chances["floor"]).abs(),
    }
    for name, own in chances.items():
        figures[f"{name}.next"] = own.gather(1, stored[:, None].to(own.device))[:, 0]
    for name in ("edit", "control"):
        own = chances[name]
        shift = _centred_shift(own, plain)
        figures[f"{name}.flip"] = own.argmax(-1) != top
        figures[f"{name}.to_teacher"] = divergence(prompted, own)
        figures[f"{name}.kl"] = divergence(plain, own).abs()
        figures[f"{name}.along"] = (shift * wanted).sum(-1)
        figures[f"{name}.shift"] = shift.square().sum(-1)
    return figures


def _centred_shift(moved: torch.Tensor, plain: torch.Tensor) -> torch.Tensor:
    shift = (moved - plain).nan_to_num_(0, 0, 0)
    return shift.sub_(shift.mean(-1, keepdim=True))

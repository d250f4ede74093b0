"""Scored positions of some calls, and how far an edit leaves them from where they should be."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from editbuild.edit import Edit, Neuron
from editbuild.models.head import Head, divergence
from editbuild.models.runner import Runner
from editbuild.models.spill import Spillable
from editbuild.models.tree import grow_tree
from editbuild.models.units import plan_units
from editbuild.progress import Tick
from editbuild.traces.examples import Example, On, Region

Neurons = Mapping[int, Neuron]


def as_tensors(edit: Mapping[int, Neuron[np.ndarray]]) -> Edit[torch.Tensor]:
    """The edit as the runner takes it."""
    return Edit(edit).map(lambda vector: torch.tensor(vector, dtype=torch.float32))


def as_arrays(edit: Mapping[int, Neuron[torch.Tensor]]) -> Edit[np.ndarray]:
    """The edit as it is stored."""
    return Edit(edit).map(lambda vector: vector.detach().cpu().numpy())


class Batch:
    """Some calls as two trees. Every completion position is scored, and an even sample of each prompt."""

    def __init__(self, examples: list[Example], prompt_positions: int = 0) -> None:
        self.examples = examples
        self.plain, self.teacher = grow_tree([s.plain for s in examples]), grow_tree([s.teacher for s in examples])
        scored = []
        for example in examples:
            chosen = (example.regions > Region.EARLIER) | (example.starts > 0)
            prompt = np.flatnonzero(example.regions == Region.PROMPT)
            chosen[prompt[np.linspace(0, len(prompt) - 1, min(prompt_positions, len(prompt))).astype(int)]] = True
            scored.append(np.flatnonzero(chosen))
        self.owners = np.repeat(np.arange(len(examples)), [len(at) for at in scored])
        self.positions = np.concatenate(scored)
        self.regions = np.concatenate([s.regions[at] for s, at in zip(examples, scored)])
        self.nodes = np.concatenate([path[at] for path, at in zip(self.plain.paths, scored)])
        # Twins exist from the end of the first prompt on; earlier entries are placeholders.
        self.twins = np.concatenate(
            [path[np.maximum(at + s.offset, 0)] for path, at, s in zip(self.teacher.paths, scored, examples)]
        )


def batches(examples: list[Example], tokens: int | None = None, prompt_positions: int = 0) -> list[Batch]:
    """Whole tasks, up to so many tokens a batch."""
    return [Batch(unit.examples, prompt_positions) for unit in plan_units(examples, tokens)]


def final_states(
    runner: Runner, batch: Batch, arms: list[Neurons], teacher: bool = False, tick: Tick | None = None
) -> list[torch.Tensor]:
    """The last layer's output at the scored positions, for each arm and then for the teacher if asked."""
    streams = [(runner.open(batch.plain), arm) for arm in arms]
    taught = [(runner.open(batch.teacher), dict[int, Neuron]())] if teacher else []
    runner.finish(streams + taught, tick)
    return [stream.rows(batch.nodes) for stream, _ in streams] + [stream.rows(batch.twins) for stream, _ in taught]


@dataclass(frozen=True)
class Score:
    """Both are shares of the KL between teacher and plain model on ON positions."""

    recovered: float
    leaked: float
    """KL from the plain model on the completions' other positions."""

    @classmethod
    def of(cls, gap: float, left: float, leaked: float) -> "Score":
        """From sums of KL: the plain model's and the edit's from the teacher, and the edit's leak."""
        gap = max(gap, 1e-12)
        return cls(float(1 - left / gap), float(leaked / gap))

    @property
    def net(self) -> float:
        """What a dose search maximises."""
        return float(np.nan_to_num(self.recovered - self.leaked, nan=-np.inf))


class Goal:
    """Where a batch should end up: at the teacher on ON positions, at the plain model elsewhere."""

    @torch.no_grad()
    def __init__(self, runner: Runner, batch: Batch, on: On, tick: Tick | None = None) -> None:
        self.batch, self.on = batch, on.covers(batch.regions)
        plain, taught = final_states(runner, batch, [{}], teacher=True, tick=tick)
        self.states = Spillable(
            runner.spill, torch.where(torch.from_numpy(self.on).to(plain.device)[:, None], taught, plain)
        )
        self._plain_on = Spillable(runner.spill, plain[self.on])

    @torch.no_grad()
    def gap(self, head: Head) -> float:
        """KL(teacher || plain), summed over ON positions."""
        return float(divergences(head, self.states.get()[self.on], [self._plain_on.get()]).sum())


def divergences(head: Head, reference: torch.Tensor, others: list[torch.Tensor]) -> np.ndarray:
    """[others, positions] KL from the reference, given final states."""
    result = np.zeros((len(others), len(reference)))
    for span in head.spans(len(reference)):
        each = head.beside(reference[span], (states[span] for states in others))
        wanted = next(each)
        for row, found in zip(result, each):
            row[span] = divergence(wanted, found).cpu().numpy()
    return result


def backward_divergence(head: Head, reference: torch.Tensor, states: torch.Tensor) -> float:
    """Backpropagate the mean KL from the reference through `states`, both [positions, hidden], and return it."""
    ends, total = states.detach().requires_grad_(), 0.0
    for span in head.spans(len(ends)):  # the logits of a few positions at a time
        logits = head.logits(ends[span])
        with torch.no_grad():
            wanted, found = head(reference[span]), logits.log_softmax(-1)
            chances = wanted.exp()
            total += float(wanted.sub_(found).mul_(chances).nansum())
        logits.backward(found.exp_().sub_(chances))
    assert ends.grad is not None
    states.backward(ends.grad / len(ends))
    return total / len(ends)


class Judge:
    """Scores edits on a fixed set of calls."""

    def __init__(self, runner: Runner, examples: list[Example], on: On) -> None:
        self.runner, self.head = runner, Head(runner.weights, runner.weights.dtype)
        self.goals = [Goal(runner, batch, on) for batch in batches(examples)]
        self.gap = sum(goal.gap(self.head) for goal in self.goals)

    @torch.no_grad()
    def __call__(self, arms: list[Neurons]) -> list[Score]:
        left = np.zeros((len(arms), 2))
        for goal in self.goals:
            each = divergences(self.head, goal.states.get(), final_states(self.runner, goal.batch, arms))
            left += np.column_stack([each[:, goal.on].sum(1), each[:, ~goal.on].sum(1)])
        return [Score.of(self.gap, on, off) for on, off in left]

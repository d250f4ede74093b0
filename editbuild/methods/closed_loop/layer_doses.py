"""A dose for each band of layers. The sweep fits states, but not every state matters equally to the next token."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from editbuild.edit import Edit
from editbuild.models.head import Head, divergence
from editbuild.models.runner import Runner, Stream
from editbuild.progress import progress
from editbuild.scoring.judge import Goal, Neurons, Tick, batches, divergences, final_states
from editbuild.traces.examples import Example, On, by_task

BANDS = 8
ON_TOKENS, LEAST_TASKS = 2048, 3
LIKELY_TOKENS = 256
DAMPING = 0.02
HIGHEST = 2.0


class _Quadratic(NamedTuple):
    """The KL as a function of the bands' doses, if logits were linear in them."""

    value: float
    downhill: np.ndarray  # [bands]
    curvature: np.ndarray  # [bands, bands]


def scaled(neurons: Neurons, doses: dict[int, float]) -> Edit[torch.Tensor]:
    """The edit with the columns of some layers multiplied by their doses."""
    return Edit({index: replace(new, down=new.down * doses.get(index, 1.0)) for index, new in neurons.items()})


def _enough(examples: list[Example], on: On) -> list[Example]:
    """The examples of as few whole tasks as give a steady estimate."""
    chosen: list[Example] = []
    on_tokens = 0
    for count, own in enumerate(by_task(examples).values(), 1):
        chosen += own
        on_tokens += sum(int(on.covers(example.regions).sum()) for example in own)
        if count >= LEAST_TASKS and on_tokens >= ON_TOKENS:
            break
    return chosen


def _ablations(runner: Runner, goal: Goal, neurons: Neurons, bands: list[list[int]], tick: Tick) -> list[torch.Tensor]:
    """Final states [positions, hidden] with the whole edit, then with each band silent."""
    whole = runner.open(goal.batch.plain)
    arms: list[tuple[Stream, Neurons]] = [(whole, neurons)]
    for index in runner.layers():
        for band in bands:
            if band[0] == index:  # the layers below a band are shared with the whole edit
                arms.append((whole.fork(), scaled(neurons, dict.fromkeys(band, 0.0))))
        for stream, arm in arms:
            runner.step(index, stream, arm.get(index))
        tick(1)
    return [stream.rows(goal.batch.nodes) for stream, _ in arms]


def _linearise(head: Head, wanted: torch.Tensor, whole: torch.Tensor, silent: list[torch.Tensor]) -> _Quadratic:
    """All arguments are final states [positions, hidden]. Only each position's likeliest tokens are counted."""
    loss, products = 0.0, np.zeros((len(silent) + 1, len(silent)))
    for span in head.spans(len(whole)):
        log_probabilities = head.beside(wanted[span], (states[span] for states in (whole, *silent)))
        goal, now = next(log_probabilities), next(log_probabilities)
        loss += float(divergence(goal, now).sum())

        top, tokens = now.topk(min(LIKELY_TOKENS, now.shape[1]))
        chances = top.exp()
        lacking = goal.gather(1, tokens).exp() - chances
        # [bands, positions, tokens] what each band adds to a token's log-probability
        effects = torch.stack([top - without.gather(1, tokens) for without in log_probabilities]).nan_to_num_(0, 0, 0)
        effects -= (effects * chances).sum(-1, keepdim=True) / chances.sum(-1, keepdim=True)
        products += (torch.cat([effects * chances, lacking[None]]).flatten(1) @ effects.flatten(1).T).cpu().numpy()
    return _Quadratic(loss, downhill=products[-1], curvature=products[:-1])


def _writing(neurons: Neurons) -> Edit[torch.Tensor]:
    """The neurons that will be installed: a layer that writes nothing keeps its old one."""
    return Edit({index: new for index, new in neurons.items() if new.down.any()})


@torch.no_grad()
def layer_doses(runner: Runner, examples: list[Example], on: On, neurons: Neurons) -> dict[int, float]:
    """One Gauss-Newton step on the KL to the goal, from forward passes alone. It is kept only if the KL falls."""
    unchanged, neurons = dict.fromkeys(neurons, 1.0), _writing(neurons)
    if not neurons:
        return unchanged
    bands = [band.tolist() for band in np.array_split(sorted(neurons), min(BANDS, len(neurons)))]
    head, parts = Head(runner.weights, runner.weights.dtype), []
    goals = [Goal(runner, batch, on) for batch in batches(_enough(examples, on))]
    with progress("layer doses", len(goals) * runner.depth) as tick:
        for goal in goals:
            whole, *silent = _ablations(runner, goal, neurons, bands, tick)
            parts.append(_linearise(head, goal.states.get(), whole, silent))

    before, downhill, curvature = (np.sum(terms, axis=0) for terms in zip(*parts))
    step = np.linalg.solve(curvature + np.diag(DAMPING * curvature.diagonal() + 1e-12), downhill)
    doses = dict(unchanged)
    for band, dose in zip(bands, np.clip(1 + step, 0, HIGHEST)):
        doses.update(dict.fromkeys(band, float(dose)))

    after, dosed = 0.0, _writing(scaled(neurons, doses))
    for goal in goals:
        after += divergences(head, goal.states.get(), final_states(runner, goal.batch, [dosed])).sum()
    return doses if after < before else unchanged

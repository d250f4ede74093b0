"""The held-out places at which a server is asked, and the local model's answers there."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from editbuild.builds.folder import ARMS
from editbuild.evaluate.arms import Arms
from editbuild.models.head import Head
from editbuild.models.runner import Runner
from editbuild.models.tree import grow_tree
from editbuild.models.units import plan_units
from editbuild.traces.examples import Example, On, Region, Start


@dataclass(frozen=True)
class Point:
    """A place at which the model chooses its next token."""

    kind: str
    task: str
    tokens: tuple[int, ...]


def decision_points(examples: list[Example], on: On, longest: int, most: int) -> list[Point]:
    """Up to `most` of each kind, evenly spread over the calls, that fit a context of `longest` tokens."""
    places: dict[str, list[tuple[Example, int]]] = {}
    for example in examples:
        inside = example.starts == 0
        kinds = {
            "start of turn": example.starts == Start.TURN,
            "start of step": example.starts == Start.STEP,
            f"inside {on}": inside & on.covers(example.regions),
            "inside tool call": inside & (example.regions == Region.CALL) & (Region.CALL not in on),
        }
        for kind, mask in kinds.items():
            for at in np.flatnonzero(mask[: longest - 1]).tolist():
                places.setdefault(kind, []).append((example, at))

    points: dict[tuple[int, ...], Point] = {}
    for kind, own in places.items():
        for index in np.linspace(0, len(own) - 1, min(most, len(own))).astype(int):
            example, at = own[index]
            tokens = tuple(example.plain[: at + 1].tolist())
            points.setdefault(tokens, Point(kind, example.task, tokens))
    return list(points.values())


@torch.no_grad()
def local_answers(
    arms: Arms, runner: Runner, examples: list[Example], points: list[Point]
) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
    """Each point's index, and by adapter its log-probabilities [vocabulary]. `zero` is the plain model."""
    head = Head(arms.weights)
    for unit in plan_units(examples):
        tasks = {example.task for example in unit.examples}
        indices = [index for index, point in enumerate(points) if point.task in tasks]
        if not indices:
            continue
        tree = grow_tree([np.array(points[index].tokens) for index in indices])
        chances = {}
        for arm in ARMS:
            stream = runner.open(tree)
            with arms.using(arm):
                runner.finish([(stream, {})])
            chances[arm] = head(stream.rows(np.array([path[-1] for path in tree.paths]))).cpu().numpy()
        for row, index in enumerate(indices):
            yield index, {arm: chances[arm][row] for arm in ARMS}

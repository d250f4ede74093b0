"""Choosing the dose on the tuning tasks, and the file that records the choice."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field, RootModel

from editbuild.capture.examples import Examples
from editbuild.capture.model import Model
from editbuild.errors import CheckFailed
from editbuild.methods.protocol import Solver
from editbuild.recipe.settings import Table, validated
from editbuild.storage.files import json_bytes, write_bytes
from editbuild.storage.reading import read_json
from editbuild.storage.stages import Work, stage

if TYPE_CHECKING:
    from editbuild.scoring.judge import Score

DOSES_FILE = "doses.json"
LOWEST, HIGHEST = 1 / 300, 300.0


class DosePoint(Table):
    """A dose, and its score on the tuning tasks."""

    dose: float = Field(gt=0)
    recovered: float
    leaked: float


def write_doses(path: Path, scores: dict[float, "Score"]) -> None:
    """Store the doses that were tried, best first."""
    points = []
    for dose, score in scores.items():
        if math.isfinite(score.recovered - score.leaked):  # an overdose can overflow
            points.append(DosePoint(dose=dose, recovered=score.recovered, leaked=score.leaked).model_dump())
    write_bytes(path, json_bytes(points))


def read_doses(path: Path) -> list[DosePoint]:
    """The doses that were tried, best first."""
    return validated(RootModel[list[DosePoint]], read_json(path), path).root


def best_dose(points: list[DosePoint], find_cause: Callable[[], str | None] = lambda: None) -> float:
    """The first dose, if it is better than no edit. Otherwise `find_cause` is asked why not."""
    if points and points[0].recovered > points[0].leaked:
        return points[0].dose
    found = ""
    if points:
        found = f" (the best, {points[0].dose:g}, recovers {points[0].recovered:.3f} and leaks {points[0].leaked:.3f})"
    cause = find_cause() or "the instruction may barely move this model, or the tasks may be too few"
    raise CheckFailed(f"no dose beats no edit on the tuning tasks{found}, so no adapters were written; {cause}")


def search_dose(score: Callable[[list[float]], list["Score"]], steps: tuple[float, ...]) -> dict[float, "Score"]:
    """Climb from dose 1 by each factor in turn. Returns every dose that was tried, best first."""
    curve: dict[float, Score] = {}
    best = 1.0
    for step in steps:
        untried = _untried_around(best, step, list(curve))
        while untried:
            curve.update(zip(untried, score(untried)))
            # An overdose can saturate, so among doses that only harm, the way out is down.
            best = max(curve, key=lambda dose: (max(curve[dose].net, 0), -dose))
            untried = _untried_around(best, step, list(curve))
    return dict(sorted(curve.items(), key=lambda item: -item[1].net))


def _untried_around(best: float, step: float, tried: list[float]) -> list[float]:
    untried = []
    for power in (-1, 0, 1):
        dose = float(f"{best * step**power:.3g}")
        if LOWEST <= dose <= HIGHEST and all(abs(dose / old - 1) > 0.02 for old in tried):
            untried.append(dose)
    return untried


@stage("dose search", version=1)
def try_doses(work: Work, examples: Examples, model: Model, solver: Solver) -> None:
    """Write DOSES_FILE."""
    from editbuild.scoring.judge import Judge, as_tensors

    tuning_examples = examples.for_tuning()
    judge = Judge(model.runner, tuning_examples, examples.dataset.info.on)

    def score(doses: list[float]) -> list["Score"]:
        return judge([as_tensors(solver.solve(dose).edit) for dose in doses])

    write_doses(work.out / DOSES_FILE, search_dose(score, solver.dose_steps))

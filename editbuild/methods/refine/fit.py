"""Refinement from start to end."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from editbuild.capture.examples import Examples
from editbuild.edit import Edit, Figures
from editbuild.methods.refine.descent import Descent, Plan
from editbuild.methods.refine.groups import FitGroups, group_tasks
from editbuild.methods.refine.learner import Learner
from editbuild.methods.refine.start import PlainPass
from editbuild.methods.refine.student import Student
from editbuild.models.runner import Runner
from editbuild.scoring.judge import as_arrays
from editbuild.scoring.teacher import Teacher

if TYPE_CHECKING:
    from editbuild.methods.refine.method import Settings

GATE_TARGET = 24.0  # steep, so that an OFF token just below zero is already shut
FAINT_KL = 0.15
"""Per ON token. Surroundings move the model more than so faint an instruction does, and descent would spend itself on
undoing them. Then only the gates are fitted there."""


def layers_to_refine(runner: Runner, wanted: list[int] | None) -> list[int]:
    """By default, not the lowest quarter: gates leak there, and each layer left out saves time and a neuron."""
    return runner.weights.checkpoint.layers_to_edit(wanted or list(range(runner.depth // 4, runner.depth)))


@torch.no_grad()
def fit_edit(
    runner: Runner, examples: Examples, settings: "Settings", scratch: Path
) -> tuple[Edit[np.ndarray], dict[int, Figures]]:
    """The edit and each layer's figures. Finished work waits in `scratch`, so that a killed run resumes."""
    on = examples.dataset.info.on
    groups, tune = FitGroups(examples.dataset), group_tasks(examples.for_tuning(), on)

    layers, fit = layers_to_refine(runner, settings.layers), groups.moved + groups.staying
    starts = PlainPass(runner, fit, tune, on, settings.seed).find_starts(layers, scratch)

    has_norm = runner.weights.checkpoint.family.gain_offset is not None
    noise, learners = torch.Generator().manual_seed(settings.seed), {}
    for index, start in starts.items():
        target = settings.gate_target or GATE_TARGET
        learners[index] = Learner(start, target, settings.eta_max if has_norm else None, noise)
    student = Student(runner, Teacher(runner, examples.teacher_states), learners)

    if groups.moved and student.remaining(tune) < FAINT_KL:
        fit = groups.before_moving + groups.staying
    plan = Plan.of(sum(len(group.batches) for group in fit), settings.epochs)
    Descent(student, plan, scratch / "descent.pt").run(fit, tune, settings.seed)
    return as_arrays(student.edit()), {index: learner.figures() for index, learner in learners.items()}

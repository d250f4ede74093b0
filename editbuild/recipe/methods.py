"""The table of methods. It lies here, below the methods themselves, because a recipe is checked against it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MethodEntry:
    """Where a method lives, and what it needs beyond the fit tasks' examples."""

    folder: str
    """Under `editbuild/methods/`. Its `method.py` defines `METHOD`."""
    needs_capture: bool
    needs_tuning_tasks: bool
    """Even at a fixed dose."""
    passes: float = 1.0
    """For `inspect`'s estimate: what the method costs, in forward passes over the fit tasks, plain and teacher."""
    on_passes: float = 0.0
    """And over their ON tokens alone."""
    tuning_passes: float = 10.0
    """And over the tuning tasks."""
    learns_from_teacher_text: bool = False
    """If so, only the teacher completes a bare prompt, it retells some logged calls, and more short tasks are taken."""


METHODS = {
    "reference": MethodEntry("reference", needs_capture=True, needs_tuning_tasks=False),
    "closed-loop": MethodEntry("closed_loop", needs_capture=True, needs_tuning_tasks=False, passes=4.0),
    "refine": MethodEntry(
        "refine",
        needs_capture=False,
        needs_tuning_tasks=True,
        on_passes=6.0,
        tuning_passes=5.0,
        learns_from_teacher_text=True,
    ),
}

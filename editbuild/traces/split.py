"""Dealing tasks into fit, tune and test."""

from collections.abc import Container
from typing import NamedTuple

from editbuild.recipe.keys import Recipe, Split
from editbuild.traces.examples import TaskSplit
from editbuild.traces.store import Traces


class Most(NamedTuple):
    """The most tasks that each part gets, unless the recipe gives its size."""

    fit: int
    tune: int
    test: int


LOGGED = Most(128, 24, 32)
BARE_PROMPTS = Most(384, 32, 64)
"""For a method that learns from the teacher's text, where a task is one answer and costs little."""
FEWEST_REAL_TESTS, ALL_TESTED_UP_TO = 5, 16


def most_tasks(recipe: Recipe, traces: Traces) -> Most:
    """Where the model has added prompts, the test tasks are real ones, if there are enough for a verdict."""
    most = BARE_PROMPTS if recipe.write.entry.learns_from_teacher_text and not traces.found["completions"] else LOGGED
    real = len(traces.tasks) - len(traces.written)
    if traces.written and real >= FEWEST_REAL_TESTS:
        return most._replace(test=max(min(real, ALL_TESTED_UP_TO), real // 2))
    return most


def split_tasks(tasks: list[str], sizes: Split, most: Most = LOGGED, written: Container[str] = ()) -> TaskSplit:
    """Test tasks come first, so that asking for more fit tasks does not change them.

    The tasks that the model has `written` must come last. They are then the first to go to tuning.
    """
    fifth = max(round(len(tasks) / 5), len(tasks) >= 4)
    test = min(fifth, most.test) if sizes.test is None else sizes.test
    tune = min(fifth, most.tune) if sizes.tune is None else sizes.tune
    tuned = sorted(tasks[test:], key=lambda task: task not in written)[:tune]
    left = [task for task in tasks[test:] if task not in tuned]
    return TaskSplit(test=tasks[:test], tune=tuned, fit=left[: sizes.fit or most.fit])


def tasks_wanted(sizes: Split, most: Most = LOGGED) -> int:
    """How many usable tasks to look for. More would not change the split."""
    wanted = 0
    for size, default in zip((sizes.fit, sizes.tune, sizes.test), most):
        wanted += default if size is None else size
    takes_a_fifth = None in (sizes.tune, sizes.test)
    return max(wanted, 5 * most.test) if takes_a_fifth else wanted

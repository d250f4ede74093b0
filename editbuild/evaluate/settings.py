"""Does the edit hold after long text, in a later turn and under another system prompt?

The surroundings ask for nothing, so the choices to make are those of the same task without them. Only the edit has
to run again. Only choices that the instruction causes count, since any context changes some free wording.
"""

import numpy as np
import torch

from editbuild.evaluate.arms import Arms
from editbuild.models.head import Head
from editbuild.models.runner import Runner
from editbuild.progress import Tick
from editbuild.results.probe import SettingFigures
from editbuild.scoring.answers import Answer, count_decisions, read_answers
from editbuild.scoring.judge import Batch, final_states
from editbuild.traces.examples import Example, On, Region


class Settings:
    """The test tasks' variants, and what the teacher and the plain model did in those tasks as they were given."""

    def __init__(self, variants: list[Example]) -> None:
        self._batches: dict[str, Batch] = {}
        for setting in sorted({variant.setting for variant in variants}):
            self._batches[setting.name.lower()] = Batch([own for own in variants if own.setting == setting])
        self._calls = {variant.teacher.tobytes() for variant in variants}  # a variant keeps its call's teacher
        self._states: dict[bytes, torch.Tensor] = {}  # [2, positions, hidden]: the teacher's, then plain

    @property
    def tokens(self) -> int:
        """How many are to be run."""
        return sum(len(batch.plain) for batch in self._batches.values())

    def remember(self, batch: Batch, teacher: torch.Tensor, plain: torch.Tensor) -> None:
        """From the final states at a batch's scored positions."""
        for owner, example in enumerate(batch.examples):
            if (call := example.teacher.tobytes()) in self._calls:
                in_answer = (example.regions > Region.EARLIER) | (example.starts > 0)
                rows = np.flatnonzero(batch.owners == owner)
                rows = rows[in_answer[batch.positions[rows]]]
                self._states[call] = torch.stack([teacher[rows], plain[rows]])

    @torch.no_grad()
    def score(
        self, arms: Arms, runner: Runner, head: Head, as_given: list[Answer], on: On, tick: Tick
    ) -> dict[str, SettingFigures]:
        """By setting. `as_given` are the edit's answers without the surroundings."""
        figures = {}
        for name, batch in self._batches.items():
            with arms.using("edit"):
                [edited] = final_states(runner, batch, [{}], tick=tick)
            calls = [example.teacher.tobytes() for example in batch.examples]
            teacher, plain = torch.cat([self._states[call] for call in calls], dim=1)
            there = count_decisions(read_answers(head, batch, teacher, plain, edited), on)
            before = count_decisions([answer for answer in as_given if answer.example.teacher.tobytes() in calls], on)
            figures[name] = SettingFigures(
                tokens=round(np.mean([np.argmax(example.starts) + 1 for example in batch.examples])),
                kept=there["kept_weighted"],
                kept_as_given=before["kept_weighted"],
            )
        return figures

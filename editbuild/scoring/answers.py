"""Finding the answers among scored positions, and counting an arm's decisions over them."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch

from editbuild.models.head import Head
from editbuild.results.decisions import Decisions, Share
from editbuild.scoring.decisions import Choices, is_carried, misses_of, read_choices
from editbuild.scoring.intervals import rate_interval
from editbuild.scoring.judge import Batch
from editbuild.traces.examples import Example, On, Region

OPENING_DECISIONS = 5
SHARE_OF_MISSES = 0.25  # from which a region outside the gate is worth naming
SHARE_OF_DECISIONS = 0.1  # below which a region inside it is not worth keeping


@dataclass(frozen=True)
class Answer:
    """One call's completion, and one arm's choices at the positions that predict its tokens."""

    example: Example
    start: int  # the position of the prompt's last token
    choices: Choices

    @property
    def regions(self) -> np.ndarray:
        """[positions] the Region of each."""
        return self.example.regions[self.start : self.start + len(self.choices.wanted)]

    @property
    def missed(self) -> np.ndarray:
        """[positions] where the arm does not make the teacher's decision."""
        return misses_of(self.choices, self.regions)

    @property
    def carried(self) -> bool:
        """Whether it is still what the instruction asks for, in spite of any misses."""
        return is_carried(self.choices, self.regions)

    @property
    def teacher_likeness(self) -> float:
        """The log of how much likelier the text is with the instruction than without."""
        return float(np.nansum(self.choices.teacher_of_stored - self.choices.plain_of_stored))


def stored_next(batch: Batch) -> torch.Tensor:
    """[positions] the token after each scored position. An example's last token stands in for its own successor."""
    tokens = []
    for owner, position in zip(batch.owners, batch.positions):
        plain = batch.examples[owner].plain
        tokens.append(int(plain[min(position + 1, len(plain) - 1)]))
    return torch.tensor(tokens)


def answers_in(batch: Batch, choices: Choices) -> list[Answer]:
    """One answer a prompt, from the choices at all of a batch's scored positions.

    Where a prompt has several completions, the one that is most like the teacher's is taken: what the teacher would
    do in the middle of the plain model's text is no part of the job. For the same reason, where the teacher has
    retold some of a task's logged calls, only those are taken.
    """
    by_prompt: dict[tuple[str, int], list[Answer]] = defaultdict(list)
    for row, (owner, position) in enumerate(zip(batch.owners, batch.positions)):
        example = batch.examples[owner]
        if not example.starts[position]:
            continue
        rows = row + np.arange(_completion_length(example, position))
        if len(rows):
            by_prompt[example.task, batch.nodes[row]].append(Answer(example, int(position), choices.at(rows)))
    retold = {task for (task, _), rivals in by_prompt.items() if len(rivals) > 1}
    scored = [rivals for (task, _), rivals in by_prompt.items() if len(rivals) > 1 or task not in retold]
    return [max(rivals, key=lambda answer: answer.teacher_likeness) for rivals in scored]


def _completion_length(example: Example, start: int) -> int:
    written = (example.regions[start + 1 :] > Region.EARLIER) & (example.starts[start + 1 :] == 0)
    return int(np.argmin(np.append(written, False)))


@torch.no_grad()
def read_answers(
    head: Head, batch: Batch, teacher: torch.Tensor, plain: torch.Tensor, arm: torch.Tensor
) -> list[Answer]:
    """The answers of a batch, from three sets of final states [scored positions, hidden]."""
    stored, parts = stored_next(batch), []
    for span in head.spans(len(stored)):
        parts.append(read_choices(head(teacher[span]), head(plain[span]), head(arm[span]), stored[span]))
    return answers_in(batch, Choices.joined(parts))


class _Tally:
    """Hits and totals by task."""

    def __init__(self) -> None:
        self._tasks: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))

    def add(self, task: str, hits: float, total: float = 1) -> None:
        if total:
            self._tasks[task] += (hits, total)

    def add_answer(self, task: str, changed: bool, good: bool) -> None:
        # An answer that the instruction leaves alone earns nothing, but breaking it counts against the arm.
        if changed or not good:
            self.add(task, good)

    def share(self) -> Share:
        if not self._tasks:
            return Share(hits=0, total=0, tasks=0, share=None, interval=None)
        hits, totals = np.array(list(self._tasks.values())).T
        tasks, share = len(totals), float(np.mean(hits / totals))
        # The calls of a task are not independent, so a task counts as one draw.
        interval = rate_interval(share * tasks, tasks)
        return Share(hits=float(hits.sum()), total=float(totals.sum()), tasks=tasks, share=share, interval=interval)


def better_region(answers: list[Answer], on: On) -> list[str] | None:
    """The regions in which the instruction acts, if the arm misses much of it in one that the gate leaves out."""
    caused, missed = np.zeros(len(Region)), np.zeros(len(Region))
    for answer in answers:
        caused += np.bincount(answer.regions, answer.choices.weights, len(Region))
        missed += np.bincount(answer.regions, answer.choices.weights * answer.missed, len(Region))
    regions, outside = [], False
    for region in (Region.THOUGHT, Region.REPLY, Region.CALL):
        if region in on and caused[region] > SHARE_OF_DECISIONS * caused.sum():
            regions.append(region.name.lower())
        elif region not in on and missed[region] > SHARE_OF_MISSES * missed.sum():
            regions.append(region.name.lower())
            outside = True
    return regions if outside else None


def count_decisions(answers: list[Answer], on: On) -> Decisions:
    """One arm's figures over its answers. `on` is the region in which the edit fires."""
    tally: dict[str, _Tally] = defaultdict(_Tally)
    for answer in answers:
        task, choices, missed = answer.example.task, answer.choices, answer.missed
        caused = choices.caused
        changed = bool(caused.any())
        tally["changed"].add(task, changed)
        tally["teacher_like"].add(task, answer.teacher_likeness > 0, changed)

        in_opening = np.cumsum(caused) - caused < OPENING_DECISIONS
        tally["carried"].add_answer(task, changed, answer.carried)
        tally["whole"].add_answer(task, changed, not missed.any())
        tally["opening"].add_answer(task, changed, not (missed & in_opening).any())

        kept = caused & ~missed
        tally["kept"].add(task, kept.sum(), caused.sum())
        tally["kept_weighted"].add(task, choices.weights[kept].sum(), choices.weights.sum())
    return Decisions(
        changed=tally["changed"].share(),
        carried=tally["carried"].share(),
        whole=tally["whole"].share(),
        opening=tally["opening"].share(),
        kept=tally["kept"].share(),
        kept_weighted=tally["kept_weighted"].share(),
        better_region=better_region(answers, on),
        teacher_like=tally["teacher_like"].share(),
    )

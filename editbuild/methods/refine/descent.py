"""Gradient descent on the KL to the teacher, in rounds that go on while the tuning tasks gain."""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from editbuild.errors import CheckFailed
from editbuild.methods.refine.groups import Group
from editbuild.methods.refine.stepper import Stepper
from editbuild.methods.refine.student import Student
from editbuild.models.devices import moved
from editbuild.progress import progress, say
from editbuild.storage.files import digest, replacing

FEWEST_STEPS, MOST_STEPS = 12, 64  # of a round, which is otherwise one pass over the fit tasks
MOST_ROUNDS = 8
# Another round follows one that removed so much of the first KL, or of what was left. The second matters for labels,
# where the form of the answer is nearly all of the KL, and a small gain in the rest can be many right answers.
SHARE_OF_FIRST, SHARE_OF_LEFT = 0.03, 0.15
LOSS_KEPT = 0.7  # of the running mean, at each step
NEAR_KL = 0.5
"""Above this, descent may not make one new neuron drive the next. With far to go, it would build a chain of them
that amplifies its own writes, until the smallest step upsets the whole model."""
FIRST_LIMIT, LOWEST_LIMIT, GROWTH = 0.15, 0.05, 1.6  # of the pace
OVERSHOT, FELL_SHORT = -0.4, 0.35  # see `_next_limit`
TRUSTED_KL = 2.0  # no step aims at more, because a gradient says little about a model that has moved further
MIXED_TOKENS = 2**14  # the steps of groups that hold so many in all are shuffled together
SAVE_EVERY_SECONDS = 20


@dataclass(frozen=True)
class Plan:
    """How many steps a round has, and how many there may be in all."""

    round_steps: int
    most_steps: int

    @classmethod
    def of(cls, batches: int, epochs: int | None) -> "Plan":
        """From the number of batches in one pass."""
        round_steps = min(max(batches, FEWEST_STEPS), MOST_STEPS)
        if epochs is None:
            return cls(round_steps, MOST_ROUNDS * round_steps)
        return cls(min(round_steps, epochs * batches), epochs * batches)

    def pace(self, step: int) -> float:
        """From 0 to 1. Each round starts lower than the last, and falls to zero."""
        finished_rounds, within = divmod(step, self.round_steps)
        steps = min(self.round_steps, self.most_steps - finished_rounds * self.round_steps)
        return (1 - within / steps) / math.sqrt(finished_rounds + 1)


@dataclass
class _Record:
    """How far descent has come."""

    step: int = 0
    loss: float = 0.0  # a running mean over batches
    pace: float = 0.0  # of the last step
    limit: float = FIRST_LIMIT  # on the pace; it stays low where little of the loss can be removed
    changes: list[torch.Tensor] = field(default_factory=list)  # the last step
    promised: float = 0.0  # what it should have gained on its own batch, to first order
    scores: list[float] = field(default_factory=list)  # the tuning tasks' KL at the start, then after each round
    best: list[torch.Tensor] = field(default_factory=list)

    @property
    def has_settled(self) -> bool:
        if len(self.scores) < 2:
            return False
        before = min(self.scores[:-1])
        return not before - self.scores[-1] > min(SHARE_OF_FIRST * self.scores[0], SHARE_OF_LEFT * before)


def _batch_order(groups: list[Group], seed: int) -> Iterator[tuple[Group, int]]:
    """Shuffled passes without end, through a few groups at a time, since their constants may have to be recomputed."""
    for epoch in itertools.count():
        waiting: list[tuple[str, Group, int]] = []
        tokens = 0
        for count, position in enumerate(sorted(range(len(groups)), key=lambda n: digest(seed, epoch, n)), 1):
            group, tokens = groups[position], tokens + len(groups[position].tree)
            waiting += [(digest(seed, epoch, position, n), group, n) for n in range(len(group.batches))]
            if tokens >= MIXED_TOKENS or count == len(groups):
                yield from (lesson[1:] for lesson in sorted(waiting, key=lambda lesson: lesson[0]))
                waiting, tokens = [], 0


def _dot(firsts: list[torch.Tensor], seconds: list[torch.Tensor]) -> float:
    return sum(float((first * second.to(first.device)).sum()) for first, second in zip(firsts, seconds))


def _next_limit(limit: float, pace: float, slope_left: float) -> float:
    """`slope_left` is how steeply the next batch's loss still falls along a step, as a share of how it began to."""
    if slope_left < OVERSHOT:
        return max(pace / min(1 - slope_left, 3), LOWEST_LIMIT)
    if slope_left > FELL_SHORT and pace == limit:
        return limit * GROWTH
    return limit


class Descent:
    """Trains a student. It saves itself to `path` as it goes, and starts from there if it was killed."""

    def __init__(self, student: Student, plan: Plan, path: Path) -> None:
        self.student, self.plan, self.path = student, plan, path
        self.learners = list(student.learners.values())
        self.record, self._saved_at = _Record(), time.monotonic()
        if path.exists():
            self._load()

    def run(self, fit: list[Group], tune: list[Group], seed: int) -> None:
        """Leave the student as it was after its best round."""
        record, plan = self.record, self.plan
        order = itertools.islice(_batch_order(fit, seed), record.step, None)
        if not record.scores:
            self._score(tune)
        while not record.has_settled and (len(record.scores) - 1) * plan.round_steps < plan.most_steps:
            number = len(record.scores)
            steps = min(number * plan.round_steps, plan.most_steps) - record.step
            with progress(f"round {number}", steps) as tick:
                for group, batch in itertools.islice(order, steps):
                    self._step(group, batch)
                    self._save_if_due()
                    tick(1)
            self._score(tune)
            say(f"round {number}: KL on the tuning tasks {record.scores[-1]:.3g}, from {record.scores[0]:.3g}")
        self._set_values(record.best)

    def _score(self, tune: list[Group]) -> None:
        record, score = self.record, self.student.remaining(tune)
        if len(record.scores) < 2 or score < min(record.scores[1:]):  # the start writes nothing, so it is never kept
            record.best = self._values()
        record.scores.append(score)

    def _step(self, group: Group, batch: int) -> None:
        record = self.record
        is_near = 0 < record.loss < NEAR_KL
        loss, gradients = self.student.gradients(group, batch, detached=not is_near)
        if math.isfinite(loss) and all(gradient.isfinite().all() for gradient in gradients):
            record.loss = max(LOSS_KEPT * record.loss + (1 - LOSS_KEPT) * loss if record.loss else loss, 1e-12)
            if record.promised:
                slope_left = -_dot(gradients, record.changes) / record.promised
                record.limit = _next_limit(record.limit, record.pace, slope_left)
            aim, record.pace = min(record.loss, TRUSTED_KL), min(record.limit, self.plan.pace(record.step))
            record.changes = []
            for learner, gradient in zip(self.learners, gradients):
                record.changes.append(
                    learner.stepper.step(gradient / aim, len(self.learners), record.pace, record.limit)
                )
                record.changes[-1][0] *= is_near
                learner.move(record.changes[-1])
            record.promised = abs(_dot(gradients, record.changes))
        elif not record.loss and record.step + 1 >= min(FEWEST_STEPS, self.plan.round_steps):
            raise CheckFailed(
                "descent cannot start: the loss or its gradient is not finite on any batch; "
                'look for NaN in the weights, or set capture.dtype = "float32"'
            )
        record.step += 1

    def _values(self) -> list[torch.Tensor]:
        return [learner.values.detach().clone() for learner in self.learners]

    def _set_values(self, all_values: list[torch.Tensor]) -> None:
        for learner, values in zip(self.learners, all_values):
            learner.values.data.copy_(values)

    def _save_if_due(self) -> None:
        if time.monotonic() - self._saved_at < SAVE_EVERY_SECONDS:
            return
        steppers = [vars(learner.stepper) for learner in self.learners]
        with replacing(self.path) as scratch:
            torch.save({"record": vars(self.record), "values": self._values(), "steppers": steppers}, scratch)
        self._saved_at = time.monotonic()

    def _load(self) -> None:
        saved = torch.load(self.path, "cpu", weights_only=True)
        self.record = _Record(**saved["record"])
        self._set_values(saved["values"])
        for learner, stepper in zip(self.learners, saved["steppers"]):
            learner.stepper = Stepper(**moved(stepper, learner.values.device))

"""The stronger rival: an ordinary PEFT LoRA, trained on editbuild's own runner and loss."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from editbuild.models.head import Head
from editbuild.models.runner import Runner
from editbuild.models.tree_attention import LiveKeys, LiveNodes
from editbuild.scoring.judge import Batch, backward_divergence, final_states
from editbuild.scoring.teacher import Teacher
from editbuild.traces.examples import Example, On, Region, by_task

OFF_WEIGHT = 4.0  # of the KL from the plain model on tool tokens
WARMUP_STEPS = 3


@dataclass(frozen=True)
class Setup:
    rank: int
    targets: str | list[str]
    rate: float
    batch_tasks: int
    epochs: int


@dataclass
class _Lesson:
    batch: Batch
    on: np.ndarray  # rows of the batch's scored positions
    wanted_on: torch.Tensor
    off: np.ndarray
    wanted_off: torch.Tensor | None


class Lora:
    """The prompts' common prefix runs once a batch, and the teacher's states are reused where it wrote the text."""

    def __init__(self, runner: Runner, teacher: Teacher, examples: list[Example], on: On, setup: Setup) -> None:
        self.runner, self.setup, self.head = runner, setup, Head(runner.weights, runner.weights.dtype)
        tasks, self.lessons = list(by_task(examples).values()), []
        for start in range(0, len(tasks), setup.batch_tasks):
            together = list(chain.from_iterable(tasks[start : start + setup.batch_tasks]))
            self.lessons.append(self._lesson(teacher, together, on))
        torch.manual_seed(0)
        config = LoraConfig(r=setup.rank, lora_alpha=2 * setup.rank, target_modules=setup.targets)
        self.peft: PeftModel = get_peft_model(runner.weights.model, config)

    @torch.no_grad()
    def _lesson(self, teacher: Teacher, examples: list[Example], on: On) -> _Lesson:
        batch = Batch(examples)
        has_next = batch.positions < np.array([len(example.plain) - 1 for example in examples])[batch.owners]
        on_rows, off_rows = (
            np.flatnonzero(on.covers(batch.regions) & has_next),
            np.flatnonzero(~on.covers(batch.regions)),
        )
        wanted_on = teacher.states(examples, [example.predicting(on) for example in examples])
        if not (batch.regions == Region.CALL).any():
            return _Lesson(batch, on_rows, wanted_on, off_rows[:0], None)
        return _Lesson(batch, on_rows, wanted_on, off_rows, final_states(self.runner, batch, [{}])[0][off_rows])

    def _backward(self, lesson: _Lesson) -> None:
        tree = lesson.batch.plain
        keys = dict.fromkeys(range(self.runner.depth), LiveKeys(LiveNodes(tree, np.arange(len(tree)))))
        states = self.runner.differentiable_pass(self.runner.open(tree, len(tree)), keys, {}, {})[lesson.batch.nodes]
        ends = states.detach().requires_grad_()
        backward_divergence(self.head, lesson.wanted_on, ends[lesson.on])
        if lesson.wanted_off is not None:
            backward_divergence(self.head, lesson.wanted_off, ends[lesson.off])
            ends.grad[lesson.off] *= OFF_WEIGHT * len(lesson.off) / len(lesson.on)
        states.backward(ends.grad)

    def epochs(self) -> Iterator[int]:
        """Train, pausing after each epoch."""
        parameters = [parameter for parameter in self.peft.parameters() if parameter.requires_grad]
        optimizer = torch.optim.Adam(parameters, self.setup.rate, betas=(0.9, 0.98))
        steps, order = self.setup.epochs * len(self.lessons), random.Random(0)
        decay = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / WARMUP_STEPS, 1) * (1 - step / steps)
        )
        for epoch in range(1, self.setup.epochs + 1):
            for lesson in order.sample(self.lessons, len(self.lessons)):
                optimizer.zero_grad()
                with torch.enable_grad():
                    self._backward(lesson)
                torch.nn.utils.clip_grad_norm_(parameters, 1.0)
                optimizer.step()
                decay.step()
            yield epoch

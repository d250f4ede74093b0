"""The model with its learning neurons, run on one batch of ON tokens at a time."""

import torch

from editbuild.edit import Edit
from editbuild.methods.refine.groups import Group
from editbuild.methods.refine.learner import Learner
from editbuild.models.head import Head
from editbuild.models.runner import DetachedNeuron, Runner
from editbuild.scoring.judge import backward_divergence, divergences
from editbuild.scoring.teacher import Teacher


class Student:
    """The learners of all edited layers."""

    def __init__(self, runner: Runner, teacher: Teacher, learners: dict[int, Learner]) -> None:
        self._runner, self._teacher, self.learners = runner, teacher, learners
        self._head = Head(runner.weights, runner.weights.dtype)
        self._removed = {index: learner.start.removal for index, learner in learners.items()}
        self._prepared: list[Group] = []  # the most recently used comes last

    def edit(self) -> Edit[torch.Tensor]:
        """The neurons as they are now."""
        return Edit({index: learner.neuron() for index, learner in self.learners.items()})

    def _turn_to(self, group: Group) -> None:
        self._prepared = [other for other in self._prepared if other is not group]
        while self._prepared and self._runner.spill.is_crowded:
            self._prepared.pop(0).forget_constants()
        group.prepare(self._runner, self._removed, self._teacher)
        self._prepared.append(group)

    def gradients(self, group: Group, batch: int, detached: bool) -> tuple[float, list[torch.Tensor]]:
        """A batch's KL from the teacher per token, and its gradient for each learner's values. See `DetachedNeuron`."""
        self._turn_to(group)
        with torch.enable_grad():
            watches = {index: learner.watch for index, learner in self.learners.items()}
            edit = self.edit()
            if detached:
                edit = Edit({index: DetachedNeuron(new.index, *new.vectors) for index, new in edit.items()})
            states = group.run(self._runner, batch, edit, watches)
            loss = backward_divergence(self._head, group.targets(batch), states)
        gradients = []
        for learner in self.learners.values():
            assert learner.values.grad is not None
            gradients.append(learner.values.grad)
            learner.values.grad = None
        return loss, gradients

    def remaining(self, groups: list[Group]) -> float:
        """The KL from the teacher per ON token."""
        total, tokens, edit = 0.0, 0, self.edit()
        for group in groups:
            self._turn_to(group)
            for batch in range(len(group.batches)):
                states = group.run(self._runner, batch, edit, {})
                total += float(divergences(self._head, group.targets(batch), [states]).sum())
                tokens += len(states)
        return total / max(tokens, 1)

"""The data of refinement. While the gates are shut, OFF tokens never change, so only ON tokens run in each step."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from editbuild.models.runner import Runner, Stream, Watch
from editbuild.models.spill import Spillable
from editbuild.models.tree import Tree, common_prefix, grow_tree
from editbuild.models.tree_attention import LiveKeys, LiveNodes, TreeKeys
from editbuild.scoring.judge import Neurons
from editbuild.scoring.teacher import Teacher
from editbuild.traces.examples import Dataset, Example, On, Region, Setting, by_task

GROUP_TOKENS = 4096  # beyond those that all of a group's tasks share
BATCH_TOKENS, BATCH_TASKS = 96, 2  # a batch has at least so many of both, ...
MOST_BATCH_TOKENS = 1024  # ... unless that takes more ON tokens than this
MOST_EARLIER_TOKENS = 128


@dataclass
class Lesson:
    """The tokens of one step."""

    scored: np.ndarray  # its ON nodes
    live: LiveNodes
    """With those, earlier ON text that they see, if it is short. The edit changes that text's keys too."""
    entry: Stream | None = None
    """The live nodes' states below the lowest edited layer."""


class Group:
    """Some whole tasks as one tree, with the keys and values that its OFF tokens have in each layer."""

    def __init__(self, examples: list[Example], on: On) -> None:
        self.examples, self._on = examples, on
        self.tree: Tree = grow_tree([example.plain for example in examples])
        self.regions = np.zeros(len(self.tree), np.uint8)
        """[nodes] A node that is a prompt's in one call and a completion's in another counts as the latter."""
        for example, path in zip(examples, self.tree.paths):
            self.regions[path] = np.maximum(self.regions[path], example.regions)
        self.is_contrast = np.ones(len(self.tree), bool)
        """[nodes] Those that only a thought's words, given as a reply, pass through."""
        for example, path in zip(examples, self.tree.paths):
            self.is_contrast[path] &= example.setting == Setting.THOUGHT_AS_REPLY
        self.batches = [self._lesson(nodes) for nodes in self._batch_nodes()]
        self._constants: dict[int, Spillable] = {}
        self._targets: list[Spillable] = []

    def _lesson(self, scored: np.ndarray) -> Lesson:
        seen = self.tree.ancestors(scored)
        earlier = seen[self.regions[seen] == Region.EARLIER]
        live = np.union1d(scored, earlier) if len(earlier) <= MOST_EARLIER_TOKENS else scored
        return Lesson(scored, LiveNodes(self.tree, live))

    def _batch_nodes(self) -> list[np.ndarray]:
        nodes_by_task: dict[str, list[np.ndarray]] = {}
        for example, path in zip(self.examples, self.tree.paths):
            nodes_by_task.setdefault(example.task, []).append(path[example.predicting(self._on)])
        batches, nodes, tasks = [], np.empty(0, np.int64), 0
        for number, own in enumerate(nodes_by_task.values(), 1):
            nodes, tasks = np.union1d(nodes, np.concatenate(own)), tasks + 1
            is_full = (len(nodes) >= BATCH_TOKENS and tasks >= BATCH_TASKS) or len(nodes) >= MOST_BATCH_TOKENS / 2
            if len(nodes) and (is_full or number == len(nodes_by_task)):
                batches += np.array_split(nodes, -(-len(nodes) // MOST_BATCH_TOKENS))
                nodes, tasks = nodes[:0], 0
        return batches

    def pass_layer(
        self, runner: Runner, index: int, stream: Stream, removed: Neurons, rehearsed: Spillable | None = None
    ) -> None:
        """Move the whole tree through a layer, and keep what the batches need from the lowest edited one on.

        After a rehearsal the step does not attend again, so `rehearsed` must hold the keys and values.
        """
        lowest = min(removed, default=runner.depth)
        if index == lowest:
            for batch in self.batches:
                batch.entry = runner.narrow(stream, batch.live.nodes)
        keys = TreeKeys(self.tree)
        runner.step(index, stream, removed.get(index), keys=keys)
        if index >= lowest:
            self._constants[index] = rehearsed or Spillable(runner.spill, keys.pairs)

    @torch.no_grad()
    def prepare(self, runner: Runner, removed: Neurons, teacher: Teacher) -> None:
        """Compute the teacher's states and the constants, unless they are still there."""
        if self.batches and not self._targets:
            self._targets = [Spillable(runner.spill, states) for states in self._teacher_states(teacher)]
        if self.batches and min(removed) not in self._constants:
            self.forget_constants()
            stream = runner.open(self.tree)
            for index in runner.layers():
                self.pass_layer(runner, index, stream, removed)

    def _teacher_states(self, teacher: Teacher) -> list[torch.Tensor]:
        positions = [example.predicting(self._on) for example in self.examples]
        states = teacher.states(self.examples, positions)
        rows = np.zeros(len(self.tree), np.int64)
        rows[np.concatenate([path[at] for path, at in zip(self.tree.paths, positions)])] = np.arange(len(states))
        return [states[rows[batch.scored]] for batch in self.batches]

    def forget_constants(self) -> None:
        """Free their room. `prepare` computes them again."""
        self._constants = {}
        for batch in self.batches:
            batch.entry = None

    def targets(self, number: int) -> torch.Tensor:
        """[ON tokens, hidden] the teacher's final states for a batch."""
        return self._targets[number].get()

    def run(self, runner: Runner, number: int, neurons: Neurons, watches: Mapping[int, Watch]) -> torch.Tensor:
        """[ON tokens, hidden] the edited model's final states for a batch."""
        batch = self.batches[number]
        assert batch.entry is not None
        keys = {index: LiveKeys(batch.live, constants) for index, constants in self._constants.items()}
        states = runner.differentiable_pass(batch.entry, keys, neurons, watches)
        return states[np.searchsorted(batch.live.nodes, batch.scored)]


def group_tasks(examples: list[Example], on: On) -> list[Group]:
    """Consecutive tasks, until the tokens that they do not share pass a budget."""
    tasks = list(by_task(examples).values())
    groups: list[Group] = []
    members: list[Example] = []
    tokens = 0
    for number, own in enumerate(tasks):
        shared = common_prefix(own[0].plain, tasks[number - 1][0].plain)
        tokens += len(grow_tree([example.plain for example in own])) - shared
        members += own
        if tokens >= GROUP_TOKENS or number == len(tasks) - 1:
            groups.append(Group(members, on))
            members, tokens = [], 0
    return groups


class FitGroups:
    """A variant in other surroundings takes the place of its call, so that varying costs little."""

    def __init__(self, dataset: Dataset) -> None:
        moved: list[Example] = []
        contrasts: list[Example] = []
        for variant in dataset.variants_of("fit"):
            (contrasts if variant.setting == Setting.THOUGHT_AS_REPLY else moved).append(variant)
        moved.sort(key=lambda variant: (variant.setting, variant.plain.tobytes()))  # so that neighbours share most
        moved_tasks, calls, on = {variant.task for variant in moved}, dataset.part("fit"), dataset.info.on

        self.moved = group_tasks(moved, on)
        self.before_moving = group_tasks([call for call in calls if call.task in moved_tasks], on)
        self.staying = group_tasks([call for call in calls + contrasts if call.task not in moved_tasks], on)

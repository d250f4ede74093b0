"""Attention over a prefix tree, where each node sees its ancestors. Memory is linear in the tree's size."""

from typing import NamedTuple

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from editbuild.models.attention import Reach, masked_attention
from editbuild.models.recurrence import Forward, State, follow_branches
from editbuild.models.spill import Spillable
from editbuild.models.tree import Tree

QUERY_BLOCK = 128
RECOMPUTE_FROM = 2048  # keys; with more, the backward pass would hold too many scores


class _Sight(NamedTuple):
    """What a block of queries sees."""

    keys: np.ndarray  # the nodes that some query sees
    hidden: torch.Tensor  # [queries, n] which of the last n of them each query must not see


def _sight(tree: Tree, queries: np.ndarray, window: int | None) -> _Sight:
    keys = tree.ancestors(queries)
    depths, window = tree.positions[queries, None], window or len(tree)
    keys = keys[tree.positions[keys] > depths.min() - window]

    off_the_trunk = (keys > queries[0]) | (tree.ends[keys] <= queries[-1])
    needs_mask = off_the_trunk | (tree.positions[keys] <= depths.max() - window)
    masked = keys[needs_mask.argmax() if needs_mask.any() else len(keys) :]
    is_ancestor = (masked <= queries[:, None]) & (tree.ends[masked] > queries[:, None])
    in_window = tree.positions[masked] > depths - window
    return _Sight(keys, torch.from_numpy(~(is_ancestor & in_window)))


def _gather(store: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
    if len(rows) and (np.diff(rows) == 1).all():
        return store[:, rows[0] : rows[-1] + 1]
    return store.index_select(1, torch.from_numpy(rows).to(store.device))


def _attend_block(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, sight: _Sight, softcap: float | None
) -> torch.Tensor:
    hidden = sight.hidden.to(queries.device)
    return masked_attention(queries, _gather(keys, sight.keys), _gather(values, sight.keys), hidden, softcap)


class TreeKeys:
    """One layer's keys and values for a whole tree, which arrives a chunk at a time. It has no backward pass."""

    def __init__(self, tree: Tree) -> None:
        self.tree, self.filled = tree, 0
        self.pairs = torch.empty(0)
        """[2, kv heads, nodes, dim]: keys, then values. With linear attention, its inputs [copies, nodes, hidden]."""
        self.states: dict[int, State] = {}
        """Of linear attention, after each node at which a sequence or a chunk ends or the tree forks."""

    def attend(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, reach: Reach) -> torch.Tensor:
        """See `Keys`."""
        if not self.filled:
            self.pairs = keys.new_empty(2, len(keys), len(self.tree), keys.shape[2])
        self.pairs[:, :, self.filled : self.filled + keys.shape[1]] = torch.stack([keys, values])
        mixed = []
        for block in queries.split(QUERY_BLOCK, dim=2):
            sight = self._sight(self.filled, self.filled + block.shape[2], reach.window)
            mixed.append(_attend_block(block, self.pairs[0], self.pairs[1], sight, reach.softcap))
            self.filled += block.shape[2]
        return torch.cat(mixed, dim=2)

    def _sight(self, start: int, stop: int, window: int | None) -> _Sight:
        if (start, stop, window) not in self.tree.masks:
            self.tree.masks[start, stop, window] = _sight(self.tree, np.arange(start, stop), window)
        return self.tree.masks[start, stop, window]

    def recur(self, forward: Forward, inputs: torch.Tensor) -> torch.Tensor:
        """See `Keys`."""
        if not self.filled:
            self.pairs = inputs.new_empty(len(inputs), len(self.tree), inputs.shape[2])
        nodes = np.arange(self.filled, self.filled + inputs.shape[1])
        self.pairs[:, nodes], self.filled = inputs, self.filled + len(nodes)
        return follow_branches(forward, self.tree, nodes, inputs, self.states)


class LiveNodes:
    """Some nodes of a tree that run while their other ancestors stay constant."""

    def __init__(self, tree: Tree, nodes: np.ndarray) -> None:
        self.tree, self.nodes = tree, nodes
        self.constant = np.setdiff1d(tree.ancestors(nodes), nodes)
        self._sights: dict[int | None, list[_Sight]] = {}

    def sights(self, window: int | None) -> list[_Sight]:
        """For each block of live nodes. Keys are numbered with the constant nodes first, then the live ones."""
        if window not in self._sights:
            numbers = np.empty(len(self.tree), np.int64)
            numbers[np.concatenate([self.constant, self.nodes])] = np.arange(len(self.constant) + len(self.nodes))
            self._sights[window] = []
            for start in range(0, len(self.nodes), QUERY_BLOCK):
                keys, hidden = _sight(self.tree, self.nodes[start : start + QUERY_BLOCK], window)
                self._sights[window].append(_Sight(numbers[keys], hidden))
        return self._sights[window]


class LiveKeys:
    """One layer's attention for live nodes, given the whole tree's `constants` [2, kv heads, nodes, dim]."""

    def __init__(self, live: LiveNodes, constants: Spillable | None = None) -> None:
        self.live, self.constants = live, constants

    def attend(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, reach: Reach) -> torch.Tensor:
        """See `Keys`. All live nodes come in one chunk."""
        if self.constants:  # not needed if every node is live
            constant_keys, constant_values = self.constants.get()
            keys = torch.cat([_gather(constant_keys, self.live.constant), keys], dim=1)
            values = torch.cat([_gather(constant_values, self.live.constant), values], dim=1)
        mixed = []
        for block, sight in zip(queries.split(QUERY_BLOCK, dim=2), self.live.sights(reach.window)):
            arguments = (block, keys, values, sight, reach.softcap)
            if block.requires_grad and len(sight.keys) > RECOMPUTE_FROM:
                mixed.append(checkpoint(_attend_block, *arguments, use_reentrant=False, preserve_rng_state=False))
            else:
                mixed.append(_attend_block(*arguments))
        return torch.cat(mixed, dim=2)

    def recur(self, forward: Forward, inputs: torch.Tensor) -> torch.Tensor:
        """See `Keys`. The constant nodes run again, for the state that they leave may depend on live ones."""
        tree, live, constant = self.live.tree, self.live.nodes, self.live.constant
        if not self.constants:
            return follow_branches(forward, tree, live, inputs, {})
        stored, states = self.constants.get(), dict[int, State]()
        early, late = constant[constant < live[0]], constant[constant > live[0]]
        if len(early):  # apart, so that they need no gradient
            follow_branches(forward, tree, early, stored[:, early], states)
        nodes = np.concatenate([late, live])
        order = np.argsort(nodes)
        mixed = follow_branches(forward, tree, nodes[order], torch.cat([stored[:, late], inputs], 1)[:, order], states)
        return mixed[:, np.searchsorted(nodes[order], live)]

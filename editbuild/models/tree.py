"""Many token sequences as one prefix tree, so that each distinct token is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Tree:
    """Nodes are in depth-first order: node `i` sees node `j` exactly when `j <= i < ends[j]`."""

    tokens: np.ndarray  # [nodes]
    positions: np.ndarray  # [nodes]
    ends: np.ndarray  # [nodes] one past the node's last descendant
    paths: list[np.ndarray]  # per sequence, the node of each position
    masks: dict[Any, Any] = field(default_factory=dict, repr=False)
    """Attention keeps them here, so that all layers share them."""

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def parents(self) -> np.ndarray:
        """[nodes] the node before each, or -1."""
        parents = np.full(len(self), -1)
        for path in self.paths:
            parents[path[1:]] = path[:-1]
        return parents

    @cached_property
    def stops(self) -> np.ndarray:
        """[nodes] whether a sequence ends there, or the tree forks."""
        stops = np.bincount(self.parents[self.parents >= 0], minlength=len(self)) > 1
        stops[[path[-1] for path in self.paths if len(path)]] = True
        return stops

    def ancestors(self, nodes: np.ndarray) -> np.ndarray:
        """The sorted `nodes` and every node that one of them sees."""
        earlier = np.arange(nodes[-1] + 1)
        next_wanted = nodes[np.searchsorted(nodes, earlier)]
        return earlier[next_wanted < self.ends[earlier]]


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    """How many leading entries two arrays share."""
    size = min(len(first), len(second))
    differing = np.flatnonzero(first[:size] != second[:size])
    return int(differing[0]) if len(differing) else size


def grow_tree(sequences: Sequence[np.ndarray]) -> Tree:
    """The tree of some token sequences. In sorted order, each shares most with the one before it."""
    paths: list[np.ndarray] = [np.empty(0, np.int64)] * len(sequences)
    tokens, positions, closed = [], [], []
    size, previous, path = 0, sequences[0][:0], paths[0]
    for index in sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes()):
        sequence = sequences[index]
        shared = common_prefix(previous, sequence)
        closed.append((path[shared:], size))
        tokens.append(sequence[shared:])
        positions.append(np.arange(shared, len(sequence)))
        path = paths[index] = np.concatenate([path[:shared], size + np.arange(len(sequence) - shared)])
        size, previous = size + len(sequence) - shared, sequence
    ends = np.full(size, size)
    for nodes, end in closed:
        ends[nodes] = end
    return Tree(np.concatenate(tokens).astype(np.int64), np.concatenate(positions), ends, paths)

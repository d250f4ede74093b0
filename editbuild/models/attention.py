"""Attention over a prefix tree, fed one chunk of nodes at a time. Memory is linear in the tree's size."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from editbuild.models.tree import Tree

NAME = "editbuild_tree"
QUERY_BLOCK = 128
SCORES_IN_CACHE = 2**21
RECOMPUTE_FROM = 2048


class TreeCache:
    """One layer's keys and values for the nodes seen so far."""

    def __init__(self, tree: Tree) -> None:
        self.tree, self.filled = tree, 0
        self._stores: list[torch.Tensor] = []

    def append(self, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
        """Takes [heads, chunk, dim] and returns [heads, nodes, dim]."""
        start, self.filled = self.filled, self.filled + key.shape[1]
        if key.shape[1] == len(self.tree):
            return [key, value]
        self._stores = self._stores or [new.new_empty(len(new), len(self.tree), new.shape[2]) for new in (key, value)]
        for store, new in zip(self._stores, (key, value)):
            store[:, start : self.filled] = new
        return self._stores

    def visible(self, start: int, stop: int, window: int | None) -> tuple[np.ndarray, int, np.ndarray]:
        """The keys that nodes `start:stop` need; the first key that some must not see; and a mask from there on."""
        ends, positions = self.tree.ends, self.tree.positions
        keys = np.flatnonzero(ends[:stop] > start)
        depths = positions[start:stop, None]
        if window is not None:
            keys = keys[positions[keys] > depths.min() - window]
        partial = (keys > start) | (ends[keys] < stop) | (positions[keys] <= depths.max() - (window or 2**40))
        first = int(partial.argmax()) if partial.any() else len(keys)
        tail, queries = keys[first:], np.arange(start, stop)[:, None]
        hidden = (tail > queries) | (ends[tail] <= queries)
        return keys, first, hidden if window is None else hidden | (positions[tail] <= depths - window)


def _gather(store: torch.Tensor, keys: np.ndarray) -> torch.Tensor:
    if keys[-1] - keys[0] == len(keys) - 1 and not torch.is_grad_enabled():
        return store[:, keys[0] : keys[-1] + 1]
    return store.index_select(1, torch.from_numpy(keys).to(store.device))


def _attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, first: int, hidden: torch.Tensor, softcap: float | None
) -> torch.Tensor:
    """Scaled queries [kv heads, group, block, dim] against keys and values [kv heads, keys, dim]."""
    heads, group, block, dim = q.shape
    if softcap is None and not (q.is_cpu and q.dtype == torch.bfloat16):
        mask = torch.nn.functional.pad(~hidden, (first, 0), value=True).repeat(group, 1)
        rows = q.reshape(1, heads, group * block, dim)
        mixed = torch.nn.functional.scaled_dot_product_attention(rows, k[None], v[None], mask, scale=1.0)
        return mixed.reshape(heads, group, block, -1)
    # The fused kernel has no softcap, and on a CPU it leaves the bfloat16 units idle.
    bias = torch.zeros_like(hidden, dtype=q.dtype).masked_fill_(hidden, -torch.inf)
    step = max(1, SCORES_IN_CACHE // (group * block * k.shape[1]))
    parts = []
    for some_q, some_k, some_v in zip(q.split(step), k.split(step), v.split(step)):
        scores = some_q.flatten(1, 2) @ some_k.mT
        if softcap is not None:
            scores = torch.tanh(scores / softcap) * softcap
        scores.view(len(scores), group, block, -1)[..., first:] += bias
        parts.append(scores.softmax(-1) @ some_v)
    return torch.cat(parts).view(heads, group, block, -1)


def _attend_block(
    cache: TreeCache, start: int, window: int | None, softcap: float | None, *parts: torch.Tensor
) -> torch.Tensor:
    block, keys, values = parts
    seen, first, hidden = cache.visible(start, start + block.shape[2], window)
    return _attend(
        block, _gather(keys, seen), _gather(values, seen), first, torch.from_numpy(hidden).to(block.device), softcap
    )


def tree_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: None,
    *,
    tree_cache: TreeCache,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    offset, dtype, copies = tree_cache.filled, value.dtype, len(query)
    # Copies of a stream, as in a survey, attend separately, just as heads do.
    keys, values = tree_cache.append(
        *(part.to(dtype).expand(copies, -1, -1, -1).flatten(0, 1) for part in (key, value))
    )
    queries = (query * options["scaling"]).to(dtype).flatten(0, 1).unflatten(0, (len(keys), -1))
    blocks = []
    for block in queries.split(QUERY_BLOCK, dim=2):
        attend = partial(_attend_block, tree_cache, offset, options.get("sliding_window"), options.get("softcap"))
        if block.requires_grad and len(tree_cache.tree) > RECOMPUTE_FROM:  # or backward would hold every score
            mixed = checkpoint(attend, block, keys, values, use_reentrant=False)
        else:
            mixed = attend(block, keys, values)
        blocks.append(mixed.flatten(0, 1).unflatten(0, (copies, -1)).transpose(1, 2))
        offset += block.shape[2]
    return torch.cat(blocks, dim=1), None


AttentionInterface.register(NAME, tree_attention)

"""Attention while many prompts grow by a token each. Their common prefix is stored and read once."""

from dataclasses import dataclass

import numpy as np
import torch

from editbuild.models.attention import Reach, capped
from editbuild.models.recurrence import Forward, State
from editbuild.models.spill import Spillable, SpillStore
from editbuild.models.tree import Tree, common_prefix
from editbuild.models.tree_attention import TreeKeys

GROWTH = 16  # slots added at a time, which also keeps the products' shapes few


@dataclass
class Slots:
    """Where each row's tokens lie: the shared prefix, then slots of its own. Rows are padded on the left."""

    shared: int
    nodes: np.ndarray  # [rows, slots] the prompt's node in each slot
    positions: torch.Tensor  # [rows, slots] each slot's position, or -1 for padding

    @classmethod
    def of(cls, tree: Tree) -> "Slots":
        """The slots of a tree's prompts."""
        shared = min(common_prefix(tree.paths[0], path) for path in tree.paths)
        nodes = np.full((len(tree.paths), max(map(len, tree.paths)) - shared), -1)
        for row, path in zip(nodes, tree.paths):
            row[len(row) - len(path) + shared :] = path[shared:]
        return cls(shared, nodes, torch.from_numpy(np.where(nodes < 0, -1, tree.positions[nodes])))


def filling_holes(kept: np.ndarray) -> np.ndarray:
    """The sorted rows `kept`, in the order that moves fewest of them: the last ones take the places of those gone."""
    order = np.arange(len(kept))
    order[~np.isin(order, kept)] = kept[kept >= len(kept)]
    return order


def _with_room(own: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(own, (0, 0, 0, GROWTH)).contiguous()


class DecodingKeys:
    """One layer's keys and values. Each token of a chunk is the next token of one row.

    They are changed in place, since a copy for each token would cost as much as the model's own work.
    """

    def __init__(self, slots: Slots, prompts: TreeKeys, store: SpillStore) -> None:
        """`prompts` has been through the layer."""
        self.slots, self.store = slots, store
        self._states: list[Spillable] = []  # of linear attention, the fields of a `State`
        if prompts.states:
            ends = [vars(prompts.states[path[-1]]).values() for path in prompts.tree.paths]
            self._states = [Spillable(store, torch.cat(parts)) for parts in zip(*ends)]
            return
        self._shared = Spillable(store, prompts.pairs[:, :, : slots.shared].clone())
        nodes = torch.from_numpy(np.maximum(slots.nodes, 0).ravel()).to(prompts.pairs.device)
        own = prompts.pairs.index_select(2, nodes).unflatten(2, slots.nodes.shape).transpose(1, 2)
        self._own = Spillable(store, _with_room(own))  # [2, rows, kv heads, slots, dim]

    def keep(self, rows: np.ndarray) -> None:
        """Forget the other rows."""
        if self._states:
            self._states = [Spillable(self.store, part.get()[rows]) for part in self._states]
        elif len(holes := np.flatnonzero(rows != np.arange(len(rows)))):
            with self._own.editing() as own:
                own[:, holes] = own[:, rows[holes]]

    def recur(self, forward: Forward, inputs: torch.Tensor) -> torch.Tensor:
        """See `Keys`."""
        state = State(*(part.get() for part in self._states))
        self._states = []  # frees their room for the new ones
        mixed = forward(inputs.transpose(0, 1), cache=state)
        self._states = [Spillable(self.store, part) for part in vars(state).values()]
        return mixed.transpose(0, 1)

    def _grow_if_full(self) -> None:
        rows, slots = self.slots.positions.shape
        if slots > self._own.shape[3]:
            with self._own.editing() as own:
                grown = _with_room(own[:, :rows])
            del self._own  # frees its room for the new one
            self._own = Spillable(self.store, grown)

    def _hidden(self, slots: int, window: int | None) -> torch.Tensor:
        """[rows, shared + slots]: what each row's newest token must not see."""
        own = self.slots.positions
        shared = torch.arange(self.slots.shared).expand(len(own), -1)
        positions = torch.cat([shared, torch.nn.functional.pad(own, (0, slots - own.shape[1]), value=-1)], dim=1)
        if window is None:
            return positions < 0
        return (positions < 0) | (positions <= own[:, -1:] - window)

    def attend(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, reach: Reach) -> torch.Tensor:
        """See `Keys`. The slots' positions must already include the new tokens."""
        self._grow_if_full()
        rows, slots = self.slots.positions.shape
        with self._own.editing() as own:
            own[:, :rows, :, slots - 1] = torch.stack([keys, values]).transpose(1, 2)
            return self._mix(queries, own[:, :rows], reach)

    def _mix(self, queries: torch.Tensor, own: torch.Tensor, reach: Reach) -> torch.Tensor:
        shared, by_head = self._shared.get(), queries.transpose(1, 2).contiguous()  # [kv heads, rows, group, dim]
        on_shared = (by_head.flatten(1, 2) @ shared[0].mT).unflatten(1, by_head.shape[1:3])
        on_own = (by_head.transpose(0, 1) @ own[0].mT).transpose(0, 1)
        scores = capped(torch.cat([on_shared, on_own], dim=-1), reach.softcap)
        scores.masked_fill_(self._hidden(own.shape[3], reach.window)[:, None].to(scores.device), -torch.inf)
        to_shared, to_own = scores.softmax(-1).split([self.slots.shared, own.shape[3]], dim=-1)
        from_shared = (to_shared.flatten(1, 2) @ shared[1]).unflatten(1, by_head.shape[1:3])
        from_own = (to_own.transpose(0, 1).contiguous() @ own[1]).transpose(0, 1)
        return (from_shared + from_own).transpose(1, 2)

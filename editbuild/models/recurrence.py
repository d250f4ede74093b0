"""Linear attention, as in Qwen3.5, over a prefix tree. Its state follows one branch at a time.

Such a layer has no keys and values. What stands in for them here is its input, from which transformers' own module
computes the state.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from editbuild.models.tree import Tree

Forward = Callable[..., torch.Tensor]
"""The module's own: [rows, tokens, hidden] and a `cache` in, the same shape out."""


@dataclass
class State:
    """What the module remembers of the tokens so far, by row. The methods are those that it calls on its cache."""

    recent: torch.Tensor | None = None  # [rows, channels, tokens] the last inputs of its convolution
    memory: torch.Tensor | None = None  # [rows, heads, key dim, value dim]

    def get_conv_state(self, *_: object, **__: object) -> torch.Tensor | None:
        return self.recent

    def update_conv_state(self, new: torch.Tensor, *_: object, conv_kernel_size: int, **__: object) -> torch.Tensor:
        before = new.new_zeros(*new.shape[:2], conv_kernel_size) if self.recent is None else self.recent
        joined = torch.cat([before, new], dim=2)
        self.recent = joined[..., -conv_kernel_size:].clone()
        return joined

    def is_recording_past(self, *_: object) -> bool:
        """Or the module would write into `recent`, which other branches share."""
        return True

    def get_recurrent_state(self, *_: object, **__: object) -> torch.Tensor | None:
        return self.memory

    def get_recurrent_states_to_keep(self, *_: object) -> int:
        return 0

    def update_recurrent_state(self, memory: torch.Tensor, *_: object) -> None:
        self.memory = memory


def follow_branches(
    forward: Forward, tree: Tree, nodes: np.ndarray, inputs: torch.Tensor, states: dict[int, State]
) -> torch.Tensor:
    """Run `inputs` [copies, nodes, hidden] of sorted `nodes`, one unbranched run at a time.

    `states` holds the state after a node. It must have those of the nodes' parents outside `nodes`, and gains that of
    each run's last node.
    """
    parents = tree.parents[nodes]
    starts = np.flatnonzero(np.r_[True, (parents[1:] != nodes[:-1]) | tree.stops[nodes[:-1]]])
    outputs = []
    for start, stop in zip(starts, [*starts[1:], len(nodes)]):
        state = State(**vars(states[parents[start]])) if parents[start] >= 0 else State()
        outputs.append(forward(inputs[:, start:stop], cache=state))
        states[nodes[stop - 1]] = state
    return torch.cat(outputs, dim=1)

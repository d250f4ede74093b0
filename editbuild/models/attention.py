"""The attention that the runner plugs into transformers' layers. Which keys a token sees is up to a `Keys` object."""

from typing import NamedTuple, Protocol

import torch
from torch.nn import functional
from transformers import AttentionInterface

from editbuild.models.recurrence import Forward

NAME = "editbuild"
SCORES_IN_CACHE = 2**21


class Reach(NamedTuple):
    """What a layer says about its attention."""

    window: int | None
    softcap: float | None


class Keys(Protocol):
    """One layer's keys and values of tokens outside the current chunk, and who may see them."""

    def attend(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, reach: Reach) -> torch.Tensor:
        """Mix values for a chunk's scaled queries [kv heads, group, tokens, dim].

        `keys` and `values` [kv heads, tokens, dim] are the chunk's own. The result has the shape of `queries`.
        """

    def recur(self, forward: Forward, inputs: torch.Tensor) -> torch.Tensor:
        """In place of `attend`, for linear attention. `inputs` and the result are [copies, tokens, hidden]."""


def capped(scores: torch.Tensor, softcap: float | None) -> torch.Tensor:
    """Attention scores or logits, squeezed under a soft cap if there is one."""
    return torch.tanh(scores / softcap) * softcap if softcap else scores


def masked_attention(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, hidden: torch.Tensor, softcap: float | None
) -> torch.Tensor:
    """Shapes as in `Keys.attend`. `hidden` [tokens, n] masks the last `n` keys; every query sees those before."""
    heads, group, tokens, dim = queries.shape
    seen_by_all = keys.shape[1] - hidden.shape[1]
    if softcap is None and not (queries.is_cpu and queries.dtype == torch.bfloat16):
        mask = functional.pad(~hidden, (seen_by_all, 0), value=True).repeat(group, 1)
        rows = queries.reshape(1, heads, group * tokens, dim)
        mixed = functional.scaled_dot_product_attention(rows, keys[None], values[None], mask, scale=1.0)
        return mixed.reshape(heads, group, tokens, -1)

    # The fused kernel has no softcap, and on a CPU it leaves the bfloat16 units idle.
    bias = torch.zeros_like(hidden, dtype=queries.dtype).masked_fill_(hidden, -torch.inf)
    if queries.requires_grad:  # autograd would copy all the scores to add to a slice of them
        bias, seen_by_all = functional.pad(bias, (seen_by_all, 0)), 0
    heads_at_once = max(1, SCORES_IN_CACHE // (group * tokens * keys.shape[1]))
    parts = []
    for q, k, v in zip(queries.split(heads_at_once), keys.split(heads_at_once), values.split(heads_at_once)):
        scores = capped(q.flatten(1, 2) @ k.mT, softcap).unflatten(1, (group, tokens))
        if seen_by_all:
            scores[..., seen_by_all:] += bias
        else:
            scores = scores + bias
        parts.append(scores.flatten(1, 2).softmax(-1) @ v)
    return torch.cat(parts).view(heads, group, tokens, -1)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: None,
    *,
    editbuild_keys: Keys,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: object,
) -> tuple[torch.Tensor, None]:
    """Transformers' signature: [copies, heads, tokens, dim] in, [copies, tokens, heads, dim] out."""
    dtype, copies = value.dtype, len(query)
    # Copies of a stream, as in a survey, attend separately, just as heads do.
    keys = key.to(dtype).expand(copies, -1, -1, -1).flatten(0, 1)
    values = value.expand(copies, -1, -1, -1).flatten(0, 1)
    queries = (query * scaling).to(dtype).flatten(0, 1).unflatten(0, (len(keys), -1))
    mixed = editbuild_keys.attend(queries, keys, values, Reach(sliding_window, softcap))
    return mixed.flatten(0, 1).unflatten(0, (copies, -1)).transpose(1, 2), None


AttentionInterface.register(NAME, _attention)

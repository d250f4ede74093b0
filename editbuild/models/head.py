"""Log-probabilities from final states, a few positions at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from editbuild.models.attention import capped
from editbuild.models.kernels import linear
from editbuild.models.weights import Weights

LOGITS_AT_ONCE = 2**23
_WEIGHTS_AT_ONCE = 2**25
_LARGEST_WHOLE_HEAD = 2**27  # weights; a larger one stays as stored, and is cast a block at a time


class BlockProduct(torch.autograd.Function):
    """States times a matrix that comes in blocks of rows. Autograd alone would keep every cast block."""

    @staticmethod
    def forward(context: Any, states: torch.Tensor, blocks: Callable[[], Iterator[torch.Tensor]]) -> torch.Tensor:
        context.blocks = blocks
        return torch.cat([linear(states, block) for block in blocks()], dim=1)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        total, start = torch.zeros(()), 0
        for block in context.blocks():
            total = total + (gradient[:, start : start + len(block)].to(block.device) @ block).float()
            start += len(block)
        return total, None


class Head:
    """In float32 by default: bfloat16 rounds a logit of 20 to the nearest 0.125."""

    def __init__(self, weights: Weights, dtype: torch.dtype = torch.float32) -> None:
        self._weights, self._norm, self._dtype = weights, weights.text.norm, dtype
        self._softcap = getattr(weights.text.config, "final_logit_softcapping", None)
        self._matrix = weights.model.lm_head.weight.detach()
        self._rows = max(128, LOGITS_AT_ONCE // len(self._matrix))
        self._is_whole = self._matrix.numel() <= _LARGEST_WHOLE_HEAD
        if self._is_whole:
            self._matrix = self._matrix.to(dtype)

    def spans(self, positions: int) -> Iterator[slice]:
        """Slices that cover so many positions, each few enough to hold its logits."""
        return (slice(start, start + self._rows) for start in range(0, positions, self._rows))

    def _normed(self, states: torch.Tensor) -> torch.Tensor:
        return self._norm(states.to(self._norm.weight.device)).to(self._matrix.device)

    def _blocks(self) -> Iterator[torch.Tensor]:
        vocabulary, hidden = self._matrix.shape
        step = _WEIGHTS_AT_ONCE // hidden
        for start in range(0, vocabulary, step):
            yield self._weights.head_rows(slice(start, start + step)).to(self._dtype)

    def _logits(self, normed: torch.Tensor) -> torch.Tensor:
        return linear(normed, self._matrix) if self._is_whole else BlockProduct.apply(normed, self._blocks)

    def _log_probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        if self._softcap:
            logits = torch.tanh(logits.float() / self._softcap) * self._softcap
        return logits.log_softmax(-1, dtype=torch.float32)

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        """[positions, hidden] to float32 [positions, vocabulary]."""
        return capped(self._logits(self._normed(states)).float(), self._softcap)

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        """[positions, hidden] to float32 [positions, vocabulary]."""
        return self._log_probabilities(self._logits(self._normed(states)))

    def beside(self, reference: torch.Tensor, others: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
        """The reference's log-probabilities, then each other's.

        The others share the reference's rounding, so even a bfloat16 head keeps a small difference between them.
        """
        normed = self._normed(reference)
        logits = self._logits(normed).float()
        yield self._log_probabilities(logits)
        for states in others:
            yield self._log_probabilities(self._logits(self._normed(states) - normed).float().add_(logits))


def divergence(reference: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """KL(reference || other) per position, from log-probabilities. Suppressed tokens (-inf) count as zero."""
    return (reference - other).mul_(reference.exp()).nansum(-1)

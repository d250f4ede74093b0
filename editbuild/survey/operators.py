"""Operators that remove an axis from a state. They turn its direction and keep its length."""

import math
from dataclasses import dataclass
from typing import Literal

import torch

from editbuild.errors import CheckFailed, InputError

TURN_TOLERANCE = 2e-3  # radians
_MOST_ALIGNED = 1 - 1e-6


@dataclass(frozen=True)
class Operator:
    """With `alpha` the cosine between state and axis:

    projection  removes the axis, for either sign of alpha
    shaped      where `alpha >= a`, removes the share `b * ((alpha - a) / (1 - a))**p` of it
    repulsion   where `alpha >= a`, lands at alignment `b`
    """

    kind: Literal["projection", "shaped", "repulsion"]
    a: float = 0.0
    p: float = 0.0
    b: float = 1.0

    def __post_init__(self) -> None:
        most_b = self.a if self.kind == "repulsion" else 1
        if self.kind not in ("projection", "shaped", "repulsion") or not (
            0 <= self.a < 1 and self.p >= 0 and 0 <= self.b <= most_b
        ):
            raise InputError(f"{self}: needs a known kind, 0 <= a < 1, p >= 0, and b from 0 to 1 (to a for repulsion)")

    @property
    def name(self) -> str:
        """Its kind and the settings that this kind reads."""
        if self.kind == "projection":
            return "projection"
        return f"shaped-a{self.a:g}-p{self.p:g}" if self.kind == "shaped" else f"repulsion-a{self.a:g}-b{self.b:g}"

    def rescaled(self, unit: float) -> "Operator":
        """With its alignments read as multiples of `unit`."""
        a, b = (min(value * unit, _MOST_ALIGNED) for value in (self.a, self.b))
        return Operator(self.kind, a, self.p, b if self.kind == "repulsion" else self.b)

    def removed_share(self, alpha: torch.Tensor) -> torch.Tensor:
        """How much of each alignment in `alpha` [...] projection or shaping takes away."""
        if self.kind == "projection":
            return torch.ones_like(alpha)
        return self.b * (1 - (1 - alpha) / (1 - self.a)).clamp(0, 1) ** self.p

    def acts_on(self, alpha: torch.Tensor) -> torch.Tensor:
        """Which of the states with alignments `alpha` [...] move."""
        return alpha != 0 if self.kind == "projection" else alpha >= self.a

    def turn(self, alpha: torch.Tensor) -> torch.Tensor:
        """The closed form of the angle by which a state turns."""
        alpha = alpha.cpu().double().clamp(-1, 1)  # MPS has no float64
        share = self.removed_share(alpha)
        if self.kind == "projection":
            return alpha.abs().asin()
        if self.kind == "repulsion":
            return (math.acos(self.b) - alpha.acos()).abs()
        return alpha.asin() - torch.atan2(alpha * (1 - share), (1 - alpha * alpha).sqrt())


def _length(vectors: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(vectors, dim=-1)


def alignment(states: torch.Tensor, axis: torch.Tensor) -> torch.Tensor:
    """[...] the cosines between `states` [..., hidden] and a unit `axis` [hidden]."""
    return (states @ axis / _length(states).clamp_min(1e-30)).clamp(-1, 1)


def apply(
    operator: Operator, states: torch.Tensor, axis: torch.Tensor, mask: torch.Tensor | None = None
) -> torch.Tensor:
    """`states` [..., hidden], a unit `axis` [hidden], and a `mask` [...] of the positions that may move."""
    alpha = alignment(states, axis)
    moving = operator.acts_on(alpha) if mask is None else operator.acts_on(alpha) & mask
    rows, alpha = states[moving], alpha[moving]
    length = _length(rows)
    rest = rows - (alpha * length)[:, None] * axis
    rest -= (rest @ axis)[:, None] * axis  # again: near the axis, what is left is mostly rounding error
    across = _length(rest) / length.clamp_min(1e-30)
    if (aligned := across < 1e-6).any():  # no direction of their own to keep, so they take a fixed one
        spare = -axis * axis[axis.abs().argmin()]
        spare[axis.abs().argmin()] += 1
        rest[aligned] = spare
    if operator.kind == "repulsion":
        angle = torch.full_like(alpha, math.asin(operator.b))
    else:
        angle = torch.atan2(alpha * (1 - operator.removed_share(alpha)), across)
    result = states.clone()
    result[moving] = (length * angle.sin())[:, None] * axis + (length * angle.cos() / _length(rest))[:, None] * rest
    return result


def check_contract(
    operator: Operator, before: torch.Tensor, after: torch.Tensor, axis: torch.Tensor, mask: torch.Tensor
) -> torch.Tensor:
    """Each state's measured turn, which must match the closed form."""
    alpha = alignment(before, axis)
    moving = operator.acts_on(alpha) & mask
    if ((before != after).any(-1) & ~moving).any():
        raise CheckFailed(f"{operator.name}: a state moved that is masked out or below the threshold")
    old, new = before[moving], after[moving]
    measured = 2 * torch.atan2(_length(new - old), _length(new + old))  # exact for equal lengths, which is checked too
    if not torch.allclose(_length(new), _length(old), rtol=1e-4):
        raise CheckFailed(f"{operator.name}: a state changed its length")
    if not ((error := (measured.cpu() - operator.turn(alpha[moving])).abs()) <= TURN_TOLERANCE).all():
        raise CheckFailed(f"{operator.name}: a turn is {float(error.max()):.1e} rad from its closed form")
    return torch.zeros_like(alpha).masked_scatter_(moving, measured)

"""The one Edit type, and what the solve knows about a layer."""

from dataclasses import dataclass

import numpy as np

from editbuild.solve import exact

PARTS = ("gate", "up", "down")


@dataclass(frozen=True)
class Replacement:
    """A neuron and its three vectors, each [hidden]."""

    neuron: int
    gate: np.ndarray
    up: np.ndarray
    down: np.ndarray


Edit = dict[int, Replacement]
"""By layer."""
Figures = dict[int, dict[str, float]]
"""By layer: the gate's AUC, rho and eta."""


@dataclass(frozen=True)
class Layer:
    """What the checkpoint and the capture say about one layer. Vectors are float64 [hidden]."""

    old: Replacement
    width: int
    matrix_norms: np.ndarray  # [3], in the order of PARTS
    gain: np.ndarray | None  # of the post-MLP norm, if there is one
    scalar: float
    through: float  # product of the scalars of unedited layers since the last edited one
    shift: np.ndarray  # mean of teacher minus plain output over ON positions
    halves: np.ndarray  # [2, hidden] the same for each half of the tasks
    mlp_direction: np.ndarray  # mean of m / rms(m) over ON positions
    mlp_rms: np.ndarray  # [tokens] rms(m) of each sampled token


def relative_changes(old: Replacement, new: Replacement, matrix_norms: np.ndarray) -> np.ndarray:
    """[3] `norm(dW) / norm(W)`."""
    changes = np.array([exact.norm(getattr(new, part) - getattr(old, part)) for part in PARTS])
    return changes / np.maximum(matrix_norms, 1e-30)

"""What a checkpoint alone says about the layers that an edit changes."""

import math
from collections.abc import Mapping

import numpy as np
import torch

from editbuild.edit import PARTS, Layer, Neuron
from editbuild.errors import InputError
from editbuild.models.checkpoint import Checkpoint
from editbuild.models.families import matrix_path


def describe_layers(checkpoint: Checkpoint, neurons: Mapping[int, int]) -> dict[int, Layer]:
    """`neurons` gives, for each layer to edit, the index of the neuron to replace."""
    layers, previous = {}, -1
    for index in sorted(neurons):
        layers[index] = describe_layer(checkpoint, index, neurons[index], previous)
        previous = index
    return layers


def describe_layer(
    checkpoint: Checkpoint, index: int, neuron: int, previous: int, matrix_norms: np.ndarray | None = None
) -> Layer:
    """`previous` is the edited layer below this one, or -1. The matrices are read unless their norms are given."""
    scalar = checkpoint.scalar(index)
    if scalar <= 0:
        raise InputError(f"layer {index} has layer_scalar {scalar}; leave it out with the recipe's layers key")
    if matrix_norms is None:
        matrices = (checkpoint.tensor(f"{matrix_path(index, part)}.weight") for part in PARTS)
        matrix_norms = np.array(list(map(matrix_norm, matrices)))
    gate, up, down = checkpoint.neuron(index, neuron)
    return Layer(
        old=Neuron(neuron, gate, up, down).map(lambda vector: vector.double().numpy()),
        width=checkpoint.width(index),
        matrix_norms=matrix_norms,
        gain=checkpoint.gain(index),
        scalar=scalar,
        through=float(math.prod(checkpoint.scalar(skipped) for skipped in range(previous + 1, index))),
    )


def matrix_norm(weight: torch.Tensor) -> float:
    """The Frobenius norm, without a float32 copy of the whole matrix."""
    rows = torch.cat([block.float().norm(dim=1) for block in weight.split(64)])
    return float(rows.cpu().double().norm())

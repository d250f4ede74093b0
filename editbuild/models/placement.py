"""Where each layer runs, and which weights stay there. It follows from sizes alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from editbuild.models import devices
from editbuild.models.devices import CPU
from editbuild.models.shape import Shape

GPU_SHARE = 0.9  # the allocator loses the rest to fragments
WORKING_LAYERS = 8  # a pass's own tensors take about as much as so many layers' weights, ...
LEAST_SPARE_BYTES = 2e9  # ... and stored activations get at least this


@dataclass(frozen=True)
class Placement:
    """What is not a layer, such as the head, lies with the first one."""

    devices: list[torch.device]  # by layer
    ready: bool
    """Whether all weights stay in memory in the dtype that they run in."""
    held: int
    """If not, so many of the lowest layers stay on their GPU as they are stored. The others are read at each use."""
    spare: dict[torch.device, float]
    """The bytes that activations may take beside the weights."""


def budgets(shape: Shape, memory_gb: float | None) -> dict[torch.device, float]:
    """The bytes that weights may take on each device, the roomiest first."""
    free = devices.gpus()
    if not free:
        return {CPU: devices.host_bytes() if memory_gb is None else memory_gb * 1e9}
    working = WORKING_LAYERS * max(shape.layer_bytes) + LEAST_SPARE_BYTES
    left = np.inf if memory_gb is None else memory_gb * 1e9
    found: dict[torch.device, float] = {}
    for gpu in sorted(free, key=free.__getitem__, reverse=True):
        room = min(max(GPU_SHARE * free[gpu] - working, 0), left)
        if room or not found:
            found[gpu], left = room, left - room
    return found


def place(shape: Shape, stored_bytes: Sequence[float], memory_gb: float | None) -> Placement:
    """`stored_bytes` is each layer's size in the checkpoint."""
    rooms = budgets(shape, memory_gb)
    first = next(iter(rooms))
    if first == CPU:
        spare = {CPU: max(rooms[CPU] - shape.weight_bytes, LEAST_SPARE_BYTES)}
        return Placement([CPU] * shape.depth, shape.weight_bytes <= rooms[CPU], 0, spare)

    # A GPU unpacks a layer in milliseconds, so unpacked weights are never worth a second GPU or a crowded first one.
    is_larger_unpacked = sum(shape.layer_bytes) > 1.01 * sum(stored_bytes)
    stays_packed = is_larger_unpacked and shape.weight_bytes > rooms[first] / 2
    rooms[first] -= shape.weight_bytes - sum(shape.layer_bytes)
    places, left = _fill(stored_bytes if stays_packed else shape.layer_bytes, rooms)

    held = len(places)
    spare = {gpu: max(left[gpu], 0) + LEAST_SPARE_BYTES for gpu in {first, *places}} | {CPU: devices.host_bytes()}
    return Placement(places + [first] * (shape.depth - held), held == shape.depth and not stays_packed, held, spare)


def _fill(
    sizes: Sequence[float], rooms: Mapping[torch.device, float]
) -> tuple[list[torch.device], dict[torch.device, float]]:
    """The device of each of the lowest layers that find room, and the room that is left. Few devices are used."""
    places: list[torch.device] = []
    left = dict(rooms)
    for device in rooms:
        while len(places) < len(sizes) and sizes[len(places)] <= left[device]:
            left[device] -= sizes[len(places)]
            places.append(device)
    return places, left


def as_loaded(shape: Shape, places: list[torch.device], memory_gb: float | None) -> Placement:
    """For a model that the caller has already put on its devices."""
    rooms = {CPU: devices.host_bytes()} | budgets(shape, memory_gb)
    spare = {device: max(rooms.get(device, 0), LEAST_SPARE_BYTES) for device in {CPU, *places}}
    return Placement(places, True, len(places), spare)

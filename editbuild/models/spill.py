"""Keeps tensors on their device up to a budget, then in the machine's memory, then on disk."""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np
import torch

from editbuild.models.devices import CPU

MOST_DISK_BYTES = 32e9


class SpillStore:
    """A budget of bytes on each device, and a temporary file for what is past them."""

    def __init__(self, rooms: Mapping[torch.device, float], folder: Path | None = None) -> None:
        self.rooms = defaultdict(float, rooms)
        self.folder, self.spilled_bytes = folder, 0
        self.free_offsets: dict[int, list[int]] = defaultdict(list)

    @property
    def is_crowded(self) -> bool:
        """Whether so much is on disk that what can be computed again should be dropped."""
        in_use = self.spilled_bytes - sum(size * len(offsets) for size, offsets in self.free_offsets.items())
        if not in_use:
            return False
        return in_use > min(MOST_DISK_BYTES, shutil.disk_usage(self.folder or tempfile.gettempdir()).free / 2)

    @cached_property
    def file(self) -> IO[bytes]:
        """Made when it is first needed."""
        return tempfile.TemporaryFile(dir=self.folder)  # nameless, so a kill leaves nothing behind


class Spillable:
    """A tensor in a store. Dropping it frees its place."""

    def __init__(self, store: SpillStore, tensor: torch.Tensor) -> None:
        self._store, self._size, self._offset = store, tensor.nbytes, -1
        self.shape, self._dtype, self._device = tensor.shape, tensor.dtype, tensor.device
        self._tensor: torch.Tensor | None = None
        for home in (self._device, CPU):
            if self._size <= store.rooms[home] or tensor.requires_grad:
                self._tensor, self._home = tensor.to(home), home
                store.rooms[home] -= self._size
                return
        self._slot = 1 << max(self._size - 1, 63).bit_length()  # few sizes, so that streams reuse each other's places
        if not store.free_offsets[self._slot]:
            store.free_offsets[self._slot].append(store.spilled_bytes)
            store.spilled_bytes += self._slot
        self._offset = store.free_offsets[self._slot].pop()
        store.file.seek(self._offset)
        store.file.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)

    def get(self) -> torch.Tensor:
        """The tensor, on the device that it came from."""
        if self._tensor is not None:
            return self._tensor.to(self._device)
        raw = torch.empty(self._size, dtype=torch.uint8)
        self._store.file.seek(self._offset)
        self._store.file.readinto(raw.numpy().data)  # type: ignore[attr-defined]
        return raw.view(self._dtype).view(self.shape).to(self._device)

    @contextmanager
    def editing(self) -> Iterator[torch.Tensor]:
        """The tensor, for changes that are kept. On disk it is mapped, so only what changes is written."""
        home = self._tensor
        if home is None:
            self._store.file.flush()
            mapped = np.memmap(self._store.file, np.uint8, "r+", self._offset, self._size)
            home = torch.from_numpy(mapped).view(self._dtype).view(self.shape)
        tensor = home.to(self._device)
        yield tensor
        if tensor.device != home.device:
            home.copy_(tensor)

    def __del__(self) -> None:
        if self._tensor is not None:
            self._store.rooms[self._home] += self._size
        elif self._offset >= 0:
            self._store.free_offsets[self._slot].append(self._offset)

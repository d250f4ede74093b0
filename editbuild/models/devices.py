"""The devices that this process may use, and how much of each is free."""

import os
from typing import TypeVar

import psutil
import torch
from torch.utils._pytree import tree_map_only

CPU = torch.device("cpu")
FREE_MEMORY_SHARE = 0.6
Nested = TypeVar("Nested")


def gpus() -> dict[torch.device, float]:
    """Each GPU's free bytes. One of several processes gets only its own."""
    numbers = list(range(torch.cuda.device_count()))
    if numbers and "LOCAL_RANK" in os.environ:
        numbers = [int(os.environ["LOCAL_RANK"]) % len(numbers)]
    free = {}
    for number in numbers:
        cached = torch.cuda.memory_reserved(number) - torch.cuda.memory_allocated(number)  # by torch, for this process
        free[torch.device("cuda", number)] = float(torch.cuda.mem_get_info(number)[0] + cached)
    return free


def host_bytes() -> float:
    """What this process may take of the machine's own memory."""
    return psutil.virtual_memory().available * FREE_MEMORY_SHARE / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def has_bfloat16() -> bool:
    """Whether the device that a model would run on multiplies in bfloat16 natively."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(flag) for flag in ("avx512_bf16", "amx_bf16", "bf16"))


def moved(values: Nested, device: torch.device) -> Nested:
    """Lists and dicts with each tensor in them on a device."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), values)

"""compressed-tensors' packed w4a16: the one quantization that editbuild reads."""

from functools import cache
from typing import Any

import torch

from editbuild.errors import InputError, import_extra

_BLOCK_ELEMENTS = 2**21  # unpacked in pieces that stay in the CPU's cache
_GPU_BLOCK_ELEMENTS = 2**26
_RUN_TYPES = {torch.bfloat16: torch.uint16, torch.float16: torch.uint16, torch.float32: torch.uint8}


def check_quantization(config: dict[str, Any]) -> bool:
    """Whether the model is w4a16. Any other quantization is refused by name."""
    scheme = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if config.get("quantization") or (scheme and "bits" in scheme and "quant_method" not in scheme):
        raise InputError("this checkpoint is quantized for MLX, which is not supported; build on the original one")
    if not scheme:
        return False
    method = scheme.get("quant_method", "bitsandbytes" if "load_in_4bit" in scheme else "unknown")
    problems = []
    if method == "compressed-tensors":
        problems += [key for key in ("transform_config", "sparsity_config") if scheme.get(key)]
        for group in (scheme.get("config_groups") or {"": {}}).values():
            weights = group.get("weights") or {}
            found = weights | {
                "format": group.get("format") or scheme.get("format"),
                "input_activations": group.get("input_activations"),
            }
            found = {"symmetric": True, "type": "int", "strategy": "group"} | {
                k: v for k, v in found.items() if v is not None
            }
            wanted = {
                "format": "pack-quantized",
                "num_bits": 4,
                "type": "int",
                "symmetric": True,
                "strategy": "group",
                "input_activations": None,
            }
            problems += [f"{key} = {found.get(key)}"[:40] for key, value in wanted.items() if found.get(key) != value]
            problems += ["actorder = group"] if weights.get("actorder") in ("group", "dynamic", True) else []
        if not problems:
            return True
    raise InputError(
        f"quantization '{method}'{' with ' + ', '.join(problems) if problems else ''} is not supported; "
        "editbuild reads unquantized weights and compressed-tensors w4a16 (symmetric int4 groups)"
    )


@cache
def _levels(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The library's reading of every run of packed bytes that unpacks to 64 bits, so that one lookup decodes it."""
    unpack, count = import_extra("compressed_tensors.compressors", "w4a16").unpack_from_int32, 8 // dtype.itemsize
    runs = torch.arange(16**count, dtype=torch.int32)[:, None]
    return unpack(runs, 4, torch.Size((len(runs), count))).to(device, dtype).view(torch.int64).flatten()


def dequantize(packed: torch.Tensor, scale: torch.Tensor, columns: int) -> torch.Tensor:
    """[rows, columns] in the scale's dtype, as servers compute it, from int32 [rows, columns / 8]."""
    if packed.dtype != torch.int32 or scale.dtype not in _RUN_TYPES:
        raise InputError(f"w4a16 weights packed as {packed.dtype} with {scale.dtype} scales are not supported")
    levels = _levels(scale.dtype, packed.device)
    weight = torch.empty(len(packed), columns, dtype=scale.dtype, device=packed.device)
    step = max(1, (_BLOCK_ELEMENTS if packed.is_cpu else _GPU_BLOCK_ELEMENTS) // columns)
    for words, scales, block in zip(packed.split(step), scale.split(step), weight.split(step)):
        dense = words.clone(memory_format=torch.contiguous_format).flatten()
        runs = dense.view(_RUN_TYPES[scale.dtype]).long().view(len(words), -1)
        torch.gather(levels.expand(len(runs), -1), 1, runs, out=block.view(torch.int64))
        block.view(len(block), scales.shape[1], -1).mul_(scales[:, :, None])
    return weight

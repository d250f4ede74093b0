"""How matrix products are run."""

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_WORTH_ONEDNN = 2**24  # multiply-adds


def linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`functional.linear` in the weight's dtype, so that a float32 stream can pass through bfloat16 layers."""
    if weight.dtype == torch.float16:  # too narrow for Gemma 4's activations
        weight, bias = weight.float(), None if bias is None else bias.float()
    input = input.to(weight.dtype).contiguous()  # a strided input would make torch copy the weight for every row
    is_large = input.numel() * len(weight) > _WORTH_ONEDNN
    if is_large and weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        # On AMD processors oneDNN is up to twice as fast as MKL, and most of all for few rows.
        # It keeps the very tensor for the backward pass. A view stays valid when a streamed layer is unloaded.
        return functional.linear(input.to_mkldnn(), weight.view_as(weight), bias).to_dense()
    return functional.linear(input, weight, bias)


class FastLinear(TorchFunctionMode):
    """Inside it, every linear layer runs through `linear`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (linear if func is functional.linear else func)(*args, **(kwargs or {}))

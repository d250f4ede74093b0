"""How matrix products are run."""

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_WORTH_A_CONVOLUTION = 2**24  # multiply-adds


def linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`functional.linear` in the weight's dtype, so that a float32 stream can pass through bfloat16 layers."""
    if weight.dtype == torch.float16:  # too narrow for Gemma 4's activations
        weight, bias = weight.float(), None if bias is None else bias.float()
    input = input.to(weight.dtype).contiguous()  # a strided input would make torch copy the weight for every row
    if not (weight.is_cpu and weight.dtype == torch.float32 and input.numel() * len(weight) > _WORTH_A_CONVOLUTION):
        return functional.linear(input, weight, bias)
    # The same product as a 1x1 convolution reaches oneDNN, which on AMD processors is twice as fast as MKL.
    image = input.reshape(1, -1, 1, input.shape[-1]).permute(0, 3, 1, 2)
    return functional.conv2d(image, weight[:, :, None, None], bias).permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)


class FastLinear(TorchFunctionMode):
    """Inside it, every linear layer runs through `linear`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (linear if func is functional.linear else func)(*args, **(kwargs or {}))

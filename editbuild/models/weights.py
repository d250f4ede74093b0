"""Putting a checkpoint's weights into transformers' model: all at once, or one layer at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from editbuild.errors import InputError
from editbuild.models import devices
from editbuild.models.checkpoint import Checkpoint, StoredTensor
from editbuild.models.placement import as_loaded, place
from editbuild.models.shape import Shape


def compute_dtype(setting: str, stored: torch.dtype) -> torch.dtype:
    """The dtype to run in, for a recipe's `capture.dtype` and the checkpoint's own."""
    if setting != "auto":
        return getattr(torch, setting)
    return torch.bfloat16 if devices.has_bfloat16() and stored == torch.bfloat16 else torch.float32


def _placeholder(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Takes no memory, lets PEFT wrap the module, and poisons any result that reads it by mistake."""
    poison = torch.nan if like.is_floating_point() else 0
    return torch.full((1,), poison, dtype=like.dtype, device=device).expand(like.shape)


@contextmanager
def borrowed(model: torch.nn.Module) -> Iterator[None]:
    """Freeze a model and switch off its dropout, then put both back as they were."""
    training = {module: module.training for module in model.modules()}
    trainable = {parameter: parameter.requires_grad for parameter in model.parameters()}
    model.eval().requires_grad_(False)
    try:
        yield
    finally:
        for module, flag in training.items():
            module.training = flag
        for parameter, flag in trainable.items():
            parameter.requires_grad_(flag)


class Weights:
    """Transformers' model. If its weights are `streamed`, a layer has them only inside `layer`."""

    def __init__(self, checkpoint: Checkpoint, dtype: str = "auto", memory_gb: float | None = None) -> None:
        self.checkpoint = checkpoint
        self.model = checkpoint.model
        if self.model is None:
            self.model = checkpoint.skeleton(compute_dtype(dtype, checkpoint.stored_dtype))
        self.text = self.model.get_submodule(checkpoint.family.text_path)
        matrices = self.text.layers[0].mlp.up_proj.weight.dtype
        self.is_half = matrices == torch.float16  # Gemma 4's MLP overflows it, so `linear` computes in float32
        self.dtype: torch.dtype = torch.float32 if self.is_half else matrices
        self.shape = Shape.of(self.text)
        self._unloaded: list[list[tuple[str, torch.Tensor]]] = [[] for _ in self.text.layers]
        self._held: dict[str, StoredTensor] = {}
        if checkpoint.model is None:
            self.placement = place(self.shape, self._stored_bytes(), memory_gb)
            self._fill()
        else:
            self.placement = as_loaded(self.shape, self._loaded_devices(), memory_gb)
        self.streamed = not self.placement.ready

    def holds_backward_pass(self, tokens: int) -> bool:
        """Whether all that a backward pass over so many tokens keeps fits in memory, the weights included."""
        spare = min(self.placement.spare[device] for device in self.placement.devices)
        return not (self.streamed or self.is_half) and tokens * self.shape.backward_bytes < spare / 2

    def head_rows(self, rows: slice) -> torch.Tensor:
        """Part of the output matrix. A CPU that streams the layers reads this anew too, so that it does not stay."""
        matrix = self.model.lm_head.weight.detach()
        if not (self.streamed and matrix.is_cpu):
            return matrix[rows]
        name = "embed_tokens.weight" if self.model.config.tie_word_embeddings else "lm_head.weight"
        return self.checkpoint.tensor(name, rows)

    def _loaded_devices(self) -> list[torch.device]:
        if any(parameter.is_meta for parameter in self.text.parameters()):
            raise InputError(
                "the loaded model has layers offloaded to the CPU or the disk; pass its folder or Hub id in its place, "
                "and editbuild will read what does not fit a layer at a time"
            )
        return [layer.input_layernorm.weight.device for layer in self.text.layers]

    def _stored_bytes(self) -> list[int]:
        sizes = []
        for index, layer in enumerate(self.text.layers):
            sizes.append(sum(self.checkpoint.stored(f"layers.{index}.{name}").nbytes for name in layer.state_dict()))
        return sizes

    def _fill(self) -> None:
        places = self.placement.devices
        _make_room(self.model, places[0])
        for layer, device in zip(self.text.layers, places):
            _make_room(layer, device)
        for name, tensor in self.text.state_dict(keep_vars=True).items():
            if self.placement.ready or tensor.ndim < 2 or not name.startswith("layers."):
                self._load(name, tensor)
            else:
                # Kept by reference, so that layers can still be loaded after PEFT has renamed their modules.
                index = int(name.split(".")[1])
                self._unloaded[index].append((name, tensor))
                if index < self.placement.held:
                    self._held[name] = self.checkpoint.stored(name).to(tensor.device)
        if self.model.config.tie_word_embeddings:
            self.model.lm_head.weight = self.text.embed_tokens.weight
        else:
            self._load("lm_head.weight", self.model.lm_head.weight)

    def _load(self, name: str, target: torch.Tensor) -> None:
        value = (self._held.get(name) or self.checkpoint.stored(name)).to(target.device).unpacked()
        if value.shape != target.shape:
            raise InputError(f"{name} has shape {list(value.shape)}, but config.json implies {list(target.shape)}")
        stays_as_stored = not self.placement.ready and name.startswith(("embed_tokens", "lm_head"))
        target.data = value if stays_as_stored else value.to(target.dtype)

    @contextmanager
    def layer(self, index: int) -> Iterator[Any]:
        """The decoder layer, with its weights present."""
        try:
            for name, tensor in self._unloaded[index]:
                self._load(name, tensor)
            yield self.text.layers[index]
        finally:
            for _, tensor in self._unloaded[index]:  # a backward pass holds views of them, which stay valid
                tensor.data = _placeholder(tensor, tensor.device)


def _make_room(part: torch.nn.Module, device: torch.device) -> None:
    """Move part of a skeleton to a device, with placeholders for its parameters."""
    for module in part.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(_placeholder(parameter, device), requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))

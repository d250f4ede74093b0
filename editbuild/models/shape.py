"""The sizes that decide what running a model costs. They need no weights."""

from dataclasses import dataclass

import torch

from editbuild.models.families import mixer_of


@dataclass(frozen=True)
class Shape:
    """Of a text model, in the dtype that it runs in."""

    depth: int
    hidden: int
    layer_parameters: int  # of all layers
    head_parameters: int
    weight_bytes: int  # with the embeddings
    layer_bytes: list[int]
    key_value_bytes: int  # per token, over all layers
    backward_bytes: int  # per token, what a backward pass keeps of all layers

    @classmethod
    def of(cls, text: torch.nn.Module) -> "Shape":
        """From transformers' text model, whose parameters may be on the meta device."""
        layers = list(text.get_submodule("layers").children())
        parameters = key_value_bytes = backward_bytes = 0
        for layer in layers:
            matrix = layer.get_parameter("mlp.up_proj.weight")
            width, hidden = matrix.shape
            parameters += sum(parameter.numel() for parameter in layer.parameters())
            backward_bytes += 3 * width * matrix.element_size() + 12 * hidden * 4
            keys = getattr(mixer_of(layer), "k_proj", None)  # a layer may use the keys of an earlier one
            key_value_bytes += 2 * getattr(keys, "out_features", 0) * matrix.element_size()
        sizes = list(map(_size_in_bytes, layers))
        head = text.get_parameter("embed_tokens.weight").numel()
        return cls(len(layers), hidden, parameters, head, _size_in_bytes(text), sizes, key_value_bytes, backward_bytes)


def _size_in_bytes(module: torch.nn.Module) -> int:
    return sum(parameter.numel() * parameter.element_size() for parameter in module.parameters())

"""The one layer runner. It drives transformers' own decoder layers over prefix trees, a layer at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from editbuild.edit import PARTS, Neuron
from editbuild.errors import InputError
from editbuild.models import attention
from editbuild.models.families import is_recurrent, matrix_path, mixer_of
from editbuild.models.kernels import FastLinear
from editbuild.models.spill import Spillable, SpillStore
from editbuild.models.tree import Tree
from editbuild.models.tree_attention import TreeKeys
from editbuild.models.weights import Weights

CHUNK_TOKENS = 1024
_SHARED_KV = "shared_kv_states"
Module = Any
"""A part of transformers' model, which is untyped."""


@dataclass
class View:
    """Inside one layer, for the nodes from `start` on. Each tensor is [nodes, width]."""

    start: int
    mlp_input: torch.Tensor = field(init=False)
    gate: torch.Tensor = field(init=False)  # before the nonlinearity
    activation: torch.Tensor = field(init=False)
    mlp_output: torch.Tensor = field(init=False)
    output: torch.Tensor = field(init=False)
    in_graph: dict[str, torch.Tensor] = field(default_factory=dict)  # [copies, nodes, width], as the layer uses them

    def on_gradient(self, name: str, take: Callable[[torch.Tensor], None]) -> None:
        """Have a backward pass give `take` the gradient [nodes, width] of `activation` or `mlp_output`."""
        self.in_graph[name].register_hook(lambda gradient: take(gradient[0]))

    def select(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which entries of `nodes` are in view, and their rows."""
        entries = np.flatnonzero((nodes >= self.start) & (nodes < self.start + len(self.output)))
        return entries, nodes[entries] - self.start


Watch = Callable[[View], None]


@dataclass
class _Chunk:
    start: int
    hidden: Spillable
    arguments: list[Any]  # per layer, what the model's own forward passes to it
    shared_kv: dict[str, tuple[Spillable, ...]] = field(default_factory=dict)
    rehearsed: list[Any] = field(default_factory=list)  # the outputs of the attention and the MLP


@dataclass
class Stream:
    """The residual stream of a tree, between two layers."""

    tree: Tree
    chunks: list[_Chunk]

    def rows(self, nodes: np.ndarray, copy: int | slice = 0) -> torch.Tensor:
        """[nodes, hidden] in the order given, or [copies, nodes, hidden] for a slice of copies."""
        owners = np.searchsorted([chunk.start for chunk in self.chunks], nodes, "right") - 1
        parts = [
            self.chunks[i].hidden.get()[copy][..., nodes[owners == i] - self.chunks[i].start, :]
            for i in np.unique(owners).tolist() or [0]
        ]
        return torch.cat(parts, dim=-2)[..., np.argsort(np.argsort(owners, kind="stable")), :]

    def fork(self) -> "Stream":
        """A copy that can move on by itself. The states are shared until it does."""
        return Stream(self.tree, [replace(chunk, shared_kv=dict(chunk.shared_kv)) for chunk in self.chunks])


@contextmanager
def overriding(target: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute for the length of a block."""
    own = name in vars(target) or isinstance(getattr(type(target), name, None), property)
    before = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, before) if own else delattr(target, name)


class DetachedNeuron(Neuron[torch.Tensor]):
    """No gradient flows back through what this neuron reads."""


def _replace_neuron(neuron: Neuron, mlp: Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    x, n = inputs[0].float(), neuron.index
    gate, up, down = (vector.to(x.device) for vector in neuron.vectors)
    old = x @ torch.stack([mlp.gate_proj.weight[n], mlp.up_proj.weight[n]]).float().T
    new = (x.detach() if isinstance(neuron, DetachedNeuron) else x) @ torch.stack([gate, up]).T
    gates, ups = torch.stack([new, old], dim=-1).unbind(-2)
    return output + (mlp.act_fn(gates) * ups) @ torch.stack([down, -mlp.down_proj.weight[:, n].float()])


class Runner:
    """Moves streams through the layers of one model."""

    def __init__(self, weights: Weights, spill_folder: Path | None = None) -> None:
        self.weights, self.text = weights, weights.text
        self.depth = len(self.text.layers)
        self.spill = SpillStore({device: room / 2 for device, room in weights.placement.spare.items()}, spill_folder)

    @contextmanager
    def _running(self) -> Iterator[None]:
        with overriding(self.text.config, "_attn_implementation", attention.NAME), FastLinear(), ExitStack() as stack:
            if self.weights.is_half:  # only this way do experts go through `linear`
                stack.enter_context(overriding(self.text.config, "_experts_implementation", "eager"))
            yield

    def open(self, tree: Tree, chunk_tokens: int | None = None) -> Stream:
        """A tree's stream below the first layer."""
        return Stream(tree, self.embed(tree.tokens, tree.positions, chunk_tokens))

    def embed(self, tokens: np.ndarray, positions: np.ndarray, chunk_tokens: int | None = None) -> list[_Chunk]:
        """Embed a tree. The model's forward runs with its layers stubbed, which reveals each family's arguments."""
        calls: list[Any] = []

        def record(hidden: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            calls.append((hidden, args, kwargs))
            return hidden

        def store(tensor: torch.Tensor) -> Spillable:
            if id(tensor) not in stored:
                cast = tensor.to(self.weights.dtype) if tensor.is_floating_point() else tensor
                stored[id(tensor)] = Spillable(self.spill, cast.contiguous())
            return stored[id(tensor)]

        if tokens.max() >= len(self.text.embed_tokens.weight):
            raise InputError("the tokenizer gave token ids beyond the model's vocab_size")
        # Equal chunks: a short last one would read every weight for a few tokens.
        size = math.ceil(len(tokens) / max(1, round(len(tokens) / (chunk_tokens or CHUNK_TOKENS))))
        chunks, device = [], self.text.embed_tokens.weight.device
        with ExitStack() as stack, torch.no_grad(), self._running():
            for layer in self.text.layers:
                stack.enter_context(overriding(layer, "forward", record))
            for module in self.text.children():
                if isinstance(module, torch.nn.Embedding) and module.weight.dtype != self.weights.dtype:
                    stack.enter_context(overriding(module, "forward", partial(self._embed_mapped, module)))
            for start in range(0, len(tokens), size):
                ids, at = (torch.from_numpy(a[None, start : start + size]).to(device) for a in (tokens, positions))
                calls.clear()
                stored: dict[int, Spillable] = {}
                self.text(input_ids=ids, position_ids=at, use_cache=False)
                arguments = [tree_map_only(torch.Tensor, store, call[1:]) for call in calls]
                # A float32 stream between bfloat16 products keeps small differences between two runs.
                chunks.append(_Chunk(start, Spillable(self.spill, calls[0][0].float()), arguments))
        return chunks

    def narrow(self, stream: Stream, nodes: np.ndarray) -> Stream:
        """Some nodes of a stream, in one chunk. Stepping it needs keys that know the other nodes."""
        [chunk] = self.embed(stream.tree.tokens[nodes], stream.tree.positions[nodes], len(nodes))
        chunk.hidden = Spillable(self.spill, stream.rows(nodes)[None])
        for kind in stream.chunks[0].shared_kv:
            narrowed = []
            for parts in zip(*(whole.shared_kv[kind] for whole in stream.chunks)):  # keys, then values
                joined = torch.cat([part.get() for part in parts], dim=2)
                narrowed.append(Spillable(self.spill, joined[:, :, nodes]))
            chunk.shared_kv[kind] = tuple(narrowed)
        return Stream(stream.tree, [chunk])

    def _embed_mapped(self, module: Module, ids: torch.Tensor) -> torch.Tensor:
        """Cast only the rows in use of a table that stays on disk."""
        table = module.weight.data
        used, renumbered = ids.unique(return_inverse=True)
        module.weight.data = table[used].to(self.weights.dtype)
        try:
            with overriding(module, "padding_idx", None):
                return type(module).forward(module, renumbered)
        finally:
            module.weight.data = table

    def transform(self, stream: Stream, change: Callable[[torch.Tensor, slice], torch.Tensor]) -> None:
        """Change the states between two layers. `change` gets [copies, nodes, hidden] and which nodes those are."""
        for chunk in stream.chunks:
            hidden = chunk.hidden.get()
            chunk.hidden = Spillable(self.spill, change(hidden, slice(chunk.start, chunk.start + hidden.shape[1])))

    def nonlinearity(self, layer: int) -> Callable[[torch.Tensor], torch.Tensor]:
        """What a layer's MLP applies to its gates."""
        return self.text.layers[layer].mlp.act_fn

    def matrices(self, layer: int) -> list[torch.Tensor]:
        """A layer's gate, up and down matrices, while its weights are present."""
        return [self.text.get_submodule(matrix_path(layer, part)).weight for part in PARTS]

    def layers(self, stop: int | None = None, start: int = 0) -> Iterator[int]:
        """Each layer's index, while its weights are present."""
        for index in range(start, self.depth if stop is None else stop):
            with self.weights.layer(index):
                yield index

    def step(
        self,
        index: int,
        stream: Stream,
        neuron: Neuron | None = None,
        watch: Watch | None = None,
        rehearse: bool = False,
        keys: attention.Keys | None = None,
    ) -> None:
        """Move a stream through one layer.

        A rehearsal leaves the stream where it is and keeps the attention's and the MLP's outputs, so that the real
        step, with a neuron fitted in between, costs almost nothing.
        """
        layer, cache = self.text.layers[index], keys or TreeKeys(stream.tree)
        device = self.weights.placement.devices[index]

        def fetch(stored: Any) -> Any:
            return tree_map_only(Spillable, lambda item: item.get().to(device), stored)

        for chunk in stream.chunks:
            view, (args, kwargs) = View(chunk.start), fetch(chunk.arguments[index])
            if _SHARED_KV in kwargs:
                kwargs[_SHARED_KV] = fetch(chunk.shared_kv)
            kept, chunk.rehearsed = chunk.rehearsed, []
            with ExitStack() as stack, self._running():
                if kept:
                    self._replay(stack, layer, fetch(kept))
                elif is_recurrent(layer):
                    self._recur(stack, mixer_of(layer), cache)
                if rehearse and not kept:
                    self._keep(stack, layer, chunk.rehearsed)
                if neuron is not None:
                    stack.enter_context(layer.mlp.register_forward_hook(partial(_replace_neuron, neuron)))
                if watch:
                    self._observe(stack, layer.mlp, view)
                output = layer(fetch(chunk.hidden), *args, **kwargs, editbuild_keys=cache)
            for kind in kwargs.get(_SHARED_KV, {}).keys() - chunk.shared_kv.keys():
                chunk.shared_kv[kind] = tuple(Spillable(self.spill, part) for part in kwargs[_SHARED_KV][kind])
            if not rehearse:
                chunk.hidden = Spillable(self.spill, output)
            if watch:
                view.output = output[0]
                watch(view)

    def differentiable_pass(
        self,
        entry: Stream,
        keys: Mapping[int, attention.Keys],
        neurons: Mapping[int, Neuron],
        watches: Mapping[int, Watch],
    ) -> torch.Tensor:
        """[nodes, hidden] after the layers in `keys`, for a stream of one chunk, which is left where it is.

        If memory is short, only each layer's input is kept, and the backward pass loads and runs the layer again.
        """

        def through(index: int, stream: Stream) -> Stream:
            moved = stream.fork()
            with self.weights.layer(index):
                self.step(index, moved, neurons.get(index), watches.get(index), keys=keys[index])
            return moved

        stream = entry.fork()
        [chunk] = stream.chunks
        hidden = chunk.hidden.get().detach().requires_grad_(torch.is_grad_enabled())  # so that all has a gradient
        chunk.hidden = Spillable(self.spill, hidden)
        recompute = torch.is_grad_enabled() and not self.weights.holds_backward_pass(hidden.shape[1])
        for index in keys:
            if recompute:
                stream = checkpoint(through, index, stream, use_reentrant=False, preserve_rng_state=False)
            else:
                stream = through(index, stream)
        return stream.chunks[0].hidden.get()[0]

    @staticmethod
    def _recur(stack: ExitStack, mixer: Module, keys: attention.Keys) -> None:
        own = mixer.forward
        stack.enter_context(overriding(mixer, "forward", lambda hidden_states, **_: keys.recur(own, hidden_states)))

    @staticmethod
    def _replay(stack: ExitStack, layer: Module, outputs: list[Any]) -> None:
        for module, output in zip((mixer_of(layer), layer.mlp), outputs):
            stack.enter_context(overriding(module, "forward", lambda *_, output=output, **__: output))

    def _keep(self, stack: ExitStack, layer: Module, kept: list[Any]) -> None:
        def keep(_: object, __: object, output: Any) -> None:
            kept.append(tree_map_only(torch.Tensor, partial(Spillable, self.spill), output))

        for module in (mixer_of(layer), layer.mlp):
            stack.enter_context(module.register_forward_hook(keep))

    @staticmethod
    def _observe(stack: ExitStack, mlp: Module, view: View) -> None:
        def see_mlp(_: object, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
            view.mlp_input, view.mlp_output = inputs[0][0], output[0]
            view.in_graph["mlp_output"] = output

        def see_activation(_: object, inputs: tuple[torch.Tensor]) -> None:
            view.activation = inputs[0][0]
            view.in_graph["activation"] = inputs[0]

        stack.enter_context(mlp.register_forward_hook(see_mlp))
        stack.enter_context(mlp.gate_proj.register_forward_hook(lambda _, __, out: setattr(view, "gate", out[0])))
        stack.enter_context(mlp.down_proj.register_forward_pre_hook(see_activation))

    def finish(
        self, streams: list[tuple[Stream, Mapping[int, Neuron]]], tick: Callable[[float], None] | None = None
    ) -> None:
        """Run streams through every layer, each with its own replacements."""
        for index in self.layers():
            for stream, neurons in streams:
                self.step(index, stream, neurons.get(index))
                if tick:
                    tick(len(stream.tree) / self.depth)

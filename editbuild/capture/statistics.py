"""The statistics file: the examples, the layers to edit, and whatever a capture measured in those layers."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from pydantic import Field, model_validator

from editbuild.capture.examples import Examples, ExamplesHeader
from editbuild.capture.inputs import Inputs
from editbuild.edit import Edit, Layer, Neuron
from editbuild.errors import InputError
from editbuild.models.info import Count
from editbuild.recipe.settings import Table
from editbuild.storage.tensors import save_tensors

KIND = "statistics"
STATISTICS_FILE = "statistics.safetensors"
MOST_SAMPLED_TOKENS = 2**14


class LayerInfo(Table):
    """The numbers of a `Layer`. Its vectors are among the file's arrays."""

    index: Count
    neuron: Count
    width: Count
    scalar: float = Field(gt=0)
    through: float

    @model_validator(mode="after")
    def _neuron_exists(self) -> "LayerInfo":
        if self.neuron >= self.width:
            raise ValueError("a neuron lies outside its layer")
        return self


class Header(ExamplesHeader):
    """Where the examples came from, and the layers to edit."""

    layers: list[LayerInfo] = Field(min_length=1)


@dataclass(frozen=True)
class MeasuredLayer(Layer):
    """A layer with what the capture measured there, in float64."""

    shift: np.ndarray  # [hidden] mean of teacher minus plain output over ON positions
    halves: np.ndarray  # [2, hidden] the same for each half of the tasks
    mlp_direction: np.ndarray  # [hidden] mean of m / rms(m) over ON positions
    mlp_rms: np.ndarray  # [tokens] rms(m) of each sampled token


class Statistics(Examples):
    """Every build stores one. `layers` is always there; the rest is read on demand, and only a capture has it."""

    kind = KIND
    schema = Header
    header: Header

    @cached_property
    def layers(self) -> dict[int, Layer]:
        """The layers to edit, by index."""
        hidden, layers = self.header.model.hidden, {}
        for info in self.header.layers:
            has_gain = f"layers.{info.index}.gain" in self.file.names
            layers[info.index] = Layer(
                old=Neuron(info.neuron, *self._floats(info.index, "old", 3, hidden)),
                width=info.width,
                matrix_norms=self._floats(info.index, "matrix_norms", 3),
                gain=self._floats(info.index, "gain", hidden) if has_gain else None,
                scalar=info.scalar,
                through=info.through,
            )
        return layers

    @property
    def old(self) -> Edit[np.ndarray]:
        """The neurons that are to be replaced."""
        return Edit({index: layer.old for index, layer in self.layers.items()})

    @cached_property
    def measured(self) -> dict[int, MeasuredLayer]:
        """The layers with their measurements."""
        hidden, tokens, measured = self.header.model.hidden, len(self.on), {}
        for index, layer in self.layers.items():
            shifts = self._floats(index, "shifts", 3, hidden)
            measured[index] = MeasuredLayer(
                **vars(layer),
                shift=shifts[0],
                halves=shifts[1:],
                mlp_direction=self._floats(index, "mlp_direction", hidden),
                mlp_rms=self._positive(index, "mlp_rms", tokens),
            )
        return measured

    @cached_property
    def on(self) -> np.ndarray:
        """[tokens] which tokens of the gate sample are ON."""
        if "sample.regions" not in self.file.names:
            raise InputError(f"{self.file.path}: holds no capture, which this method needs; run `editbuild capture`")
        on = self.header.dataset.on.covers(self.file.array("sample.regions", np.uint8).ravel())
        if on.all() or not on.any() or len(on) > MOST_SAMPLED_TOKENS:
            raise InputError(
                f"{self.file.path}: the gate sample needs ON and OFF tokens, and {MOST_SAMPLED_TOKENS} at most"
            )
        return on

    @cached_property
    def tasks(self) -> np.ndarray:
        """[tokens] a number for the task of each sampled token."""
        tasks = self.file.array("sample.tasks", np.int32, self.on.shape)
        if len(np.unique(tasks)) < 2:
            raise InputError(f"{self.file.path}: the gate sample needs tokens from two tasks")
        return tasks

    def sample(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """A layer's int8 features [tokens, hidden], their scale [hidden], and their Gram matrix if it was stored."""
        tokens, hidden, gram = len(self.on), self.header.model.hidden, f"layers.{index}.gram"
        return (
            self.file.array(f"layers.{index}.features", np.int8, (tokens, hidden)),
            self._positive(index, "scale", hidden),
            self.file.array(gram, np.int32, (tokens, tokens)) if gram in self.file.names else None,
        )

    def _floats(self, index: int, name: str, *shape: int) -> np.ndarray:
        return self.file.array(f"layers.{index}.{name}", np.float32, shape).astype(np.float64)

    def _positive(self, index: int, name: str, size: int) -> np.ndarray:
        values = self._floats(index, name, size)
        if not (values > 0).all():
            raise InputError(f"{self.file.path}: layers.{index}.{name} holds values that are not above zero")
        return values


def write_statistics(
    path: Path,
    examples: Examples,
    layers: Mapping[int, Layer],
    measurements: Mapping[str, np.ndarray] | None = None,
    inputs: Inputs | None = None,
) -> None:
    """Store the examples and the layers. A capture adds its `measurements`, and the `inputs` that they depend on."""
    arrays, infos = examples.dataset.arrays() | dict(measurements or {}), []
    for index, layer in sorted(layers.items()):
        infos.append(
            LayerInfo(
                index=index, neuron=layer.old.index, width=layer.width, scalar=layer.scalar, through=layer.through
            )
        )
        arrays[f"layers.{index}.old"] = np.stack(layer.old.vectors).astype(np.float32)
        arrays[f"layers.{index}.matrix_norms"] = layer.matrix_norms.astype(np.float32)
        if layer.gain is not None:
            arrays[f"layers.{index}.gain"] = layer.gain.astype(np.float32)
    source = examples.header
    header = Header(inputs=source.inputs | (inputs or {}), model=source.model, dataset=source.dataset, layers=infos)
    save_tensors(path, KIND, arrays, header.model_dump())

"""manifest.json: what a build is. It may be shared, so it holds no path, and no name or hash of any trace."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, JsonValue, PrivateAttr

from editbuild.builds.folder import ARMS, INPUT_SUMS, MANIFEST, WEIGHTS
from editbuild.errors import InputError
from editbuild.methods.dose import DosePoint
from editbuild.models.info import Count, ModelInfo
from editbuild.recipe.keys import Recipe, RegionNames
from editbuild.recipe.settings import Table, validated
from editbuild.scoring.verdict import closing_line
from editbuild.storage.files import digest, sha256_file
from editbuild.storage.reading import read_json
from editbuild.traces.examples import On, TaskSplit

FORMAT_VERSION = 2
SOLVER_VERSION = 1
Hash = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Choices(Table):
    """The choices that change an adapter's bytes. Each default is what was done before that choice existed."""

    balance_every_method: bool = False
    """Otherwise only an edit from a tuning file is balanced."""
    cap_after_dose: bool = False
    spare_silent_layers: bool = False
    base_model: str | None = None
    """The name that the adapters' configs give."""

    @classmethod
    def current(cls, recipe: Recipe) -> "Choices":
        """What a new build chooses."""
        return cls(
            balance_every_method=True, cap_after_dose=True, spare_silent_layers=True, base_model=recipe.base_model_name
        )


class LayerFigures(Table):
    """One edited layer. `gate_auc`, `rho` and `eta` are its `Figures`."""

    layer: Count
    neuron: Count
    width: Count
    gate_auc: float
    rho: float | None
    eta: float
    size: float
    """The largest `norm(dW) / norm(W)` of the layer's three matrices."""
    edit_write: float
    control_write: float
    """Lengths of `gain * column`: equal columns are not equal writes."""


class TaskCounts(Table):
    """How many tasks each part of the split has."""

    fit: int
    tune: int
    test: int

    @classmethod
    def of(cls, split: TaskSplit) -> "TaskCounts":
        """The sizes of a split."""
        return cls(fit=len(split.fit), tune=len(split.tune), test=len(split.test))


class Manifest(Table):
    """The content of manifest.json."""

    made_by: Literal["editbuild"] = "editbuild"
    format_version: int = FORMAT_VERSION
    """The version that it was written in."""
    solver_version: int = SOLVER_VERSION
    choices: Choices = Field(default_factory=Choices)
    name: str
    recipe: Recipe
    model: ModelInfo
    region: RegionNames
    thinking: bool
    dose: float = Field(gt=0)
    dose_curve: list[DosePoint]
    carries: str = closing_line(None)
    """In a sentence, how much of the instruction the edit carries on the tuning tasks."""
    tasks: TaskCounts
    counts: dict[str, int]
    dropped: dict[str, int]
    hashes: dict[str, Hash]
    """Of the adapters, by path within the build."""
    pinned: dict[str, Hash]
    """What the recipe's checksums file said of the adapters when the build was made."""
    layers: list[LayerFigures]
    spared_layers: list[Count] = Field(default_factory=list)
    """Those that would have written nothing, and keep their old neuron."""
    _stamp: str = PrivateAttr("")

    @property
    def on(self) -> On:
        """Where the edit fires."""
        return On.named(self.region)

    def served_name(self, arm: str) -> str:
        """Carries the content hash, because vLLM's prefix cache is keyed on an adapter's name."""
        stem = "".join(c if c.isascii() and c.isalnum() else "-" for c in self.name).strip("-") or "build"
        return f"{stem}-{arm}-{self.hashes[f'{arm}/{WEIGHTS}'][:12]}"

    def still_describes(self, build: Path) -> bool:
        """Whether the folder holds the very build that this manifest was read from."""
        return read_manifest(build)._stamp == self._stamp


def read_manifest(build: Path) -> Manifest:
    """A build's manifest, in whichever version it was written."""
    path = build / MANIFEST
    if not path.is_file():
        raise InputError(f"{path}: missing, so {build} is not a build")
    data = read_json(path)
    version = data.get("format_version") if isinstance(data, dict) else FORMAT_VERSION
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{path}: format version {str(version)[:20]}; this editbuild reads 1 to {FORMAT_VERSION}")
    manifest = validated(Manifest, _from_version_1(data, path) if version == 1 else data, path)
    if not all(f"{arm}/{WEIGHTS}" in manifest.hashes for arm in ARMS):
        raise InputError(f"{path}: hashes lacks an adapter")
    manifest._stamp = digest(data, (build / INPUT_SUMS).is_file() and sha256_file(build / INPUT_SUMS))
    return manifest


def _from_version_1(data: dict[str, JsonValue], path: Path) -> dict[str, JsonValue]:
    """Version 1 named the tasks and hashed the traces. Its `hashes` also list the private inputs."""
    data = dict(data)
    data.pop("traces_hash", None)
    data["tasks"] = TaskCounts.of(validated(TaskSplit, data.pop("split", None), f"{path}: split")).model_dump()
    return data

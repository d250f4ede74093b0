"""Filling an empty folder with a build."""

from dataclasses import dataclass
from pathlib import Path

from editbuild.builds import folder
from editbuild.builds.adapters import write_adapters
from editbuild.builds.card import write_cards
from editbuild.builds.checksums import write_checksums
from editbuild.builds.manifest import Choices, Manifest, TaskCounts, read_manifest
from editbuild.builds.publishing import link_or_copy
from editbuild.builds.source import Source
from editbuild.edit import Solution
from editbuild.methods.dose import read_doses
from editbuild.methods.protocol import Fitted
from editbuild.recipe.keys import Recipe
from editbuild.storage.cache import Stored
from editbuild.storage.files import json_bytes, sha256_file, write_bytes


@dataclass(frozen=True)
class Solved:
    """An edit, with all that it follows from."""

    recipe: Recipe
    choices: Choices
    fitted: Fitted
    dose: float
    solution: Solution
    carries: str

    @property
    def inputs(self) -> dict[str, Stored]:
        """The files to store, by their names in the build."""
        stored = zip(folder.HASHED_INPUTS, (self.fitted.statistics.stored, self.fitted.tuning, self.fitted.doses))
        return {name: file for name, file in stored if file}

    @property
    def input_hashes(self) -> dict[str, str]:
        """The hashes of those files."""
        return {name: file.sha256 for name, file in self.inputs.items()}


def write_build(build: Path, solved: Solved, source: Source, pinned: dict[str, str] | None) -> Manifest:
    """Write every file but the report. `pinned = None` means that this build's own hashes are about to be pinned."""
    recipe, fitted = solved.recipe, solved.fitted
    header = fitted.statistics.header
    layers = write_adapters(build, fitted.statistics, solved.solution, recipe, solved.choices)
    hashes = _hashes(build, folder.ADAPTER_FILES)
    _write_inputs(build, solved, source, hashes)

    curve = read_doses(fitted.doses.path) if fitted.doses else []
    pinned = hashes if pinned is None else pinned
    manifest = Manifest(
        choices=solved.choices,
        name=recipe.name,
        recipe=recipe.shareable(),
        model=header.model,
        region=header.dataset.region,
        thinking=header.dataset.thinking,
        dose=solved.dose,
        dose_curve=sorted(curve, key=lambda point: point.dose),
        carries=solved.carries,
        tasks=TaskCounts.of(header.dataset.split),
        counts=header.dataset.counts,
        dropped=header.dataset.shareable_dropped(),
        hashes=hashes,
        pinned={name: pinned[name] for name in hashes if name in pinned},
        layers=layers,
        spared_layers=sorted(fitted.statistics.layers.keys() - solved.solution.edit.keys()),
    )
    write_bytes(build / folder.MANIFEST, json_bytes(manifest.model_dump()))
    write_checksums(build / folder.SUMS, _hashes(build, folder.SUMMED_FILES))
    write_cards(build, manifest)
    return read_manifest(build)


def _write_inputs(build: Path, solved: Solved, source: Source, adapter_hashes: dict[str, str]) -> None:
    for name, file in solved.inputs.items():
        link_or_copy(file.path, build / name)
    write_bytes(build / folder.SOURCE, json_bytes(source.model_dump()))
    info = solved.fitted.statistics.header.dataset
    write_bytes(build / folder.TEMPLATE, info.template.encode())
    if info.written_prompts:
        write_bytes(build / folder.PROMPTS, "".join(f"{prompt}\n" for prompt in info.written_prompts).encode())
    edit = f"edit/{folder.WEIGHTS}"  # ties these inputs to this build
    write_checksums(build / folder.INPUT_SUMS, solved.input_hashes | {edit: adapter_hashes[edit]})


def _hashes(build: Path, names: tuple[str, ...]) -> dict[str, str]:
    return {name: sha256_file(build / name) for name in names}

"""Checking a build: its structure, its hashes, that it can be rebuilt, and the checkpoint that it is for."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from editbuild.adapters import folder, lora
from editbuild.adapters.checksums import read_checksums
from editbuild.adapters.manifest import SOLVER_VERSION, Manifest, read_manifest
from editbuild.errors import CheckFailed, InputError
from editbuild.files import read_json, sha256_file
from editbuild.solve import exact
from editbuild.solve.edit import PARTS, Edit, Replacement, relative_changes
from editbuild.tensorfile import TensorFile

TOLERANCE = 1e-5  # relative; float32 rounding of the stored changes is near 1e-7


@dataclass
class Verification:
    build: str
    checks: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    matrices: int = 0
    size: dict[str, dict[str, float]] = field(default_factory=dict)
    """Per arm, `norm(dW) / norm(W)` over all edited matrices, and the largest of one matrix."""

    @property
    def ok(self) -> bool:
        return not self.problems


def read_base(build: Path, manifest: Manifest) -> tuple[Edit, dict[int, np.ndarray]]:
    """The old neurons, and the norms of their matrices."""
    file, old, norms = TensorFile(folder.inside(build, folder.BASE), "base"), {}, {}
    for figures in manifest.layers:
        vectors = file.array(f"{figures.layer}.old", np.float32, (3, manifest.model.hidden)).astype(np.float64)
        old[figures.layer] = Replacement(figures.neuron, *vectors)
        norms[figures.layer] = file.array(f"{figures.layer}.matrix_norms", np.float32, (3,)).astype(np.float64)
    return old, norms


def read_arm(build: Path, manifest: Manifest, arm: str, old: Edit) -> Edit:
    """The neurons that an adapter really installs."""
    text_path, config = manifest.model.text_path, folder.inside(build, f"{arm}/{lora.CONFIG}")
    if read_json(config) != lora.adapter_config(text_path, list(old)):
        raise CheckFailed(f"{config}: not the rank-1 config for this build's matrices")
    file = TensorFile(folder.inside(build, f"{arm}/{lora.WEIGHTS}"), None)
    expected = {key for layer in old for part in PARTS for key in lora.factor_keys(text_path, layer, part)}
    if odd := sorted(expected ^ file.names):
        raise CheckFailed(f"{file.path}: {odd[0]} is {'missing' if odd[0] in expected else 'unexpected'}")
    edit = {}
    for figures in manifest.layers:
        vectors = []
        for part in PARTS:
            sizes = (figures.width, manifest.model.hidden)[:: 1 if part == "down" else -1]
            keys = lora.factor_keys(text_path, figures.layer, part)
            a, b = (
                file.array(keys[0], np.float32, (1, sizes[0]))[0],
                file.array(keys[1], np.float32, (sizes[1], 1))[:, 0],
            )
            selector, change = (a, b) if part == "down" else (b, a)
            if arm == "zero" and (a.any() or b.any()):
                raise CheckFailed(f"{file.path}: layer {figures.layer} {part} is not zero")
            if arm != "zero" and (np.flatnonzero(selector).tolist() != [figures.neuron] or selector.max() != 1):
                raise CheckFailed(
                    f"{file.path}: layer {figures.layer} {part} must change neuron {figures.neuron} alone"
                )
            vectors.append(getattr(old[figures.layer], part) + lora.ALPHA * change.astype(np.float64))
        edit[figures.layer] = Replacement(figures.neuron, *vectors)
    return edit


def _structure(build: Path, manifest: Manifest, result: Verification) -> Iterator[str]:
    old, norms = read_base(build, manifest)
    edit, control, _ = (read_arm(build, manifest, arm, old) for arm in lora.ARMS)
    edit_file, control_file = (build / arm / lora.WEIGHTS for arm in ("edit", "control"))
    writing = False
    for layer, before in old.items():
        ours, theirs = edit[layer], control[layer]
        length, slack = exact.norm(ours.down), TOLERANCE * (exact.norm(ours.down) + exact.norm(before.down))
        where = f"{edit_file} and {control_file}: layer {layer}"
        if not (np.array_equal(ours.gate, theirs.gate) and np.array_equal(ours.up, theirs.up)):
            yield f"{where}: gate or up rows differ"
        elif abs(length - exact.norm(theirs.down)) > slack:
            yield f"{where}: the columns differ in length"
        elif abs(exact.norm(ours.down - before.down) - exact.norm(theirs.down - before.down)) > slack:
            yield f"{where}: the columns lie at different distances from the old one"
        elif abs(exact.dot(ours.down, theirs.down)) > 10 * slack * (length + slack):
            yield f"{where}: the control's column is not orthogonal to the edit's"
        writing |= length > slack / 10 and not np.array_equal(ours.down, before.down)
    if not writing:
        yield f"{edit_file}: the edit is empty"
        return
    result.matrices = 3 * len(old)
    whole = np.concatenate(list(norms.values()))
    for arm, new in (("edit", edit), ("control", control)):
        shares = np.concatenate([relative_changes(old[layer], new[layer], norms[layer]) for layer in old])
        result.size[arm] = {
            "overall": exact.norm(shares * whole) / (exact.norm(whole) or math.inf),
            "largest": float(shares.max()),
        }


def _pins(build: Path, manifest: Manifest, given: Path | None) -> tuple[str, dict[str, str]]:
    """The pinned hashes and where they came from. A shared build has only the manifest's copy."""
    source = folder.read_source(build)
    if given is None and source and source.checksums:
        places = [build.resolve() / str(source.checksums_from_build), Path(source.checksums)]
        places.append(Path("checksums") / places[1].name)
        given = next((place.resolve() for place in places if place.is_file()), places[1])
        if not given.is_file():
            raise CheckFailed(f"{given}: the pinned checksums are missing; write them with `editbuild build --pin`")
    if given is None:
        return f"{manifest.recipe.checksums}, as copied into the manifest", manifest.pinned
    return str(given), read_checksums(given)


def _hashes(build: Path, manifest: Manifest | None, checksums: Path | None, result: Verification) -> Iterator[str]:
    sums = folder.inside(build, folder.SUMS)
    lists = [(str(sums), read_checksums(sums), {*folder.SUMMED_FILES})]
    if manifest:
        lists.append(("the manifest", manifest.hashes, {*folder.ADAPTER_FILES, folder.STATISTICS}))
    found: dict[str, str] = {}

    def compare(origin: str, listed: dict[str, str], required: set[str]) -> Iterator[str]:
        yield from (f"{origin}: does not list {name}" for name in sorted(required - listed.keys()))
        for name, wanted in listed.items():
            if name not in (*folder.SUMMED_FILES, *folder.HASHED_INPUTS):
                yield f"{origin}: lists {name[:80]!r}, which is not a file of a build"
                continue
            if name in folder.HASHED_INPUTS and manifest and not (build / "inputs").exists():
                found[name] = manifest.hashes.get(name, "")  # shared without its private inputs
            elif name not in found:
                found[name] = sha256_file(folder.inside(build, name))
            if found[name] != wanted:
                yield f"{build / name}: SHA256 does not match {origin}"

    for entry in lists:
        yield from compare(*entry)
    if manifest and (checksums or manifest.recipe.checksums):
        origin, pins = _pins(build, manifest, checksums)
        result.checks.append(f"pinned hashes ({Path(origin).name})")
        yield from compare(origin, pins, {f"{arm}/{lora.WEIGHTS}" for arm in ("edit", "control")})


def _rebuild(build: Path, manifest: Manifest) -> Iterator[str]:
    from editbuild import solving
    from editbuild.capture.statistics import Statistics

    if manifest.solver_version != SOLVER_VERSION:
        raise CheckFailed(f"{build}: made by solver version {manifest.solver_version}, and this is {SOLVER_VERSION}")
    statistics, recipe = Statistics(folder.hashed_input(build, manifest, folder.STATISTICS)), manifest.recipe
    dose = recipe.write.dose
    if dose == "auto":
        dose = solving.chosen_dose(folder.hashed_input(build, manifest, folder.DOSES))
    if recipe.write.method == "reference":
        solution = solving.reference(statistics, recipe, solving.fit_gates(statistics), dose)
    else:
        solution = solving.tuned(statistics, folder.hashed_input(build, manifest, folder.TUNING), dose)
    with tempfile.TemporaryDirectory() as scratch:
        solving.write_adapters(Path(scratch), statistics, solution, recipe.write.control_seed)
        for name in (*folder.ADAPTER_FILES, folder.BASE):
            if (Path(scratch) / name).read_bytes() != folder.inside(build, name).read_bytes():
                yield f"{build / name}: differs from the rebuilt file"


def checkpoint_mismatch(build: Path, manifest: Manifest, checkpoint: Any) -> str | None:
    """Why an adapter was not built for this checkpoint, if it was not."""
    built = manifest.model
    if (checkpoint.config.model_type, checkpoint.text_config.hidden_size) != (built.model_type, built.hidden):
        return f"it was built for a {built.model_type} of width {built.hidden}"
    if checkpoint.fingerprint != built.fingerprint:
        return f"the weights differ from those of {built.name}"
    for layer, old in read_base(build, manifest)[0].items():
        for part, vector in zip(PARTS, checkpoint.neuron(layer, old.neuron)):
            # A checkpoint may have been upcast or rounded on loading; the fingerprint has covered bfloat16's precision.
            if not np.allclose(vector.numpy(), getattr(old, part), rtol=2**-7, atol=0):
                return f"layer {layer} has another {part} vector for neuron {old.neuron}"
    return None


def _model(build: Path, manifest: Manifest, model: str) -> Iterator[str]:
    from editbuild.models.checkpoint import Checkpoint
    from editbuild.models.hub import locate

    revision = manifest.recipe.revision if model == manifest.model.name else None
    if cause := checkpoint_mismatch(build, manifest, Checkpoint(locate(model, revision))):
        yield f"{build / 'edit' / lora.WEIGHTS}: not built for {model}: {cause}"


def verify(
    build: str | Path,
    sha: bool = False,
    rebuild: bool = False,
    model: str | None = None,
    checksums: str | Path | None = None,
) -> Verification:
    """Check a build's structure, and whatever else is asked. Findings are returned, not raised."""
    build, manifest = Path(build), None
    if not build.is_dir():
        raise InputError(f"{build}: no such folder")
    result = Verification(str(build))

    def run(name: str, findings: Iterator[str]) -> None:
        result.checks.append(name)
        try:
            for finding in findings:
                result.problems.append(finding)
        except (CheckFailed, InputError) as error:
            result.problems.append(str(error))

    try:
        manifest = read_manifest(folder.inside(build, "manifest.json").parent)
    except (CheckFailed, InputError) as error:
        result.problems.append(str(error))
    if manifest:
        run("structure", _structure(build, manifest, result))
    if sha or checksums:
        run("hashes", _hashes(build, manifest, Path(checksums) if checksums else None, result))
    if manifest and rebuild:
        run("rebuild", _rebuild(build, manifest))
    if manifest and model and result.matrices:
        result.checks.append("checkpoint")
        result.problems += _model(build, manifest, model)  # a model that cannot be read is bad input
    result.problems = list(dict.fromkeys(result.problems))
    return result


def find_builds(parent: Path) -> list[Path]:
    builds = [
        path
        for path in sorted(parent.glob("[!.]*"))
        if any((path / name).is_file() for name in (*folder.SUMMED_FILES, folder.SUMS))
    ]
    if not builds:
        raise CheckFailed(f"no build found under {parent}/; run `editbuild build` first, or name a folder")
    return builds

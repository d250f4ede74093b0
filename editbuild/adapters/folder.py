"""The layout of a build folder, and replacing one in a single step."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from editbuild.adapters import lora, manifest
from editbuild.errors import CheckFailed, InputError
from editbuild.files import read_json, sha256_file
from editbuild.settings import Table, validated
from editbuild.tensorfile import TensorFile

BASE, SUMS, EVIDENCE = "base.safetensors", "SHA256SUMS", "evidence"
STATISTICS, TUNING, DOSES, SOURCE = (
    f"inputs/{name}" for name in ("statistics.safetensors", "tuning.safetensors", "doses.json", "source.json")
)
LINK_FROM_BYTES = 2**27
TEMPLATE = "inputs/chat_template.jinja"
ADAPTER_FILES = tuple(f"{arm}/{name}" for arm in lora.ARMS for name in (lora.CONFIG, lora.WEIGHTS))
SUMMED_FILES = (*ADAPTER_FILES, BASE, manifest.NAME)
HASHED_INPUTS = (STATISTICS, TUNING, DOSES)
EVIDENCE_KINDS = ("probe", "served", "try", "compare")
REPORT = f"{EVIDENCE}/report.html"
_OWN_FILES = {*SUMMED_FILES, *HASHED_INPUTS, SUMS, SOURCE, TEMPLATE, REPORT}


class Source(Table):
    """Where this machine found the build's inputs. Private, and not hashed."""

    model: str
    revision: str | None
    checksums: str | None
    checksums_from_build: str | None


def check_replaceable(out: Path) -> None:
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    # Either file shows whose folder it is, so that a damaged build can be built again.
    with suppress(InputError):
        manifest.read_manifest(out)
        return
    with suppress(InputError):
        TensorFile(out / BASE, "base")
        return
    raise InputError(f"{out} exists and is not an editbuild build, so it is left alone; choose another --out")


def link_or_copy(source: Path, target: Path) -> None:
    """Only large files are linked, since linked files share any damage."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.lstat().st_size > LINK_FROM_BYTES:
        with suppress(OSError):
            return os.link(source, target)
    shutil.copy2(source, target, follow_symlinks=False)


def _carry_over(old: Path, new: Path) -> None:
    """Keep the user's own files. Evidence about other adapters moves aside, under the old edit's hash."""
    weights = f"edit/{lora.WEIGHTS}"
    same = (old / weights).is_file() and (old / weights).read_bytes() == (new / weights).read_bytes()
    evidence = {f"{EVIDENCE}/{kind}.json" for kind in EVIDENCE_KINDS}
    for path in old.rglob("*"):
        name = path.relative_to(old).as_posix()
        if name in evidence and not same:
            with suppress(InputError):
                link_or_copy(path, new / EVIDENCE / manifest.read_manifest(old).served_name("edit") / path.name)
        elif name not in _OWN_FILES and (path.is_symlink() or path.is_file()) and not (new / name).exists():
            link_or_copy(path, new / name)


@contextmanager
def publishing(out: Path, scratch_parent: Path, finish: Callable[[Path], None]) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `out` if the block ends well. `finish` sees it complete."""
    from filelock import FileLock

    new, old = (scratch_parent / f"{state}-{uuid.uuid4().hex}" for state in ("staging", "replaced"))
    new.mkdir(parents=True)
    try:
        yield new
        with FileLock(scratch_parent / "publish.lock"):
            check_replaceable(out)
            if out.exists():
                _carry_over(out, new)
            finish(new)
            try:
                if out.exists():
                    out.rename(old)
                new.rename(out)
            finally:
                if old.exists() and not out.exists():
                    old.rename(out)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(new, ignore_errors=True)


def inside(build: Path, name: str) -> Path:
    """A file of a build, which must exist and not be a link to somewhere else."""
    path = build / name
    if not path.is_file():
        raise CheckFailed(f"{path}: missing")
    if not path.resolve().is_relative_to(build.resolve()):
        raise CheckFailed(f"{path}: links to a file outside the build")
    return path


def hashed_input(build: Path, described: manifest.Manifest, name: str) -> Path:
    if sha256_file(path := inside(build, name)) != described.hashes.get(name):
        raise CheckFailed(f"{path}: SHA256 does not match the manifest")
    return path


def read_source(build: Path) -> Source | None:
    path = build / SOURCE
    return validated(Source, read_json(path), path) if path.is_file() else None

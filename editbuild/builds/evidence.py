"""What evaluation needs from a build's private side: its stored inputs, and the lock on its evidence."""

from pathlib import Path

from filelock import FileLock

from editbuild.builds import folder
from editbuild.builds.checksums import read_checksums
from editbuild.builds.manifest import Manifest
from editbuild.capture.statistics import Statistics
from editbuild.errors import CheckFailed, InputError
from editbuild.recipe.settings import validated
from editbuild.storage.cache import Stored
from editbuild.storage.files import sha256_file
from editbuild.storage.reading import read_json
from editbuild.traces.examples import Dataset, TaskSplit


def input_hashes(build: Path, manifest: Manifest) -> dict[str, str]:
    """The hashes of the private inputs. They are private too, since one would confirm a guess at the traces."""
    if manifest.format_version == 1:
        return manifest.hashes
    hashes, edit = read_checksums(folder.inside(build, folder.INPUT_SUMS)), f"edit/{folder.WEIGHTS}"
    if hashes.get(edit) != manifest.hashes[edit]:
        raise CheckFailed(f"{build / folder.INPUT_SUMS}: lists another edit, so these inputs are not this build's")
    return hashes


def stored_input(build: Path, manifest: Manifest, name: str) -> Stored:
    """A private input, checked against its recorded hash."""
    path = folder.inside(build, name)
    stored = Stored(path, sha256_file(path))
    if stored.sha256 != input_hashes(build, manifest).get(name):
        raise CheckFailed(f"{path}: SHA256 does not match the one that the build recorded")
    return stored


def stored_dataset(build: Path, manifest: Manifest) -> Dataset:
    """The tokens of every task."""
    return Statistics(stored_input(build, manifest, folder.STATISTICS)).dataset


def held_out(build: Path, manifest: Manifest) -> Dataset:
    """The stored tokens, if their test tasks can be scored."""
    if not (build / folder.STATISTICS).exists():
        raise InputError(f"{build / folder.STATISTICS}: missing; probe needs the build's private inputs")
    dataset = stored_dataset(build, manifest)
    if not any(dataset.info.on.covers(example.regions).any() for example in dataset.part("test")):
        raise InputError(f"{build} has no test task with ON tokens; build it with a larger split.test")
    return dataset


def task_split(build: Path, manifest: Manifest) -> TaskSplit | None:
    """The task ids of each part, or None if the build was shared without them."""
    if manifest.format_version == 1:
        return validated(TaskSplit, read_json(build / folder.MANIFEST).get("split"), build / folder.MANIFEST)
    if not (build / folder.STATISTICS).exists():
        return None
    return Statistics(stored_input(build, manifest, folder.STATISTICS)).header.dataset.split


def evidence_lock(build: Path) -> FileLock:
    """Held while a result is filed, and while a rebuild takes over the folder."""
    (build / folder.EVIDENCE).mkdir(mode=0o700, exist_ok=True)
    return FileLock(build / folder.EVIDENCE_LOCK, mode=0o600)

"""A build's held-out calls, and the results stored beside it."""

from pathlib import Path
from typing import Any

from editbuild.adapters import folder
from editbuild.adapters.manifest import Manifest
from editbuild.capture.statistics import Statistics
from editbuild.errors import InputError
from editbuild.evaluate.report import write_report
from editbuild.files import json_bytes, write_bytes
from editbuild.traces.sequences import Region, Sequence


def held_out(build: Path, manifest: Manifest) -> tuple[list[Sequence], Region]:
    if not (build / folder.STATISTICS).exists():
        raise InputError(f"{build / folder.STATISTICS}: missing; probe needs the build's private inputs")
    dataset = Statistics(folder.hashed_input(build, manifest.hashes, folder.STATISTICS)).dataset
    sequences = dataset.part("test")
    if not any((sequence.regions == dataset.info.on).any() for sequence in sequences):
        raise InputError(f"{build} has no test task with ON tokens; build it with a larger split.test")
    return sequences, dataset.info.on


def record(build: Path, kind: str, result: dict[str, Any]) -> None:
    write_bytes(build / folder.EVIDENCE / f"{kind}.json", json_bytes(result))
    write_report(build)

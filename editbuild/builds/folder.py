"""The layout of a build folder."""

from pathlib import Path

from editbuild.errors import CheckFailed

ARMS = ("edit", "control", "zero")
CONFIG, WEIGHTS, CARD = "adapter_config.json", "adapter_model.safetensors", "README.md"
MANIFEST, BASE, SUMS = "manifest.json", "base.safetensors", "SHA256SUMS"
ADAPTER_FILES = tuple(f"{arm}/{name}" for arm in ARMS for name in (CONFIG, WEIGHTS))
SUMMED_FILES = (*ADAPTER_FILES, BASE, MANIFEST)
GGUF, MODELFILE = "gguf", "Modelfile"

# These two folders quote traces, and only their owner can read them.
INPUTS, EVIDENCE = "inputs", "evidence"
STATISTICS, TUNING, DOSES = "inputs/statistics.safetensors", "inputs/tuning.safetensors", "inputs/doses.json"
SOURCE, TEMPLATE, INPUT_SUMS = "inputs/source.json", "inputs/chat_template.jinja", "inputs/SHA256SUMS"
PROMPTS = "inputs/prompts.txt"
HASHED_INPUTS = (STATISTICS, TUNING, DOSES)
EVIDENCE_KINDS = ("probe", "served", "try", "example", "compare")
REPORT, EVIDENCE_LOCK = "evidence/report.html", "evidence/.lock"

WRITTEN_FILES = frozenset({*SUMMED_FILES, *HASHED_INPUTS, SUMS, SOURCE, TEMPLATE, PROMPTS, INPUT_SUMS, REPORT})
"""What every rebuild replaces."""


def inside(build: Path, name: str) -> Path:
    """A file of a build, which must exist and not be a link to somewhere else."""
    path = build / name
    if not path.is_file():
        raise CheckFailed(f"{path}: missing")
    if not path.resolve().is_relative_to(build.resolve()):
        raise CheckFailed(f"{path}: links to a file outside the build")
    return path


def find_builds(parent: Path) -> list[Path]:
    """The folders under `parent` that hold any file of a build."""
    builds = []
    for path in sorted(parent.glob("[!.]*")):
        if any((path / name).is_file() for name in (*SUMMED_FILES, SUMS)):
            builds.append(path)
    if not builds:
        raise CheckFailed(f"no build found under {parent}/; run `editbuild build` first, or name a folder")
    return builds

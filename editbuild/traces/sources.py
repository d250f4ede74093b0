"""Which files a recipe's `traces` name."""

import glob
import os
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path

from editbuild.errors import InputError
from editbuild.recipe.keys import Recipe
from editbuild.storage.reading import JSON_SUFFIXES, content_suffix, read_lines
from editbuild.storage.records import ARROW_SUFFIXES, INSPECT_SUFFIX, TABLE_SUFFIXES

_LOG_SUFFIXES = (*JSON_SUFFIXES, *ARROW_SUFFIXES, INSPECT_SUFFIX)
_PROMPT_SUFFIXES = (".txt", *TABLE_SUFFIXES)
# A folder that holds all the files of one of these rows holds no traces.
_OTHER_FOLDERS = (
    ("manifest.json", "SHA256SUMS"),  # a build
    ("manifest.json", "edit/adapter_config.json"),
    ("plan.json", "axes.safetensors"),  # a survey
    ("adapter_config.json",),
    ("config.json", "tokenizer_config.json"),  # a model
    ("pyvenv.cfg",),
)


@dataclass(frozen=True)
class Sources:
    files: dict[Path, int | None]
    """Each trace file, with the index in `traces` of the folder or glob that holds it. None if it was named."""
    ignored: list[Path]


def _holds_no_traces(folder: Path) -> bool:
    return any(all(os.path.isfile(folder / name) for name in names) for names in _OTHER_FOLDERS)


def _walk(folder: Path) -> list[Path]:
    """The files below a folder. Hidden ones, which include the cache, are passed over, and so are builds and models."""
    files, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # a link that leads back up
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if name[0] != "." and not _holds_no_traces(Path(parent, name)))
        files += [Path(parent, name) for name in names if name[0] != "."]
    return files


def _glob(recipe: Recipe, entry: str) -> list[Path]:
    """What a pattern matches, but for anything in a build or a model that it reaches only through a wildcard."""
    path = recipe.path(entry)
    pattern = path if entry.startswith(("/", "~/")) else Path(glob.escape(str(recipe.path(".")))) / entry
    wild_parts = len(Path(entry).parts) - len(list(takewhile(lambda part: not glob.has_magic(part), Path(entry).parts)))
    fixed_depth = len(path.parts) - wild_parts
    passed_over, matches = cache(_holds_no_traces), []
    for match in map(Path, glob.glob(str(pattern), recursive=True)):
        folders = [folder for folder in (match, *match.parents) if len(folder.parts) > fixed_depth]
        if not any(map(passed_over, folders)):
            matches.append(match)
    return matches


def _files_under(recipe: Recipe, entry: str) -> list[Path]:
    path = recipe.path(entry)
    matches = [path] if path.exists() else _glob(recipe, entry)
    if not matches:
        raise InputError(f"traces: nothing found at {path}; point this key at your logs or prompts")
    found = set(matches)
    for match in matches:
        if match.is_dir():
            found.update(_walk(match))
    own = _recipes_other_files(recipe)
    return sorted(file for file in found if file.is_file() and file.suffix != ".toml" and file.resolve() not in own)


def _recipes_other_files(recipe: Recipe) -> set[Path]:
    names = (recipe.tools, recipe.chat_template, recipe.statistics, recipe.checksums, recipe.split.exclude)
    return {recipe.path(name).resolve() for name in names if isinstance(name, str)}


def trace_files(recipe: Recipe) -> Sources:
    """The files to read, in the recipe's order and then by name."""
    files: dict[Path, int | None] = {}
    ignored: list[Path] = []
    for index, entry in enumerate(recipe.traces):
        path = recipe.path(entry)
        if path.is_file():
            files[path.resolve()] = None
            continue
        found = _files_under(recipe, entry)
        # Beside logs, a text file or a table is a note or a list of results, not a list of prompts.
        wanted = _LOG_SUFFIXES if any(content_suffix(file) in _LOG_SUFFIXES for file in found) else _PROMPT_SUFFIXES
        for file in found:
            if content_suffix(file) in wanted:
                files.setdefault(file.resolve(), index)
            else:
                ignored.append(file)
    if recipe.traces and not files:
        raise InputError(f"traces: no {', '.join(_LOG_SUFFIXES + _PROMPT_SUFFIXES)} file in {', '.join(recipe.traces)}")
    return Sources(files, [file for file in ignored if file.resolve() not in files])


def excluded_ids(recipe: Recipe) -> list[str]:
    """The ids of `split.exclude`, sorted."""
    exclude = recipe.split.exclude
    ids = [line for _, line in read_lines(recipe.path(exclude))] if isinstance(exclude, str) else exclude
    return sorted({str(task) for task in ids})

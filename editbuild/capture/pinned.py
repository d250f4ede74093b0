"""The recipe's `statistics` file: a capture that the user keeps, and that builds read in place of the model."""

import shutil
from functools import partial
from pathlib import Path

from editbuild.capture.inputs import Corpus, flattened, sample_inputs
from editbuild.capture.model import Model
from editbuild.capture.statistics import KIND, STATISTICS_FILE, Statistics
from editbuild.errors import InputError
from editbuild.recipe.keys import Recipe
from editbuild.storage.cache import Cache
from editbuild.storage.files import change_stamp, digest, replacing
from editbuild.storage.stages import Work, stage
from editbuild.storage.tensors import TensorFile

_REMEDY = "run `editbuild capture` on this recipe again, or remove its statistics key"


def copy_privately(source: Path, target: Path) -> None:
    """`target` appears whole or not at all, and only its owner can read it: statistics hold the traces' tokens."""
    with replacing(target, private=True) as scratch:
        shutil.copyfile(source, scratch)


def require_statistics(path: Path) -> None:
    """Refuse a file of another kind."""
    TensorFile(path, KIND)


def open_pinned(path: Path, recipe: Recipe, corpus: Corpus, cache: Cache) -> Statistics:
    """The statistics at `path`, if they were captured from what the recipe names now."""
    if not path.is_file():
        raise InputError(f"statistics: {path} does not exist; `editbuild capture` on this recipe writes it")
    require_statistics(path)  # so that a file of another kind is reported under its own name
    # Builds link to a copy, because the pinned file is the user's to overwrite.
    copy = cache.get(digest(change_stamp(path.resolve())), STATISTICS_FILE, partial(copy_privately, path))
    statistics = Statistics(copy)

    # A key that is newer than the file was at its default then.
    blank = Recipe(model="-", instruction="-")
    captured = flattened(blank) | sample_inputs(blank.layers, blank.gate.tokens) | statistics.header.inputs
    wanted = corpus.inputs | sample_inputs(recipe.layers, recipe.gate.tokens)
    changed = [key for key in wanted if captured[key] != wanted[key]]
    if changed:
        raise InputError(f"{recipe.statistics} was captured with a different {', '.join(changed)}; {_REMEDY}")
    return statistics


@stage("model check", version=1)
def check_same_model(work: Work, statistics: Statistics, model: Model, uses_its_template: bool) -> None:
    """Refuse a model that has changed since the capture. It is a stage, so that weights are hashed only once."""
    cause = _difference(statistics, model, uses_its_template)
    if cause:
        raise InputError(f"model: the pinned statistics were not captured on it as it is now: {cause}; {_REMEDY}")


def _difference(statistics: Statistics, model: Model, uses_its_template: bool) -> str | None:
    header, now = statistics.header, model.file_hashes
    then = header.inputs.get("model_files")
    if isinstance(then, dict) and then and now:  # a model in memory has no files, and 0.2.0 recorded none
        changed = sorted(name for name in then.keys() | now.keys() if then.get(name) != now.get(name))
        if changed:
            return f"{', '.join(changed)} changed"
    if uses_its_template:
        tokenizer = model.checkpoint.tokenizer
        if not tokenizer.chat_template or tokenizer.get_chat_template() != header.dataset.template:
            return "its chat template changed"
    return model.checkpoint.mismatch(header.model, statistics.old) if model.has_weights else None

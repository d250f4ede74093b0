"""A build from end to end. Torch is imported only when a stage that needs the model is stale."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from editbuild.builds import folder, lora
from editbuild.builds.adapters import solver_for, write_adapters
from editbuild.builds.checksums import read_checksums, require_pins, write_checksums
from editbuild.builds.contents import Solved, write_build
from editbuild.builds.manifest import Choices, Manifest
from editbuild.builds.ownership import check_replaceable, check_spares, claim_default_folder
from editbuild.builds.publishing import publishing
from editbuild.builds.source import Source
from editbuild.capture.inputs import input_files
from editbuild.capture.job import Job
from editbuild.capture.model import Loaded
from editbuild.capture.pinned import copy_privately, require_statistics
from editbuild.capture.statistics import STATISTICS_FILE
from editbuild.errors import InputError
from editbuild.methods.dose import DOSES_FILE, best_dose, read_doses, try_doses
from editbuild.methods.protocol import Fitted, method_of
from editbuild.methods.tuning_score import DECISIONS_FILE, score_edit
from editbuild.progress import say
from editbuild.recipe.keys import Recipe
from editbuild.report.page import write_report
from editbuild.scoring.verdict import closing_line, region_advice
from editbuild.storage.cache import Cache, Stored, cache_folder
from editbuild.storage.files import json_bytes, sha256_file
from editbuild.storage.reading import read_json
from editbuild.storage.replaceable import require_replaceable
from editbuild.traces.losses import MOST_LOST


def output_folder(recipe: Recipe, out: str | Path | None) -> Path:
    """Where the recipe's build goes."""
    return Path(out or Path("build") / recipe.name).resolve()


def run_capture(recipe: Recipe, out: Path, loaded: Loaded) -> Path | None:
    """Capture anew. Returns the file, or None in all but the first of several processes."""
    if recipe.statistics:
        _statistics_target(recipe)  # say so now, not after the capture
    with Cache(cache_folder(out)) as cache:
        files = Job(recipe, cache, loaded, fresh=True).run_capture()
        if not files:
            return None
        if not recipe.statistics:
            return files[STATISTICS_FILE].path
        copy_privately(files[STATISTICS_FILE].path, _statistics_target(recipe))
        return recipe.path(recipe.statistics)


def assist_build(recipe: Recipe, out: Path) -> None:
    """The part of a build that falls to all but the first of several processes."""
    if recipe.statistics:
        return
    with Cache(cache_folder(out)) as cache:
        job = Job(recipe, cache, Loaded())
        _ = job.examples
        if recipe.write.entry.needs_capture:
            job.run_capture()


def run_build(recipe: Recipe, named_out: str | Path | None, loaded: Loaded, pin: bool) -> Manifest:
    """Fit, solve, and put the new build in the place of its output folder."""
    out = output_folder(recipe, named_out)
    if pin:
        _pins_target(recipe)
    pinned = {} if pin else _read_pins(recipe)
    check_replaceable(out)
    check_spares(out, input_files(recipe))
    if not named_out:
        claim_default_folder(out, recipe)

    with Cache(cache_folder(out)) as cache:
        job = Job(recipe, cache, loaded)
        fitted = fit(job)
        solved = _as_first_pinned(job, fitted, pinned) or solve(job, fitted, Choices.current(recipe))
        with publishing(out, cache, write_report) as new:
            manifest = write_build(new, solved, Source.of(recipe, job.model.revision, out), None if pin else pinned)
            if not named_out:
                claim_default_folder(out, recipe)  # another recipe may have been quicker

    for note in job.examples.header.dataset.notes:
        if note.startswith(MOST_LOST):  # once more, since progress has pushed it off the screen
            say(f"\n{note}\n")
    hashes = manifest.hashes | solved.input_hashes
    if pin:
        write_checksums(_pins_target(recipe), hashes)
    elif not pinned.items() <= hashes.items():
        say(f"note: the hashes differ from {recipe.checksums}, so `verify --sha` will fail; --pin rewrites it")
    return manifest


def fit(job: Job) -> Fitted:
    """Run the recipe's method."""
    examples = job.examples
    if job.recipe.write.needs_tuning_tasks:
        examples.for_tuning()  # say so now, not after the fit
    return method_of(job.recipe).fit(job)


def solve(job: Job, fitted: Fitted, choices: Choices) -> Solved:
    """The edit at the recipe's dose, after a dose search if one is needed."""
    recipe = job.recipe
    solver = solver_for(fitted, recipe, choices, job.cache)
    doses, dose = None, recipe.write.dose

    def scored_at(dose: float) -> Mapping[str, Stored]:
        return job.cache.run(score_edit, job.examples, job.model, solver, dose)

    if dose == "auto":
        searched = job.cache.run(try_doses, job.examples, job.model, solver) if solver.dose_steps else scored_at(1.0)
        doses = searched[DOSES_FILE]
        dose = best_dose(read_doses(doses.path), lambda: region_advice(read_json(scored_at(1.0)[DECISIONS_FILE].path)))

    decisions = None
    if recipe.write.needs_tuning_tasks:  # otherwise a new dose needs no model, and that is worth keeping
        decisions = read_json(scored_at(dose)[DECISIONS_FILE].path)
    return Solved(recipe, choices, replace(fitted, doses=doses), dose, solver.solve(dose), closing_line(decisions))


def _as_first_pinned(job: Job, fitted: Fitted, pinned: dict[str, str]) -> Solved | None:
    """The edit without any later choice, if those are the bytes that the recipe pins."""
    statistics, edit = fitted.statistics, f"edit/{folder.WEIGHTS}"
    first_config = lora.adapter_config(statistics.header.model.text_path, list(statistics.layers))
    if pinned.get(f"edit/{folder.CONFIG}") != hashlib.sha256(json_bytes(first_config)).hexdigest():
        return None
    solved, trial = solve(job, fitted, Choices()), job.cache.temporary("trial")
    write_adapters(trial, statistics, solved.solution, job.recipe, solved.choices)
    if sha256_file(trial / edit) != pinned.get(edit):
        return None
    say(f"note: {job.recipe.checksums} pins adapters as 0.2.0 wrote them; --pin moves to today's, which serve better")
    return solved


def _read_pins(recipe: Recipe) -> dict[str, str]:
    if recipe.checksums and recipe.path(recipe.checksums).exists():
        return read_checksums(recipe.path(recipe.checksums))
    return {}


def _pins_target(recipe: Recipe) -> Path:
    """The checksums file, if it may be written."""
    if not recipe.checksums:
        raise InputError("--pin needs the recipe's checksums key, which names the file to write")
    path = recipe.path(recipe.checksums)
    require_replaceable(path, "checksums", require_pins, input_files(recipe, but="checksums"))
    return path.resolve()


def _statistics_target(recipe: Recipe) -> Path:
    """The pinned statistics file, if it may be written."""
    path = recipe.path(str(recipe.statistics))
    require_replaceable(path, "statistics", require_statistics, input_files(recipe, but="statistics"))
    return path.resolve()

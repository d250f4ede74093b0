"""Refinement: gradient descent on the KL to the teacher, running ON tokens only. `fit.py` gives the steps in order."""

from dataclasses import dataclass, replace

from editbuild.capture.examples import Examples
from editbuild.capture.job import Job
from editbuild.capture.model import Model
from editbuild.capture.statistics import STATISTICS_FILE, Statistics, write_statistics
from editbuild.methods.protocol import Fitted, Method
from editbuild.methods.tuning import TUNING_FILE, TunedMethod, TuningSolver, write_tuning
from editbuild.recipe.keys import Recipe
from editbuild.storage.cache import Cache
from editbuild.storage.stages import Work, stage


@dataclass(frozen=True)
class Settings:
    """The recipe's keys that refinement reads. None leaves the choice to it."""

    layers: list[int] | None
    gate_target: float | None
    eta_max: float
    epochs: int | None
    seed: int


class Refine(TunedMethod):
    """It needs no capture and no dose search."""

    def fit(self, job: Job) -> Fitted:
        """Descend, and store the edit with the neurons that it replaces."""
        recipe = job.recipe
        settings = Settings(recipe.layers, recipe.gate.target, recipe.write.eta_max, recipe.write.epochs, recipe.seed)
        files = job.cache.run(refine, job.examples, job.model, settings)
        return Fitted(Statistics(files[STATISTICS_FILE]), files[TUNING_FILE])

    def solver(self, fitted: Fitted, recipe: Recipe, cache: Cache) -> TuningSolver:
        """Descent has already found the strength of the write."""
        return replace(super().solver(fitted, recipe, cache), dose_steps=())


METHOD: Method = Refine()


@stage("refine", version=5)
def refine(work: Work, examples: Examples, model: Model, settings: Settings) -> None:
    """Write STATISTICS_FILE and TUNING_FILE."""
    from editbuild.capture.layers import describe_layers
    from editbuild.methods.refine.fit import fit_edit

    edit, figures = fit_edit(model.runner, examples, settings, work.scratch)
    layers = describe_layers(model.checkpoint, {index: neuron.index for index, neuron in edit.items()})
    write_statistics(work.out / STATISTICS_FILE, examples, layers)
    write_tuning(work.out / TUNING_FILE, edit, figures)

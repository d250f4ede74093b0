"""Every command that runs a model, for tests that run them on some device."""

import itertools

import editbuild
from editbuild.recipe.methods import METHODS
from examples.random_models import quantize_w4a16, random_model, save, small_config
from tests import helpers
from tests.models.test_families import CASES

QUESTIONS = ["Fix the parser.", "Why does the test fail on an empty list?"]


def random_checkpoint(case, folder):
    model_type, extra = CASES[case]
    save(random_model(small_config(model_type, hidden=128, **extra)), folder)
    return quantize_w4a16(folder) if "w4a16" in case else folder


def survey_recipe(model, folder):
    words = ["the test", "a file", "each case", "that list", "this bug", "the fix", "every line", "one call"]
    for name, answer in (("target", "fails"), ("other", "runs")):
        lines = [{"prompt": f"See {a} and {b} {name}", "answer": answer} for a, b in itertools.combinations(words, 2)]
        helpers.write_jsonl(folder / f"{name}.jsonl", lines)
    grid = "[grid]\nshaped_a = [0.1]\nshaped_p = [1]\nrepulsion_a = [0.3]\nrelative = true\n"
    keys = f'model = "{model}"\ntarget = "target.jsonl"\nother = "other.jsonl"\nreplicates = 1\n'
    (folder / "survey.toml").write_text(keys + grid)
    return folder / "survey.toml"


def run_everything(model, traces, folder, loaded=None, **keys):
    """Figures that should not depend on the device."""
    folder.mkdir()
    sizes = {"split__fit": 4, "split__tune": 1, "split__test": 1, "split__calls_per_task": 1, "write__epochs": 2}
    sizes["capture__completion_tokens"] = 3  # rounding would change some token of a long sample from random weights
    keys = sizes | {"capture__dtype": "float32", "gate__tokens": 128, "write__dose": 1.0} | keys
    figures = {}
    for method in METHODS:
        recipe = helpers.write_recipe(folder, model, traces, write__method=method, **keys)
        build = editbuild.build(recipe, folder / method, model=loaded)
        assert editbuild.verify(build.path, sha=True, rebuild=True, model=str(model)).problems == []
        figures[method] = editbuild.probe(build, loaded)["edit"]["recovered"]
    tried = editbuild.try_prompts(folder / "reference", QUESTIONS, max_tokens=4, model=loaded)
    figures["answers"] = [tried[arm]["answers"] for arm in ("plain", "prompted", "edit")]
    figures["dtype"] = editbuild.inspect(recipe)["cost"]["dtype"]
    if loaded is None:
        surveyed = editbuild.run_survey(survey_recipe(model, folder), folder / "surveyed")
        figures["turn"] = surveyed["trials"][0]["turn"]
    return figures

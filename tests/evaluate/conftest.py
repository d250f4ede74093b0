import pytest

import editbuild
from examples.random_models import random_model, save, small_config
from tests import helpers
from tests.traces.test_variants import chats


@pytest.fixture(scope="session")
def sharp_model(tmp_path_factory):
    """Any added text changes its choices. Whether the trained Gemma's change depends on the CPU that trained it."""
    model = random_model(small_config("llama", hidden=128), calm=False)
    model.model.norm.weight.data *= 60
    return save(model, tmp_path_factory.mktemp("sharp"))


@pytest.fixture(scope="session")
def sharp_build(sharp_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharp-build")
    prompts = helpers.write_jsonl(folder / "prompts.jsonl", [{"messages": chat["messages"][:1]} for chat in chats()])
    keys = {"write__method": "refine", "write__dose": 1.0, "write__epochs": 4, "split__test": 6, "split__fit": 12}
    recipe = helpers.write_recipe(folder, sharp_model, prompts, capture__completion_tokens=8, **keys)
    return editbuild.build(recipe, folder / "out").path

"""`inspect`'s estimate, against the products that torch counts in a build."""

import math

import pytest
from torch.utils.flop_counter import FlopCounterMode

import editbuild
from editbuild.models import kernels
from examples.random_models import random_model, save, small_config
from tests.helpers import write_recipe


@pytest.mark.parametrize(
    "shape",
    [{"intermediate_size": 2048}, {"vocab_size": 16384}],
    ids=["the layers are most of the work", "the head is"],
)
def test_a_default_builds_operations_are_known_within_a_factor_of_two(shape, plain_thoughts, tmp_path, monkeypatch):
    model = save(random_model(small_config("gemma4", layers=2, **shape)), tmp_path / "model")
    keys = {"write__method": "refine", "write__epochs": 1, "capture__completion_tokens": 8}
    keys |= {"split__fit": 5, "split__tune": 1, "split__test": 1}
    recipe = write_recipe(tmp_path, model, plain_thoughts, **keys)
    monkeypatch.setattr(kernels, "_WORTH_ONEDNN", math.inf)  # its products are not counted
    with FlopCounterMode(display=False) as counter:
        editbuild.build(recipe, tmp_path / "out")
    assert 0.5 < editbuild.inspect(recipe)["cost"]["operations"] / counter.get_total_flops() < 2

"""The methods that run the model, on every family, judged by transformers' own forward pass through PEFT."""

import pytest

import editbuild
from editbuild.recipe.methods import METHODS
from examples.random_models import quantize_w4a16, random_model, save, small_config
from tests import helpers
from tests.models.test_families import CASES


def steadied(model):
    """Qwen's norms make random attention so sharp that an instruction's effect is noise, which no edit can carry."""
    is_hybrid = model.config.model_type.startswith("qwen3_5")
    for name, parameter in model.named_parameters():
        if model.config.model_type.startswith("qwen3") and "q_norm" in name:
            parameter.data.fill_(0.05 - is_hybrid)  # there the gain is 1 + weight
        if "linear_attn.out_proj" in name:
            parameter.data *= 0.05
    return model


@pytest.mark.parametrize("case", CASES)
def test_the_edit_moves_held_out_tasks_toward_the_teacher(case, plain_thoughts, tmp_path):
    model_type, extra = CASES[case]
    if "num_experts" in extra:  # a random router's near ties are noise too; tests/models checks the choice of experts
        extra = extra | {"top_k_experts": extra["num_experts"]}
    folder = save(steadied(random_model(small_config(model_type, hidden=128, **extra))), tmp_path / "model")
    if "w4a16" in case:
        quantize_w4a16(folder)
    plain, sizes = helpers.load_model(folder), {"split__fit": 8, "split__tune": 2, "split__test": 2}

    for method in sorted(METHODS.keys() - {"reference"}):  # tests/models checks that one against its formulas
        recipe = helpers.write_recipe(
            tmp_path,
            folder,
            plain_thoughts,
            write__method=method,
            write__dose="auto",
            capture__dtype="float32",
            **sizes,
        )
        build = editbuild.build(recipe, tmp_path / method).path
        assert editbuild.verify(build, sha=True, rebuild=True, model=str(folder)).problems == []

        dataset = helpers.statistics_of(tmp_path / "closed-loop").dataset  # as logged: a random teacher retells noise
        test, on = dataset.part("test"), dataset.info.on
        teacher, gaps = helpers.log_probabilities(plain, test, on, instructed=True), {}
        for arm in ("edit", "control", "zero"):
            found = helpers.log_probabilities(helpers.with_adapter(plain, build / arm), test, on)
            gaps[arm] = float((teacher.exp() * (teacher - found)).sum())
        assert gaps["edit"] < 0.8 * min(gaps["zero"], gaps["control"]), method

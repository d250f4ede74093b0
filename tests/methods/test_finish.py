"""What holds for every method's edit: it survives bfloat16, stays under the cap, and spares silent layers."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import editbuild
from editbuild.builds.manifest import Choices
from editbuild.edit import Neuron
from editbuild.methods.finish import balanced
from editbuild.recipe.methods import METHODS
from examples.random_models import save
from tests import helpers
from tests.helpers import decoder, write_recipe


@torch.no_grad()
def mlp_inputs(model, build):
    """By layer, [tokens, hidden] on the ON tokens of the fit tasks."""
    dataset, seen = helpers.statistics_of(build).dataset, {layer.mlp: [] for layer in decoder(model).layers}
    hooks = [mlp.register_forward_pre_hook(lambda module, args: seen[module].append(args[0][0])) for mlp in seen]
    for example in dataset.part("fit"):
        helpers.layer_outputs(model, example.plain)
    for hook in hooks:
        hook.remove()
    on = np.concatenate([dataset.info.on.covers(example.regions) for example in dataset.part("fit")])
    return [torch.cat(parts)[on] for parts in seen.values()]


@torch.no_grad()
def neuron_writes(model, build, inputs):
    """By edited layer, [tokens, hidden] what its neuron writes through PEFT's modules, in the model's dtype."""
    writes = {}
    for figures in build.manifest.layers:
        mlp, x = decoder(model).layers[figures.layer].mlp, inputs[figures.layer].to(model.dtype)
        activations = mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x)
        alone = torch.zeros_like(activations)
        alone[:, figures.neuron] = activations[:, figures.neuron]
        writes[figures.layer] = mlp.down_proj(alone).double()
    return writes


@pytest.fixture(scope="module")
def rounded_gemma(gemma, tmp_path_factory):
    """Its weights are exact in bfloat16, as a real checkpoint's are."""
    return save(helpers.load_model(gemma).bfloat16().float(), tmp_path_factory.mktemp("rounded"))


def errors_in_bfloat16(recipe, model, out):
    build, plain = editbuild.build(recipe, out), helpers.load_model(model)
    inputs, edited = mlp_inputs(plain, build), helpers.with_adapter(plain, build.path / "edit")
    exact, rounded = neuron_writes(edited, build, inputs), neuron_writes(edited.bfloat16(), build, inputs)
    return [float((rounded[layer] - write).norm() / write.norm()) for layer, write in exact.items()]


@pytest.mark.parametrize("method", METHODS)
def test_the_write_survives_bfloat16(method, rounded_gemma, logs, tmp_path):
    recipe = write_recipe(tmp_path, rounded_gemma, logs, write__method=method, write__dose="auto", split__fit=6)
    errors = errors_in_bfloat16(recipe, rounded_gemma, tmp_path / "out")
    # Looser than on a real model: this one has no nearly dead neuron, and the old one's rounding is what remains.
    assert np.median(errors) < 0.04
    assert max(errors) < 0.07


def test_a_small_write_would_drown_without_balancing(rounded_gemma, logs, tmp_path, monkeypatch):
    recipe = write_recipe(tmp_path, rounded_gemma, logs, write__dose=0.1, split__fit=6)
    with_balancing = max(errors_in_bfloat16(recipe, rounded_gemma, tmp_path / "out"))
    monkeypatch.setattr(Choices, "current", lambda recipe: Choices())
    assert max(errors_in_bfloat16(recipe, rounded_gemma, tmp_path / "out")) > 5 * with_balancing


@given(st.integers(0, 2**32 - 1), st.floats(-6, 6))
def test_balancing_keeps_the_function_and_evens_the_ratios(seed, power):
    old, new = (Neuron(0, *vectors) for vectors in np.random.default_rng(seed).normal(size=(2, 3, 8)))
    new = Neuron(0, new.gate, new.up, new.down * 10**power)
    result, length = balanced(new, old), np.linalg.norm
    np.testing.assert_allclose(np.outer(result.down, result.up), np.outer(new.down, new.up), rtol=1e-12)
    assert length(result.up) / length(old.up) == pytest.approx(length(result.down) / length(old.down))


@pytest.mark.parametrize("method", METHODS)
def test_no_dose_takes_a_write_past_eta_max(method, gemma, logs, tmp_path):
    recipe = write_recipe(
        tmp_path, gemma, logs, write__method=method, write__dose=50, write__eta_max=0.05, split__fit=6
    )
    build = editbuild.build(recipe, tmp_path / "out")
    plain = helpers.load_model(gemma)
    inputs = mlp_inputs(plain, build)
    writes = neuron_writes(helpers.with_adapter(plain, build.path / "edit"), build, inputs)

    etas = []
    for layer, write in writes.items():
        own = decoder(plain).layers[layer].mlp(inputs[layer]).detach()
        etas.append(float((write.norm(dim=1) / own.norm(dim=1)).mean()))
    assert max(figures.eta for figures in build.manifest.layers) <= 0.05
    # The cap holds on the tokens that a method sampled, and the reference method's reading is out of fold.
    assert max(etas) == pytest.approx(0.05, rel=0.2)


@pytest.mark.parametrize("method", ["reference", "closed-loop"])
def test_a_layer_whose_gate_is_at_chance_keeps_its_neuron(method, gemma, logs, tmp_path, cli):
    model = helpers.load_model(gemma)
    blinded = decoder(model).layers[1].pre_feedforward_layernorm.weight
    blinded.data[1:] = 0  # its MLP reads one channel, which says nothing of thoughts
    blind = save(model, tmp_path / "blind")

    result = cli("build", write_recipe(tmp_path, blind, logs, write__method=method, split__fit=6), "--out", "out")

    assert "would write nothing: layers 1" in result.out
    assert editbuild.verify("out", sha=True, rebuild=True).problems == []
    for arm in ("edit", "control"):
        layers = decoder(helpers.with_adapter(model, tmp_path / "out" / arm)).layers
        assert ["lora" in repr(layer) for layer in layers[:3]] == [True, False, True]


def test_a_layer_whose_dose_is_zero_keeps_its_neuron(gemma, logs, tmp_path, monkeypatch):
    doses = {0: 1.0, 1: 0.0, 2: 1.0, 3: 0.0}
    monkeypatch.setattr("editbuild.methods.closed_loop.layer_doses.layer_doses", lambda *_: doses)
    build = editbuild.build(write_recipe(tmp_path, gemma, logs, write__method="closed-loop"), tmp_path / "out")
    assert ([figures.layer for figures in build.manifest.layers], build.manifest.spared_layers) == ([0, 2], [1, 3])
    assert editbuild.verify(build, rebuild=True).matrices == 6
    assert [layer["layer"] for layer in editbuild.probe(build)["layers"]] == [0, 2]

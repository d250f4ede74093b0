"""Every command on simulated GPUs, where a tensor on the wrong device raises."""

import pytest
import torch

from editbuild import InputError
from editbuild.models import devices, placement
from editbuild.models.checkpoint import Checkpoint
from editbuild.models.shape import Shape
from editbuild.models.weights import Weights
from tests import helpers
from tests.devices.commands import random_checkpoint, run_everything
from tests.devices.simulated import CPU, SimulatedDevices

FIRST, SECOND = torch.device("cuda:0"), torch.device("cuda:1")
ARCHITECTURES = ["gemma4-w4a16", "gemma4-e2b"]
# The share of the layers for which each GPU has room, and the devices that are then used.
SETUPS = {
    "one": ([9.0], {FIRST}),
    "two equal": ([0.7, 0.7], {FIRST, SECOND}),
    "two unequal, and too small": ([0.3, 0.45], {FIRST, SECOND}),
}


@pytest.fixture(scope="module", params=[pytest.param(a, marks=pytest.mark.xdist_group(a)) for a in ARCHITECTURES])
def on_the_cpu(request, plain_thoughts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("devices")
    model = random_checkpoint(request.param, folder / "model")
    return model, run_everything(model, plain_thoughts, folder / "cpu")


def shape_of(checkpoint, dtype=torch.float32):
    return Shape.of(checkpoint.skeleton(dtype).get_submodule(checkpoint.family.text_path))


def assert_alike(found, expected):
    for name, value in found.items():
        assert value == (pytest.approx(expected[name], abs=0.02) if isinstance(value, float) else expected[name]), name


@pytest.mark.parametrize("setup", SETUPS)
def test_every_command_gives_what_it_does_on_the_cpu(on_the_cpu, setup, plain_thoughts, tmp_path, monkeypatch):
    (model, expected), (shares, used) = on_the_cpu, SETUPS[setup]
    checkpoint = Checkpoint(model)
    shape = shape_of(checkpoint)
    layers = sum(shape.layer_bytes) * (0.15 if checkpoint.quantized and len(shares) > 1 else 1)
    rooms = {torch.device("cuda", number): share * layers for number, share in enumerate(shares)}
    rooms = dict(sorted(rooms.items(), key=lambda item: -item[1]))
    rooms[next(iter(rooms))] += shape.weight_bytes - sum(shape.layer_bytes)
    monkeypatch.setattr(placement, "budgets", lambda *_: dict(rooms))
    monkeypatch.setattr(placement, "LEAST_SPARE_BYTES", 1e6)  # so that activations move to the host and back

    with SimulatedDevices(dict.fromkeys(map(str, rooms), 1e9)) as simulated:
        found = run_everything(model, plain_thoughts, tmp_path / "gpu")
    assert_alike(found, expected)
    assert set(simulated.products) - {CPU} == used
    assert simulated.products[CPU] <= 8  # `inspect` may time a few; a head on the CPU would make hundreds


def test_a_model_that_the_caller_put_on_mps_needs_no_float64(on_the_cpu, plain_thoughts, tmp_path):
    model, expected = on_the_cpu
    loaded = helpers.load_model(model)
    with SimulatedDevices({"mps:0": 1e9}):
        found = run_everything(model, plain_thoughts, tmp_path / "mps", loaded.to("mps"))
    assert_alike(found, expected)


def test_the_simulation_refuses_what_a_real_device_does():
    with SimulatedDevices({"cuda:0": 1000, "cuda:1": 1000, "mps:0": 1000}) as simulated:
        there = torch.ones(100, device="cuda:0")
        assert (there * torch.tensor(2.0))[torch.arange(3)].device == FIRST
        for mistake, error in [
            (lambda: there + torch.ones(100), RuntimeError),
            (lambda: there @ there.to("cuda:1"), RuntimeError),
            (lambda: torch.ones(100)[there > 0], RuntimeError),
            (there.numpy, TypeError),
            (there.to("mps").double, TypeError),
            (lambda: there.repeat(2), torch.OutOfMemoryError),
        ]:
            with pytest.raises(error):
                mistake()
        assert simulated.peak[FIRST] == 1200


def test_offloaded_layers_of_a_loaded_model_are_refused(gemma):
    model = helpers.load_model(gemma)
    helpers.decoder(model).layers[-1].to("meta")
    with pytest.raises(InputError, match="offloaded"):
        Weights(Checkpoint(None, model))


@pytest.mark.parametrize(
    ("gigabytes", "packed", "ready", "held", "used"),
    [
        ([80, 80], False, True, 60, 1),  # one GPU holds it, so it is not spread
        ([48, 48], False, True, 60, 2),
        ([24, 48], False, False, 45, 2),
        ([80], True, False, 60, 1),  # all of it on the GPU, and packed
        ([24], True, False, 33, 1),
        ([4], True, False, 0, 1),
    ],
)
def test_the_31b_is_placed_within_each_gpu(data, gigabytes, packed, ready, held, used, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_bytes((data / "gemma4/config.gemma-4-31B-it.json").read_bytes())
    shape = shape_of(Checkpoint(tmp_path), torch.bfloat16)
    free = {torch.device("cuda", number): size * 2.0**30 - 0.6e9 for number, size in enumerate(gigabytes)}
    monkeypatch.setattr(devices, "gpus", lambda: free)
    stored = [size * (4.5 / 16 if packed else 1) for size in shape.layer_bytes]
    placed = placement.place(shape, stored, None)
    assert (placed.ready, placed.held, len(set(placed.devices))) == (ready, held, used)
    assert placed.devices[0] == max(free, key=free.get)
    for gpu in free:
        taken = sum(size for size, device in zip(stored[:held], placed.devices) if device == gpu)
        assert not taken or taken + 9e9 < free[gpu]

"""On a real GPU: `make test-gpu`."""

import pytest
import torch

import editbuild
from editbuild.models import devices
from editbuild.models.checkpoint import Checkpoint
from editbuild.models.generation import Sampling, write
from editbuild.models.head import Head
from editbuild.models.runner import Runner
from editbuild.models.weights import Weights
from editbuild.recipe.keys import Markers
from editbuild.traces.chat import Chat
from tests import helpers
from tests.devices.commands import random_checkpoint, run_everything
from tests.devices.test_simulated import assert_alike
from tests.models.test_families import CASES
from tests.models.test_generation import PROMPTS

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    assert torch.cuda.is_available(), "torch finds no CUDA device"


@pytest.mark.parametrize("memory_gb", [None, 1e-9], ids=["resident", "streamed"])
@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_generation_agrees_with_transformers_on_the_cpu(case, memory_gb, tmp_path):
    checkpoint = Checkpoint(random_checkpoint(case, tmp_path))
    runner, model = Runner(Weights(checkpoint, "float32", memory_gb)), helpers.load_model(tmp_path)
    chat, head = Chat(checkpoint.tokenizer, None, Markers(), False), Head(runner.weights)
    for prompt, written in zip(PROMPTS, write(runner, chat, PROMPTS, Sampling(6))):
        tokens = [*chat.encode(prompt)[0], *written.tokens[:-1]]
        expected = model(helpers.as_ids(tokens), use_cache=False).logits[0, -len(written.tokens) :]
        found = head(written.states)
        assert found.is_cuda
        torch.testing.assert_close(found.cpu(), expected.log_softmax(-1), atol=5e-3, rtol=0)


@pytest.mark.parametrize("memory_gb", [100.0, 1e-9], ids=["resident", "streamed"])
@pytest.mark.parametrize("case", ["gemma4-w4a16", "gemma4-e2b", "gemma4-26b", "qwen3.5", "llama"])
def test_every_command_gives_what_it_does_on_the_cpu(case, memory_gb, plain_thoughts, tmp_path, monkeypatch):
    model = random_checkpoint(case, tmp_path / "model")
    found = run_everything(model, plain_thoughts, tmp_path / "gpu", capture__memory_gb=memory_gb)
    monkeypatch.setattr(devices, "gpus", dict)
    assert_alike(found, run_everything(model, plain_thoughts, tmp_path / "cpu"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_default_build_carries_the_instruction_of_the_trained_gemma(gemma, logs, dtype, tmp_path):
    keys = {"write__method": "refine", "write__dose": "auto", "capture__dtype": dtype}
    build = editbuild.build(helpers.write_recipe(tmp_path, gemma, logs, **keys), tmp_path / "out")
    dataset, plain = helpers.statistics_of(build).dataset, helpers.load_model(gemma)
    test, on = dataset.part("test"), dataset.info.on
    teacher, gaps = helpers.log_probabilities(plain, test, on, instructed=True), {}
    for arm in ("edit", "zero"):  # by transformers on the CPU
        found = helpers.log_probabilities(helpers.with_adapter(plain, build.path / arm), test, on)
        gaps[arm] = float((teacher.exp() * (teacher - found)).sum())
    assert gaps["edit"] < 0.5 * gaps["zero"]
    assert editbuild.probe(build)["edit"]["recovered"] == pytest.approx(1 - gaps["edit"] / gaps["zero"], abs=0.05)

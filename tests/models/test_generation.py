"""Generation through the runner, against transformers' own forward pass."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from editbuild.models.checkpoint import Checkpoint
from editbuild.models.decoding import filling_holes
from editbuild.models.generation import Sampling, write
from editbuild.models.head import Head
from editbuild.models.runner import Runner
from editbuild.models.spill import Spillable
from editbuild.models.weights import Weights
from editbuild.recipe.keys import Markers
from editbuild.traces.chat import Chat
from examples.random_models import random_model, save, small_config
from tests import helpers
from tests.models.test_families import checkpoint  # noqa: F401

SHARED = "<bos>First check each requirement and each example, then see that the tests will run. " * 3
PROMPTS = [SHARED + ending for ending in ("So", "See that", "We will first see that it works", "So", "")] + ["<bos>Hi"]


def opened(folder, memory_gb=None):
    stored = Checkpoint(folder)
    runner = Runner(Weights(stored, "float32", memory_gb))
    if memory_gb:
        runner.spill.rooms.clear()
    return runner, Chat(stored.tokenizer, None, Markers(), False)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save(random_model(small_config("llama")), tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("memory_gb", [None, 1e-9], ids=["resident", "streamed and spilled"])
@torch.no_grad()
def test_each_token_is_the_one_that_a_whole_forward_pass_chooses(checkpoint, memory_gb):  # noqa: F811
    runner, chat = opened(checkpoint, memory_gb)
    model = helpers.load_model(checkpoint)
    for prompts in (PROMPTS[:-1], PROMPTS[-2:]):  # a long and a short common prefix
        for prompt, written in zip(prompts, write(runner, chat, prompts, Sampling(4, most_tokens=20))):
            tokens = np.concatenate([chat.encode(prompt)[0], written.tokens[:-1]])
            expected = model(helpers.as_ids(tokens), use_cache=False).logits[0, -len(written.tokens) :]
            assert written.tokens.tolist() == expected.argmax(-1).tolist()
            found = Head(runner.weights)(written.states)
            torch.testing.assert_close(found, expected.log_softmax(-1), atol=1e-3, rtol=0)


def test_a_sample_depends_on_its_prompt_and_seed_and_not_on_the_batch(llama):
    runner, chat = opened(llama)
    together = [written.text for written in write(runner, chat, PROMPTS, Sampling(20, 1.0))]
    alone = [write(runner, chat, [prompt], Sampling(20, 1.0))[0].text for prompt in PROMPTS]
    assert together[:3] + together[4:] == alone[:3] + alone[4:]
    assert PROMPTS[3] == PROMPTS[0] and together[3] != together[0]
    assert write(runner, chat, PROMPTS[:1], Sampling(20, 1.0, seed=1))[0].text != together[0]


def test_a_falling_share_of_rows_goes_on_past_the_usual_length(llama):
    runner, chat = opened(llama)
    prompts = [f"<bos>Say {number}" for number in range(36)]
    lengths = np.array([len(written.tokens) for written in write(runner, chat, prompts, Sampling(5, most_tokens=15))])
    assert [(lengths > length).sum() for length in (5, 10, 15)] == [36, 9, 0]


def test_a_stop_token_ends_only_its_own_row(llama):
    runner, chat = opened(llama)
    free = write(runner, chat, PROMPTS, Sampling(12, 1.0))
    stop = int(free[0].tokens[4])
    runner.weights.model.config.eos_token_id = stop
    for before, after in zip(free, write(runner, chat, PROMPTS, Sampling(12, 1.0))):
        expected = before.tokens.tolist()
        assert after.tokens.tolist() == (expected[: expected.index(stop) + 1] if stop in expected else expected)


def test_the_generation_config_gives_stop_tokens_and_suppressed_ones(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    runner, chat = opened(folder)
    free = write(runner, chat, PROMPTS[:1], Sampling(12, 1.0))[0].tokens.tolist()

    def written_with(**keys):
        (folder / "generation_config.json").write_text(json.dumps(keys))
        return write(*opened(folder), PROMPTS[:1], Sampling(12, 1.0))[0].tokens.tolist()

    assert written_with(eos_token_id=[1, free[4]]) == free[: free.index(free[4]) + 1]
    assert not set(written_with(suppress_tokens=free)) & set(free)


@given(st.sets(st.integers(0, 30), min_size=1))
def test_only_rows_past_the_end_move(kept):
    order = filling_holes(np.array(sorted(kept)))
    assert sorted(order) == sorted(kept)
    assert all(row == place or row >= len(kept) for place, row in enumerate(order))


def test_keys_on_disk_give_the_same_answers_and_are_not_written_anew_for_each_token(gemma, monkeypatch):
    (runner, chat), prompts, sampling = opened(gemma), PROMPTS * 4, Sampling(4, 0.9, most_tokens=14)
    expected = write(runner, chat, prompts, sampling)
    assert len({len(answer.tokens) for answer in expected}) > 3  # so rows end at different steps

    stored, store = [], Spillable.__init__
    runner.spill.rooms.clear()
    monkeypatch.setattr(Spillable, "__init__", lambda *given: (stored.append(given[2].ndim), store(*given))[1])
    found = write(runner, chat, prompts, sampling)
    assert [answer.text for answer in found] == [answer.text for answer in expected]
    assert stored.count(5) == runner.depth

"""A head that is too large to cast whole, against the model's own."""

import pytest
import torch

from editbuild.models import head
from editbuild.models.checkpoint import Checkpoint
from editbuild.models.weights import Weights
from tests import helpers


@pytest.fixture(params=[None, 1e-9], ids=["in memory", "streamed"])
def blocked(request, gemma, monkeypatch):
    monkeypatch.setattr(head, "_LARGEST_WHOLE_HEAD", 0)
    monkeypatch.setattr(head, "_WEIGHTS_AT_ONCE", 5000)
    return head.Head(Weights(Checkpoint(gemma), "float32", request.param))


def test_blocks_give_the_models_own_logits_and_gradient(blocked, gemma):
    model, noise = helpers.load_model(gemma), torch.Generator().manual_seed(0)
    vocabulary, hidden = model.lm_head.weight.shape
    states = torch.randn(5, hidden, generator=noise).requires_grad_()
    slope = torch.randn(5, vocabulary, generator=noise)
    expected = model.lm_head(helpers.decoder(model).norm(states))
    if cap := model.config.get_text_config().final_logit_softcapping:
        expected = cap * torch.tanh(expected / cap)

    found = blocked.logits(states)

    assert vocabulary * hidden > 3 * head._WEIGHTS_AT_ONCE
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(logits, states, slope)[0] for logits in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_the_backward_pass_keeps_no_copy_of_the_head(blocked, gemma):
    vocabulary, hidden = helpers.load_model(gemma).lm_head.weight.shape
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda _: None):
        blocked.logits(torch.ones(1, hidden, requires_grad=True))
    assert 0 < sum(kept) < vocabulary * hidden / 4

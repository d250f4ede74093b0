"""The fast path of a matrix product against numpy in float64."""

import pytest
import torch

from editbuild.models.kernels import linear


@pytest.mark.parametrize("rows", [(3,), (70,), (2, 40)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_product_and_its_gradient_are_right_at_every_size(rows, has_bias):
    noise = torch.Generator().manual_seed(0)
    weight, bias = torch.randn(700, 500, generator=noise), torch.randn(700, generator=noise)
    inputs = torch.randn(*rows, 1000, generator=noise)[..., ::2].requires_grad_()
    slope = torch.randn(*rows, 700, generator=noise)

    found = linear(inputs, weight, bias if has_bias else None)
    found.backward(slope)

    exact = weight.double().numpy()
    assert found.detach().numpy() == pytest.approx(
        inputs.detach().numpy() @ exact.T + has_bias * bias.numpy(), abs=1e-3
    )
    assert inputs.grad.numpy() == pytest.approx(slope.numpy() @ exact, abs=1e-3)

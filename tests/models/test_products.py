"""Our products against torch's own, in float64."""

import platform

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hf_daod.models import products
from hf_daod.models.products import dense


def check(layer, x, with_residual, relu):
    torch.manual_seed(0)
    x.requires_grad_()
    residual = torch.randn_like(layer(x)).requires_grad_() if with_residual else None
    ours = dense(layer, x, residual, relu)
    with torch.no_grad():
        assert torch.equal(dense(layer, x, residual, relu), ours)
    exact = torch.func.functional_call(layer, {name: p.double() for name, p in layer.named_parameters()}, x.double())
    exact = exact + residual if with_residual else exact
    # Where the sum is within rounding of zero, the two precisions may take different sides of the ReLU.
    upstream = torch.randn_like(ours) * (exact.abs() > 1e-4)
    exact = (F.relu(exact) if relu else exact).float()
    leaves = [x, *layer.parameters(), *([residual] if with_residual else [])]
    results = ([y, *torch.autograd.grad(y, leaves, upstream)] for y in (ours, exact))
    for mine, wanted in zip(*results, strict=True):
        torch.testing.assert_close(mine, wanted, rtol=0, atol=1e-5 * wanted.abs().max().item())


@pytest.mark.parametrize(("with_residual", "relu"), [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(3, 5, 7), (2500, 48, 96), (2500, 96, 40)])
def test_linear(rows, inputs, outputs, with_residual, relu):
    check(nn.Linear(inputs, outputs), torch.randn(rows, 2, inputs).transpose(0, 1), with_residual, relu)


@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize("size", [(1, 3, 1), (1, 3, 2), (2, 5, 7), (2, 41, 53)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 1},
        {"kernel_size": 1, "stride": 2, "bias": False},
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": 3, "padding": 1, "stride": 2},
        {"kernel_size": (3, 5), "padding": (0, 2), "stride": (2, 1)},
        {"kernel_size": 3, "padding": 2, "dilation": 2, "groups": 2},
    ],
    ids=str,
)
def test_convolution(options, size, with_residual):
    check(nn.Conv2d(32, 48, **options), torch.randn(size[0], 32, *size[1:]), with_residual, relu=True)


@pytest.fixture
def checked_afresh():
    if platform.machine() not in ("x86_64", "AMD64"):
        pytest.skip("oneDNN's operators are used on x86 only")
    products._has_fused_operators.cache_clear()
    yield
    products._has_fused_operators.cache_clear()


def test_this_torch_has_the_fused_operators_and_checking_draws_no_random_numbers(checked_afresh):
    state = torch.get_rng_state()
    assert products._has_fused_operators()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("operator", ["_linear_pointwise", "_convolution_pointwise"])
@pytest.mark.parametrize("error", [AttributeError("it is gone"), RuntimeError("it takes other arguments")], ids=str)
def test_public_operators_stand_in_for_a_private_one(checked_afresh, monkeypatch, caplog, operator, error):
    def broken(*arguments):
        raise error

    monkeypatch.setattr(torch.ops.mkldnn, operator, broken)
    check(nn.Linear(48, 96), torch.randn(2500, 48), with_residual=True, relu=True)
    check(nn.Conv2d(32, 48, 3, padding=1), torch.randn(2, 32, 5, 7), with_residual=True, relu=True)
    assert caplog.text.count(str(error)) == 1

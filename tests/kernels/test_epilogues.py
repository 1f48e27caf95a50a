"""The epilogues against torch in float64: on a GPU, and without one in Triton's interpreter."""

import os

import pytest
import torch
import torch.nn.functional as F

epilogues = pytest.importorskip("hf_daod_kernels.gpu.epilogues")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
pytestmark = pytest.mark.parametrize(
    "device", [pytest.param("cpu", id="interpreter") if INTERPRETED else pytest.param("cuda", marks=pytest.mark.gpu)]
)


def assert_same_results(ours, plain, inputs, device, tolerance):
    def results(function, convert):
        leaves = [convert(t).detach().requires_grad_() for t in inputs]
        output = function(*leaves)
        grad = torch.arange(output.numel()).view(output.shape) % 7 - 3
        return [output, *torch.autograd.grad(output, leaves, grad.to(output))]

    for own, truth in zip(results(ours, lambda t: t.to(device)), results(plain, torch.Tensor.double), strict=True):
        assert (own.cpu() - truth).abs().max() <= tolerance * truth.abs().max()


@pytest.mark.parametrize("seed", range(8))
def test_a_bias_with_a_residual_and_a_relu(device, seed):
    torch.manual_seed(seed)
    relu, has_residual, dtype = bool(seed & 1), seed & 2, torch.float16 if seed & 4 else torch.float32
    shape = (2, int(torch.randint(1, 150, ())), *torch.randint(1, 8, (2,)).tolist())
    inputs = [torch.randn(own).to(dtype) for own in (shape, shape[1], shape)][: 3 if has_residual else 2]

    def ours(maps, bias, residual=None):
        return epilogues.add_bias(maps.clone(), bias, residual, relu)

    def plain(maps, bias, residual=0):
        total = maps + bias[:, None, None] + residual
        return total.relu() if relu else total

    assert_same_results(ours, plain, inputs, device, 4 * torch.finfo(dtype).eps)


def test_the_relu_keeps_nan(device):
    maps = torch.full((1, 1, 1, 1), torch.nan, device=device)
    assert epilogues.add_bias(maps, maps.new_zeros(1), None, True).isnan().all()


@pytest.mark.parametrize(("width", "dtype"), [(256, torch.float32), (48, torch.float16), (3000, torch.float32)])
def test_the_norm_of_a_sum(device, width, dtype):
    torch.manual_seed(width)
    inputs = 5 + torch.randn(3, 13, width), torch.randn(3, 13, width).to(dtype), *torch.randn(2, width)

    def plain(x, update, weight, bias):
        return F.layer_norm(x + update, (width,), weight, bias, 1e-3)

    assert_same_results(lambda *t: epilogues.norm_of_sum(*t, 1e-3), plain, inputs, device, 8 * torch.finfo(dtype).eps)
    with torch.no_grad():
        untracked = epilogues.norm_of_sum(*(t.to(device) for t in inputs), 1e-3)
    torch.testing.assert_close(untracked.cpu(), plain(*inputs), rtol=1e-5, atol=1e-5)

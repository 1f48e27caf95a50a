"""Our products against torch's own, in float64."""

import copy
import platform
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hf_daod.models.fast import cpu_operators
from hf_daod.models.fast.dense_attention import attend
from hf_daod.models.fast.products import dense
from hf_daod.models.parts.norms import convolve_and_norm
from hf_daod.models.prepared import weights_changed
from hf_daod.training.optimization import Optimizer, OptimizerConfig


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
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(3, 5, 7), (2500, 48, 96), (2500, 96, 40), (1030, 1024, 8)])
@pytest.mark.parametrize("blas_keeps_up", [False, True])
def test_linear(rows, inputs, outputs, with_residual, relu, blas_keeps_up, monkeypatch):
    monkeypatch.setattr(cpu_operators, "_blas_keeps_up", lambda: blas_keeps_up)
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


@pytest.mark.parametrize("seed", range(8))
def test_winograd_on_random_shapes_and_threads(seed):
    torch.manual_seed(seed)
    images, height, threads = (torch.randint(1, most, ()).item() for most in (4, 24, 4))
    inputs, outputs = (16 * torch.randint(4, 8, (2,))).tolist()
    layer, x = nn.Conv2d(inputs, outputs, 3, padding=1), torch.randn(images, inputs, height, 257 // height + seed)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert cpu_operators.Winograd.suits(x, layer)
        check(layer, x, with_residual=bool(seed % 2), relu=seed > 1)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("residual_type", [None, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kernel", [None, 1, 3])
def test_bf16_is_within_its_rounding_and_leaves_a_transformers_residual_stream_alone(kernel, residual_type):
    torch.manual_seed(0)
    layer = nn.Conv2d(64, 64, kernel, padding=kernel // 2) if kernel else nn.Linear(64, 64)
    x = torch.randn(2, 64, 17, 64, requires_grad=True)
    residual = residual_type and torch.randn_like(x, dtype=residual_type).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        ours = dense(layer, x, residual, relu=True)
    exact = layer(x) if residual is None else layer(x) + residual
    upstream, leaves = torch.randn_like(exact) * (exact.abs() > 0.1), [x, *layer.parameters()]
    leaves += [] if residual is None else [residual]
    results = ([y, *torch.autograd.grad(y, leaves, upstream.to(y))] for y in (ours, exact.relu()))
    for mine, wanted in zip(*results, strict=True):
        torch.testing.assert_close(mine.float(), wanted.float(), rtol=0, atol=2**-6 * wanted.abs().max().item())
    assert kernel or ours.dtype == (residual_type or torch.bfloat16)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(("tokens", "masked"), [(9, False), (9, True), (520, False)])
def test_dense_attention(tokens, masked, bf16):
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 2, tokens, 3, 8).transpose(2, 3)
    mask = torch.rand(2, 1, 1, tokens) > 0.3 if masked else None
    with torch.autocast("cpu", torch.bfloat16, bf16):
        ours = attend(query, key, value, mask, scale=0.3)
    exact = F.scaled_dot_product_attention(query, key, value, mask, scale=0.3)
    torch.testing.assert_close(ours.float(), exact, rtol=0, atol=2**-5 if bf16 else 1e-5)


def test_winograd_passes_on_what_is_not_a_number():
    x = torch.randn(1, 64, 16, 16)
    x[0, 3, 5, 5] = torch.nan
    assert dense(nn.Conv2d(64, 64, 3, padding=1), x, relu=True)[0, :, 5, 5].isnan().all()


def fused_step(conv, norm):
    optimizer = Optimizer(conv, OptimizerConfig())
    conv.weight.grad = torch.ones_like(conv.weight)
    optimizer.step(0.1)


CHANGES = {
    "in place": lambda conv, norm: conv.weight.mul_(2),
    "a list operator": lambda conv, norm: torch._foreach_mul_([conv.weight], 2),
    "the optimiser": fused_step,
    "statistics": lambda conv, norm: norm.running_var.mul_(4),
    "through data": lambda conv, norm: (conv.weight.data.mul_(2), weights_changed()),
    "new data": lambda conv, norm: setattr(conv.weight, "data", conv.weight.data * 2),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("bf16", [False, True])
@torch.no_grad()
def test_prepared_weights_follow_every_change(change, bf16):
    torch.manual_seed(0)
    conv, norm, x = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8).eval(), torch.randn(1, 8, 5, 5)

    def outputs(conv, norm):
        with torch.autocast("cpu", torch.bfloat16, bf16):
            return torch.cat([convolve_and_norm(x, conv, norm), dense(conv, x)])

    before = outputs(conv, norm)
    CHANGES[change](conv, norm)
    after = outputs(conv, norm)
    assert torch.equal(after, outputs(*copy.deepcopy((conv, norm)))) and not torch.equal(after, before)


def test_prepared_weights_keep_no_layer_alive():
    layer = nn.Conv2d(8, 8, 3)
    dense(layer, torch.randn(1, 8, 5, 5)).sum().backward()
    weight = weakref.ref(layer.weight)
    del layer
    assert weight() is None


@pytest.fixture
def checked_afresh():
    if platform.machine() not in ("x86_64", "AMD64"):
        pytest.skip("oneDNN's operators are used on x86 only")
    cpu_operators._has_fused_operators.cache_clear()
    yield
    cpu_operators._has_fused_operators.cache_clear()


def test_this_torch_has_the_fused_operators_and_checking_draws_no_random_numbers(checked_afresh):
    state = torch.get_rng_state()
    assert cpu_operators._has_fused_operators()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("operator", ["_linear_pointwise", "_convolution_pointwise", "_reorder_convolution_weight"])
@pytest.mark.parametrize("error", [AttributeError("it is gone"), RuntimeError("it takes other arguments")], ids=str)
def test_public_operators_stand_in_for_a_private_one(checked_afresh, monkeypatch, caplog, operator, error):
    def broken(*arguments):
        raise error

    monkeypatch.setattr(torch.ops.mkldnn, operator, broken)
    check(nn.Linear(48, 96), torch.randn(2500, 48), with_residual=True, relu=True)
    check(nn.Conv2d(32, 48, 3, padding=1), torch.randn(2, 32, 5, 7), with_residual=True, relu=True)
    assert caplog.text.count(str(error)) == 1

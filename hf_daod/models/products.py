"""Matrix products and convolutions, with the residual sum and the ReLU that follow them.

On CPU in float32 they go to oneDNN, which fuses the three steps. torch's default for `linear` and for 1x1
convolutions is its BLAS, which on AMD processors runs at less than half oneDNN's rate. The fused
operators are private to torch: without them, `F.linear` and `F.conv2d` do the work.
"""

import platform
from functools import cache, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_daod.models.private_operators import operators_work

_SMALL_PRODUCT = 2**21  # multiply-adds, below which a call to oneDNN costs more than it saves
ROWS_IN_CACHE = 2048

Pair = tuple[int, int]


def _try_fused_operators() -> None:
    one = torch.ones(1, 1, 1, 1, dtype=torch.float32, device="cpu")
    _product(one, one[0, 0], relu=True)
    _convolution(one, one, None, None, True, (1, 1), (0, 0))


@cache
def _has_fused_operators() -> bool:
    suitable = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
    return suitable and operators_work(_try_fused_operators, "oneDNN's fused operators, so the CPU may be slower")


def _suits_onednn(x: Tensor) -> bool:
    return (
        x.device.type == "cpu"
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and not torch.compiler.is_compiling()
        and _has_fused_operators()
    )


def _tracks_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def finish(y: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    """Add the residual and apply the ReLU to a fresh result, which may be overwritten."""
    y = y if residual is None else y + residual
    return y.relu_() if relu else y


def _product(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None, relu: bool = False
) -> Tensor:
    fused = torch.ops.mkldnn._linear_pointwise
    if residual is None:
        return fused(x, weight, bias, "relu" if relu else "none", [], "")
    return finish(fused(x, weight, bias, "none", [], "").add_(residual), None, relu)


def _weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """gradᵀ·x. oneDNN copies its first operand to transpose it: give it the narrower one, in parts that stay cached."""
    if grad.shape[1] > x.shape[1]:
        return _weight_gradient(x, grad).t()
    pairs = zip(grad.split(ROWS_IN_CACHE), x.split(ROWS_IN_CACHE), strict=True)
    return reduce(Tensor.add_, (_product(g.t(), rows.t()) for g, rows in pairs))


def _through_relu(grad: Tensor, y: Tensor | None) -> Tensor:
    return grad if y is None else torch.ops.aten.threshold_backward(grad, y, 0)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, relu: bool
    ) -> Tensor:
        y = _product(x, weight, bias, residual, relu)
        ctx.save_for_backward(x, weight, y if relu else None)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, y = ctx.saved_tensors
        grad = _through_relu(grad, y).contiguous()
        rows = grad.flatten(0, -2)
        wants = ctx.needs_input_grad
        return (
            _product(grad, weight.t()) if wants[0] else None,
            _weight_gradient(rows, x.flatten(0, -2)) if wants[1] else None,
            rows.sum(0) if wants[2] else None,
            grad if wants[3] else None,
            None,
        )


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None, relu: bool = False
) -> Tensor:
    """`relu(x·weightᵀ + bias + residual)`."""
    if not _suits_onednn(x) or x.numel() * len(weight) < _SMALL_PRODUCT:
        return finish(F.linear(x, weight, bias), residual, relu)
    run = _Linear.apply if _tracks_gradients(x, weight, bias, residual) else _product
    return run(x.contiguous(), weight, bias, residual, relu)


def _convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, relu: bool, stride: Pair, padding: Pair
) -> Tensor:
    fused = torch.ops.mkldnn._convolution_pointwise
    if residual is None:
        return fused(x, weight, bias, padding, stride, (1, 1), 1, "relu" if relu else "none", [], "")
    return finish(fused(x, weight, bias, padding, stride, (1, 1), 1, "none", [], "").add_(residual), None, relu)


def _patches(x: Tensor, kernel: Pair, stride: Pair, padding: Pair) -> Tensor:
    """(output pixels, kernel height · kernel width · channels): what each output pixel reads."""
    padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, padding[1], padding[1], padding[0], padding[0]))
    windows = padded.unfold(1, kernel[0], stride[0]).unfold(2, kernel[1], stride[1])
    return windows.permute(0, 1, 2, 4, 5, 3).contiguous().view(-1, kernel[0] * kernel[1] * x.shape[1])


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        relu: bool,
        stride: Pair,
        padding: Pair,
    ) -> Tensor:
        y = _convolution(x, weight, bias, residual, relu, stride, padding)
        ctx.save_for_backward(x, weight, y if relu else None)
        ctx.stride, ctx.padding = stride, padding
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, y = ctx.saved_tensors
        grad = _through_relu(grad, y).contiguous(memory_format=torch.channels_last)
        rows = grad.permute(0, 2, 3, 1).flatten(0, 2)
        wants = ctx.needs_input_grad
        # oneDNN's weight gradient is several times slower than a plain product at a stride, and on small maps.
        by_product = wants[1] and (ctx.stride != (1, 1) or len(rows) < ROWS_IN_CACHE)
        grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(
            *(grad, x, weight, None, ctx.stride, ctx.padding, (1, 1), False, (0, 0), 1),
            (wants[0], wants[1] and not by_product, False),
        )
        if by_product:
            outputs, inputs, height, width = weight.shape
            flat = _weight_gradient(rows, _patches(x, (height, width), ctx.stride, ctx.padding))
            grad_weight = flat.reshape(outputs, height, width, inputs).permute(0, 3, 1, 2)
        return grad_x, grad_weight, rows.sum(0) if wants[2] else None, grad if wants[3] else None, None, None, None


def convolve(
    x: Tensor,
    layer: Any,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """`relu(layer(x) + residual)` with the given weight and bias in place of the layer's, in channels-last order."""
    stride, padding = layer.stride, layer.padding
    if not _suits_onednn(x) or layer.groups != 1 or layer.dilation != (1, 1):
        return finish(F.conv2d(x, weight, bias, stride, padding, layer.dilation, layer.groups), residual, relu)
    if layer.kernel_size == (1, 1) and padding == (0, 0):
        pixels = (x if stride == (1, 1) else x[:, :, :: stride[0], :: stride[1]]).permute(0, 2, 3, 1)
        residual = None if residual is None else residual.permute(0, 2, 3, 1)
        return linear(pixels, weight.flatten(1), bias, residual, relu).permute(0, 3, 1, 2)
    run = _Convolution.apply if _tracks_gradients(x, weight, bias, residual) else _convolution
    return run(x.contiguous(memory_format=torch.channels_last), weight, bias, residual, relu, stride, padding)


def is_plain_convolution(module: Any) -> bool:
    """Whether `convolve` computes what the module does."""
    plain = isinstance(module, nn.Conv2d) and type(module).__module__ in (nn.Conv2d.__module__, __name__)
    return plain and module.padding_mode == "zeros" and isinstance(module.padding, tuple)


def dense(layer: Any, x: Tensor, residual: Tensor | None = None, relu: bool = False) -> Tensor:
    """Apply an `nn.Linear` or an `nn.Conv2d`."""
    if isinstance(layer, nn.Conv2d):
        return convolve(x, layer, layer.weight, layer.bias, residual, relu)
    return linear(x, layer.weight, layer.bias, residual, relu)


class FastLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return dense(self, input)


class FastConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return dense(self, input)

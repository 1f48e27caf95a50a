"""Linear layers and convolutions on a CPU, each by the fastest way that was measured for its shape.

oneDNN fuses the bias and the ReLU. Its operators for that are private to torch: without them, `F.linear` and
`F.conv2d` do the work. An operator holds its weight in the form that it needs, and serves until the weight changes.
"""

import logging
import platform
from abc import ABC, abstractmethod
from functools import cache, cached_property, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_daod.models.prepared import prepared, tracks_gradients

logger = logging.getLogger(__name__)

ROWS_IN_CACHE = 2048
# Winograd's transforms cost more than they save on fewer channels, and its larger kernel does on fewer pixels.
_WINOGRAD_CHANNELS, _WINOGRAD_PIXELS = 64, 256
_CHANNELS_AT_A_TIME = 16
_SMALL_PRODUCTS = 2**21  # multiply-adds of each in a batch, below which a call for each costs more than it saves
# With AVX2 and many rows of such a width, oneDNN's 1 x 1 convolution is a tenth ahead of BLAS. On wider rows it can
# fall to a third of its rate.
_DEEP_PRODUCTS = (1024, 2048)

Pair = tuple[int, int]
Gradients = tuple[Tensor | None, ...]  # of the input and the weight


@cache
def _has_fused_operators() -> bool:
    """They are tried, since a new torch may keep their names and change their arguments."""
    if not (torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")):
        return False
    one = torch.ones(1, 1, 1, 1, dtype=torch.float32, device="cpu")
    try:
        torch.ops.mkldnn._linear_pointwise(one, one[0, 0], None, "relu", [], "")
        Convolution(one, (1, 1), (0, 0))(one, None, one, True)
        Convolution(one, (1, 1), (0, 0))(one, None, None, True)
    except (AttributeError, RuntimeError, TypeError) as error:
        logger.warning("This torch lacks oneDNN's fused operators, so the CPU may be slower: %s", error)
        return False
    return True


@cache
def _blas_keeps_up() -> bool:
    """torch's BLAS leaves AVX-512 unused on AMD processors. With AVX2 it is ahead of oneDNN's plain products."""
    return torch.backends.cpu.get_cpu_capability() != "AVX512"


@cache
def has_bf16() -> bool:
    """Whether the processor multiplies in bf16 itself. Others emulate it, more slowly than float32."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16")) and not _blas_keeps_up()


def working_type(x: Tensor) -> torch.dtype:
    """The type in which a product with `x` is taken."""
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def serves(x: Tensor) -> bool:
    if x.device.type != "cpu" or torch.compiler.is_compiling():
        return False
    dtype = working_type(x)
    return (dtype == torch.float32 or (dtype == torch.bfloat16 and has_bf16())) and _has_fused_operators()


def finish(y: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    """Add the residual and apply the ReLU to a fresh result, which may be overwritten."""
    y = y if residual is None else y + residual
    return y.relu_() if relu else y


def _channels_last(maps: Tensor) -> Tensor:
    return maps.contiguous(memory_format=torch.channels_last)


def _weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """gradᵀ·x. oneDNN copies its first operand to transpose it: give it the narrower one, in parts that stay cached."""
    if _blas_keeps_up() or x.dtype == torch.bfloat16:  # torch sends that to oneDNN itself
        return grad.t() @ x
    if grad.shape[1] > x.shape[1]:
        return _weight_gradient(x, grad).t()
    pairs = zip(grad.split(ROWS_IN_CACHE), x.split(ROWS_IN_CACHE), strict=True)
    product = torch.ops.mkldnn._linear_pointwise
    return reduce(Tensor.add_, (product(g.t(), rows.t(), None, "none", [], "") for g, rows in pairs))


def _products(first: Tensor, second: Tensor) -> Tensor:
    """As `torch.bmm`."""
    if _blas_keeps_up() or first[0].numel() * second.shape[2] < _SMALL_PRODUCTS:
        return torch.bmm(first, second)
    product = torch.ops.mkldnn._linear_pointwise
    return torch.stack([product(a, b, None, "none", [], "") for a, b in zip(first, second.mT, strict=True)])


class Operator(ABC):
    @abstractmethod
    def __call__(self, x: Tensor, bias: Tensor | None, residual: Tensor | None, relu: bool) -> Tensor: ...

    @abstractmethod
    def gradients(self, grad: Tensor, x: Tensor, to_x: bool, to_weight: bool) -> Gradients: ...

    def in_order(self, x: Tensor) -> Tensor:
        """With the channels last in memory."""
        return _channels_last(x)

    def rows(self, x: Tensor) -> Tensor:
        """(pixels, channels)."""
        return x.permute(0, 2, 3, 1).flatten(0, 2)


class Convolution(Operator):
    def __init__(self, weight: Tensor, stride: Pair, padding: Pair) -> None:
        self.weight, self.stride, self.padding = weight, stride, padding
        self._packed: Tensor | None = None

    def __call__(self, x: Tensor, bias: Tensor | None, residual: Tensor | None, relu: bool) -> Tensor:
        geometry, fused = (self.padding, self.stride, (1, 1), 1), torch.ops.mkldnn._convolution_pointwise
        if self._packed is None:
            self._packed = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *geometry, x.shape)
        if residual is None:
            return fused(x, self._packed, bias, *geometry, "relu" if relu else "none", [], "")
        if x.dtype == torch.bfloat16:  # in float32, the fused sum is no faster
            return fused.binary(
                x, residual.to(x), self._packed, bias, *geometry, "add", None, "relu" if relu else None, [], ""
            )
        y = fused(x, self._packed, bias, *geometry, "none", [], "")
        return finish(y.add_(residual), None, relu)

    def _patches(self, x: Tensor) -> Tensor:
        """(output pixels, kernel height · kernel width · channels): what each output pixel reads."""
        (height, width), (rows, columns) = self.weight.shape[2:], self.padding
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, columns, columns, rows, rows))
        windows = padded.unfold(1, height, self.stride[0]).unfold(2, width, self.stride[1])
        return windows.permute(0, 1, 2, 4, 5, 3).contiguous().view(-1, height * width * x.shape[1])

    def gradients(self, grad: Tensor, x: Tensor, to_x: bool, to_weight: bool) -> Gradients:
        rows = self.rows(grad)
        # oneDNN's weight gradient is several times slower than a plain product at a stride, and on small maps.
        by_product = to_weight and (self.stride != (1, 1) or len(rows) < ROWS_IN_CACHE)
        grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(
            *(grad, x, self.weight, None, self.stride, self.padding, (1, 1), False, (0, 0), 1),
            (to_x, to_weight and not by_product, False),
        )
        if by_product:
            outputs, inputs, height, width = self.weight.shape
            flat = _weight_gradient(rows, self._patches(x))
            grad_weight = flat.reshape(outputs, height, width, inputs).permute(0, 3, 1, 2)
        return grad_x, grad_weight


class Winograd(Operator):
    def __init__(self, weight: Tensor, *_: Pair) -> None:
        from hf_daod_kernels.cpu import winograd  # Numba takes a while to import

        self._kernels, self._spectrum = winograd, winograd.kernel_spectrum(_channels_last(weight))

    @staticmethod
    def suits(x: Tensor, layer: Any) -> bool:
        shape = (layer.kernel_size, layer.stride, layer.padding) == ((3, 3), (1, 1), (1, 1))
        wide = all(n >= _WINOGRAD_CHANNELS and n % _CHANNELS_AT_A_TIME == 0 for n in layer.weight.shape[:2])
        return shape and wide and working_type(x) == torch.float32 and x.numel() >= _WINOGRAD_PIXELS * x.shape[1]

    def __call__(self, x: Tensor, bias: Tensor | None, residual: Tensor | None, relu: bool) -> Tensor:
        return self._kernels.convolve(x, self._spectrum, bias, residual, relu, _products)

    def gradients(self, grad: Tensor, x: Tensor, to_x: bool, to_weight: bool) -> Gradients:
        return self._kernels.gradients(grad, x, self._spectrum, to_x, to_weight, _products)


class Product(Operator):
    """x·weightᵀ, along the last axis. The weight may be a 1 x 1 convolution's."""

    def __init__(self, weight: Tensor) -> None:
        self.weight, self._shape = weight.flatten(1), weight.shape

    def in_order(self, x: Tensor) -> Tensor:
        return x.contiguous()

    def rows(self, x: Tensor) -> Tensor:
        return x.flatten(0, -2)

    @cached_property
    def _transposed(self) -> "Product":
        return Product(self.weight.t())

    @cached_property
    def _as_convolution(self) -> Convolution:
        return Convolution(self.weight[..., None, None], (1, 1), (0, 0))

    def __call__(self, x: Tensor, bias: Tensor | None, residual: Tensor | None, relu: bool) -> Tensor:
        width, fuses_relu = x.shape[-1], relu and residual is None
        if residual is not None and residual.dtype == torch.bfloat16:  # a ResNet's
            maps, added = (t.view(1, -1, 1, t.shape[-1]).permute(0, 3, 1, 2) for t in (x, residual))
            return self._as_convolution(maps, bias, added, relu).permute(0, 2, 3, 1).view_as(residual).detach()
        if not _blas_keeps_up():
            y = torch.ops.mkldnn._linear_pointwise(x, self.weight, bias, "relu" if fuses_relu else "none", [], "")
        elif (
            x.numel() >= ROWS_IN_CACHE * width
            and width <= _DEEP_PRODUCTS[1]
            and (fuses_relu or width >= _DEEP_PRODUCTS[0])
        ):
            maps = x.view(1, -1, 1, width).permute(0, 3, 1, 2)
            y = self._as_convolution(maps, bias, None, fuses_relu).permute(0, 2, 3, 1).view(*x.shape[:-1], -1)
        else:
            y = finish(F.linear(x, self.weight, bias), None, fuses_relu)
        y = y.detach()  # autograd lets nobody overwrite a view that a function gave
        # A transformer's residual stream stays in float32.
        return y if residual is None else finish(y.to(residual).add_(residual), None, relu)

    def gradients(self, grad: Tensor, x: Tensor, to_x: bool, to_weight: bool) -> Gradients:
        return (
            self._transposed(grad, None, None, False) if to_x else None,
            _weight_gradient(self.rows(grad), self.rows(x)).reshape(self._shape) if to_weight else None,
        )


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, residual: Any, scale: Any, *how: Any) -> Tensor:
        operator, relu = how
        y = operator(x, bias, residual, relu)
        ctx.save_for_backward(x, y if relu else None, scale)
        ctx.operator = operator
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (x, y, scale), wants, operator = ctx.saved_tensors, ctx.needs_input_grad, ctx.operator
        grad = operator.in_order(grad if y is None else torch.ops.aten.threshold_backward(grad, y, 0))
        grad_x, grad_weight = operator.gradients(grad.to(x), x, *wants[:2])
        if scale is not None and wants[1]:
            grad_weight = grad_weight.float().mul_(scale)
        grad_bias = operator.rows(grad).sum(0) if wants[2] else None
        return grad_x, grad_weight, grad_bias, grad if wants[3] else None, None, None, None


def run(
    kind: Any,
    geometry: tuple[Pair, ...],
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    relu: bool,
) -> Tensor:
    """`relu(kind(weight * scale, *geometry)(x) + bias + residual)`, with gradients for all but the scale."""
    dtype = working_type(x)

    def build() -> Operator:
        own = (
            weight.detach().to(dtype)
            if scale is None
            else torch.mul(weight, scale, out=torch.empty_like(weight, dtype=dtype))
        )
        return kind(own, *geometry)

    operator, bias = prepared((kind, dtype), build, weight, scale), None if bias is None else bias.to(dtype)
    x, residual = operator.in_order(x.to(dtype)), None if residual is None else operator.in_order(residual)
    if tracks_gradients(x, weight, bias, residual):
        return _Differentiable.apply(x, weight, bias, residual, scale, operator, relu)
    return operator(x, bias, residual, relu)

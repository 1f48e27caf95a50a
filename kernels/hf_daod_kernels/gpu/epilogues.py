"""What follows a convolution or a product, in one pass over its result. The backward passes are torch's own."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS, _CHANNELS = 32, 64  # of a program that adds a bias
_NORM_TILE = 2048  # rows times channels of a program that normalises


@triton.jit(do_not_specialize=["rows"])
def bias_kernel(
    values: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,  # or None
    rows: tl.tensor,
    channels: tl.tensor,
    RELU: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    program, across = tl.program_id(0).to(tl.int64), tl.cdiv(channels, BLOCK_C)
    row, channel = (
        program // across * BLOCK_R + tl.arange(0, BLOCK_R),
        program % across * BLOCK_C + tl.arange(0, BLOCK_C),
    )
    places, live = row[:, None] * channels + channel[None, :], (row < rows)[:, None] & (channel < channels)[None, :]
    result = tl.load(values + places, mask=live).to(tl.float32)
    result += tl.load(bias + channel, mask=channel < channels).to(tl.float32)[None, :]
    if residual is not None:
        result += tl.load(residual + places, mask=live).to(tl.float32)
    if RELU:
        result = tl.where(result < 0, 0.0, result)  # NaN stays
    tl.store(values + places, result, mask=live)


@triton.jit(do_not_specialize=["rows"])
def norm_kernel(
    x: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    sums: tl.tensor,  # these three are for the backward pass, and None without one
    means: tl.tensor,
    inverse_deviations: tl.tensor,
    rows: tl.tensor,
    epsilon: tl.tensor,
    C: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    row, channel = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R), tl.arange(0, BLOCK_C)[None, :]
    places, live = row[:, None] * C + channel, (row < rows)[:, None] & (channel < C)
    total = tl.load(x + places, mask=live, other=0.0) + tl.load(update + places, mask=live, other=0.0).to(tl.float32)
    mean = tl.sum(total, 1) / C
    centred = tl.where(live, total - mean[:, None], 0.0)
    inverse = tl.rsqrt(tl.sum(centred * centred, 1) / C + epsilon)
    scale, shift = tl.load(weight + channel, mask=channel < C), tl.load(bias + channel, mask=channel < C)
    tl.store(output + places, centred * inverse[:, None] * scale + shift, mask=live)
    if sums is not None:
        tl.store(sums + places, total, mask=live)
        tl.store(means + row, mean, mask=row < rows)
        tl.store(inverse_deviations + row, inverse, mask=row < rows)


class _AddBias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, bias: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
        rows, channels = maps.numel() // len(bias), len(bias)
        grid = (triton.cdiv(rows, _ROWS) * triton.cdiv(channels, _CHANNELS),)
        with torch.cuda.device_of(maps):
            bias_kernel[grid](maps, bias, residual, rows, channels, relu, _ROWS, _CHANNELS)
        ctx.mark_dirty(maps)
        ctx.save_for_backward(maps if relu else None)
        return maps

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (result,), (_, to_bias, to_residual, _) = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad if result is None else torch.ops.aten.threshold_backward(grad, result, 0)
        return grad, grad.sum((0, 2, 3)) if to_bias else None, grad if to_residual else None, None


def add_bias(maps: Tensor, bias: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    """`relu(maps + bias + residual)`, in channels-last order. It may overwrite `maps`, and keeps their type."""
    maps = maps.contiguous(memory_format=torch.channels_last)
    if residual is not None:
        residual = residual.expand_as(maps).contiguous(memory_format=torch.channels_last)
    return _AddBias.apply(maps, bias.contiguous(), residual, relu)


class _NormOfSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, update: Tensor, weight: Tensor, bias: Tensor, epsilon: float, is_tracked: bool
    ) -> Tensor:
        rows, channels, output = x.numel() // len(weight), len(weight), torch.empty_like(x)
        shapes = x.shape, (*x.shape[:-1], 1), (*x.shape[:-1], 1)
        kept = [x.new_empty(shape) if is_tracked else None for shape in shapes]
        block_rows = max(1, _NORM_TILE // (block_channels := triton.next_power_of_2(channels)))
        with torch.cuda.device_of(x):
            norm_kernel[(triton.cdiv(rows, block_rows),)](
                x, update, weight, bias, output, *kept, rows, epsilon, channels, block_rows, block_channels
            )
        ctx.save_for_backward(*kept, weight, bias)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sums, means, inverse_deviations, weight, bias = ctx.saved_tensors
        sum_grad, weight_grad, bias_grad = torch.ops.aten.native_layer_norm_backward(
            grad, sums, weight.shape, means, inverse_deviations, weight, bias, [True] * 3
        )
        return sum_grad, sum_grad, weight_grad, bias_grad, None, None


def norm_of_sum(x: Tensor, update: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    """The layer norm of `x + update` over the last axis. All but `update` are float32."""
    return _NormOfSum.apply(
        x.contiguous(), update.expand_as(x).contiguous(), weight, bias, epsilon, torch.is_grad_enabled()
    )

"""Run the Triton kernels on tensors."""

from typing import Any

import torch
import triton
from torch import Tensor

from hf_daod_kernels.gpu.kernels import attention_kernel
from hf_daod_kernels.operands import Gradients, Operands

INTERPRETED = not isinstance(attention_kernel, triton.JITFunction)  # TRITON_INTERPRET=1 runs it on the CPU

# Queries times channels of a program, which is one warp. These were the fastest in both directions on an H200.
WARPS, TILE, MOST_QUERIES = 1, 256, 32


def kernel_arguments(operands: Operands, output: Tensor, gradients: Gradients | None) -> dict[str, Any]:
    if operands.value.dtype == torch.float64:
        raise TypeError("it takes float32, float16 or bfloat16 values, not float64")
    batch, tokens, heads, channels = operands.value.shape
    _, queries, _, levels, points, _ = operands.points.shape
    block_channels = triton.next_power_of_2(channels)
    tensors = (*operands.map(Tensor.contiguous).tensors, output, *(gradients or [None] * 4))
    return {
        **dict(zip(attention_kernel.arg_names, tensors, strict=False)),
        "rows": batch * queries,
        "queries": queries,
        "tokens": tokens,
        "heights": tuple(2 * height + 1 for height, _ in operands.shapes),
        "widths": tuple(2 * width + 1 for _, width in operands.shapes),
        "H": heads,
        "D": channels,
        "L": levels,
        "P": points,
        "C": operands.coordinates,
        "BLOCK_Q": min(MOST_QUERIES, max(TILE // block_channels, 1)),
        "BLOCK_D": block_channels,
        "BLOCK_K": triton.next_power_of_2(levels * points),
    }


def run(operands: Operands, output: Tensor, gradients: Gradients | None = None) -> None:
    arguments = kernel_arguments(operands, output, gradients)
    # One axis, since CUDA limits the other two to 65,535 programs.
    grid = (triton.cdiv(arguments["rows"], arguments["BLOCK_Q"]) * arguments["H"],)
    with torch.cuda.device_of(output):
        attention_kernel[grid](**arguments, num_warps=WARPS)


def forward(operands: Operands) -> Tensor:
    output = operands.value.new_empty(operands.output_shape)
    run(operands, output)
    return output


def new_gradients(operands: Operands) -> Gradients:
    value, _, _, points, scores = operands
    return Gradients(
        value.new_zeros(value.shape, dtype=torch.float32),  # half-precision atomics would round each addition
        value.new_empty(operands.head_references_shape, dtype=torch.float32) if operands.coordinates else None,
        points.new_empty(points.shape),
        scores.new_empty(scores.shape),
    )


def backward(operands: Operands, output_grad: Tensor, to_references: bool) -> Gradients:
    # The references' gradient is small and always written, so the one backward kernel is the one that was checked.
    gradients = new_gradients(operands)
    run(operands, output_grad.contiguous(), gradients)
    return gradients if to_references else gradients._replace(head_references=None)

"""Run the Numba kernels on tensors."""

import functools
import math
from array import array

import torch
from torch import Tensor

from hf_daod_kernels.cpu.compiler import compile_worker
from hf_daod_kernels.cpu.job import Job, Variant
from hf_daod_kernels.cpu.threads import run_on_threads
from hf_daod_kernels.operands import Gradients, Operands
from hf_daod_kernels.reference import geometry_dtype

# Copying a head's values together pays once each token is sampled about this often.
SAMPLES_PER_TOKEN_TO_COPY = 2


@functools.lru_cache(maxsize=256)
def level_tables(shapes: tuple[tuple[int, int], ...], points: int, real: str) -> tuple[array, array]:
    """`Job.level_table` and `Job.level_sizes`."""
    heights = [height for height, _ in shapes for _ in range(points)]
    widths = [width for _, width in shapes for _ in range(points)]
    starts = [sum(h * w for h, w in shapes[:level]) for level in range(len(shapes)) for _ in range(points)]
    return array("q", widths + starts), array("f" if real == "float32" else "d", widths + heights)


def samples_densely(operands: Operands, parts: int = 1) -> bool:
    _, queries, _, levels, points, _ = operands.points.shape
    return queries * levels * points >= SAMPLES_PER_TOKEN_TO_COPY * operands.value.shape[1] * parts


def run(operands: Operands, output: Tensor, gradients: Gradients | None = None) -> None:
    """Fill `gradients` from the gradient `output` if they are given, and otherwise fill `output`."""
    batch, tokens, heads, channels = operands.value.shape
    _, queries, _, levels, points, _ = operands.points.shape
    variant = Variant(channels, levels, points, str(output.dtype).removeprefix("torch."))
    threads = torch.get_num_threads()
    parts = 1 if gradients else math.ceil(threads / (batch * heads))
    dense = samples_densely(operands, parts)
    workspace = output.new_empty(threads, 2 if gradients else 1, tokens, channels) if dense else None
    tables = level_tables(operands.shapes, points, variant.real)
    inputs = operands.map(lambda tensor: tensor.to(output.dtype).contiguous()).tensors
    job = Job(
        *(0, 0, batch, tokens, queries, heads, operands.coordinates, parts),
        *(table.buffer_info()[0] for table in tables),
        *(0 if tensor is None else tensor.data_ptr() for tensor in (workspace, *inputs, output, *(gradients or ()))),
    )
    shared = array("q", job)
    run_on_threads(compile_worker(variant, gradients is not None), shared.buffer_info()[0], threads)


def forward(operands: Operands) -> Tensor:
    output = operands.value.new_empty(operands.output_shape, dtype=geometry_dtype(operands.value))
    run(operands, output)
    return output


def backward(operands: Operands, output_grad: Tensor, to_references: bool) -> Gradients:
    output_grad = output_grad.to(geometry_dtype(operands.value)).contiguous()
    allocate = output_grad.new_empty
    gradients = Gradients(
        (allocate if samples_densely(operands) else output_grad.new_zeros)(operands.value.shape),
        allocate(operands.head_references_shape) if to_references else None,
        allocate(operands.points.shape),
        allocate(operands.scores.shape),
    )
    run(operands, output_grad, gradients)
    return gradients

"""Compare a kernel with the float64 reference on a small problem, before it is trusted with a real one."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from hf_daod_kernels.errors import KernelError
from hf_daod_kernels.operands import Operands
from hf_daod_kernels.reference import reference_attention

# From operands and the output's gradient to the output, followed by the gradients of `Operands.tensors`.
ForwardAndBackward = Callable[[Operands, Tensor], Sequence[Tensor | None]]

RESULT_NAMES = ("output", "value gradient", "reference gradient", "location gradient", "weight gradient")
FLOAT32_TOLERANCE = 1e-4  # of a result's largest magnitude
BATCH, QUERIES = 2, 17  # together more than one block of either kernel, with a ragged last block


class Form(NamedTuple):
    """All that selects a kernel's machine code. The defaults are Deformable DETR's encoder."""

    heads: int = 8
    channels: int = 32
    levels: int = 4
    points: int = 4
    coordinates: int = 2
    value_dtype: torch.dtype = torch.float32
    points_dtype: torch.dtype = torch.float32
    scores_dtype: torch.dtype = torch.float32

    @classmethod
    def of(cls, operands: Operands) -> "Form":
        value, _, _, points, scores = operands
        sizes = (value.shape[2], value.shape[3], points.shape[3], points.shape[4], operands.coordinates)
        return cls(*sizes, value.dtype, points.dtype, scores.dtype)


def small_problem(form: Form) -> tuple[Operands, Tensor]:
    """Operands with samples inside, across and beyond the border, and a gradient for their output."""
    generator = torch.Generator().manual_seed(0)

    def uniform(low: float, high: float, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(BATCH, *shape, dtype=torch.float32).uniform_(low, high, generator=generator).to(dtype)

    shapes = tuple((max(5 - level, 1), max(7 - 2 * level, 2)) for level in range(form.levels))
    value = uniform(-1, 1, form.value_dtype, sum(h * w for h, w in shapes), form.heads, form.channels)
    samples = (QUERIES, form.heads, form.levels, form.points)
    scores = uniform(-2, 2, form.scores_dtype, *samples)
    if form.coordinates:
        references = uniform(0, 1, torch.float32, QUERIES, form.levels, form.coordinates)
        offsets = uniform(-3, 3, form.points_dtype, *samples, 2)
        operands = Operands(value, shapes, references, offsets, scores.flatten(3))
    else:
        operands = Operands(value, shapes, None, uniform(-0.3, 1.3, form.points_dtype, *samples, 2), scores)
    return operands, uniform(-1, 1, form.value_dtype, QUERIES, form.heads * form.channels)


def through_autograd(attention: Callable[[Operands], Tensor]) -> ForwardAndBackward:
    def run(operands: Operands, output_grad: Tensor) -> list[Tensor | None]:
        leaves = operands.map(lambda tensor: tensor.detach().requires_grad_())
        output = attention(leaves)
        output.backward(output_grad)
        return [output.detach(), *(None if leaf is None else leaf.grad for leaf in leaves.tensors)]

    return run


def compare(kernel: ForwardAndBackward, form: Form, device: torch.device) -> None:
    operands, output_grad = small_problem(form)
    expected = through_autograd(reference_attention)(operands.map(Tensor.double), output_grad.double())
    actual = kernel(operands.map(lambda tensor: tensor.to(device)), output_grad.to(device))
    for name, result, truth in zip(RESULT_NAMES, actual, expected, strict=True):
        if result is None or truth is None:
            continue
        error = (result.cpu().double() - truth).abs().max()
        allowed = (FLOAT32_TOLERANCE + torch.finfo(result.dtype).eps) * truth.abs().max()
        if not error <= allowed:
            raise ArithmeticError(f"its {name} is off by {error:.3g}, where {allowed:.3g} is allowed")


def self_check(backend: str, kernel: ForwardAndBackward, form: Form, device: torch.device) -> None:
    """Raise KernelError unless `kernel` runs and agrees with the reference."""
    # A new thread is free of the caller's inference mode, autocast and place inside torch's dispatcher.
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(compare, kernel, form, device).exception()
    if error is not None:
        raise KernelError(
            f"The {backend} attention kernel failed its self-check on {device}: {error}. "
            'Choose the attention backend "torch", which is slower but needs no kernel.'
        ) from error

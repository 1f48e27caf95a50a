"""The fused kernels as torch operators, which autograd and torch.compile treat as single steps."""

import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from hf_daod_kernels.errors import KernelError
from hf_daod_kernels.fused import checked_launcher
from hf_daod_kernels.operands import Operands, input_gradients
from hf_daod_kernels.self_check import Form

FORWARD, BACKWARD = "hf_daod_kernels::attention", "hf_daod_kernels::attention_backward"
# `sizes` is the levels' shapes, flattened: height, width, height, width, ...
OPERANDS = "Tensor value, SymInt[] sizes, Tensor? references, Tensor points, Tensor scores"

torch.library.define(FORWARD, f"({OPERANDS}, str backend) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
torch.library.define(
    BACKWARD,
    f"({OPERANDS}, str backend, Tensor output_grad, bool to_references) -> (Tensor, Tensor, Tensor, Tensor)",
    tags=torch.Tag.pt2_compliant_tag,
)


def fused_attention(operands: Operands, backend: str) -> Tensor:
    value, shapes, references, points, scores = operands
    sizes = [size for shape in shapes for size in shape]
    return torch.ops.hf_daod_kernels.attention.default(value, sizes, references, points, scores, backend)


def to_operands(
    value: Tensor, sizes: Sequence[int], references: Tensor | None, points: Tensor, scores: Tensor
) -> Operands:
    """Validated here, where no caller and no compiled graph can get around it."""
    operands = Operands(value, tuple(zip(sizes[::2], sizes[1::2], strict=True)), references, points, scores)
    operands.validate()
    return operands


def is_empty(operands: Operands) -> bool:
    return operands.value.numel() == 0 or operands.points.numel() == 0


@torch.library.register_fake(FORWARD)
def zero_output(*arguments: Any) -> Tensor:
    operands = to_operands(*arguments[:-1])
    return operands.value.new_zeros(operands.output_shape)


@torch.library.register_fake(BACKWARD)
def zero_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    """An operator returns tensors only, so an empty one stands for a reference gradient that nobody asked for."""
    value, _, references, points, scores, _, _, to_references = arguments
    tensors = (value, references if to_references else value.new_empty(0), points, scores)
    return tuple(tensor.new_zeros(tensor.shape) for tensor in tensors)


def run_forward(*arguments: Any) -> Tensor:
    operands, backend = to_operands(*arguments[:-1]), arguments[-1]
    if is_empty(operands):
        return zero_output(*arguments)
    launcher = checked_launcher(backend, operands.value.device, Form.of(operands))
    return launcher.forward(operands).to(operands.value.dtype)


def run_backward(*arguments: Any) -> tuple[Tensor, ...]:
    operands, (backend, output_grad, to_references) = to_operands(*arguments[:-3]), arguments[-3:]
    operands.require("output gradients", output_grad, operands.output_shape)
    if is_empty(operands):
        return zero_gradients(*arguments)
    if backend == "triton" and torch.are_deterministic_algorithms_enabled():
        object_to_nondeterminism()
    launcher = checked_launcher(backend, operands.value.device, Form.of(operands))
    gradients = launcher.backward(operands, output_grad, to_references and operands.references is not None)
    return tuple(output_grad.new_empty(0) if grad is None else grad for grad in input_gradients(operands, gradients))


def object_to_nondeterminism() -> None:
    message = (
        "The triton attention kernel adds up the value's gradient in no fixed order. "
        "Call torch.use_deterministic_algorithms with warn_only=True, or train on the CPU."
    )
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise KernelError(message)
    warnings.warn(message, stacklevel=2)


def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    value, ctx.sizes, references, points, scores, ctx.backend = inputs
    ctx.save_for_backward(value, references, points, scores)
    ctx.to_references = references is not None and references.requires_grad


def differentiate(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
    value, references, points, scores = ctx.saved_tensors
    value_grad, references_grad, points_grad, scores_grad = torch.ops.hf_daod_kernels.attention_backward.default(
        value, ctx.sizes, references, points, scores, ctx.backend, output_grad, ctx.to_references
    )
    return value_grad, None, references_grad if ctx.to_references else None, points_grad, scores_grad, None


def refuse_second_derivative(ctx: Any, *grads: Tensor) -> NoReturn:
    raise KernelError("The fused attention kernels have first derivatives only. Remove create_graph=True.")


torch.library.impl(FORWARD, "default", run_forward)
torch.library.impl(BACKWARD, "default", run_backward)
torch.library.register_autograd(FORWARD, differentiate, setup_context=save_inputs)
torch.library.register_autograd(BACKWARD, refuse_second_derivative)

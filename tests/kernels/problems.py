"""Random attention problems, and their comparison with the float64 reference."""

from typing import NamedTuple

import torch

from hf_daod_kernels import deformable_attention, offset_attention
from hf_daod_kernels.operands import Operands
from hf_daod_kernels.self_check import RESULT_NAMES, through_autograd

ODD_SHAPES = ((5, 7), (1, 3))


class Target(NamedTuple):
    backend: str
    device: str


def make_problem(coordinates, shapes=ODD_SHAPES, batch=2, queries=11, heads=2, channels=19, points=3, seed=0):
    """Float32 operands, many of whose samples lie past the border. The defaults share one compiled kernel."""
    generator = torch.Generator().manual_seed(seed)
    samples = (batch, queries, heads, len(shapes), points)
    value = torch.randn(batch, sum(h * w for h, w in shapes), heads, channels, generator=generator)
    spots, scores = torch.rand(*samples, 2, generator=generator), torch.randn(samples, generator=generator)
    if not coordinates:
        return Operands(value, shapes, None, spots * 1.6 - 0.3, scores)
    references = torch.rand(batch, queries, len(shapes), coordinates, generator=generator)
    return Operands(value, shapes, references, spots * 5 - 2.5, scores.flatten(3) * 3)


def attend(operands, backend):
    value, shapes, references, points, scores = operands
    if references is None:
        return deformable_attention(value, shapes, points, scores, backend)
    return offset_attention(value, shapes, references, points, scores, backend)


def results(operands, target):
    """The output and the gradients of `operands.tensors`, on the CPU."""
    generator = torch.Generator().manual_seed(1)
    output_grad = torch.randn(operands.output_shape, generator=generator).bfloat16()  # exact in every type
    run = through_autograd(lambda leaves: attend(leaves, target.backend))
    found = run(
        operands.map(lambda tensor: tensor.to(target.device)), output_grad.to(target.device, operands.value.dtype)
    )
    return [None if tensor is None else tensor.cpu() for tensor in found]


def assert_matches_reference(operands, target, tolerance=2e-5):
    """Each result is within `tolerance` of the largest true magnitude, plus one rounding to its own type."""
    expected = results(operands.map(torch.Tensor.double), Target("torch", "cpu"))
    inputs = (operands.value, *operands.tensors)
    for name, actual, truth, source in zip(RESULT_NAMES, results(operands, target), expected, inputs, strict=True):
        if source is None:
            continue
        assert actual.dtype == source.dtype, name
        torch.testing.assert_close(
            actual.double(),
            truth,
            rtol=torch.finfo(actual.dtype).eps,
            atol=tolerance * max(truth.abs().max().item(), 1),
            msg=lambda message, name=name: f"{name}: {message}",
        )


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)

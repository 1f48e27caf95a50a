"""The inputs and gradients of one attention call, in the one form that every backend takes."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Operands(NamedTuple):
    """With `references`, points and scores are raw offsets and logits; without, final locations and weights."""

    value: Tensor  # (B, S, H, D)
    shapes: tuple[tuple[int, int], ...]  # (height, width) of each level
    references: Tensor | None  # (B, Q, L, 2 or 4)
    points: Tensor  # (B, Q, H, L, P, 2)
    scores: Tensor  # (B, Q, H, L * P) logits, or (B, Q, H, L, P) weights

    @property
    def tensors(self) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        return self.value, self.references, self.points, self.scores

    def map(self, change: Callable[[Tensor], Tensor]) -> "Operands":
        references = None if self.references is None else change(self.references)
        return Operands(change(self.value), self.shapes, references, change(self.points), change(self.scores))

    @property
    def coordinates(self) -> int:
        return 0 if self.references is None else self.references.shape[-1]

    @property
    def output_shape(self) -> tuple[int, int, int]:
        batch, _, heads, channels = self.value.shape
        return batch, self.points.shape[1], heads * channels

    @property
    def head_references_shape(self) -> tuple[int, ...]:
        """(B, Q, H, coordinates, L): the references' gradient before the sum over heads."""
        return (*self.points.shape[:3], self.coordinates, len(self.shapes))

    def validate(self) -> None:
        """Raise ValueError unless the operands agree. The kernels trust these sizes when they address memory."""
        if self.value.ndim != 4 or self.points.ndim != 6:
            raise ValueError(
                "Expected a value of shape (B, S, H, D) and locations or offsets of shape (B, Q, H, L, P, 2), "
                f"but got {tuple(self.value.shape)} and {tuple(self.points.shape)}."
            )
        batch, tokens, heads, _ = self.value.shape
        queries, levels, points = self.points.shape[1], len(self.shapes), self.points.shape[4]
        covered = 0
        for height, width in self.shapes:
            if height < 1 or width < 1:
                raise ValueError(f"Each level needs a positive height and width, but the shapes are {self.shapes}.")
            covered += height * width
        if covered != tokens or not levels:
            raise ValueError(f"The shapes {self.shapes} cover {covered} tokens, but the value has {tokens}.")
        if self.references is None:
            self.require("locations", self.points, (batch, queries, heads, levels, points, 2))
            self.require("weights", self.scores, (batch, queries, heads, levels, points))
        else:
            self.require("offsets", self.points, (batch, queries, heads, levels, points, 2))
            self.require("logits", self.scores, (batch, queries, heads, levels * points))
            self.require("references", self.references, (batch, queries, levels, 4 if self.coordinates == 4 else 2))
        if not self.value.is_floating_point():
            raise ValueError(f"Expected a floating-point value, but got {self.value.dtype}.")

    def require(self, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
        if tensor.shape != shape:
            raise ValueError(f"Expected {name} of shape {shape}, but got {tuple(tensor.shape)}.")
        if tensor.device != self.value.device:
            raise ValueError(f"The {name} are on {tensor.device}, but the value is on {self.value.device}.")


class Gradients(NamedTuple):
    """What a backward kernel writes, in the order of `Operands.tensors` and in any floating-point type."""

    value: Tensor
    head_references: Tensor | None  # of `Operands.head_references_shape`
    points: Tensor
    scores: Tensor


def input_gradients(operands: Operands, gradients: Gradients) -> list[Tensor | None]:
    """A kernel's gradients in the shapes and types of `operands.tensors`."""
    references = gradients.head_references
    if references is not None:
        references = references.sum(2).transpose(2, 3).contiguous()
    pairs = zip(gradients._replace(head_references=references), operands.tensors, strict=True)
    return [None if grad is None or tensor is None else grad.to(tensor.dtype) for grad, tensor in pairs]

"""The two forms of multi-scale deformable attention."""

from torch import Tensor

from hf_daod_kernels import reference
from hf_daod_kernels.backends import Backend
from hf_daod_kernels.reference import Shapes


def deformable_attention(
    value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor, backend: Backend = "auto"
) -> Tensor:
    """Sum weighted bilinear samples of a feature pyramid."""
    dtype = reference.geometry_dtype(value)
    return reference.attend(value, shapes, locations.to(dtype), weights.to(dtype))


def offset_attention(
    value: Tensor, shapes: Shapes, references: Tensor, offsets: Tensor, logits: Tensor, backend: Backend = "auto"
) -> Tensor:
    """Deformable attention from an attention block's raw outputs."""
    dtype = reference.geometry_dtype(value)
    located = reference.locate(shapes, references.to(dtype), offsets.to(dtype), logits.to(dtype))
    return reference.attend(value, shapes, *located)

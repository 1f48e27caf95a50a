"""The two forms of multi-scale deformable attention.

B images, S tokens over L levels, H heads of D channels, Q queries, P points a level. Coordinates are (x, y).
"""

from torch import SymInt, Tensor

from hf_daod_kernels.backends import Backend, backend_name
from hf_daod_kernels.hub import load_hub_attention
from hf_daod_kernels.operands import Operands
from hf_daod_kernels.ops import fused_attention
from hf_daod_kernels.reference import Shapes, reference_attention


def deformable_attention(
    value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor, backend: Backend = "auto"
) -> Tensor:
    """Sum weighted bilinear samples of a feature pyramid, which is zero beyond each level's border.

    Args:
        value: (B, S, H, D), the levels one after another, each row by row.
        shapes: each level's (height, width).
        locations: (B, Q, H, L, P, 2), from 0 at a level's left or top edge to 1 at the opposite one.
        weights: (B, Q, H, L, P).

    Returns:
        (B, Q, H * D) in the value's type.
    """
    return dispatch(Operands(value, plain_shapes(shapes), None, locations, weights), backend)


def offset_attention(
    value: Tensor, shapes: Shapes, references: Tensor, offsets: Tensor, logits: Tensor, backend: Backend = "auto"
) -> Tensor:
    """`deformable_attention` from an attention block's raw outputs, with softmax and locations in float32.

    Args:
        references: (B, Q, L, 2) points, or (B, Q, L, 4) boxes as centre and size, in units of locations.
        offsets: (B, Q, H, L, P, 2), in pixels of the level from a point; from a box's centre, P reaches its edge.
        logits: (B, Q, H, L * P).
    """
    return dispatch(Operands(value, plain_shapes(shapes), references, offsets, logits), backend)


def plain_shapes(shapes: Shapes) -> tuple[tuple[int, int], ...]:
    """Some models list sizes as tensors. Symbolic sizes stay, so that one compiled graph serves all image sizes."""
    return tuple((h, w) if isinstance(h, (int, SymInt)) else (int(h), int(w)) for h, w in shapes)


def dispatch(operands: Operands, backend: Backend) -> Tensor:
    name = backend_name(backend, operands.value.device)
    if name in ("numba", "triton"):
        return fused_attention(operands, name)
    operands.validate()
    return load_hub_attention(operands.value.device)(operands) if name == "hub" else reference_attention(operands)

"""Multi-scale deformable attention in plain PyTorch: the definition that the kernels are checked against."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_daod_kernels.operands import Operands

Shapes = Sequence[tuple[int, int]]  # (height, width) of each level, in the order of the value's tokens


def geometry_dtype(value: Tensor) -> torch.dtype:
    """The precision of locations, weights and sums: never below float32, since bf16 misses by whole pixels."""
    return torch.promote_types(value.dtype, torch.float32)


def locate(shapes: Shapes, references: Tensor, offsets: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Turn an attention block's raw outputs into locations (B, Q, H, L, P, 2) and weights (B, Q, H, L, P)."""
    references = references[:, :, None, :, None, :]
    if references.shape[-1] == 2:  # a point: offsets are in pixels of their level
        by_level = [
            torch.stack([offsets[:, :, :, level, :, 0] / width, offsets[:, :, :, level, :, 1] / height], -1)
            for level, (height, width) in enumerate(shapes)
        ]
        steps = torch.stack(by_level, 3)
    else:  # a box: an offset of P reaches its edge
        steps = offsets / offsets.shape[4] * references[..., 2:] * 0.5
    return references[..., :2] + steps, logits.softmax(-1).view(offsets.shape[:-1])


def locations_and_weights(operands: Operands) -> tuple[Tensor, Tensor]:
    dtype = geometry_dtype(operands.value)
    points, scores = operands.points.to(dtype), operands.scores.to(dtype)
    if operands.references is None:
        return points, scores
    return locate(operands.shapes, operands.references.to(dtype), points, scores)


def reference_attention(operands: Operands) -> Tensor:
    """Sum weighted bilinear samples of the value, which is zero outside each level. Returns (B, Q, H * D)."""
    value, shapes = operands.value, operands.shapes
    locations, weights = locations_and_weights(operands)
    batch, queries, heads = weights.shape[:3]
    levels = value.to(locations.dtype).permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in shapes], -1)
    grids = (2 * locations - 1).permute(3, 0, 2, 1, 4, 5).flatten(1, 2)  # (L, B * H, Q, P, 2)
    shares = weights.permute(3, 0, 2, 1, 4).flatten(1, 2)  # (L, B * H, Q, P)
    sums = [
        (F.grid_sample(level.unflatten(-1, shape), grid, align_corners=False) * share[:, None]).sum(-1)
        for level, shape, grid, share in zip(levels, shapes, grids, shares, strict=True)
    ]
    total = torch.stack(sums).sum(0)  # (B * H, D, Q)
    return total.view(batch, heads * value.shape[-1], queries).transpose(1, 2).contiguous().to(value.dtype)

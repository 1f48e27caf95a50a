"""Where tokens lie. All of it follows from image sizes alone, so it is computed once for each layout of a batch."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.deformable_detr.modeling_deformable_detr import (
    DeformableDetrEncoder,
    DeformableDetrSinePositionEmbedding,
)

from hf_daod.core.structures import Size


@dataclass(frozen=True, eq=False)
class Geometry:
    """Without padding all images are alike, and the tensors have one row in place of one an image."""

    shapes: tuple[Size, ...]  # of each level's map
    extents: tuple[tuple[Size, ...], ...]  # by level, then image: the cells that are not padding
    masks: tuple[Tensor, ...]  # by level, (images, height, width): true on the image, false on padding
    valid: Tensor | None  # (images, tokens): the masks joined; None without padding
    ratios: Tensor  # (images, levels, 2): the share of each map's width and height that is not padding
    references: Tensor  # (images, tokens, levels, 2): each token's own place on every level

    def split(self, tokens: Tensor) -> list[Tensor]:
        """(images, tokens, channels) to one (images, channels, height, width) map a level."""
        levels = tokens.split([height * width for height, width in self.shapes], dim=1)
        return [level.unflatten(1, shape).permute(0, 3, 1, 2) for level, shape in zip(levels, self.shapes, strict=True)]


def _cells_inside(pixels: int, canvas: int, cells: int) -> int:
    """How many cells of a row a nearest-neighbour resize of the padding mask keeps, as transformers does it."""
    return int(F.interpolate((torch.arange(canvas) < pixels).float()[None, None], size=cells).sum())


@lru_cache(maxsize=2)  # a step has one layout for its source images and one for its target images
def geometry_of(canvas: Size, sizes: tuple[Size, ...], shapes: tuple[Size, ...], device: torch.device) -> Geometry:
    padded = any(size != canvas for size in sizes)
    extents = tuple(
        tuple((_cells_inside(h, canvas[0], height), _cells_inside(w, canvas[1], width)) for h, w in sizes)
        for height, width in shapes
    )
    rows = len(sizes) if padded else 1
    inside = torch.tensor(extents).to(device, non_blocking=True)[:, :rows]  # (levels, images, 2)
    masks = tuple(
        (torch.arange(height, device=device)[:, None] < level[:, 0, None, None])
        & (torch.arange(width, device=device) < level[:, 1, None, None])
        for level, (height, width) in zip(inside, shapes, strict=True)
    )
    ratios = (inside / torch.tensor(shapes).to(device, non_blocking=True)[:, None]).flip(-1).transpose(0, 1)
    valid = torch.cat([mask.flatten(1) for mask in masks], 1) if padded else None
    references = DeformableDetrEncoder.get_reference_points(shapes, ratios, device)
    return Geometry(shapes, extents, masks, valid, ratios, references)


def _embed(embedding: Any, geometry: Geometry) -> tuple[Tensor, ...]:
    maps = (embedding(torch.Size((len(m), 1, *m.shape[1:])), m.device, torch.float32, m) for m in geometry.masks)
    return tuple(level.flatten(2).transpose(1, 2) for level in maps)


@lru_cache(maxsize=2)
def _sine_positions(geometry: Geometry, width: int) -> tuple[Tensor, ...]:
    return _embed(DeformableDetrSinePositionEmbedding(width // 2, normalize=True), geometry)


def positions_of(model: Any, geometry: Geometry) -> Tensor:
    """(images, tokens, width): each token's position embedding plus its level's."""
    if model.config.position_embedding_type == "sine":
        levels = _sine_positions(geometry, model.config.d_model)
    else:
        levels = _embed(model.position_embedding, geometry)
    return torch.cat([level + embedding for level, embedding in zip(levels, model.level_embed, strict=True)], 1)

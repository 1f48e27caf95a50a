"""The attention blocks of RT-DETRv2, D-FINE and DEIMv2, which sample through a function and have no `attn` child.

Each class here is the stock one with another `forward`. transformers finds blocks by `isinstance`, to initialise them
and to record their attention weights, and pickle finds a class by its name: hence a named subclass for each.
K is the number of a head's points over all levels.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.models.d_fine.modeling_d_fine import DFineMultiscaleDeformableAttention
from transformers.models.deimv2.modeling_deimv2 import Deimv2MultiscaleDeformableAttention
from transformers.models.rt_detr_v2.modeling_rt_detr_v2 import RTDetrV2MultiscaleDeformableAttention

from hf_daod_kernels.reference import Shapes, geometry_dtype

OUTSIDE = -1.0  # a location at which no level has a pixel, so that a filler point reads and writes no value


def by_level(samples: Tensor, points: Sequence[int], filler: float) -> Tensor:
    """From (B, Q, H, K, C) to (B, Q, H, L, P, C), with each level filled up to the largest number of points."""
    most = max(points)
    if min(points) == most:
        return samples.unflatten(3, (len(points), most))
    levels = samples.split(list(points), 3)
    return torch.stack([F.pad(level, (0, 0, 0, most - level.shape[3]), value=filler) for level in levels], 3)


def attend(
    block: Any,
    queries: Tensor,  # (B, Q, H * D)
    value: Tensor,  # (B, S, H * D)
    valid: Tensor | None,  # (B, S): false where a token must read as zero
    boxes: Tensor,  # (B, Q, 1, 4): centre and size
    shapes_tensor: Tensor,
    shapes: Shapes,
    points: Sequence[int],  # of each level
    points_scale: Tensor,  # (K,)
) -> tuple[Tensor, Tensor]:
    """The sampled values (B, Q, H * D) and the attention weights (B, Q, H, K)."""
    if valid is not None:
        value = value.masked_fill(~valid[..., None], 0)
    dtype = geometry_dtype(value)
    offsets = block.sampling_offsets(queries).unflatten(-1, (block.n_heads, -1, 2))
    weights = block.attention_weights(queries).unflatten(-1, (block.n_heads, -1)).softmax(-1, dtype=dtype)
    centres, sizes = boxes.to(dtype)[:, :, None].split(2, -1)
    # In stock's order: a new model samples on pixel centres, where the last bit decides the gradient.
    locations = centres + offsets * points_scale.to(dtype)[:, None] * sizes * block.offset_scale
    samples = by_level(locations, points, OUTSIDE), by_level(weights[..., None], points, 0.0).squeeze(-1)
    return block.attn(value.unflatten(-1, (block.n_heads, -1)), shapes_tensor, shapes, None, *samples, None), weights


class FastRTDetrV2Attention(RTDetrV2MultiscaleDeformableAttention):
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        encoder_hidden_states: Any = None,
        encoder_attention_mask: Tensor | None = None,
        position_embeddings: Tensor | None = None,
        reference_points: Any = None,
        spatial_shapes: Any = None,
        spatial_shapes_list: Any = None,
        level_start_index: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        queries = hidden_states if position_embeddings is None else hidden_states + position_embeddings
        geometry = reference_points, spatial_shapes, spatial_shapes_list
        if self.method != "default":  # "discrete" takes the nearest pixel, and the kernels interpolate
            return super().forward(queries, attention_mask, encoder_hidden_states, None, None, *geometry)
        value = self.value_proj(encoder_hidden_states)
        sampled, weights = attend(
            self, queries, value, attention_mask, *geometry, self.n_points_list, self.n_points_scale
        )
        return self.output_proj(sampled), weights


class WithoutProjections:
    """The `forward` of D-FINE and DEIMv2, which sample the encoder's output as it is."""

    decoder_method: str
    num_points_list: list[int]
    num_points_scale: Tensor

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        reference_points: Any = None,
        encoder_hidden_states: Any = None,
        spatial_shapes: Any = None,
        spatial_shapes_list: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        value, shapes = encoder_hidden_states, (spatial_shapes, spatial_shapes_list)
        if self.decoder_method != "default":
            return super().forward(hidden_states, attention_mask, reference_points, value, *shapes)  # type: ignore[misc]
        points = self.num_points_list, self.num_points_scale
        return attend(self, hidden_states, value, attention_mask, reference_points, *shapes, *points)


class FastDFineAttention(WithoutProjections, DFineMultiscaleDeformableAttention):
    pass


class FastDeimv2Attention(WithoutProjections, Deimv2MultiscaleDeformableAttention):
    pass


FAST_CLASSES: dict[type[nn.Module], type[nn.Module]] = {
    RTDetrV2MultiscaleDeformableAttention: FastRTDetrV2Attention,
    DFineMultiscaleDeformableAttention: FastDFineAttention,
    Deimv2MultiscaleDeformableAttention: FastDeimv2Attention,
}

"""The transformer's layers, as functions of the stock modules that hold their weights.

Dropout is where the original Deformable DETR has it: also on attention weights and inside the feed-forward network.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_daod.core.structures import Size
from hf_daod.models.fast.cpu_operators import ROWS_IN_CACHE, serves, working_type
from hf_daod.models.fast.dense_attention import attend
from hf_daod.models.fast.gpu_operators import epilogues_for
from hf_daod.models.fast.products import dense
from hf_daod_kernels import Backend, offset_attention


@dataclass(frozen=True)
class Memory:
    """Tokens to attend to: all cells of all levels, or only the visible ones."""

    tokens: Tensor  # (images, tokens, width)
    shapes: tuple[Size, ...]
    valid: Tensor | None  # (images, tokens): false where a token must read as zero
    cells: Tensor | None = None  # (images, tokens): each token's place among all cells, when some are left out


def _values(attention: Any, memory: Memory) -> Tensor:
    values = dense(attention.value_proj, memory.tokens)
    if memory.valid is not None:
        values = torch.where(memory.valid[..., None], values, 0)
    if memory.cells is not None:
        images, _, width = values.shape
        everywhere = values.new_zeros(images, sum(h * w for h, w in memory.shapes), width)
        values = everywhere.scatter_(1, memory.cells[..., None].expand_as(values), values)
    return values.unflatten(-1, (attention.n_heads, -1))


def _attend(attention: Any, queries: Tensor, references: Tensor, memory: Memory, backend: Backend) -> Tensor:
    heads, levels, points = attention.n_heads, attention.n_levels, attention.n_points
    queries = queries.to(working_type(queries))  # once for both
    offsets = dense(attention.sampling_offsets, queries).unflatten(-1, (heads, levels, points, 2))
    logits = dense(attention.attention_weights, queries).unflatten(-1, (heads, levels * points))
    references = references.expand(len(queries), -1, -1, -1)
    return offset_attention(_values(attention, memory), memory.shapes, references, offsets, logits, backend)


def _project_add_and_norm(projection: Any, norm: Any, update: Tensor, x: Tensor, dropout: float) -> Tensor:
    if epilogues := epilogues_for(x):
        return epilogues.norm_of_sum(x, F.dropout(dense(projection, update), dropout), norm.weight, norm.bias, norm.eps)
    return norm(x + F.dropout(dense(projection, update), dropout) if dropout else dense(projection, update, residual=x))


def _feed_forward(layer: Any, x: Tensor, dropout: float) -> Tensor:
    if serves(x) and x.shape[:-1].numel() > 2 * ROWS_IN_CACHE:
        # The hidden layer is a pass's largest tensor by far. In parts, it and its gradient stay in cache.
        parts = x.flatten(0, 1).split(ROWS_IN_CACHE)
        return torch.cat([_feed_forward(layer, rows, dropout) for rows in parts]).view_as(x)
    mlp = layer.mlp
    relu = isinstance(mlp.activation_fn, nn.ReLU)
    hidden = dense(mlp.fc1, x, relu=True) if relu else mlp.activation_fn(dense(mlp.fc1, x))
    return _project_add_and_norm(mlp.fc2, layer.final_layer_norm, F.dropout(hidden, dropout), x, dropout)


def encoder_layer(
    layer: Any, memory: Memory, positions: Tensor, references: Tensor, dropout: float, backend: Backend
) -> Memory:
    x = memory.tokens
    attended = _attend(layer.self_attn, x + positions, references, memory, backend)
    x = _project_add_and_norm(layer.self_attn.output_proj, layer.self_attn_layer_norm, attended, x, dropout)
    return replace(memory, tokens=_feed_forward(layer, x, dropout))


def decoder_layer(
    layer: Any,
    x: Tensor,  # (images, queries, width)
    positions: Tensor,
    references: Tensor,  # (images, queries, levels, 2 or 4)
    memory: Memory,
    dropout: float,
    backend: Backend,
    real_queries: Tensor | None = None,  # (images, queries): false for queries that only pad the batch
) -> Tensor:
    attention, placed = layer.self_attn, (x + positions).to(working_type(x))
    query, key, value = (
        dense(projection, source).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
        for projection, source in ((attention.q_proj, placed), (attention.k_proj, placed), (attention.v_proj, x))
    )
    mask = None if real_queries is None else real_queries[:, None, None]
    mixed = attend(query, key, value, mask, dropout).transpose(1, 2).flatten(2)
    x = _project_add_and_norm(attention.o_proj, layer.self_attn_layer_norm, mixed, x, dropout)
    attended = _attend(layer.encoder_attn, x + positions, references, memory, backend)
    x = _project_add_and_norm(layer.encoder_attn.output_proj, layer.encoder_attn_layer_norm, attended, x, dropout)
    return _feed_forward(layer, x, dropout)

"""Dot-product attention. On a CPU without AMX, torch's fused kernel uses neither bf16 nor, on AMD's, AVX-512."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from hf_daod.models.fast.cpu_operators import Product, serves, working_type
from hf_daod.models.prepared import tracks_gradients

_NAME = "hf_daod"
_MOST_PAIRS = 2100**2  # of a query and a key, in a head. Beyond, the weights would take too much memory.
_PAIRS_TO_GO_BY_HEAD = 512**2  # so that a head's weights stay in cache


@cache
def _has_amx() -> bool:
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


def _one_head(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    weights = Product(key)(query, None, None, False).softmax(-1)
    return Product(value.t())(weights, None, None, False)


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float = 0, scale: float | None = None
) -> Tensor:
    """As `F.scaled_dot_product_attention`, on (images, heads, tokens, channels)."""
    pairs = query.shape[2] * key.shape[2]
    by_head = pairs >= _PAIRS_TO_GO_BY_HEAD and mask is None and not tracks_gradients(query, key, value)
    is_bf16 = working_type(query) == torch.bfloat16
    if not serves(query) or _has_amx() or dropout or pairs > _MOST_PAIRS or not (by_head or is_bf16):
        return F.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale)
    query = query * (scale or query.shape[3] ** -0.5)
    if by_head:
        heads = (t.to(working_type(t)).contiguous().flatten(0, 1) for t in (query, key, value))
        return torch.stack(list(map(_one_head, *heads))).unflatten(0, query.shape[:2])
    scores = query @ key.transpose(2, 3)
    if mask is not None:
        scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1) @ value


def _for_transformers(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, dropout: float = 0, **named: Any
) -> tuple[Tensor, None]:
    return attend(query, key, value, attention_mask, dropout, named.get("scaling")).transpose(1, 2).contiguous(), None


def use_own_attention(stock: Any) -> None:
    """For a model whose attention is not causal."""
    if stock.config._attn_implementation == "sdpa" and stock._supports_attention_backend:
        AttentionInterface.register(_NAME, _for_transformers)
        AttentionMaskInterface.register(_NAME, sdpa_mask)
        stock.config._attn_implementation_internal = _NAME

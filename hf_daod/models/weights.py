"""Moving weights between copies of a detector."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def _pairs(target: nn.Module, source: nn.Module, names: Sequence[str]) -> tuple[list[Tensor], list[Tensor]]:
    into, out_of = dict(target.named_parameters()), dict(source.named_parameters())
    return [into[name] for name in names], [out_of[name] for name in names]


@torch.no_grad()
def copy_tensors(copies: list[Tensor], originals: list[Tensor]) -> None:
    if copies:  # torch refuses empty lists
        torch._foreach_copy_(copies, originals)


def copy_weights(target: nn.Module, source: nn.Module, names: Sequence[str]) -> None:
    copy_tensors(*_pairs(target, source, names))


@torch.no_grad()
def average_weights(teacher: nn.Module, shares: Mapping[Any, float], names: Sequence[str], alpha: float) -> None:
    """teacher ← α·teacher + (1 − α)·(the models, by their shares). `lerp` would round unlike the papers' code."""
    for number, (model, share) in enumerate(shares.items()):
        averages, latest = _pairs(teacher, model, names)
        if number == 0:
            torch._foreach_mul_(averages, alpha)
        torch._foreach_add_(averages, latest, alpha=(1 - alpha) * share)

"""Moving weights between copies of a detector."""

from collections.abc import Sequence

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
def average_weights(teacher: nn.Module, student: nn.Module, names: Sequence[str], alpha: float) -> None:
    """teacher ← α·teacher + (1 − α)·student. `lerp` would round differently from the papers' code."""
    averages, latest = _pairs(teacher, student, names)
    torch._foreach_mul_(averages, alpha)
    torch._foreach_add_(averages, latest, alpha=1 - alpha)

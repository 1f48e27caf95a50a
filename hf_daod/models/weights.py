"""Moving weights between copies of a detector."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor, nn

from hf_daod.models.fast.private_operators import operators_work


def _try_list_operators() -> None:
    first, second = [torch.ones(1)], [torch.ones(1)]
    torch._foreach_copy_(first, second)
    torch._foreach_mul_(first, 0.5)
    torch._foreach_add_(first, second, alpha=0.5)


@cache
def _has_list_operators() -> bool:
    return operators_work(_try_list_operators, "the operators on lists of tensors, so a GPU may be slower")


def _pairs(target: nn.Module, source: nn.Module, names: Sequence[str]) -> tuple[list[Tensor], list[Tensor]]:
    into, out_of = dict(target.named_parameters()), dict(source.named_parameters())
    return [into[name] for name in names], [out_of[name] for name in names]


@torch.no_grad()
def copy_tensors(copies: list[Tensor], originals: list[Tensor]) -> None:
    if copies and _has_list_operators():
        torch._foreach_copy_(copies, originals)
    else:
        for copy, original in zip(copies, originals, strict=True):
            copy.copy_(original)


def copy_weights(target: nn.Module, source: nn.Module, names: Sequence[str]) -> None:
    copy_tensors(*_pairs(target, source, names))


@torch.no_grad()
def average_weights(teacher: nn.Module, student: nn.Module, names: Sequence[str], alpha: float) -> None:
    """teacher ← α·teacher + (1 − α)·student. `lerp` would round differently from the papers' code."""
    averages, latest = _pairs(teacher, student, names)
    if _has_list_operators():
        torch._foreach_mul_(averages, alpha)
        torch._foreach_add_(averages, latest, alpha=1 - alpha)
    else:
        for average, new in zip(averages, latest, strict=True):
            average.mul_(alpha).add_(new, alpha=1 - alpha)

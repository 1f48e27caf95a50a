"""Giving a model other classes."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from hf_daod.core.class_names import places_in
from hf_daod.core.errors import UserError
from hf_daod.core.records import PLACEHOLDER

_CLASS_PRIOR = -math.log(99)  # a probability of 0.01
_NEVER = -50.0  # a logit


def label_fields(classes: Sequence[str]) -> dict[str, Any]:
    return {"id2label": dict(enumerate(classes)), "label2id": {name: i for i, name in enumerate(classes)}}


def first_rows(config: Any) -> tuple[int, ...]:
    """For each row of the class head, the first with its name. Roboflow's parent category often has a class's."""
    return _first_places(_row_names(config))


@lru_cache
def _first_places(names: tuple[str, ...]) -> tuple[int, ...]:
    places = places_in(names, names)
    return tuple(row if first is None or names[row] == PLACEHOLDER else first for row, first in enumerate(places))


def class_names(config: Any) -> tuple[str, ...]:
    """By row. Rows that share a name are one class, which the first stands for."""
    names = _row_names(config)
    return tuple(names[row] if first == row else PLACEHOLDER for row, first in enumerate(first_rows(config)))


def _row_names(config: Any) -> tuple[str, ...]:
    names = config.id2label
    if sorted(names) != list(range(len(names))):
        raise UserError(
            f"The id2label in the model's config.json must number its {len(names)} classes from 0 without gaps, as "
            "the rows of its class head are. Correct it."
        )
    return tuple(names[label] for label in range(len(names)))


def new_class_head(width: int, classes: int) -> nn.Linear:
    head = nn.Linear(width, classes)
    nn.init.constant_(head.bias, _CLASS_PRIOR)
    return head


@torch.no_grad()
def replace_rows(heads: Sequence[Any], old_rows: Sequence[int | None]) -> None:
    """Row i of each linear layer becomes its row `old_rows[i]`, or with None starts at the prior."""
    replacements: dict[nn.Parameter, nn.Linear] = {}  # heads that shared their weights go on sharing them
    for head in dict.fromkeys(heads):
        if head.weight not in replacements:
            fresh = replacements[head.weight] = new_class_head(head.in_features, len(old_rows))
            for row, old in enumerate(old_rows):
                if old is not None:
                    fresh.weight[row], fresh.bias[row] = head.weight[old], head.bias[old]
        fresh = replacements[head.weight]
        head.weight, head.bias, head.out_features = fresh.weight, fresh.bias, len(old_rows)


def best_of_each_class(logits: Tensor, firsts: Sequence[int]) -> Tensor:
    """(..., rows). The first row of a class gets the highest logit of its rows, and the others none."""
    if all(row == first for row, first in enumerate(firsts)):
        return logits
    places = torch.tensor(firsts).to(logits.device, non_blocking=True).expand_as(logits)
    return torch.full_like(logits, _NEVER).scatter_reduce(-1, places, logits, "amax")

"""Giving a model other classes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from hf_daod.core.errors import UserError

_CLASS_PRIOR = -math.log(99)  # a probability of 0.01


def label_fields(classes: Sequence[str]) -> dict[str, Any]:
    return {"id2label": dict(enumerate(classes)), "label2id": {name: i for i, name in enumerate(classes)}}


def class_names(config: Any) -> tuple[str, ...]:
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

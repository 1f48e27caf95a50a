"""Values by key, or in runs of one length."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


def grouped(pairs: Iterable[tuple[Key, Value]]) -> dict[Key, list[Value]]:
    """The values of each key, in the order that they come."""
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return dict(groups)


def batched(values: Iterable[Value], length: int) -> Iterator[list[Value]]:
    """The last may be shorter. itertools has this only from Python 3.12."""
    remaining = iter(values)
    return iter(lambda: list(islice(remaining, length)), [])

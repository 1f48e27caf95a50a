"""One optimiser step, as a method sees it."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_daod import distributed
from hf_daod.structures import Size


@dataclass(frozen=True)
class Scale:
    """The size of a run. Options that are left open follow it, and keep their values when the run is made longer."""

    steps: int  # of the last stage
    epoch: int | None  # steps; None when no dataset's length is known
    image: Size  # the usual training image, resized


class Step:
    """Holds sums over the whole batch: all accumulation steps of all processes.

    What `lessons` counts can be read in `forward`, and what `forward` counts can be read in `after_step`. Every
    process must count the same names in the same order. A step that is skipped is thrown away with all it holds.
    """

    def __init__(self, index: int, images: int) -> None:
        self.index = index  # optimiser steps that the stage has taken before this one
        self.images = images  # in the whole batch, for each stream
        self.kept: list[Any] = []  # for the method's own use
        self.logs: dict[str, float] = {}
        self._counted: dict[str, Tensor] = {}
        self._sums: dict[str, Tensor] = {}

    def count(self, name: str, value: float | Tensor) -> None:
        """Add a number or a vector to the sum of that name."""
        value = value.detach() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
        self._counted[name] = self._counted[name] + value if name in self._counted else value

    def reduce(self) -> None:
        """Complete the sums, with one transfer from the device and one exchange between processes."""
        by_device = defaultdict(list)
        for name, value in self._counted.items():
            by_device[value.device.type].append(name)
        if by_device:
            rows = (torch.cat([self._counted[name].flatten() for name in group]) for group in by_device.values())
            sums = distributed.total(torch.cat([row.cpu().double() for row in rows]))
            names = [name for group in by_device.values() for name in group]
            self._sums |= zip(names, sums.split([self._counted[name].numel() for name in names]), strict=True)
        self._counted = {}

    def __getitem__(self, name: str) -> float:
        return self._sums[name].item()

    def vector(self, name: str) -> Tensor:
        """float64, on the host."""
        return self._sums[name]

    def ends_period(self, period: int | None) -> bool:
        return bool(period and (self.index + 1) % period == 0)

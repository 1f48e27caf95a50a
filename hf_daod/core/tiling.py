"""The overlapping square tiles that cover a large image."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hf_daod.core.errors import require

OVERLAP = 1 / 3  # of a tile's side, at least. A fifth takes 30% less time, and lost up to 5 points of AP50.
LEAST_TILE, MOST_TILE = 32, 8192  # pixels


def check_tile(tile: int | None) -> None:
    require(
        not tile or LEAST_TILE <= tile <= MOST_TILE,
        "tile",
        f"from {LEAST_TILE} to {MOST_TILE} pixels, or 0 for whole images",
    )


@dataclass(frozen=True)
class Grid:
    """Tiles are numbered row by row. They are spread evenly, so none reaches past the image."""

    size: tuple[int, int]  # the image's width and height
    side: int

    @cached_property
    def spans(self) -> tuple[np.ndarray, ...]:
        """Of the columns, then of the rows: (n, 2) starts and ends in pixels."""
        spans = []
        for length in self.size:
            side = min(self.side, length)
            count = 1 + math.ceil((length - side) / round((1 - OVERLAP) * self.side))
            spans.append(np.linspace(0, length - side, count).round().astype(int)[:, None] + (0, side))
        return tuple(spans)

    @property
    def columns(self) -> int:
        return len(self.spans[0])

    @cached_property
    def boxes(self) -> np.ndarray:
        """(tiles, 4) int corners."""
        across, down = self.spans
        return np.stack(np.broadcast_arrays(across[None], down[:, None]), -1).reshape(-1, 4)

    def __len__(self) -> int:
        return self.columns * len(self.spans[1])

    def nearest(self, boxes: np.ndarray) -> np.ndarray:
        """(n,): for each box, the tile whose centre is nearest to its own."""
        column, row = (
            np.searchsorted((own[1:] + own[:-1]).sum(1) / 4, boxes[:, axis::2].mean(1))
            for axis, own in enumerate(self.spans)
        )
        return row * self.columns + column

"""Tell when a detector can't see the data's objects: they shrink too far, or are more than it can find."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from hf_daod.core.records import Dataset, Frame
from hf_daod.core.tiling import LEAST_TILE, MOST_TILE, Grid
from hf_daod.data.cleaning import box_areas
from hf_daod.data.images.decoding import UnreadableImage, image_size
from hf_daod.models.preprocessing import Preprocessing

logger = logging.getLogger(__name__)

_IMAGES_JUDGED = 32
_TINY_SIDE, _GOOD_SIDE = 3, 12  # pixels; a backbone's finest features are 8 apart
_MANY, _MOST = 0.1, 0.5  # shares of the objects
_STEEP_SHRINKING = 10  # times; without labels, this alone is told


@dataclass(frozen=True)
class Visibility:
    """Of a dataset's first images."""

    notes: list[str]  # sentences for the user
    is_blind: bool  # to most of their labelled objects

    @classmethod
    def of(cls, dataset: Dataset, preprocessing: Preprocessing, queries: int | None = None) -> "Visibility":
        factors, sides, crowd = list[float](), [np.empty((0, 2))], 0
        for record in islice(dataset, _IMAGES_JUDGED):
            if factors and callable(record.image) and not record.size:
                continue  # one download is enough to pay for a warning
            with suppress(UnreadableImage):
                size = record.size or image_size(record)
                grid = Grid(size, preprocessing.tile or max(size))
                width, height = grid.boxes[0, 2:].tolist()
                factors.append(np.sqrt(width * height / np.prod(preprocessing.resized((height, width)))))
                if (objects := record.annotations) is not None:
                    boxes = objects.boxes[~objects.crowd]
                    sides.append(np.sqrt(box_areas(boxes))[:, None] / (1, factors[-1]))  # before and after
                    crowd = max(crowd, np.bincount(grid.nearest(boxes)).max(initial=0))
            if isinstance(record.image, Frame):
                break  # the next have the same size, and a still camera's may be minutes away
        (before, after), factor = np.concatenate(sides).T, np.median(factors or [1])
        tiny = (after < _TINY_SIDE).mean() if len(after) and factor > 1 else 0
        notes, kind = [], "tiles" if preprocessing.tile else "images"
        if tiny >= _MANY or (not len(after) and factor >= _STEEP_SHRINKING):
            effect = (
                f"{tiny:.0%} of the objects are left smaller than {_TINY_SIDE} pixels, too small to be found"
                if tiny
                else f"objects under {_TINY_SIDE * factor:.0f} pixels become too small to be found"
            )
            bearable = max(1, np.quantile(before, _MANY) / _GOOD_SIDE) if tiny else 1  # times smaller
            tile = np.clip(round(preprocessing.short_side * bearable), LEAST_TILE, MOST_TILE)
            notes.append(
                f"The {kind} of {dataset.name} shrink {factor:.3g} times to the model's input size, and {effect}. "
                f"Try --tile {tile}."
            )
        if queries is not None and crowd > queries:
            notes.append(
                f"The {kind} of {dataset.name} have up to {crowd:,} objects, and the model finds at most {queries} in "
                f"one, a box for each query. Try {'a smaller ' * bool(preprocessing.tile)}--tile, or a model with more."
            )
        return cls(notes, tiny > _MOST)

    def warn(self) -> list[str]:
        for note in self.notes:
            logger.warning("%s", note)
        return self.notes


def queries_of(stock: Any) -> int | None:
    name = "two_stage_num_proposals" if getattr(stock.config, "two_stage", False) else "num_queries"
    return getattr(stock.config, name, None)

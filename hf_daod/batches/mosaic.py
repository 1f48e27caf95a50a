"""Mosaics: an image rebuilt from four rescaled crops of itself, which moves and resizes its objects.

All four come from the one image, which keeps training the same however a batch is split among processes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

from hf_daod.core.records import Detections
from hf_daod.core.structures import Images, Size
from hf_daod.data.cleaning import box_areas

_SEAMS = (0.3, 0.7)  # as shares of the sides
_MOST_ZOOM = 0.25  # as a logarithm, either way
_LEAST_VISIBLE = 0.4  # of a box's area, or it is dropped
_ON_AN_OBJECT = 0.5  # the share of crops that are placed on an object, of a class drawn evenly


@dataclass(frozen=True)
class Mosaic:
    size: Size
    crops: np.ndarray  # (parts, 4) int: x1, y1, x2, y2 in pixels, of the image
    places: np.ndarray  # the same, of the mosaic

    @classmethod
    def draw(cls, size: Size, objects: Detections, rng: np.random.Generator) -> "Mosaic":
        """Boxes are relative, here and below."""
        whole = np.array(size[::-1])
        (width, height), (x, y) = whole, (rng.uniform(*_SEAMS, 2) * whole).astype(int)
        places = np.array([(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)])
        places, crops = places[box_areas(places) > 0], []
        for sides in places[:, 2:] - places[:, :2]:
            zoom = max(np.exp(rng.uniform(-_MOST_ZOOM, _MOST_ZOOM)), *(sides / whole))
            sides = (sides / zoom).round().clip(1, whole).astype(int)
            corner = rng.integers(0, whole - sides, endpoint=True)
            if len(objects) and rng.random() < _ON_AN_OBJECT:
                box = rng.choice(objects.boxes[objects.labels == rng.choice(np.unique(objects.labels))])
                first, last = box[:2] * whole, box[2:] * whole - sides
                corner = (first + rng.random(2) * (last - first)).clip(0, whole - sides).astype(int)
            crops.append([*corner, *(corner + sides)])
        return cls(size, np.array(crops), places)

    def pixels(self, image: Tensor, out: Tensor | None = None) -> Tensor:
        """`image` is (3, height, width), and may have padding beyond `size`."""
        result = torch.zeros_like(image) if out is None else out
        for (x1, y1, x2, y2), (left, top, right, bottom) in zip(self.crops.tolist(), self.places.tolist(), strict=True):
            result[:, top:bottom, left:right] = TF.resize(image[:, y1:y2, x1:x2], [bottom - top, right - left])
        return result

    def objects(self, found: Detections) -> Detections:
        parts, whole = [], self.size[::-1] * 2
        for crop, place in zip(self.crops / whole, self.places / whole, strict=True):
            boxes = (found.boxes - np.tile(crop[:2], 2)) / np.tile(crop[2:] - crop[:2], 2)
            inside = boxes.clip(0, 1)
            moved = (inside * np.tile(place[2:] - place[:2], 2) + np.tile(place[:2], 2)).astype(np.float32)
            visible = box_areas(inside) > _LEAST_VISIBLE * box_areas(boxes)
            parts.append(Detections(moved, found.labels, found.scores).only(visible))
        return Detections.joined(parts)


def as_mosaics(images: Images, mosaics: Sequence[Mosaic]) -> Images:
    pixels = torch.zeros_like(images.pixels)
    for slot, image, mosaic in zip(pixels, images.pixels, mosaics, strict=True):
        mosaic.pixels(image, out=slot)
    return Images(pixels, images.sizes)

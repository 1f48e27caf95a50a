"""One image's geometric augmentation, and the draws for the rest. Every choice comes from the sample's own seed."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

from hf_daod.boxes import to_centres
from hf_daod.data.augment import Photometry
from hf_daod.data.images import decode
from hf_daod.data.records import Record
from hf_daod.preprocessing import Preprocessing, size_rule
from hf_daod.structures import Size

# Source-only training's sizes in the papers, in pixels. They scale with `View.largest_side`.
_PAPER_SIDES = (480, 512, 544, 576, 608, 640, 672)
_PAPER_SIDES_BEFORE_CROP = (400, 500, 600)
_PAPER_CROP = (256, 600)


@dataclass(frozen=True)
class View:
    """What a method wants done to a stream's images, beyond a flip and the model's own resizing."""

    strong: bool = False  # colour jitter, grey and blur
    largest_side: int | None = None  # crop at random, and resize to a random short side of at most this
    mask_block: int | None = None  # pixels; adds the masked view
    mask_ratio: float = 0.5


@dataclass(frozen=True)
class Sample:
    pixels: Tensor  # (3, height, width) uint8
    boxes: Tensor  # (n, 4): centre and size, relative
    labels: Tensor
    photometry: Photometry | None
    keep: Tensor | None  # (rows, columns) bool: the blocks that the masked view keeps
    seed: int

    @property
    def size(self) -> Size:
        return _size(self.pixels)


def _size(pixels: Tensor) -> Size:
    return pixels.shape[1], pixels.shape[2]


def read_pixels(record: Record) -> Tensor:
    """(3, height, width) uint8, with the channels last in memory, where resizing is fastest."""
    return torch.from_numpy(np.array(decode(record))).permute(2, 0, 1)


def resize(pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
    return TF.resize(pixels, list(preprocessing.resized(_size(pixels))), antialias=True)


def _crop(pixels: Tensor, corners: Tensor, scale: float, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """`corners` are relative to the image before, and to the crop after."""
    side = max(1, round(rng.choice(_PAPER_SIDES_BEFORE_CROP) * scale))
    pixels = resize(pixels, Preprocessing(size_rule(side, 20 * side)))  # the limit only stops slivers from exploding
    low, high = (max(1, round(limit * scale)) for limit in _PAPER_CROP)
    full = np.array(_size(pixels))
    height, width = rng.integers(np.minimum(low, full), np.minimum(high, full), endpoint=True)
    top, left = rng.integers(0, full - (height, width), endpoint=True)
    moved = corners * torch.tensor([full[1], full[0]] * 2) - torch.tensor([left, top] * 2)
    return pixels[:, top : top + height, left : left + width], (moved / torch.tensor([width, height] * 2)).clamp(0, 1)


def make_sample(record: Record, view: View, preprocessing: Preprocessing, seed: int) -> Sample:
    rng = np.random.default_rng(seed)
    pixels = read_pixels(record)
    corners, labels = torch.zeros(0, 4), torch.zeros(0, dtype=torch.int64)
    if (objects := record.annotations) is not None:
        height, width = _size(pixels)
        corners = torch.from_numpy(objects.boxes[~objects.crowd] / (width, height, width, height)).float().clamp(0, 1)
        labels = torch.from_numpy(objects.labels[~objects.crowd])
    if view.largest_side is not None:
        scale = view.largest_side / _PAPER_SIDES[-1]
        if rng.random() < 0.5:
            pixels, corners = _crop(pixels, corners, scale, rng)
        side = max(1, round(rng.choice(_PAPER_SIDES) * scale))
        preprocessing = Preprocessing(size_rule(side, max(side, preprocessing.long_side)))
    pixels, boxes = resize(pixels, preprocessing), to_centres(corners)
    if rng.random() < 0.5:
        pixels, boxes[:, 0] = pixels.flip(2), 1 - boxes[:, 0]
    keep = None
    if view.mask_block is not None:
        blocks = [-(-side // view.mask_block) for side in _size(pixels)]
        keep = torch.from_numpy(rng.random(blocks) >= view.mask_ratio)
    photometry = Photometry.draw(rng) if view.strong else None
    left = (boxes[:, 2:] > 0).all(1)
    return Sample(pixels, boxes[left], labels[left], photometry, keep, int(rng.integers(2**62)))

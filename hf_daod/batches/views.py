"""One image's geometric augmentation, and the draws for the rest. Every choice comes from the sample's own seed."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL.Image import Resampling
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

from hf_daod.batches.augment import Photometry
from hf_daod.batches.mosaic import Mosaic
from hf_daod.core.records import Detections, Record
from hf_daod.core.structures import Size
from hf_daod.data.cleaning import box_areas
from hf_daod.data.images.decoding import decode
from hf_daod.models.preprocessing import Preprocessing, size_rule

# Source-only training's sizes in the papers, in pixels. They scale with `View.largest_side`.
_PAPER_SIDES = (480, 512, 544, 576, 608, 640, 672)
_PAPER_SIDES_BEFORE_CROP = (400, 500, 600)
_PAPER_CROP = (256, 600)
TORCHS_FILTERS = (Resampling.BILINEAR, Resampling.BICUBIC)  # Pillow applies the others, some of which torchvision lacks


@dataclass(frozen=True)
class View:
    """What a method wants done to a stream's images, beyond the model's own resizing."""

    strong: bool = False  # colour jitter, grey and blur
    largest_side: int | None = None  # crop at random, and resize to a random short side of at most this
    mask_block: int | None = None  # pixels; adds the masked view
    mask_ratio: float = 0.5
    mirror: bool = True  # half of the images
    mosaic: bool = False  # for labelled images; a teacher makes its own once it has labelled them


@dataclass(frozen=True)
class Sample:
    pixels: Tensor  # (3, height, width) uint8
    objects: Detections  # relative corners: true labels with a score of 1, or external ones
    photometry: Photometry | None = None
    keep: Tensor | None = None  # (rows, columns) bool: the blocks that the masked view keeps
    seed: int = 0
    mirrored: bool = False

    @property
    def size(self) -> Size:
        return _size(self.pixels)


def _size(pixels: Tensor) -> Size:
    return pixels.shape[1], pixels.shape[2]


def read_pixels(record: Record) -> Tensor:
    """(3, height, width) uint8, with the channels last in memory, where resizing is fastest."""
    return torch.from_numpy(np.array(decode(record))).permute(2, 0, 1)


def resize(pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
    """From 0 to 255. RF-DETR's processor, the one without antialiasing, doesn't round, so its result is float32."""
    height, width = preprocessing.resized(_size(pixels))
    if preprocessing.resample in TORCHS_FILTERS:
        pixels = pixels if preprocessing.antialias else pixels.float()
        return TF.resize(pixels, [height, width], preprocessing.resample.value, antialias=preprocessing.antialias)
    return TF.pil_to_tensor(TF.to_pil_image(pixels).resize((width, height), preprocessing.resample))


def resize_to_bytes(pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
    resized = resize(pixels, preprocessing)
    return resized.round().clamp(0, 255).byte() if resized.is_floating_point() else resized


def _crop(
    pixels: Tensor, corners: Tensor, scale: float, preprocessing: Preprocessing, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """`corners` are relative to the image before, and to the crop after."""
    side = max(1, round(rng.choice(_PAPER_SIDES_BEFORE_CROP) * scale))
    # The limit on the long side only stops slivers from exploding.
    pixels = resize_to_bytes(pixels, preprocessing.with_size(size_rule(side, 20 * side)))
    low, high = (max(1, round(limit * scale)) for limit in _PAPER_CROP)
    full = np.array(_size(pixels))
    height, width = rng.integers(np.minimum(low, full), np.minimum(high, full), endpoint=True)
    top, left = rng.integers(0, full - (height, width), endpoint=True)
    moved = corners * torch.tensor([full[1], full[0]] * 2) - torch.tensor([left, top] * 2)
    return pixels[:, top : top + height, left : left + width], (moved / torch.tensor([width, height] * 2)).clamp(0, 1)


def _objects(record: Record, size: Size) -> Detections:
    """A source image's labels without its crowds, or a target image's external ones. Boxes are relative."""
    if (labelled := record.annotations) is not None:
        single = ~labelled.crowd
        return Detections(labelled.boxes[single] / (size[::-1] * 2), labelled.labels[single], np.ones(single.sum()))
    return record.external or Detections.from_rows([])


def make_sample(record: Record, view: View, preprocessing: Preprocessing, seed: int) -> Sample:
    rng = np.random.default_rng(seed)
    pixels = read_pixels(record)
    objects = _objects(record, _size(pixels))
    corners = torch.from_numpy(objects.boxes).float().clamp(0, 1)
    if view.largest_side is not None:
        scale = view.largest_side / _PAPER_SIDES[-1]
        if rng.random() < 0.5:
            pixels, corners = _crop(pixels, corners, scale, preprocessing, rng)
        if preprocessing.resizes and not (preprocessing.fixed_size or preprocessing.pad_size):
            side = max(1, round(rng.choice(_PAPER_SIDES) * scale))
            preprocessing = replace(preprocessing, size=size_rule(side, max(side, preprocessing.long_side)))
    pixels = resize_to_bytes(pixels, preprocessing)
    objects = Detections(corners.numpy(), objects.labels, objects.scores.astype(np.float32))
    objects = objects.only(box_areas(objects.boxes) > 0)
    if mirrored := rng.random() < 0.5 and view.mirror:
        pixels, objects = pixels.flip(2), objects.mirrored()
    if view.mosaic:
        mosaic = Mosaic.draw(_size(pixels), objects, rng)
        pixels, objects = mosaic.pixels(pixels), mosaic.objects(objects)
    keep = None
    if view.mask_block is not None:
        blocks = [-(-side // view.mask_block) for side in _size(pixels)]
        keep = torch.from_numpy(rng.random(blocks) >= view.mask_ratio)
    photometry = Photometry.draw(rng) if view.strong else None
    return Sample(pixels, objects, photometry, keep, int(rng.integers(2**62)), mirrored)

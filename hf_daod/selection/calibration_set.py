"""A fixed sample of target images, on which detectors are compared without labels."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hf_daod.batches.collation import normalise, to_unit
from hf_daod.batches.views import Sample, View, make_sample
from hf_daod.core.errors import UserError
from hf_daod.core.records import Dataset, Detections
from hf_daod.core.structures import Images
from hf_daod.data.images.decoding import UnreadableImage
from hf_daod.inference.predictor import in_batches
from hf_daod.inference.tta import Augmentation, detect_augmented
from hf_daod.models.detector import Detector
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.pseudo_labels.ensemble import image_key
from hf_daod.selection.constants import MOST_CALIBRATION_IMAGES, TRAINING_IMAGES_PER_CALIBRATION_IMAGE

_LARGEST_CROP = 320  # pixels a side


def draw_samples(dataset: Dataset, preprocessing: Preprocessing, count: int, seed: int) -> Iterator[Sample]:
    """Up to `count` random images, resized and not augmented."""
    for record, _ in itertools.islice(dataset.endless(seed), min(count, dataset.size or count)):
        with suppress(UnreadableImage):  # training names and counts it
            yield make_sample(record, View(mirror=False), preprocessing, seed)


def _each_once(samples: Iterable[Sample]) -> Iterator[Sample]:
    """A stream of unknown length may start again. Its repeats would pass for independent images."""
    seen = set()
    for sample in samples:
        if (key := image_key(sample.pixels)) not in seen:
            seen.add(key)
            yield sample


def draw_target(
    target: Dataset, preprocessing: Preprocessing, training_images: int, most: int, seed: int
) -> tuple[list[Sample], Iterator[Sample]]:
    """The images of the calibration set, and then others, up to `most` in all."""
    count = min(MOST_CALIBRATION_IMAGES, max(4, training_images // TRAINING_IMAGES_PER_CALIBRATION_IMAGE))
    samples = draw_samples(target, preprocessing, max(count, most), seed)
    samples = _each_once(samples) if target.size is None else samples
    if not (first := list(itertools.islice(samples, count))):
        raise UserError(f"None of {max(count, most)} random images of --target is readable. Repair or remove them.")
    return first, samples


@dataclass(frozen=True)
class CalibrationSet:
    pixels: list[Tensor]  # (3, height, width) uint8 each
    preprocessing: Preprocessing

    def crops(self, device: torch.device) -> Images:
        """One batch without padding: a random part of each image that is not unusually small."""
        rng, sizes = np.random.default_rng(0), np.array([image.shape[1:] for image in self.pixels])
        size = np.minimum(sorted(sizes, key=np.min)[len(sizes) // 2], _LARGEST_CROP)
        crops = []
        for image, own in zip(self.pixels, sizes, strict=True):
            if (own >= size).all():
                top, left = rng.integers(0, own - size, endpoint=True)
                crops.append(to_unit(image[:, top : top + size[0], left : left + size[1]], device))
        return normalise(crops, self.preprocessing)

    def detect(self, detector: Detector, augmentation: Augmentation = Augmentation()) -> list[Detections]:
        """Every query's best class on each image, with relative boxes."""
        return in_batches(
            lambda images: detect_augmented(detector, images, augmentation),
            self.pixels,
            self.preprocessing,
            detector.device,
        )

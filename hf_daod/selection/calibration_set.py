"""A fixed sample of target images, on which detectors are compared without labels."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hf_daod.batches.collation import normalise, to_unit
from hf_daod.core.records import Detections
from hf_daod.core.structures import Images
from hf_daod.inference.passes import Passes
from hf_daod.inference.tta import Augmentation
from hf_daod.models.detector import Detector
from hf_daod.models.preprocessing import Preprocessing

_LARGEST_CROP, _MOST_PIXELS = 320, 2_000_000  # of a side, and of all crops. More would barely move a statistic.


@dataclass(frozen=True)
class CalibrationSet:
    pixels: list[Tensor]  # (3, height, width) uint8 each
    preprocessing: Preprocessing
    passes: Passes = Passes()

    def first(self, count: int) -> "CalibrationSet":
        return replace(self, pixels=self.pixels[:count])

    def crops(self, device: torch.device) -> Images:
        """One batch without padding: a random part of each image that is not unusually small."""
        rng, sizes = np.random.default_rng(0), np.array([image.shape[1:] for image in self.pixels])
        size = np.minimum(sorted(sizes, key=np.min)[len(sizes) // 2], _LARGEST_CROP)
        crops = []
        for image, own in zip(self.pixels, sizes, strict=True):
            if (own >= size).all():
                top, left = rng.integers(0, own - size, endpoint=True)
                crops.append(to_unit(image[:, top : top + size[0], left : left + size[1]], device))
        return normalise(crops[: _MOST_PIXELS // size.prod()], self.preprocessing)

    def detect(self, detector: Detector, augmentation: Augmentation = Augmentation()) -> list[Detections]:
        """Every query's best class on each image, with relative boxes."""
        return self.passes.detect(detector, self.pixels, self.preprocessing, augmentation)

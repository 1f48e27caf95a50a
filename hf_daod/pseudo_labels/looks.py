"""Clusters of appearance in a target, such as day and night, or fog and clear weather."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch.nn.functional as F
from scipy.cluster.hierarchy import fcluster, linkage
from torch import Tensor

from hf_daod.pseudo_labels.constants import LEAST_IMAGES_OF_A_LOOK, LOOKS_APART, MOST_LOOKS

_THUMBNAIL_SIDE = 32


def thumbnail(pixels: Tensor) -> np.ndarray:
    """(3, side, side) means from 0 to 1, of a uint8 image."""
    return F.adaptive_avg_pool2d(pixels.float(), _THUMBNAIL_SIDE).numpy() / 255


def _appearance(pixels: Tensor) -> np.ndarray:
    """Logarithms of brightness, darkness, contrast, detail and colour. The floors keep noise from counting."""
    colours = thumbnail(pixels)
    grey = colours.mean(0)
    detail = np.mean([np.abs(np.diff(grey, axis=axis)).mean() for axis in (0, 1)])
    measures = [grey.mean(), 1 - grey.mean(), grey.std(), detail, np.abs(colours - grey).mean()]
    return np.log(np.add(measures, [0.05, 0.05, 0.01, 0.003, 0.01]))


@dataclass(frozen=True)
class Looks:
    centres: list[list[float]] = field(default_factory=list)  # the commonest first; none if all images look alike

    @classmethod
    def among(cls, images: Sequence[Tensor]) -> "Looks":
        if len(images) < 2 * LEAST_IMAGES_OF_A_LOOK:
            return cls()
        points = np.array(list(map(_appearance, images)))
        clusters = fcluster(linkage(points, "centroid"), LOOKS_APART, "distance")
        sizes = np.bincount(clusters)
        kept = [
            each for each in np.argsort(-sizes, kind="stable")[:MOST_LOOKS] if sizes[each] >= LEAST_IMAGES_OF_A_LOOK
        ]
        return cls([points[clusters == each].mean(0).tolist() for each in kept] if len(kept) > 1 else [])

    def of(self, pixels: Tensor) -> int:
        """The number of the nearest look."""
        return int(np.linalg.norm(_appearance(pixels) - self.centres, axis=1).argmin()) if self.centres else 0

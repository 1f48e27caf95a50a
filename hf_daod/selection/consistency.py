"""Flip consistency. It tracks accuracy only among detectors that were not trained for it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from hf_daod.core.records import Detections
from hf_daod.inference.tta import FAINT, SAME_OBJECT, Augmentation, overlaps
from hf_daod.selection.constants import SILENCE, UNMIRRORED_SCALE


class Consistency(NamedTuple):
    """From 0 to 1: the share of squared scores that the mirror image repeats, times the IoU."""

    pooled: float
    class_mean: float  # low where the detector gives everything one class, but also where the target lacks classes


def flip_consistency(
    detect: Callable[[Augmentation], list[Detections]], classes: int, mirror: bool = True, scale: float = 1
) -> Consistency:
    """`detect` gives the boxes on some images in a view."""
    plain = detect(Augmentation(scale))
    other = detect(Augmentation(scale, mirrored=True) if mirror else Augmentation(scale * UNMIRRORED_SCALE))
    shared, whole = np.zeros(classes), np.full(classes, SILENCE * len(plain) / classes)
    for pair in zip(plain, other, strict=True):
        first, second = (found.above(FAINT) for found in pair)
        iou = overlaps(first, second) * (first.labels[:, None] == second.labels)
        weights = (iou > SAME_OBJECT) * iou * first.scores[:, None] * second.scores
        rows, columns = linear_sum_assignment(weights, maximize=True)
        np.add.at(shared, first.labels[rows], weights[rows, columns])
        for found in (first, second):
            np.add.at(whole, found.labels, found.scores**2 / 2)
    return Consistency(shared.sum() / whole.sum(), (shared / whole).mean())

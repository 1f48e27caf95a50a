"""AdaBN: the backbone's batch-norm statistics measured again on the target, where that clearly helps.

The evidence is flip consistency. It tracks accuracy only among detectors that were not trained for it.
"""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from hf_daod.inference.tta import FAINT, SAME_OBJECT, Augmentation, overlaps
from hf_daod.models.detector import Detector
from hf_daod.selection.calibration_set import CalibrationSet
from hf_daod.selection.constants import ADABN_CONSISTENCY, ADABN_GAIN, ADABN_IMAGES, SILENCE, UNMIRRORED_VIEW

logger = logging.getLogger(__name__)


class Consistency(NamedTuple):
    """From 0 to 1: the share of squared scores that the mirror image repeats, times the IoU."""

    pooled: float
    class_mean: float  # low where the detector gives everything one class, but also where the target lacks classes


def flip_consistency(detector: Detector, images: CalibrationSet, mirror: bool = True) -> Consistency:
    classes, view = len(detector.classes), Augmentation(mirrored=True) if mirror else UNMIRRORED_VIEW
    shared, whole = np.zeros(classes), np.full(classes, SILENCE * len(images.pixels) / classes)
    for pair in zip(images.detect(detector), images.detect(detector, view), strict=True):
        first, second = (found.above(FAINT) for found in pair)
        iou = overlaps(first, second) * (first.labels[:, None] == second.labels)
        weights = (iou > SAME_OBJECT) * iou * first.scores[:, None] * second.scores
        rows, columns = linear_sum_assignment(weights, maximize=True)
        np.add.at(shared, first.labels[rows], weights[rows, columns])
        for found in (first, second):
            np.add.at(whole, found.labels, found.scores**2 / 2)
    return Consistency(shared.sum() / whole.sum(), (shared / whole).mean())


def choose_norms(detector: Detector, images: CalibrationSet, mirror: bool = True) -> tuple[dict[str, Any], Detector]:
    """The summary's account, and the "source" detector or a copy with new statistics in its "stem" or "backbone"."""
    images = replace(images, pixels=images.pixels[:ADABN_IMAGES])
    crops = images.crops(detector.device)
    candidates = {"source": detector}
    candidates |= {part: detector.with_norms_of(crops, part == "stem") for part in ("stem", "backbone")}
    values = {name: flip_consistency(candidate, images, mirror) for name, candidate in candidates.items()}
    best = max(values, key=lambda name: sum(values[name]))
    gain = np.subtract(values[best], values["source"]).max()
    norms = best if gain >= ADABN_GAIN and values[best].pooled >= ADABN_CONSISTENCY else "source"
    if norms != "source":
        logger.info("The detector does better when it is normalised for the target's images (AdaBN), so it will be.")
    measured = {name: {key: round(value, 2) for key, value in own._asdict().items()} for name, own in values.items()}
    return {"norms": norms, "consistency": measured}, candidates[norms]

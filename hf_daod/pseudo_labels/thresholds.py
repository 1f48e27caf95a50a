"""From detections to labels, by thresholds that suit them. Boxes are relative."""

from collections.abc import Sequence

import numpy as np

from hf_daod.core.records import Annotations, Detections
from hf_daod.pseudo_labels.constants import DOUBTFUL_SHARE, LEAST_CLASS_SHARE, THRESHOLD_RAISE


def _threshold(scores: np.ndarray) -> float:
    """From the best F1 that can be expected if each score is the chance that its box is right."""
    if not len(scores):
        return 1
    ranked = np.sort(scores)[::-1]
    expected_f1 = 2 * ranked.cumsum() / (np.arange(1, len(ranked) + 1) + ranked.sum())
    cut = min(ranked[expected_f1.argmax()], expected_f1.max() / 2)
    return min(THRESHOLD_RAISE * cut, ranked[0] / THRESHOLD_RAISE)  # the surest boxes always pass


def class_thresholds(images: Sequence[Detections], classes: int) -> np.ndarray:
    """(classes,). A class that the detector is unsure of gets a lower one, and so is not forgotten."""
    found = Detections.joined(images)
    own = np.array([_threshold(found.scores[found.labels == label]) for label in range(classes)])
    return np.maximum(own, LEAST_CLASS_SHARE * _threshold(found.scores)).astype(np.float32)


def as_truth(found: Detections, thresholds: np.ndarray) -> Annotations:
    """To score against. Finding a doubtful box is no error, and nor is missing it."""
    found = found.above(DOUBTFUL_SHARE * thresholds)
    doubtful = found.scores <= thresholds[found.labels]
    return Annotations(found.boxes, found.labels, np.zeros(len(found), bool), doubtful, np.ones(len(found)))

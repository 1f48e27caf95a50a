"""What a few labelled target images decide: how far to trust the detector, and the thresholds. Boxes are relative."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from hf_daod.core.records import Annotations, Detections, Record
from hf_daod.data.images.decoding import image_size
from hf_daod.evaluation.scoring import ClassMatches, matches_by_class, weighted_ap50
from hf_daod.pseudo_labels.constants import BOXES_TO_SET_A_THRESHOLD, BOXES_TO_WEIGH_A_VOTE, TRUST_GAIN, TRUSTS

_THRESHOLDS = np.arange(0.05, 0.8, 0.025)
_SMOOTHING = np.array([1, 2, 3, 2, 1]) / 9  # over neighbouring thresholds, since F1 on a few boxes is ragged


def relative_truth(record: Record) -> Annotations:
    assert record.annotations is not None
    return replace(record.annotations, boxes=record.annotations.boxes / (image_size(record) * 2))


@dataclass(frozen=True)
class LabelledImages:
    classes: int
    truths: Sequence[Detections]  # to learn
    found: Sequence[Detections]  # by the detector
    annotations: Sequence[Annotations]  # to score against, with the regions that are ignored
    tokens: Sequence[Tensor] = ()
    mirrored_tokens: Sequence[Tensor] = ()  # empty where a mirror changes classes

    def _matches(self, found: Sequence[Detections]) -> dict[int, ClassMatches]:
        return matches_by_class(self.annotations, found)

    def trust(self, merged: Callable[[np.ndarray], Sequence[Detections]]) -> np.ndarray:
        """(classes,): the factor on the detector's vote under which `merged` scores best. Near ties stay at 1."""
        trust, best, weights = np.ones(self.classes), np.full(self.classes, -np.inf), np.ones(len(self.truths))
        for factor in TRUSTS:
            for label, matches in self._matches(merged(np.full(self.classes, factor))).items():
                value = weighted_ap50(matches, weights) * (1 + TRUST_GAIN * (factor == 1))
                if value > best[label] and (factor == 1 or len(matches.object_images) >= BOXES_TO_WEIGH_A_VOTE):
                    trust[label], best[label] = factor, value
        return trust

    def thresholds(self, found: Sequence[Detections], otherwise: np.ndarray) -> np.ndarray:
        """(classes,): those of the best F1, for the classes that have enough objects here."""
        thresholds = otherwise.copy()
        for label, matches in self._matches(found).items():
            passing, objects = matches.scores > _THRESHOLDS[:, None], len(matches.object_images)
            f1 = 2 * (passing & matches.hits).sum(1) / (passing.sum(1) + objects)
            if objects >= BOXES_TO_SET_A_THRESHOLD and f1.any():
                thresholds[label] = _THRESHOLDS[np.convolve(f1, _SMOOTHING, "same").argmax()]
        return thresholds

"""Compares a detector with the source detector on the calibration set, without labels.

The reference boxes are made before training, from views and heads that teach nobody. They share some of the source
detector's errors, so agreement with them is no accuracy. Two more checks need no model: box sizes and box counts.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hf_daod.core.records import Detections
from hf_daod.data.cleaning import box_areas
from hf_daod.evaluation.scoring import precision_recall, score
from hf_daod.inference.tta import FAINT, overlaps, suppressed
from hf_daod.models.detector import Detector
from hf_daod.pseudo_labels.thresholds import as_truth, class_thresholds
from hf_daod.selection import constants
from hf_daod.selection.calibration_set import CalibrationSet
from hf_daod.selection.survey import Survey

_LOOSELY_THE_SAME = 0.2  # IoU; a box that has drifted in size must still be paired


@dataclass(frozen=True)
class Verdict:
    agreement: float  # AP50 against the reference boxes, from 0 to 1; NaN if there are none
    threshold: float  # at which it finds about as many objects as the reference has
    box_size: float = 1  # these two are ratios to the source detector's
    box_count: float = 1
    ahead: int = 0  # the groups of images on which it agrees better than the source detector,
    groups: int = 0  # out of those that have objects
    drift: str = ""  # what has gone wrong, if anything
    worse_on: str = ""  # a part of the target, a class or the source, on which it is behind the source detector


def has_fallen(agreement: float, before: float, tolerance: float = constants.TOLERANCE) -> bool:
    return agreement < before - max(tolerance, constants.DOUBT * (1 - before))


def _size_ratio(images: Sequence[Detections], others: Sequence[Detections]) -> float:
    """The median ratio of sides, over the objects that both have."""
    ratios = [np.ones(0)]
    for found, other in zip(images, others, strict=True):
        if len(found) and len(other):
            iou = overlaps(other, found)
            paired = iou.max(1) > _LOOSELY_THE_SAME
            ratios.append(box_areas(found.boxes[iou.argmax(1)[paired]]) / box_areas(other.boxes[paired]))
    pooled = np.concatenate(ratios)
    return float(np.median(pooled)) ** 0.5 if len(pooled) else 1


def needed_nms(detector: Detector, images: CalibrationSet) -> float | None:
    """A short training can leave two queries on one object."""
    found = [each.above(detector.threshold) for each in images.detect(detector)]
    left = sum(len(suppressed(each, constants.EXPORT_NMS)) for each in found)
    return constants.EXPORT_NMS if left < (1 - constants.MOST_DUPLICATES) * sum(map(len, found)) else None


class Judge:
    def __init__(self, survey: Survey, source: Detector) -> None:
        """`source` is as the user gave it. Drift is measured after AdaBN, before which it may find nothing."""
        self._survey, self._classes, self.has_external = survey, source.classes, survey.has_external
        thresholds = class_thresholds(survey.reference, len(self._classes))
        self._truths = [as_truth(found, thresholds) for found in survey.reference]
        self._objects = [found.above(thresholds) for found in survey.reference]
        self._wanted = self._counts(self._objects)
        # A detector that is unsure of everything must also have boxes to lose.
        self._confident = min(source.threshold, self._threshold(survey.plain))
        self._plain = [found.above(self._confident) for found in survey.plain]
        found = survey.calibration.detect(source)
        self.source = Verdict(self._agreement(found), source.threshold)
        self._source_f1, self._source_groups = self._f1(found, source.threshold), self._agreement_by_group(found)
        self._source_parts, self._old_domain = self._agreement_by_part(found), self._old_domain_score(source)

    def _counts(self, images: Sequence[Detections]) -> np.ndarray:
        return np.bincount(Detections.joined(images).labels, minlength=len(self._classes))

    def _counts_at(self, places: Sequence[int]) -> np.ndarray:
        """The reference's objects on these images, by class."""
        return self._counts([Detections.from_rows([]), *(self._objects[place] for place in places)])

    def _threshold(self, images: Sequence[Detections]) -> float:
        wanted = round(constants.BOXES_PER_OBJECT * self._wanted.sum())
        ranked = np.sort(Detections.joined(images).scores)[::-1]
        return round(float(np.clip(ranked[min(wanted, len(ranked) - 1)], FAINT, 0.99)), 2)

    def _agreement_by_class(self, images: Sequence[Detections], places: Sequence[int]) -> dict[str, float]:
        """On these images, for the classes that have objects there."""
        least, counts = min(constants.BOXES_TO_SCORE_A_CLASS, self._wanted.max()), self._counts_at(places)
        if not (names := [self._classes[label] for label in np.flatnonzero((self._wanted >= least) & (counts > 0))]):
            return {}
        scores = score([self._truths[i] for i in places], [images[i] for i in places], self._classes, names)
        return {name: value / 100 for name, value in scores.per_class_AP50.items()}

    def _agreement(self, images: Sequence[Detections], places: Sequence[int] | None = None) -> float:
        """NaN if those images have no objects."""
        by_class = self._agreement_by_class(images, range(len(images)) if places is None else places)
        return float(np.mean(list(by_class.values()))) if by_class else np.nan

    def _agreement_by_group(self, images: Sequence[Detections]) -> np.ndarray:
        groups = min(constants.GROUPS, len(images))
        return np.array([self._agreement(images, range(first, len(images), groups)) for first in range(groups)])

    def _agreement_by_part(self, images: Sequence[Detections]) -> dict[str, float]:
        """For each look, --target and class that has enough objects."""
        least, counts = constants.BOXES_TO_JUDGE_A_PART, dict(zip(self._classes, self._wanted, strict=True))
        parts = {name: own for name, own in self._survey.parts.items() if self._counts_at(own).sum() >= least}
        by_class = self._agreement_by_class(images, range(len(images)))
        return {name: self._agreement(images, own) for name, own in parts.items()} | {
            f"the class {name}": value for name, value in by_class.items() if counts[name] >= least
        }

    def _old_domain_score(self, detector: Detector) -> float:
        """AP50 against the source's true labels, from 0 to 1. NaN without any."""
        labels = self._survey.source_labels
        if not any(labels):
            return np.nan
        truths = [as_truth(own, np.zeros(len(self._classes))) for own in labels]
        return score(truths, self._survey.source.detect(detector), self._classes).AP50 / 100

    def _worse_on(self, detector: Detector, found: Sequence[Detections]) -> str:
        for name, agreement in self._agreement_by_part(found).items():
            if has_fallen(agreement, self._source_parts[name]):
                return name
        has_lost = has_fallen(self._old_domain_score(detector), self._old_domain, constants.SOURCE_TOLERANCE)
        return "the source images" * has_lost

    def _f1(self, images: Sequence[Detections], threshold: float) -> float:
        return precision_recall(self._truths, images, self._classes, threshold)[2] / 100

    def _drift(self, sizes: list[float], has: np.ndarray, had: np.ndarray, lead: float) -> str:
        if not self._wanted.any():
            return "the source detector found nothing to compare it with"
        # What only the reference has is yet to be learnt, and what it lacks may be unlearnt.
        fewest, most = np.minimum(had, self._wanted), np.maximum(had, self._wanted)
        if has.sum() < fewest.sum() / constants.MOST_COUNT_DRIFT:
            return "its boxes had vanished"
        lost = (fewest >= constants.BOXES_TO_MISS_A_CLASS) & (has < fewest / constants.BOXES_TO_MISS_A_CLASS)
        if lost.any():
            return f"its boxes of {', '.join(self._classes[label] for label in np.flatnonzero(lost))} had vanished"
        if has.sum() > most.sum() * constants.MOST_COUNT_DRIFT and lead < constants.LEAD_OVER_INFLATION:
            return "its boxes had multiplied"
        # True or external labels may correct the source detector's sizes, and the reference has those too.
        if all(max(size, 1 / size) > constants.MOST_SIZE_DRIFT for size in sizes):
            return f"its boxes had {'grown' if sizes[0] > 1 else 'shrunk'} to {sizes[0]:.0%} of the source detector's"
        return ""

    def examine(self, detector: Detector) -> Verdict:
        found = self._survey.calibration.detect(detector)
        threshold = self._threshold(found)
        # A student that unlearns its own boxes for another model's is unsure for a while, and may well be right.
        least = min(threshold, self._confident) if self.has_external else self._confident
        has, had = self._counts([each.above(least) for each in found]), self._counts(self._plain)
        sizes = [_size_ratio([each.above(threshold) for each in found], own) for own in (self._plain, self._objects)]
        agreement = self._agreement(found)
        drift = self._drift(sizes, has, had, agreement - self.source.agreement)
        if not drift and self._f1(found, threshold) < self._source_f1 - constants.F1_TOLERANCE:
            drift = "its confident boxes looked worse than the source detector's"
        lead, count = self._agreement_by_group(found) - self._source_groups, float(has.sum() / max(1, had.sum()))
        ahead, groups = int((lead > 0).sum()), int(np.isfinite(lead).sum())
        return Verdict(agreement, threshold, sizes[0], count, ahead, groups, drift, self._worse_on(detector, found))

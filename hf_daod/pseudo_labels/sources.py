"""`BoxSource`, which gives boxes for a batch of images, and the sources that pseudo-labels are put together from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from hf_daod.core.records import Detections
from hf_daod.core.structures import TargetBatch
from hf_daod.inference.predictor import best_classes
from hf_daod.inference.tta import SAME_OBJECT, merge, on_common_scale, overlaps, suppressed
from hf_daod.models.detector import Detector
from hf_daod.pseudo_labels.constants import ENSEMBLE_VOTES
from hf_daod.pseudo_labels.ensemble import Ensemble

BoxSource = Callable[[TargetBatch], list[Detections]]  # relative to each image's weak view


def from_teacher(teacher: Detector, batch: TargetBatch) -> list[Detections]:
    return best_classes(teacher.predict(batch.stem or batch.weak))


def from_another_model(threshold: float, batch: TargetBatch) -> list[Detections]:
    """The boxes of --pseudo_labels or --labeller, which come with the images."""
    return [each.above(threshold) for each in batch.external]


def as_voter(teacher: BoxSource, threshold: float, limits: np.ndarray, batch: TargetBatch) -> list[Detections]:
    """On the common scale, and with a limit on each class's scores, so that it can't pass a box by itself."""
    found = (on_common_scale(each, threshold) for each in teacher(batch))
    return [replace(each, scores=np.minimum(each.scores, limits[each.labels])) for each in found]


def by_vote(voters: list[BoxSource], votes: list[int], batch: TargetBatch) -> list[Detections]:
    return [merge(opinions, np.array(votes)) for opinions in zip(*(voter(batch) for voter in voters), strict=True)]


def with_external(found: Detections, external: Detections) -> Detections:
    """Add another model's detections. Where both have an object, whatever its class, the other model's stands."""
    return Detections.joined([external, found.only(overlaps(found, external).max(1, initial=0) <= SAME_OBJECT)])


@dataclass
class PseudoLabels:
    """The source that a student learns from: the confident boxes of another."""

    candidates: BoxSource
    thresholds: np.ndarray  # (classes,)
    nms: float | None = None  # IoU, across classes
    overriding: BoxSource | None = None  # its boxes are taken as they are

    def __call__(self, batch: TargetBatch) -> list[Detections]:
        found = [each.above(self.thresholds) for each in self.candidates(batch)]
        if self.nms is not None:
            found = [suppressed(each, self.nms, by_class=False) for each in found]
        if self.overriding is not None and any(certain := self.overriding(batch)):
            found = list(map(with_external, found, certain))
        return found

    def with_ensemble(self, ensemble: Ensemble) -> "PseudoLabels":
        if ensemble.labeller_knows:  # it votes in the ensemble, and a teacher far behind would only water it down
            return replace(self, candidates=ensemble, overriding=None)
        if ensemble.is_enlarged or ensemble.trust:  # the teacher sees less at its size, or no labels have weighed it
            return replace(self, candidates=ensemble)
        limits = self.thresholds * ensemble.teacher_limit if ensemble.teacher_limit else np.ones_like(self.thresholds)
        teacher = partial(as_voter, self.candidates, ensemble.threshold, limits)
        return replace(self, candidates=partial(by_vote, [teacher, ensemble], [1, ENSEMBLE_VOTES]))

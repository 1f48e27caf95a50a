"""Scores on --val during training. They go to the log, and decide nothing."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from hf_daod import distributed
from hf_daod.batches.collation import target_batch
from hf_daod.batches.views import Sample, View, make_sample
from hf_daod.core.errors import require
from hf_daod.core.records import Annotations, Dataset
from hf_daod.data.images.decoding import image_size
from hf_daod.data.tiles import with_tiles
from hf_daod.evaluation.scoring import limit_for, precision_recall, score
from hf_daod.inference.validation import truths_and_detections
from hf_daod.method import Method
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.pseudo_labels.sources import BoxSource
from hf_daod.training.trainer import Check

_IMAGES_TO_LABEL = 64  # of --val, since the ensemble takes several passes over each


@dataclass(frozen=True, kw_only=True)
class ValidationOptions:
    evaluate_every: int | None = None
    """Steps between scores on --val. By default ten times a stage; 0 scores only at its end."""
    evaluate_student: bool = True
    """Score the student beside its teacher, which takes as long again."""

    def __post_init__(self) -> None:
        require(self.evaluate_every is None or self.evaluate_every >= 0, "evaluate_every", "0 or more")


@dataclass
class Validation(Check):
    options: ValidationOptions
    method: Method
    preprocessing: Preprocessing
    dataset: Dataset
    score_classes: Sequence[str] | None
    steps: int  # of the stage
    has_external: bool  # labels. They exist for the target's images alone, so what is taught can't be scored.

    @cached_property
    def _examples(self) -> list[tuple[Sample, Annotations | None, tuple[int, int]]]:
        """This process's share of some images, each without its labels, then with them and its width and height."""
        dataset = with_tiles(self.dataset, self.preprocessing.tile)
        stride = max(1, (dataset.size or 0) // _IMAGES_TO_LABEL)
        records = list(itertools.islice(dataset, 0, stride * _IMAGES_TO_LABEL, stride))
        return [
            (
                make_sample(replace(own, annotations=None), View(mirror=False), self.preprocessing, 0),
                own.annotations,
                image_size(own),
            )
            for own in records[distributed.rank() :: distributed.world_size()]
        ]

    @torch.no_grad()
    def _label_quality(self, pseudo_labels: BoxSource) -> dict[str, float]:
        """Of the boxes that the student would be taught on these images now."""
        pairs, student = [], self.method.student
        for sample, truth, size in self._examples:
            (found,) = pseudo_labels(target_batch([sample], self.preprocessing, sample.size, student.device, None))
            pairs.append((truth, replace(found, boxes=found.boxes * (size * 2))))
        truths, labels = zip(*itertools.chain(*distributed.gather(pairs)), strict=True)
        quality = precision_recall(truths, labels, student.classes, 0)
        return {f"val/pseudo_label_{k}": v for k, v in zip(("precision", "recall", "F1"), quality, strict=True)}

    def look(self, done: int, is_last: bool, cancelled: Callable[[], bool]) -> dict[str, float]:
        method, values = self.method, {}
        every = math.ceil(self.steps / 10) if self.options.evaluate_every is None else self.options.evaluate_every
        # Before the first step, only AdaBN can have changed the detector that was scored already.
        if not (is_last or (every and done % every == 0 and (done or method.survey_options))):
            return {}
        limit = limit_for(bool(self.preprocessing.tile))
        detectors = {"student": method.student}
        if method.exported is not method.student:
            detectors = (detectors if self.options.evaluate_student else {}) | {"teacher": method.exported}
        for role, detector in detectors.items():
            truths, found = truths_and_detections(detector.eval(), self.preprocessing, self.dataset, cancelled)
            if not truths:
                return {}
            values[f"val/{role}_AP50"] = score(truths, found, detector.classes, self.score_classes, limit).AP50
        if method.pseudo_labels is not None and not self.has_external:
            values |= self._label_quality(method.pseudo_labels)
        return values

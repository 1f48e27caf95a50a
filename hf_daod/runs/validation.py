"""Scores on --val during training. They go to the log, and decide nothing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hf_daod.core.errors import require
from hf_daod.core.records import Dataset
from hf_daod.evaluation.scoring import precision_recall, score
from hf_daod.inference.validation import truths_and_detections
from hf_daod.method import Method
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.training.trainer import Check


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

    def look(self, done: int, is_last: bool, cancelled: Callable[[], bool]) -> dict[str, float]:
        method, values = self.method, {}
        every = math.ceil(self.steps / 10) if self.options.evaluate_every is None else self.options.evaluate_every
        # Before the first step, only AdaBN can have changed the detector that was scored already.
        if not (is_last or (every and done % every == 0 and (done or method.survey_options))):
            return {}
        detectors = {"student": method.student}
        if method.exported is not method.student:
            detectors = (detectors if self.options.evaluate_student else {}) | {"teacher": method.exported}
        for role, detector in detectors.items():
            truths, found = truths_and_detections(detector.eval(), self.preprocessing, self.dataset, cancelled)
            if not truths:
                return {}
            values[f"val/{role}_AP50"] = score(truths, found, detector.classes, self.score_classes).AP50
        if method.survey_options is not None:
            quality = precision_recall(truths, found, detector.classes, method.survey_options.fixed_threshold)
            values |= {f"val/pseudo_label_{k}": v for k, v in zip(("precision", "recall", "F1"), quality, strict=True)}
        return values

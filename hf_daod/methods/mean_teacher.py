"""Mean teacher: an average of the student labels the weak view, and the student learns on the strong one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_daod.batches.views import View
from hf_daod.core.errors import require
from hf_daod.core.records import Detections
from hf_daod.core.structures import Batch, Predictions, TargetBatch, Targets
from hf_daod.method import Method, Step
from hf_daod.models.detector import Detector
from hf_daod.models.losses.detection import DetectionLoss, detection_loss
from hf_daod.models.weights import average_weights, copy_weights
from hf_daod.pseudo_labels.sources import PseudoLabels, from_another_model, from_teacher
from hf_daod.pseudo_labels.teaching import Teaching
from hf_daod.recipe.config import Recipe, Stage
from hf_daod.runs.plan import Scale
from hf_daod.selection.survey import Survey, SurveyOptions


@dataclass(frozen=True, kw_only=True)
class TeacherConfig(SurveyOptions):
    """The teacher and its pseudo-labels."""

    switches = ("calibrate", "tta", "second_opinion", "anchor", "threshold", "nms", "mosaic")

    alpha: float | None = None
    """The share of the teacher that each update keeps. By default it averages over a sixth of the run."""
    anchor: float = 0
    """The share of the starting detector in the teacher's average. It keeps rare classes from fading."""
    nms: float | None = None
    """The IoU above which the fainter of two pseudo-labels goes, whatever their classes; null keeps both."""
    class_only: bool = False
    """Learn only classes from pseudo-labels, not boxes."""
    mosaic: float = 0
    """The first share of the stage, in which the student learns on mosaics in place of the strong view."""
    mosaic_steps: int | None = None
    """The same in steps, in place of the share."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.alpha is None or 0 <= self.alpha <= 1, "teacher.alpha", "from 0 to 1")
        require(0 <= self.anchor < 1, "teacher.anchor", "from 0 to below 1")
        require(0 <= self.mosaic <= 1, "teacher.mosaic", "from 0 to 1")
        require((self.mosaic_steps or 0) >= 0, "teacher.mosaic_steps", "0 or more")
        require(self.nms is None or 0 <= self.nms <= 1, "teacher.nms", "from 0 to 1")

    def resolved(self, scale: Scale) -> "TeacherConfig":
        alpha = max(0.5, 1 - 6 / scale.steps) if self.alpha is None else self.alpha
        if self.mosaic_steps in (None, steps := round(self.mosaic * scale.steps)):
            return replace(self, alpha=alpha, mosaic_steps=steps)
        return replace(self, alpha=alpha, mosaic=min(1, (self.mosaic_steps or 0) / scale.steps))


@dataclass(frozen=True)
class RetrainingConfig:
    """Selective retraining: all of the student but its decoder layers returns to the start."""

    switches = ("enabled",)

    enabled: bool = False
    """Retrain at the end of each period."""
    period: float = 0.5
    """The period, as a share of the stage."""
    every: int | None = None
    """The period in steps, in place of the share."""

    def __post_init__(self) -> None:
        require(self.period > 0, "retraining.period", "positive")
        require(self.every is None or self.every > 0, "retraining.every", "positive")

    def resolved(self, scale: Scale) -> "RetrainingConfig":
        return replace(self, every=self.every or max(1, round(self.period * scale.steps)))


class MeanTeacher(Method, avoids_data_writes=True):
    def __init__(
        self, student: Detector, teacher: TeacherConfig, retraining: RetrainingConfig = RetrainingConfig()
    ) -> None:
        super().__init__(student)
        assert teacher.alpha is not None, "resolve the config first"
        self.views = {"target": View(strong=True)}
        self.teaching, self.alpha, self.retraining = teacher, teacher.alpha, retraining
        self.survey_options = teacher
        self.teacher = student.frozen_copy()
        self.pseudo_labels: PseudoLabels = PseudoLabels(
            partial(from_teacher, self.teacher),
            np.full(len(student.classes), teacher.fixed_threshold, np.float32),
            teacher.nms,
            partial(from_another_model, teacher.fixed_threshold),
        )
        self.start = student.frozen_copy() if retraining.enabled or teacher.anchor else None
        self.trained = student.names_in()

    @property
    def exported(self) -> Detector:
        return self.teacher

    def begin(self, survey: Survey) -> None:
        for detector in self.children():
            if isinstance(detector, Detector):
                detector.load_state_dict(survey.statistics, strict=False)
        if not survey.bears_mosaics:
            self.teaching = replace(self.teaching, mosaic_steps=0)
            self.views = {stream: replace(view, mosaic=False) for stream, view in self.views.items()}
        if self.teaching.threshold is None:
            self.pseudo_labels.thresholds = survey.thresholds
        if self.teaching.lets_vote(survey.ensemble):
            self.pseudo_labels = self.pseudo_labels.with_ensemble(survey.ensemble)

    def label(self, batch: TargetBatch, step: Step) -> tuple[Teaching, Targets]:
        """Also gives the targets on the device, counted as `teacher_boxes`."""
        found = self.pseudo_labels(batch)
        teaching = Teaching.of(batch, found, on_mosaics=step.index < (self.teaching.mosaic_steps or 0))
        targets, labels = teaching.targets(), torch.from_numpy(Detections.joined(found).labels)
        step.count("teacher_boxes", targets.total)
        step.count("teacher_classes", labels.bincount(minlength=len(self.student.classes)).double())
        return teaching, targets.to(self.student.device)

    def lessons(self, batch: Batch, step: Step) -> Sequence[Any]:
        assert batch.target is not None
        teaching, targets = self.label(batch.target, step)
        return [(teaching.strong, targets)]

    def forward(self, lesson: Any, step: Step) -> dict[str, Tensor]:
        images, labels = lesson
        return self.taught(self.student.predict(images), labels, step).named("target")

    def taught(self, predictions: Predictions, labels: Targets, step: Step) -> DetectionLoss:
        """The loss on what `label` gave."""
        return detection_loss(predictions, labels, step["teacher_boxes"], self.teaching.class_only, images=step.images)

    def log_labels(self, step: Step) -> None:
        step.logs["pseudo_labels/per_image"] = step.vector("teacher_classes").sum().item() / step.images
        per_image = (step.vector("teacher_classes") / step.images).tolist()
        step.log_by_class("pseudo_labels_by_class", self.student.classes, per_image)

    def update_teacher(self) -> None:
        anchor = self.teaching.anchor
        others = {self.start: anchor} if self.start is not None and anchor else {}
        average_weights(self.teacher, {self.student: 1 - anchor} | others, self.trained, self.alpha)

    def after_step(self, step: Step) -> None:
        self.log_labels(step)
        self.update_teacher()
        if self.start is not None and self.retraining.enabled and step.ends_period(self.retraining.every):
            copy_weights(self.student, self.start, self.student.names_in("backbone", "projections", "encoder", "other"))
            step.logs["retrained"] = 1


@dataclass(frozen=True, kw_only=True)
class MeanTeacherRecipe(Recipe):
    """Adapt a detector to unlabelled images with a mean teacher."""

    name = "mean_teacher"
    title = "a mean teacher"
    citation = "Tarvainen and Valpola. Mean teachers are better role models. NeurIPS 2017."
    teacher: TeacherConfig = TeacherConfig()
    retraining: RetrainingConfig = RetrainingConfig()

    def plan(self) -> list[Stage]:
        return [
            Stage(self.name, ("target",), self.schedule, lambda d, _: MeanTeacher(d, self.teacher, self.retraining))
        ]

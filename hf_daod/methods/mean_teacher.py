"""Mean teacher: an average of the student labels the weak view, and the student learns on the strong one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_daod.batches.mosaic import Mosaic, as_mosaics
from hf_daod.batches.views import View
from hf_daod.core.errors import require
from hf_daod.core.records import Detections
from hf_daod.core.structures import Batch, Images, Predictions, TargetBatch, Targets
from hf_daod.inference.predictor import best_classes
from hf_daod.inference.tta import merge, suppressed
from hf_daod.label_free.constants import ENSEMBLE_VOTES
from hf_daod.label_free.ensemble import Ensemble
from hf_daod.label_free.pseudo_labels import with_external
from hf_daod.label_free.survey import Survey, SurveyOptions
from hf_daod.method import Method, Step
from hf_daod.models.detector import Detector, Stem
from hf_daod.models.losses.detection import DetectionLoss, detection_loss
from hf_daod.models.weights import average_weights, copy_weights
from hf_daod.recipe.config import Recipe, Scale, Stage
from hf_daod.training.optimization import OptimizerConfig, Schedule


@dataclass(frozen=True, kw_only=True)
class TeacherConfig(SurveyOptions):
    """The teacher and its pseudo-labels."""

    alpha: float | None = None
    """The share of the teacher that each update keeps. By default it averages over a sixth of the run."""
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
        require(0 <= self.mosaic <= 1, "teacher.mosaic", "from 0 to 1")
        require(self.nms is None or 0 <= self.nms <= 1, "teacher.nms", "from 0 to 1")

    def resolved(self, scale: Scale) -> "TeacherConfig":
        alpha = max(0.5, 1 - 6 / scale.steps) if self.alpha is None else self.alpha
        steps = round(self.mosaic * scale.steps) if self.mosaic_steps is None else self.mosaic_steps
        return replace(self, alpha=alpha, mosaic_steps=steps)


# What the recipes teach with. presets/paper.yaml takes back every way in which their defaults differ from the papers.
DEFAULT_TEACHER = TeacherConfig(
    calibrate=True, tta=True, second_opinion="facebook/dinov2-small", threshold=None, nms=0.7, mosaic=0.9
)
# Labels that are mostly not its own let the student learn faster: twice the papers' rate, five times in the backbone.
DEFAULT_SCHEDULE, DEFAULT_OPTIMIZER = Schedule(rate_factor=2), OptimizerConfig(slow_factor=0.25)


@dataclass(frozen=True)
class RetrainingConfig:
    """Selective retraining: all of the student but its decoder layers returns to the start."""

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


@dataclass(frozen=True)
class Teaching:
    """What the student sees of a target batch, and the pseudo-labels to go with it."""

    batch: TargetBatch
    found: list[Detections]  # relative to the weak view
    mosaics: list[Mosaic]  # one an image, or none

    @property
    def strong(self) -> Images:
        """Mosaics keep their colours. With those changed too, a rare class of small objects was learnt less well."""
        return as_mosaics(self.batch.weak, self.mosaics) if self.mosaics else self.batch.strong

    @property
    def masked(self) -> Images | None:
        masked = self.batch.masked
        return as_mosaics(masked, self.mosaics) if masked and self.mosaics else masked

    def targets(self, found: list[Detections] | None = None) -> Targets:
        """The pseudo-labels, or other boxes on the weak view, where the student sees them. On the host."""
        found = self.found if found is None else found
        return Targets.of(list(map(Mosaic.objects, self.mosaics, found)) if self.mosaics else found)


class MeanTeacher(Method):
    def __init__(
        self, student: Detector, teacher: TeacherConfig, retraining: RetrainingConfig = RetrainingConfig()
    ) -> None:
        super().__init__(student)
        assert teacher.alpha is not None, "resolve the config first"
        self.views = {"target": View(strong=True)}
        self.teaching, self.alpha, self.retraining = teacher, teacher.alpha, retraining
        self.survey_options = teacher
        self.ensemble: Ensemble | None = None
        self.class_thresholds = np.full(len(student.classes), teacher.fixed_threshold, np.float32)
        self.teacher = student.frozen_copy()
        self.start = student.frozen_copy() if retraining.enabled else None
        self.trained = student.names_in()

    @property
    def exported(self) -> Detector:
        return self.teacher

    def begin(self, survey: Survey) -> None:
        for detector in self.children():
            if isinstance(detector, Detector):
                detector.load_state_dict(survey.statistics, strict=False)
        if self.teaching.threshold is None:
            self.class_thresholds = survey.thresholds
        if self.teaching.tta or survey.ensemble.heads:
            self.ensemble = survey.ensemble

    def _fixed_opinions(self, ensemble: Ensemble, batch: TargetBatch) -> list[Detections]:
        """The ensemble knows each image the right way round."""

        def turned(images: Sequence[Detections]) -> list[Detections]:
            return [own.mirrored() if mirrored else own for own, mirrored in zip(images, batch.mirrored, strict=True)]

        pixels = [own.flip(2) if mirrored else own for own, mirrored in zip(batch.pixels, batch.mirrored, strict=True)]
        return turned(ensemble.detect(pixels, turned(batch.external)))

    @property
    def _has_labeller(self) -> bool:
        return self.ensemble is not None and bool(self.ensemble.labeller_knows)

    def _opinions(self, batch: TargetBatch, stem: Stem | None) -> list[Detections]:
        fixed = [] if self.ensemble is None else self._fixed_opinions(self.ensemble, batch)
        if self._has_labeller:  # a teacher that starts far behind would only water it down
            return fixed
        own = best_classes(self.teacher.predict(stem or batch.weak))
        return [merge(pair, np.array([1, ENSEMBLE_VOTES])) for pair in zip(own, fixed, strict=True)] if fixed else own

    def label(self, batch: TargetBatch, step: Step, stem: Stem | None = None) -> tuple[Teaching, Targets]:
        """Also gives the targets on the device, counted as `teacher_boxes`. `stem` is the weak view's, if at hand."""
        config, found = self.teaching, [each.above(self.class_thresholds) for each in self._opinions(batch, stem)]
        if config.nms is not None:
            found = [suppressed(each, config.nms, by_class=False) for each in found]
        if any(batch.external) and not self._has_labeller:
            found = list(map(with_external, found, (each.above(config.fixed_threshold) for each in batch.external)))
        mosaics = map(Mosaic.draw, batch.weak.sizes, found, map(np.random.default_rng, batch.seeds))
        teaching = Teaching(batch, found, list(mosaics) if step.index < (config.mosaic_steps or 0) else [])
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
        average_weights(self.teacher, self.student, self.trained, self.alpha)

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
    schedule: Schedule = DEFAULT_SCHEDULE
    optimizer: OptimizerConfig = DEFAULT_OPTIMIZER
    teacher: TeacherConfig = DEFAULT_TEACHER
    retraining: RetrainingConfig = RetrainingConfig()

    def plan(self) -> list[Stage]:
        return [
            Stage(self.name, ("target",), self.schedule, lambda d, _: MeanTeacher(d, self.teacher, self.retraining))
        ]

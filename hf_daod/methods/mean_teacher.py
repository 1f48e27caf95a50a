"""Mean teacher: an average of the student labels the weak view, and the student learns on the strong one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor

from hf_daod import distributed
from hf_daod.batches.views import View
from hf_daod.core.errors import require
from hf_daod.core.structures import Batch, Images, TargetBatch, Targets
from hf_daod.inference.tta import FAINT, MIRROR, TILES, Found, best_classes, look_at, merge, with_hints
from hf_daod.label_free.adabn import survey
from hf_daod.label_free.calibration_set import Probe
from hf_daod.label_free.pseudo_labels import as_found, as_targets, confident, counts_by_class
from hf_daod.method import Method, Step
from hf_daod.models.detector import Detector, Stem
from hf_daod.models.losses import detection_loss
from hf_daod.models.weights import average_weights, copy_weights
from hf_daod.recipe.config import Recipe, Scale, Stage


@dataclass(frozen=True)
class TeacherConfig:
    """The teacher and its pseudo-labels."""

    alpha: float | None = None
    """The share of the teacher that each update keeps. By default it averages over a sixth of the run."""
    calibrate: bool = False
    """First measure the backbone's norms on target images, if the detector is steadier with them."""
    looks: Literal["auto", "whole", "mirror", "tiles"] = "whole"
    """Label from the whole image alone, or merged with its mirror image or four tiles. auto picks one of those."""
    threshold: float = 0.3
    """The probability above which a detection becomes a pseudo-label."""
    nms: float | None = None
    """The IoU above which the fainter of two pseudo-labels goes, whatever their classes; null keeps both."""
    class_only: bool = False
    """Learn only classes from pseudo-labels, not boxes."""

    def __post_init__(self) -> None:
        require(self.alpha is None or 0 <= self.alpha <= 1, "teacher.alpha", "from 0 to 1")
        require(0 <= self.threshold < 1, "teacher.threshold", "from 0 to below 1")
        require(self.nms is None or 0 <= self.nms <= 1, "teacher.nms", "from 0 to 1")

    def resolved(self, scale: Scale) -> "TeacherConfig":
        return replace(self, alpha=max(0.5, 1 - 6 / scale.steps) if self.alpha is None else self.alpha)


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


class MeanTeacher(Method):
    def __init__(
        self, student: Detector, teacher: TeacherConfig, retraining: RetrainingConfig = RetrainingConfig()
    ) -> None:
        super().__init__(student)
        assert teacher.alpha is not None, "resolve the config first"
        self.views = {"target": View(strong=True)}
        self.teaching, self.alpha, self.retraining = teacher, teacher.alpha, retraining
        self.pseudo_label_threshold = teacher.threshold
        self.teacher = student.frozen_copy()
        self.start = student.frozen_copy() if retraining.enabled or teacher.looks in ("auto", "tiles") else None
        self.looks: str = teacher.looks
        self.trained = student.names_in()

    @property
    def exported(self) -> Detector:
        return self.teacher

    def begin(self, probe: Probe) -> dict[str, str]:
        wanted = self.teaching
        outcome = distributed.on_main(lambda: survey(self.teacher, probe, wanted.calibrate, wanted.looks))
        for detector in self.children():
            if isinstance(detector, Detector):
                detector.load_state_dict(outcome.statistics, strict=False)
        self.looks = outcome.looks
        return {"norms": outcome.norms, "looks": outcome.looks}

    def progress(self) -> dict[str, Any]:
        return {"looks": self.looks}

    def resume(self, progress: dict[str, Any], kept: list[list[Batch]]) -> None:
        self.looks = progress["looks"]

    def _find(self, weak: Images, stem: Stem | None) -> list[Found]:
        whole = best_classes(self.teacher.predict(stem or weak))
        if self.looks == "whole":
            return whole
        faint = min(FAINT, self.teaching.threshold)
        if self.looks == "tiles":
            # Tiles are left to the starting detector. A teacher that had learnt their boxes on whole images would
            # overshoot on tiles, and the boxes would shrink step after step.
            assert self.start is not None
            others = look_at(self.start, weak, TILES, faint)
        else:
            others = look_at(self.teacher, weak, [MIRROR], faint)
        return [merge([first.only(first.scores > faint), *rest]) for first, *rest in zip(whole, *others, strict=True)]

    def label(
        self, batch: TargetBatch, step: Step, stem: Stem | None = None, thresholds: Tensor | None = None
    ) -> Targets:
        """The teacher's pseudo-labels, counted as `teacher_boxes`. `stem` is the weak view's, if it is at hand."""
        limits = self.teaching.threshold if thresholds is None else thresholds.cpu()
        images = [confident(found, limits, self.teaching.nms) for found in self._find(batch.weak, stem)]
        if batch.hints is not None:
            images = [with_hints(found, hints) for found, hints in zip(images, as_found(batch.hints), strict=True)]
        labels = as_targets(images)
        step.count("teacher_boxes", labels.total)
        step.count("teacher_classes", counts_by_class(labels, len(self.student.classes)))
        return labels.to(self.student.device)

    def lessons(self, batch: Batch, step: Step) -> Sequence[Any]:
        assert batch.target is not None
        return [(batch.target.strong, self.label(batch.target, step))]

    def forward(self, lesson: Any, step: Step) -> dict[str, Tensor]:
        images, labels = lesson
        loss = detection_loss(self.student.predict(images), labels, step["teacher_boxes"], self.teaching.class_only)
        return loss.named("target")

    def log_labels(self, step: Step) -> None:
        step.logs["pseudo_labels/per_image"] = step["teacher_boxes"] / step.images
        for name, count in zip(self.student.classes, step.vector("teacher_classes").tolist(), strict=True):
            step.logs[f"pseudo_labels_by_class/{name}"] = count / step.images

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
    teacher: TeacherConfig = TeacherConfig()
    retraining: RetrainingConfig = RetrainingConfig()

    def plan(self) -> list[Stage]:
        return [
            Stage(self.name, ("target",), self.schedule, lambda d, _: MeanTeacher(d, self.teacher, self.retraining))
        ]

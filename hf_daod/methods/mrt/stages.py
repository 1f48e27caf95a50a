"""Masked Retraining Teacher-student (Zhao et al., ICCV 2023): its second and third stages."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hf_daod.batches.views import View
from hf_daod.core.errors import require
from hf_daod.core.structures import Batch, Images, SourceBatch, TargetBatch, Targets
from hf_daod.method import Method, Step
from hf_daod.methods.mean_teacher import MeanTeacher, RetrainingConfig, TeacherConfig
from hf_daod.methods.mrt.discriminators import SOURCE, TARGET, DiscriminatorConfig, Discriminators
from hf_daod.methods.mrt.mae_decoder import MaeDecoder, draw_visible
from hf_daod.methods.mrt.thresholds import DynamicThresholds, ThresholdConfig, matched_confidence
from hf_daod.methods.source_only import source_loss
from hf_daod.models.detector import Detector
from hf_daod.models.families.deformable_detr import DeformableDetr, Features
from hf_daod.runs.plan import Scale
from hf_daod.selection.survey import Survey

_LAST_STRIDE = 32


@dataclass(frozen=True)
class MaeConfig:
    """The masked autoencoder on target images."""

    switches = ("enabled", "stage", "mask_ratio")

    enabled: bool = True
    """Use it in teaching."""
    stage: bool = True
    """Give it a stage of its own before teaching, unless --stages names the stages."""
    mask_ratio: float = 0.8
    """The share of tokens that are masked."""
    until: float = 0.125
    """The share of teaching after which it is dropped; 1 keeps it to the end."""
    steps: int | None = None
    """The steps of teaching after which it is dropped, in place of the share."""
    grid: tuple[int, int] | None = None
    """Rows and columns of its queries. By default those of the backbone's last map on the usual image."""

    def __post_init__(self) -> None:
        require(0 <= self.mask_ratio <= 1, "mae.mask_ratio", "from 0 to 1")
        require(0 <= self.until <= 1, "mae.until", "from 0 to 1")
        require(self.grid is None or min(self.grid) > 0, "mae.grid", "positive")

    def resolved(self, scale: Scale) -> "MaeConfig":
        rows, columns = (-(-side // _LAST_STRIDE) for side in scale.image)
        steps = round(self.until * scale.steps) if self.steps is None else self.steps
        return replace(self, steps=steps, grid=self.grid or (rows, columns))


@dataclass(frozen=True)
class TargetLesson:
    batch: TargetBatch
    labels: Targets


def _count(batch: Batch, step: Step) -> tuple[list[SourceBatch], TargetBatch]:
    assert batch.target is not None
    step.count("target_area", sum(height * width for height, width in batch.target.strong.sizes))
    if batch.source is None:
        return [], batch.target
    step.count("source_boxes", batch.source.targets.total)
    step.count("source_area", sum(height * width for height, width in batch.source.images.sizes))
    return [batch.source], batch.target


def _shares(images: Images, whole_area: float) -> Tensor:
    """Weights that turn each image's mean over its cells into one mean over the whole batch's."""
    shares = torch.tensor([height * width / whole_area for height, width in images.sizes])
    return shares.to(images.pixels.device, non_blocking=True)


class MaeBranch(MaeDecoder):
    def __init__(self, detector: Detector, config: MaeConfig) -> None:
        assert config.grid is not None, "resolve the config first"
        assert isinstance(detector, DeformableDetr), "no other family's encoder can leave tokens out"
        super().__init__(detector, config.grid)
        self.config = config

    def loss(self, student: Detector, features: Features | None, batch: TargetBatch, step: Step) -> Tensor:
        """`features` are the strong view's, if they are at hand."""
        assert isinstance(student, DeformableDetr)
        features = features or student.extract(batch.strong)
        visible = draw_visible(batch.seeds, features.tokens.shape[1], self.config.mask_ratio)
        errors = self(student, features, student.encode(features, visible), visible)
        return (errors * _shares(batch.strong, step["target_area"])).sum()


class CrossDomainMae(Method, avoids_data_writes=True):
    """Detection on source images, and reconstruction on target images."""

    def __init__(self, student: Detector, mae: MaeConfig) -> None:
        super().__init__(student)
        self.views = {"source": View(strong=True), "target": View(strong=True)}
        self.mae = MaeBranch(student, mae)

    def lessons(self, batch: Batch, step: Step) -> list[SourceBatch | TargetBatch]:
        source, target = _count(batch, step)
        return [*source, target]

    def forward(self, lesson: SourceBatch | TargetBatch, step: Step) -> dict[str, Tensor]:
        if isinstance(lesson, TargetBatch):
            return {"mae": self.mae.loss(self.student, None, lesson, step)}
        return source_loss(self.student.predict(lesson.images), lesson, step).named("source")


class Mrt(MeanTeacher, avoids_data_writes=True):
    """Teaching: a mean teacher with source images, discriminators, the MAE branch and selective retraining."""

    def __init__(
        self,
        student: Detector,
        teacher: TeacherConfig,
        retraining: RetrainingConfig,
        thresholds: ThresholdConfig,
        discriminators: DiscriminatorConfig,
        mae: MaeConfig,
        learns_source: bool = True,
    ) -> None:
        super().__init__(student, teacher, retraining)
        self.views = {"source": View(strong=True, mosaic=bool(teacher.mosaic_steps)), "target": View(strong=True)}
        self.thresholds = DynamicThresholds(len(student.classes), teacher.fixed_threshold, thresholds)
        self.discriminators = Discriminators(student, discriminators)
        self.mae, self.mae_steps = MaeBranch(student, mae) if mae.enabled else None, mae.steps or 0
        self.needs_source = learns_source or mae.enabled or thresholds.dynamic or any(vars(discriminators).values())

    def begin(self, survey: Survey) -> None:
        super().begin(survey)
        self.thresholds.values.copy_(torch.from_numpy(self.pseudo_labels.thresholds))
        if survey.has_source_head and not self.needs_source:
            del self.views["source"]

    def lessons(self, batch: Batch, step: Step) -> list[SourceBatch | TargetLesson]:
        source, target = _count(batch, step)
        self.pseudo_labels.thresholds = self.thresholds.values.cpu().numpy()
        teaching, labels = self.label(target, step)
        return [*source, TargetLesson(replace(target, strong=teaching.strong), labels)]

    def _learn_source(self, source: SourceBatch, step: Step) -> dict[str, Tensor]:
        output = self.student(source.images)
        loss = source_loss(output.predictions, source, step)
        step.count("confidence", matched_confidence(output.predictions, loss.matches))
        domain = self.discriminators(output, SOURCE, _shares(source.images, step["source_area"]), step.images)
        return loss.named("source") | {f"source_{name}": value for name, value in domain.items()}

    def _learn_target(self, lesson: TargetLesson, step: Step) -> dict[str, Tensor]:
        output = self.student(lesson.batch.strong)
        loss = self.taught(output.predictions, lesson.labels, step)
        domain = self.discriminators(output, TARGET, _shares(lesson.batch.strong, step["target_area"]), step.images)
        losses = loss.named("target") | {f"target_{name}": value for name, value in domain.items()}
        if self.mae is not None and step.index < self.mae_steps:
            losses["mae"] = self.mae.loss(self.student, output.features, lesson.batch, step)
        return losses

    def forward(self, lesson: SourceBatch | TargetLesson, step: Step) -> dict[str, Tensor]:
        return self._learn_source(lesson, step) if isinstance(lesson, SourceBatch) else self._learn_target(lesson, step)

    def after_step(self, step: Step) -> None:
        super().after_step(step)
        if "source" in self.views:
            self.thresholds.observe(step.vector("confidence"))
        updating = self.thresholds.config.dynamic and step.ends_period(self.thresholds.config.every)
        if updating:
            self.thresholds.update()
        if updating or step.index == 0:
            step.log_by_class("threshold", self.student.classes, self.thresholds.values.tolist())

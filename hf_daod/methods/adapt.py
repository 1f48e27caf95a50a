"""adapt, our own method: self-training on boxes that independent voters agree on.

The source detector, on the views that suit it, votes with heads on DINOv2's tokens. The student learns their boxes on
mosaics, and its running average is exported. Labelled source images, if any, teach a further head and the student.
"""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from hf_daod.batches.views import View
from hf_daod.core.structures import Batch, SourceBatch
from hf_daod.method import Step
from hf_daod.methods.mean_teacher import MeanTeacher, MeanTeacherRecipe, TeacherConfig
from hf_daod.methods.source_only import SourceViewConfig, source_loss
from hf_daod.models.detector import Detector
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.recipe.config import Recipe, Stage
from hf_daod.selection.survey import Survey
from hf_daod.training.optimization import OptimizerConfig, Schedule

TEACHER = TeacherConfig(
    calibrate=True, tta=True, second_opinion="facebook/dinov2-small", anchor=0.25, threshold=None, nms=0.7, mosaic=0.9
)
_EPOCHS, _EPOCHS_WITH_SOURCE = 30, 80


class Adapt(MeanTeacher, avoids_data_writes=True):
    def __init__(self, student: Detector, teacher: TeacherConfig, has_source: bool, learns_source: bool) -> None:
        super().__init__(student, teacher)
        self.keeps_source = has_source and learns_source
        if has_source:
            self.views = {"source": View(strong=True, mosaic=bool(teacher.mosaic_steps)), **self.views}

    def begin(self, survey: Survey) -> None:
        super().begin(survey)
        if survey.has_source_head and not self.keeps_source:
            del self.views["source"]

    def lessons(self, batch: Batch, step: Step) -> list[Any]:
        if batch.source is None:
            return [*super().lessons(batch, step)]
        step.count("source_boxes", batch.source.targets.total)
        return [batch.source, *super().lessons(batch, step)]

    def forward(self, lesson: Any, step: Step) -> dict[str, Tensor]:
        if isinstance(lesson, SourceBatch):
            return source_loss(self.student.predict(lesson.images), lesson, step).named("source")
        return super().forward(lesson, step)


@dataclass(frozen=True)
class AdaptSchedule(Schedule):
    """The length and rates of adaptation."""

    epochs: float | None = None  # type: ignore[assignment]
    """Its length without --steps or --epochs. By default 30 epochs, and 80 with --source."""


@dataclass(frozen=True, kw_only=True)
class AdaptRecipe(Recipe):
    """Adapt a detector to unlabelled images, by hf_daod's own method."""

    name = "adapt"
    title = "the adapt method of hf_daod"
    citation = MeanTeacherRecipe.citation
    own_options = ("select", "schedule", "optimizer", "teacher")

    # Labels that are mostly not its own let the student learn at twice the usual rate, and five times in the backbone.
    # DETR's usual rate is so low that its backbone, where a new domain differs most, would then hardly move.
    schedule: AdaptSchedule = AdaptSchedule(rate_factor=2)
    optimizer: OptimizerConfig = OptimizerConfig(slow_factor=0.25, least_slow_rate=4e-5)
    teacher: TeacherConfig = TEACHER
    source_loss: bool = True
    """Keep the source domain: train on --source too, and check the export there. With false, it may be lost."""
    labelled_source: bool = True
    """With false, --source is adapted to and checked like a further --target. A source without labels sets this."""
    # With --source and no --model, a new detector learns the source first.
    source_schedule: Schedule = Schedule(epochs=50, drop_at=0.8, dropout=0.1)
    source_view: SourceViewConfig = SourceViewConfig()

    @property
    def _learns_from_source(self) -> bool:
        return self.source is not None and (self.labelled_source or self.model is None)

    def source_joins_target(self, has_labels: bool) -> bool:
        return self.model is not None and not (has_labels and self.labelled_source)

    def with_source_in_target(self) -> "AdaptRecipe":
        return replace(self, labelled_source=False)

    def _method(self, detector: Detector, _: Preprocessing) -> Adapt:
        return Adapt(detector, self.teacher, self._learns_from_source, self.source_loss)

    def plan(self) -> list[Stage]:
        if not self._learns_from_source:
            return [Stage(self.name, ("target",), self.schedule, self._method, _EPOCHS)]
        adapting = Stage(self.name, ("source", "target"), self.schedule, self._method, _EPOCHS_WITH_SOURCE)
        return [adapting] if self.model is not None else [self.source_view.stage(self.source_schedule), adapting]

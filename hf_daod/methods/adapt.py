"""adapt, our own method: self-training on boxes that independent voters agree on.

The source detector, on the views that suit it, votes with heads on DINOv2's tokens. The student learns their boxes on
mosaics, and its running average is exported. Labelled source images, if any, teach a further head and the student.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from hf_daod.batches.views import View
from hf_daod.core.structures import Batch, SourceBatch
from hf_daod.method import Step
from hf_daod.methods.mean_teacher import MeanTeacher, MeanTeacherRecipe, TeacherConfig
from hf_daod.methods.source_only import SourceViewConfig
from hf_daod.models.detector import Detector
from hf_daod.models.losses.detection import detection_loss
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.recipe.config import Recipe, Stage
from hf_daod.selection.survey import Survey
from hf_daod.training.optimization import OptimizerConfig, Schedule

TEACHER = TeacherConfig(
    calibrate=True, tta=True, second_opinion="facebook/dinov2-small", anchor=0.25, threshold=None, nms=0.7, mosaic=0.9
)
_EPOCHS, _EPOCHS_WITH_SOURCE = 30, 80


@dataclass(frozen=True)
class _Labelled:
    name: str  # in the log
    batch: SourceBatch


class Adapt(MeanTeacher, avoids_data_writes=True):
    def __init__(self, student: Detector, teacher: TeacherConfig, labelled: Sequence[str], learns_source: bool) -> None:
        """`labelled` names its streams of labelled images."""
        super().__init__(student, teacher)
        self.keeps_source = "source" in labelled and learns_source
        self.views = dict.fromkeys(labelled, View(strong=True, mosaic=bool(teacher.mosaic_steps))) | self.views

    def begin(self, survey: Survey) -> None:
        super().begin(survey)
        if survey.has_source_head and not self.keeps_source:
            del self.views["source"]

    def lessons(self, batch: Batch, step: Step) -> list[Any]:
        given = {"source": batch.source, "labelled": batch.target_labels}
        lessons = [_Labelled(name, own) for name, own in given.items() if own is not None]
        for lesson in lessons:
            step.count(f"{lesson.name}_boxes", lesson.batch.targets.total)
        return [*lessons, *super().lessons(batch, step)]

    def forward(self, lesson: Any, step: Step) -> dict[str, Tensor]:
        if not isinstance(lesson, _Labelled):
            return super().forward(lesson, step)
        predictions, boxes = self.student.predict(lesson.batch.images), step[f"{lesson.name}_boxes"]
        return detection_loss(predictions, lesson.batch.targets, boxes, images=step.images).named(lesson.name)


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
    # At 4e-5 it gained more in infrared, but learnt the errors on rare classes too.
    schedule: AdaptSchedule = AdaptSchedule(rate_factor=2)
    optimizer: OptimizerConfig = OptimizerConfig(slow_factor=0.25, least_slow_rate=2.5e-5)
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

    @property
    def _labelled(self) -> tuple[str, ...]:
        has_labels = self.target_labels is not None and self.model is not None
        return ("source",) * self._learns_from_source + ("target_labels",) * has_labels

    def suited_to(self, family: type[Detector]) -> "AdaptRecipe":
        """With target labels the start may be blind, and those labels keep the rare classes."""
        if self.target_labels is None or self.teacher.anchor != TEACHER.anchor:
            return self
        return replace(self, teacher=replace(self.teacher, anchor=0))

    def _method(self, detector: Detector, _: Preprocessing) -> Adapt:
        return Adapt(detector, self.teacher, self._labelled, self.source_loss)

    def plan(self) -> list[Stage]:
        epochs = _EPOCHS_WITH_SOURCE if self._learns_from_source else _EPOCHS
        adapting = Stage(self.name, (*self._labelled, "target"), self.schedule, self._method, epochs)
        if self._learns_from_source and self.model is None:
            return [self.source_view.stage(self.source_schedule), adapting]
        return [adapting]

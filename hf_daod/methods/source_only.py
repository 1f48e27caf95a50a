"""Supervised training on labelled images."""

from dataclasses import dataclass

from torch import Tensor, nn

from hf_daod import distributed
from hf_daod.batches.views import View
from hf_daod.core.errors import require
from hf_daod.core.structures import Batch, Predictions, SourceBatch
from hf_daod.method import Method, Step
from hf_daod.models.detector import Detector
from hf_daod.models.losses.detection import DetectionLoss, detection_loss
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.recipe.config import Recipe, Stage
from hf_daod.training.optimization import Schedule


def source_loss(predictions: Predictions, batch: SourceBatch, step: Step) -> DetectionLoss:
    """`lessons` must have counted the `source_boxes`."""
    return detection_loss(predictions, batch.targets, step["source_boxes"], images=step.images)


class SourceOnly(Method, avoids_data_writes=True):
    def __init__(self, student: Detector, view: View) -> None:
        super().__init__(student)
        self.views = {"source": view}

    def lessons(self, batch: Batch, step: Step) -> list[SourceBatch]:
        assert batch.source is not None
        step.count("source_boxes", batch.source.targets.total)
        return [batch.source]

    def forward(self, lesson: SourceBatch, step: Step) -> dict[str, Tensor]:
        return source_loss(self.student.predict(lesson.images), lesson, step).named("source")

    def after_step(self, step: Step) -> None:
        if self.student.from_scratch and distributed.world_size() > 1:
            # Each process has moved live batch norm's statistics by its own images.
            statistics = [buffer for buffer in self.student.buffers() if buffer.is_floating_point()]
            mean = distributed.total(nn.utils.parameters_to_vector(statistics)) / distributed.world_size()
            for buffer, values in zip(statistics, mean.split([b.numel() for b in statistics]), strict=True):
                buffer.copy_(values)


@dataclass(frozen=True)
class SourceViewConfig:
    """The augmentation of source-only training."""

    crops: bool = True
    """Crop and rescale at random."""
    largest_side: int | None = None
    """The largest random short side; the others and the crops scale with it. By default they centre on --image_size."""
    strong: bool = False
    """Also jitter colours, grey and blur."""

    def __post_init__(self) -> None:
        require(self.largest_side is None or self.largest_side > 0, "source_view.largest_side", "positive")

    def stage(self, schedule: Schedule) -> Stage:
        def method(detector: Detector, preprocessing: Preprocessing) -> SourceOnly:
            side = (self.largest_side or preprocessing.short_side * 7 // 6) if self.crops else None
            return SourceOnly(detector, View(self.strong, side))

        return Stage("source_only", ("source",), schedule, method)


@dataclass(frozen=True, kw_only=True)
class SourceOnlyRecipe(Recipe):
    """Train a detector on labelled images."""

    name = "source_only"
    title = "supervised training"
    schedule: Schedule = Schedule(epochs=80, drop_at=0.75, dropout=0.1)
    source_view: SourceViewConfig = SourceViewConfig()

    def plan(self) -> list[Stage]:
        return [self.source_view.stage(self.schedule)]

"""Supervised training on labelled images."""

from torch import Tensor, nn

from hf_daod import distributed
from hf_daod.data.views import View
from hf_daod.losses.detection import detection_loss
from hf_daod.method import Method
from hf_daod.modeling.detector import Detector
from hf_daod.step import Step
from hf_daod.structures import Batch, SourceBatch


class SourceOnly(Method):
    def __init__(self, student: Detector, view: View) -> None:
        super().__init__(student)
        self.views = {"source": view}

    def lessons(self, batch: Batch, step: Step) -> list[SourceBatch]:
        assert batch.source is not None
        step.count("source_boxes", batch.source.targets.total)
        return [batch.source]

    def forward(self, lesson: SourceBatch, step: Step) -> dict[str, Tensor]:
        return detection_loss(self.student.predict(lesson.images), lesson.targets, step["source_boxes"]).named("source")

    def after_step(self, step: Step) -> None:
        if self.student.from_scratch and distributed.world_size() > 1:
            # Each process has moved live batch norm's statistics by its own images.
            statistics = list(self.student.buffers())
            mean = distributed.total(nn.utils.parameters_to_vector(statistics)) / distributed.world_size()
            for buffer, values in zip(statistics, mean.split([b.numel() for b in statistics]), strict=True):
                buffer.copy_(values)

"""The seam between the trainer and a method."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from hf_daod.data.views import View
from hf_daod.modeling.detector import Detector
from hf_daod.step import Step
from hf_daod.structures import Batch
from hf_daod.teaching.probe import Probe


class Method(nn.Module):
    """Owns a student, its frozen copies and any extra heads. Its parameters and buffers go into checkpoints.

    In a step the trainer calls `lessons` on each part of the batch, then `forward` and a backward pass on each
    lesson, then the optimiser, then `after_step`.
    """

    views: dict[str, View]  # the streams that it reads, "source" and "target", and how

    def __init__(self, student: Detector) -> None:
        super().__init__()
        self.student = student

    def begin(self, probe: Probe) -> dict[str, str]:
        """Before the first step of a stage with target images: suit the method to them, and say what was chosen."""
        return {}

    def lessons(self, batch: Batch, step: Step) -> Sequence[Any]:
        """Without gradients: label the batch and count what the losses divide by.

        Each lesson gets a backward pass of its own, so only one lesson's activations are in memory at a time.
        """
        raise NotImplementedError

    def forward(self, lesson: Any, step: Step) -> dict[str, Tensor]:
        """Named, weighted losses: this lesson's share of the whole batch's. The trainer adds them up."""
        raise NotImplementedError

    def after_step(self, step: Step) -> None:
        """Without gradients: change weights outside the optimiser, from values that all processes share."""

    @property
    def exported(self) -> Detector:
        return self.student

    def progress(self) -> dict[str, Any]:
        """Whatever a checkpoint needs besides tensors, as plain JSON."""
        return {}

    @property
    def steps_kept(self) -> int:
        """How many of the latest steps' images the method still holds. Checkpoints record where to find them again."""
        return 0

    def resume(self, progress: dict[str, Any], kept: list[list[Batch]]) -> None:
        """Take back what `progress` gave, and the batches of the last `steps_kept` steps."""

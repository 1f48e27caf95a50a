"""The seam between the trainer and a method: `Method`, and the `Step` that it is handed."""

import heapq
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hf_daod import distributed
from hf_daod.batches.views import View
from hf_daod.core.grouping import grouped
from hf_daod.core.structures import Batch
from hf_daod.models.detector import Detector
from hf_daod.pseudo_labels.sources import BoxSource
from hf_daod.selection.survey import Survey, SurveyOptions

MOST_LOGGED_CLASSES = 20  # in a step, since trackers write each value by itself


class Step:
    """Holds sums over the whole batch: all accumulation steps of all processes.

    What `lessons` counts can be read in `forward`, and what `forward` counts can be read in `after_step`. Every
    process must count the same names in the same order. A step that is skipped is thrown away with all it holds.
    """

    def __init__(self, index: int, images: int) -> None:
        self.index = index  # optimiser steps that the stage has taken before this one
        self.images = images  # in the whole batch, for each stream
        self.kept: list[Any] = []  # for the method's own use
        self.logs: dict[str, float] = {}
        self._counted: dict[str, Tensor] = {}
        self._sums: dict[str, Tensor] = {}

    def count(self, name: str, value: float | Tensor) -> None:
        """Add a number or a vector to the sum of that name."""
        value = value.detach() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
        self._counted[name] = self._counted[name] + value if name in self._counted else value

    def reduce(self) -> None:
        """Complete the sums, with one transfer from the device and one exchange between processes."""
        if by_device := grouped((value.device.type, name) for name, value in self._counted.items()):
            rows = (torch.cat([self._counted[name].flatten() for name in group]) for group in by_device.values())
            sums = distributed.total(torch.cat([row.cpu().double() for row in rows]))
            names = [name for group in by_device.values() for name in group]
            self._sums |= zip(names, sums.split([self._counted[name].numel() for name in names]), strict=True)
        self._counted = {}

    def __getitem__(self, name: str) -> float:
        return self._sums[name].item()

    def vector(self, name: str) -> Tensor:
        """float64, on the host."""
        return self._sums[name]

    def log_by_class(self, group: str, classes: Sequence[str], values: Sequence[float]) -> None:
        """Of many classes, only the highest values, and no zeros."""
        pairs = list(zip(classes, values, strict=True))
        if len(pairs) > MOST_LOGGED_CLASSES:
            pairs = heapq.nlargest(MOST_LOGGED_CLASSES, (pair for pair in pairs if pair[1]), key=lambda pair: pair[1])
        self.logs |= {f"{group}/{name}": value for name, value in pairs}

    def ends_period(self, period: int | None) -> bool:
        return bool(period and (self.index + 1) % period == 0)


class Method(nn.Module):
    """Owns a student, its frozen copies and any extra heads. Its parameters and buffers go into checkpoints.

    In a step the trainer calls `lessons` on each part of the batch, then `forward` and a backward pass on each
    lesson, then the optimiser, then `after_step`.
    """

    views: dict[str, View]  # the streams that it reads, "source" and "target", and how
    # For a method with a teacher: what it wants found out about the target. Only such a method takes external labels.
    survey_options: SurveyOptions | None = None
    pseudo_labels: BoxSource | None = None  # what it teaches, for --val to score
    keeps_source = False  # the export must do as well as before on the source, which the method therefore trains on
    avoids_data_writes = False
    passes_per_image = 4.0  # a step's work on each image of each stream, in forward passes, for a first estimate

    def __init_subclass__(cls, avoids_data_writes: bool = False) -> None:
        """A class that never writes a weight through `.data` may say so, and spare `models.prepared` some work.

        A subclass doesn't inherit that promise.
        """
        super().__init_subclass__()
        cls.avoids_data_writes = avoids_data_writes

    def __init__(self, student: Detector) -> None:
        super().__init__()
        self.student = student

    def begin(self, survey: Survey) -> None:
        """Take in what `survey_options` asked for. On resuming too, before the checkpoint is loaded."""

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

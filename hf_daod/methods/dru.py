"""Dynamic Retraining-Updating (Khanh et al., ECCV 2024): the teacher follows only a student that improves."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from hf_daod import distributed
from hf_daod.batches.views import View
from hf_daod.core.errors import require
from hf_daod.core.structures import Batch, Images, Predictions, Stem, Targets
from hf_daod.inference.predictor import best_classes
from hf_daod.method import Step
from hf_daod.methods.mean_teacher import MeanTeacher, TeacherConfig
from hf_daod.models.detector import Detector, Part
from hf_daod.models.losses.detection import detection_loss
from hf_daod.models.weights import copy_weights
from hf_daod.recipe.config import Recipe, Stage
from hf_daod.runs.plan import Scale

_RETRAINED: dict[str, tuple[Part, ...]] = {
    "decoder": ("projections", "decoder", "other"),
    "encoder": ("backbone", "encoder"),
    "nothing": (),
}
_PIXELS_IN_ONE_PASS = 1_000_000  # of both views. Larger ones gain nothing, and would take twice the memory.


@dataclass(frozen=True)
class DruConfig:
    """DRU. Each of the paper's ablations is a switch."""

    switches = ("window", "masked_view", "historical_loss", "dynamic", "retrain", "teacher_interval", "mask_ratio")

    window: int = 5
    """M, the most steps before the student is retrained."""
    masked_view: bool = True
    """Also learn on a view with blocks masked out."""
    historical_loss: bool = True
    """Also learn from the student as it was when the window opened."""
    dynamic: bool = True
    """Dynamic retraining-updating. Without it the teacher follows every step and nothing is retrained."""
    retrain: Literal["decoder", "encoder", "nothing"] = "decoder"
    """What retraining restores: all but the backbone and encoder, only those two, or nothing."""
    teacher_interval: int | None = None
    """Update the teacher every so many steps, or with null when the student improves."""
    mask_block: int | None = None
    """Side of a masked block in pixels. By default a tenth of the image's short side, and at most 64."""
    mask_ratio: float = 0.5
    """The share of blocks that are masked."""

    def __post_init__(self) -> None:
        require(self.window >= 2, "dru.window", "2 or more")
        require(0 <= self.mask_ratio < 1, "dru.mask_ratio", "from 0 to below 1")
        for name in ("teacher_interval", "mask_block"):
            require(getattr(self, name) is None or getattr(self, name) > 0, f"dru.{name}", "positive")

    def resolved(self, scale: Scale) -> "DruConfig":
        return replace(self, mask_block=self.mask_block or min(64, max(1, round(min(scale.image) / 10))))


@dataclass(frozen=True)
class Lesson:
    views: dict[str, Images]  # that go through the student in one pass
    teacher_labels: Targets
    historical_labels: Targets | None


@dataclass(frozen=True)
class Seen:
    """One step's weak view, kept until its window closes."""

    parts: list[Stem]  # this process's share
    uncertainty: float  # the student's before that step, summed over the whole batch


def uncertainty(predictions: Predictions) -> Tensor:
    """The variance of the logits across decoder layers: a mean over queries and classes, summed over images."""
    return predictions.logits.var(0).mean((1, 2)).sum()


class Dru(MeanTeacher, avoids_data_writes=True):
    passes_per_image = 11.0

    def __init__(self, student: Detector, teacher: TeacherConfig, config: DruConfig) -> None:
        super().__init__(student, teacher)
        block = config.mask_block if config.masked_view else None
        self.views = {"target": View(strong=True, mask_block=block, mask_ratio=config.mask_ratio)}
        self.config = config
        self.historical = student.frozen_copy()
        self.age = 0  # steps that the open window has taken
        self.window: list[Seen] = []

    @property
    def _window_is_full(self) -> bool:
        return self.age + 1 == self.config.window

    @property
    def _will_vote(self) -> bool:
        return self.config.dynamic and not self._window_is_full

    def _voting_pass(self, weak: Stem) -> Predictions:
        """In float32: one update changes the uncertainty by less than bf16's rounding does."""
        with torch.autocast(weak.maps.device.type, enabled=False):
            return self.student.predict(replace(weak, maps=weak.maps.float()))

    def lessons(self, batch: Batch, step: Step) -> list[Lesson]:
        assert batch.target is not None
        weak = self.student.stem(batch.target.weak)
        (teaching, labels), historical_labels, current = self.label(replace(batch.target, stem=weak), step), None, None
        if self._will_vote:
            current = self._voting_pass(weak)
            step.count("uncertainty", uncertainty(current))
            step.kept.append(weak)
        if self.config.historical_loss:
            # On a window's first step the historical student is the student.
            historical = current if current is not None and self.age == 0 else self.historical.predict(weak)
            found = [each.above(self.pseudo_labels.thresholds) for each in best_classes(historical)]
            historical_labels = teaching.targets(found).to(self.student.device)
            step.count("historical_boxes", historical_labels.total)
        views = {name: own for name, own in (("strong", teaching.strong), ("masked", teaching.masked)) if own}
        is_small = sum(own.pixels[:, 0].numel() for own in views.values()) <= _PIXELS_IN_ONE_PASS
        passes = [views] if is_small else [{name: own} for name, own in views.items()]
        return [Lesson(own, labels, historical_labels) for own in passes]

    def forward(self, lesson: Lesson, step: Step) -> dict[str, Tensor]:
        together, losses = self.student.predict(Images.joined(list(lesson.views.values()))), {}
        for place, (view, images) in enumerate(lesson.views.items()):
            predictions = together.of(slice(place * len(images), (place + 1) * len(images)))
            losses[view] = self.taught(predictions, lesson.teacher_labels, step).total
            if lesson.historical_labels is not None:
                labels, boxes = lesson.historical_labels, step["historical_boxes"]
                recalled = detection_loss(predictions, labels, boxes, class_only=True, soft=True, images=step.images)
                losses[f"historical_{view}"] = recalled.total
        return losses

    def _student_improved(self, step: Step) -> bool:
        """Whether its uncertainty fell on at least half of the window's batches. Stops once that is decided."""
        needed, fell = len(self.window) / 2, 0
        for position, seen in reversed(list(enumerate(self.window))):
            own = torch.stack([uncertainty(self._voting_pass(part)) for part in seen.parts]).sum()
            now = distributed.total(own.cpu().double()).item()
            step.logs.setdefault("dru/uncertainty_after", now / step.images)
            fell += now < seen.uncertainty
            if fell >= needed or fell + position < needed:
                break
        return fell >= needed

    def after_step(self, step: Step) -> None:
        config = self.config
        self.log_labels(step)
        if config.historical_loss:
            step.logs["pseudo_labels/historical_per_image"] = step["historical_boxes"] / step.images
        improved = False
        if self._will_vote:
            step.logs["dru/uncertainty_before"] = step["uncertainty"] / step.images
            self.window.append(Seen(step.kept, step["uncertainty"]))
            improved = self._student_improved(step)
        interval = config.teacher_interval or (None if config.dynamic else 1)
        update = step.ends_period(interval) if interval else improved
        retrain = config.dynamic and self._window_is_full
        step.logs |= {"dru/update": update, "dru/retrain": retrain, "dru/wait": not (update or retrain)}

        if retrain and _RETRAINED[config.retrain]:
            copy_weights(self.student, self.historical, self.student.names_in(*_RETRAINED[config.retrain]))
        if update:
            self.update_teacher()
        if improved or self._window_is_full:
            copy_weights(self.historical, self.student, self.trained)
            self.age, self.window = 0, []
        else:
            self.age += 1

    def progress(self) -> dict[str, Any]:
        return {"age": self.age, "uncertainties": [seen.uncertainty for seen in self.window]}

    @property
    def steps_kept(self) -> int:
        return len(self.window)

    def resume(self, progress: dict[str, Any], kept: list[list[Batch]]) -> None:
        self.age = progress["age"]
        self.window = [
            Seen([self.student.stem(part.target.weak) for part in parts if part.target is not None], before)
            for parts, before in zip(kept, progress["uncertainties"], strict=True)
        ]


@dataclass(frozen=True, kw_only=True)
class DruRecipe(Recipe):
    """Adapt a detector to unlabelled images with Dynamic Retraining-Updating."""

    name = "dru"
    title = "Dynamic Retraining-Updating (DRU)"
    citation = (
        "Khanh, Nguyen, Pham, Tran and Jeon. "
        "Dynamic Retraining-Updating Mean Teacher for Source-Free Object Detection. ECCV 2024."
    )
    teacher: TeacherConfig = TeacherConfig()
    dru: DruConfig = DruConfig()

    def plan(self) -> list[Stage]:
        return [Stage(self.name, ("target",), self.schedule, lambda d, _: Dru(d, self.teacher, self.dru))]

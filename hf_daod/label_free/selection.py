"""Which detector to export and when to stop, without labels.

The yardstick is a set of anchor boxes on the probe's images: what the starting detector finds when several looks are
merged, none of them the plain one. A candidate's score is the AP50 of its plain detections against them. It can't
rise by mere self-agreement. It sees only the ranking of boxes, so collapse is told from the count of confident ones.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_daod import distributed
from hf_daod.core.boxes import to_corners
from hf_daod.core.records import CONFIDENT, Annotations, Detections
from hf_daod.evaluation.scoring import score
from hf_daod.inference.tta import MIRROR, TILES, WHOLE, Found, corners, joined, merge, with_hints
from hf_daod.label_free.adabn import steadiness
from hf_daod.label_free.calibration_set import Probe
from hf_daod.models.detector import Detector

logger = logging.getLogger(__name__)

_NUDGES = corners(0.94)  # nearly the whole image, at other phases of the backbone's stride
# The anchors share the starting detector's errors, so a better teacher can score under the best so far: by this many
# points, or by this share of the way from that best to 100, which is long where the anchors are unreliable.
_TOLERANCE, _DOUBT = 2.5, 0.25
# Points by which a candidate must beat the source detector. Where there is nothing to learn, self-training still
# brings a teacher a point nearer to the anchors, while its accuracy slips.
_MARGIN = 2
_FAINT_SHARE = 0.25  # of the threshold. Above it the start half saw something, and finding that is no error.
_PATIENCE = 4  # checks in a row whose teacher was neither chosen nor the best so far
_BOXES_TO_MISS_A_CLASS = 10


@dataclass
class SelectorState:
    anchors: list[list[list[float]]] = field(default_factory=list)  # by image: x1, y1, x2, y2, class, score
    threshold: float = CONFIDENT  # lower for a detector that is unsure of everything
    own_boxes: list[int] | None = None  # by class: how many above the threshold the anchors' detector finds plainly
    source_score: float = 0
    top_score: float = 0
    chosen: str = "the source detector"
    chosen_step: int = 0
    chosen_score: float = 0
    misses: int = 0
    objection: str = ""  # to the latest teacher, if it was not chosen
    steps: int = 0  # the stage's length at the latest check
    stopped: bool = False


def _as_truth(anchors: np.ndarray, threshold: float) -> Annotations:
    count, faint = len(anchors), anchors[:, 5] < threshold
    return Annotations(anchors[:, :4], anchors[:, 4].astype(np.int64), np.zeros(count, bool), faint, np.ones(count))


def _threshold(images: list[Found]) -> float:
    """Low enough for an anchor an image. Far below the surest box is noise, though: the other images are empty."""
    ranked = joined(images).scores.sort(descending=True).values[: len(images)].tolist()
    return min(CONFIDENT, max(ranked[-1], ranked[0] / 3)) if ranked else CONFIDENT


def _count_by_class(found: Found, threshold: float, classes: tuple[str, ...]) -> np.ndarray:
    return np.bincount(found.labels[found.scores >= threshold], minlength=len(classes))


class Selector:
    """The main process does the work and holds the weights. The others get its state."""

    def __init__(self, probe: Probe, load_source: Callable[[], Detector], first: int = 0, source_step: int = 0) -> None:
        """`first` counts the earlier stages' steps, and `source_step` those that made the source detector."""
        self.probe, self._load_source, self._first, self._source_step = probe, load_source, first, source_step
        self.state = SelectorState()
        self.weights: dict[str, Tensor] = {}

    def resume(self, state: dict[str, Any], weights: dict[str, Tensor], steps: int) -> None:
        self.state, self.weights = SelectorState(**state), {name: tensor.clone() for name, tensor in weights.items()}
        if self.state.steps != steps:  # the user asks for more
            self.state.stopped, self.state.misses = False, 0

    def _set_anchors(self, detector: Detector, tiled: bool) -> None:
        by_look = [self.probe.look(detector, look, faintest=0.01) for look in (MIRROR, *(TILES if tiled else _NUDGES))]
        images = [
            with_hints(merge(looks), Found(to_corners(sample.boxes), sample.labels, torch.ones_like(sample.scores)))
            for sample, *looks in zip(self.probe.samples, *by_look, strict=True)
        ]
        threshold = self.state.threshold = _threshold(images)
        for found in images:
            anchors = found.only(found.scores >= threshold * _FAINT_SHARE)
            columns = [anchors.boxes, anchors.labels[:, None], anchors.scores[:, None]]
            self.state.anchors.append(torch.cat(columns, 1).tolist())
        plain = joined(self.probe.look(detector, WHOLE, faintest=0))
        self.state.own_boxes = _count_by_class(plain, threshold, detector.classes).tolist()

    def _collapse(self, found: Found, wanted: np.ndarray, classes: tuple[str, ...]) -> str:
        """`found` is every query on every image, and `wanted` counts the anchors above the threshold by class."""
        state = self.state
        # What only the tiles or another model found is yet to be learned, and can't be lost.
        had = np.minimum(wanted, state.own_boxes or wanted)
        has = _count_by_class(found, state.threshold, classes)
        if has.sum() < had.sum() / 10:
            return "its boxes had vanished"
        if lost := np.flatnonzero((had >= _BOXES_TO_MISS_A_CLASS) & (has < had / 10)).tolist():
            return f"its boxes of {', '.join(classes[label] for label in lost)} had vanished"
        # A teacher may grow sure of all that the start half saw.
        plausible = max(4 * wanted.sum(), min(sum(map(len, state.anchors)), len(found.scores) / 2))
        return "its boxes had multiplied" if (found.scores >= CONFIDENT).sum() > plausible else ""

    def _judge(self, detector: Detector) -> tuple[float, str]:
        """The score, and what has collapsed, if anything."""
        truths = [_as_truth(np.reshape(rows, (-1, 6)), self.state.threshold) for rows in self.state.anchors]
        images, classes = self.probe.look(detector, WHOLE, faintest=0), detector.classes
        wanted = np.bincount(np.concatenate([t.labels[~t.difficult] for t in truths]), minlength=len(classes))
        if not wanted.any():
            return 0, "the starting detector found nothing to compare it with"
        found = [Detections(f.boxes.numpy(), f.labels.numpy(), f.scores.numpy()) for f in images]
        # A class with a stray anchor or two would weigh as much as any other.
        common = [name for name, count in zip(classes, wanted, strict=True) if count >= min(5, wanted.max())]
        return score(truths, found, classes, common).AP50, self._collapse(joined(images), wanted, classes)

    def _choose(self, detector: Detector, name: str, step: int, value: float) -> None:
        state = self.state
        state.chosen, state.chosen_step, state.chosen_score, state.misses = name, step, value, 0
        self.weights = {key: tensor.detach().to("cpu", copy=True) for key, tensor in detector.state_dict().items()}

    def _consider(self, detector: Detector, name: str, step: int) -> dict[str, float]:
        """The latest detector that is sound, clearly above the source, and near the best so far, is the choice."""
        state, (value, objection) = self.state, self._judge(detector)
        rising = not objection and value > state.top_score
        if not objection and value < state.source_score + _MARGIN:
            objection = f"it scored {value:.1f}, not {_MARGIN} points more than the source detector"
        if not objection and value < state.top_score - max(_TOLERANCE, _DOUBT * (100 - state.top_score)):
            objection = f"its score had fallen to {value:.1f}"
        state.objection = objection
        if rising:
            state.top_score, state.misses = value, 0
        elif objection:
            state.misses += step > 0
        if not objection:
            self._choose(detector, name, step, value)
        return {"selection/score": value, "selection/source_score": state.source_score}

    def _share(self, work: Callable[[], dict[str, float]]) -> dict[str, float]:
        values, self.state = distributed.on_main(lambda: (work(), self.state))
        return values

    def begin(self, start: Detector, chosen: dict[str, str]) -> dict[str, float]:
        """`start` is what training starts from, which calibration or an earlier stage may have changed."""

        def work() -> dict[str, float]:
            source = self._load_source()
            changed = not all(map(torch.equal, start.state_dict().values(), source.state_dict().values()))
            steadier = max(source, start, key=lambda detector: steadiness(detector, self.probe)) if changed else source
            self._set_anchors(steadier, chosen.get("looks") == "tiles")
            self.state.source_score = self.state.top_score = self._judge(source)[0]
            self._choose(source, self.state.chosen, 0, self.state.source_score)
            return self._consider(start.eval(), "the detector at the start of teaching", 0)

        return self._share(work)

    def check(self, teacher: Detector, step: int, steps: int) -> dict[str, float]:
        name = f"the teacher of step {self._first + step:,}"
        values = self._share(lambda: self._consider(teacher.eval(), name, step))
        self.state.steps, self.state.stopped = steps, self.state.misses >= _PATIENCE and step < steps
        if self.state.stopped:
            logger.info("Stopping early at step %d: %d checks in a row found no better teacher.", step, _PATIENCE)
        return values

    def conclude(self, detector: Detector) -> dict[str, Any]:
        """Put the chosen weights into the detector, and say why."""
        state, is_source = self.state, self.state.chosen == SelectorState.chosen
        if distributed.is_main():
            detector.load_state_dict(self.weights)
        reason = f"The export is {state.chosen}, with a label-free score of {state.chosen_score:.1f}"
        reason += "." if is_source else f" against the source detector's {state.source_score:.1f}."
        if state.objection:
            reason += f" The last teacher, kept in stages/last, was passed over: {state.objection}."
        if state.stopped:
            reason += " Training stopped early."
        step = self._source_step if is_source else self._first + state.chosen_step
        return {"mode": "auto", "step": step, "is_source": is_source, "reason": reason}

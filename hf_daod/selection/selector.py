"""Which detector to export and when to stop, by the judge's verdicts."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.stats import binomtest
from torch import Tensor

from hf_daod.models.detector import Detector
from hf_daod.selection.constants import MARGIN, PATIENCE
from hf_daod.selection.judge import Judge, Verdict, has_fallen

logger = logging.getLogger(__name__)

_CHANCE = 0.05  # under which a lead in groups of images is called clear


@dataclass
class SelectorState:
    chosen_step: int | None = None  # of the stage; None for the source detector
    threshold: float | None = None  # the chosen detector's
    ahead: int = 0  # and its lead, as in `Verdict`
    groups: int = 0
    top_agreement: float = 0
    last_agreement: float = 0
    misses: int = 0
    objection: str = ""  # to the latest teacher, if it was not chosen
    steps: int = 0  # the stage's length at the latest check
    stopped: bool = False


class Selector:
    """All processes share the judge's passes and reach the same verdicts."""

    def __init__(self, new_judge: Callable[[], Judge], first: int = 0, source_step: int = 0) -> None:
        """`first` counts the earlier stages' steps, and `source_step` those that made the source detector."""
        self._new_judge, self._first, self._source_step = new_judge, first, source_step
        self.state = SelectorState()
        self.weights: dict[str, Tensor] = {}

    @cached_property
    def _judge(self) -> Judge:
        return self._new_judge()

    def resume(self, state: dict[str, Any], weights: dict[str, Tensor], steps: int, like: Detector) -> None:
        """A choice that comes without a verdict is judged again. `like` is a detector that takes its weights."""
        self.state, self.weights = SelectorState(**state), {name: tensor.clone() for name, tensor in weights.items()}
        if self.state.chosen_step is not None and self.state.threshold is None:
            candidate, step, self.state.chosen_step = like.frozen_copy(), self.state.chosen_step, None
            candidate.load_state_dict(weights)
            self._consider(candidate, step)
        if self.state.steps != steps and self.state.misses >= PATIENCE:  # the user asks for more
            self.state.stopped, self.state.misses = False, 0

    def _objection(self, verdict: Verdict) -> str:
        if verdict.drift:
            return verdict.drift
        if verdict.agreement < self._judge.source.agreement + MARGIN:
            return "it was not clearly better than the source detector"
        if verdict.worse_on:
            return f"it looked worse than the source detector on {verdict.worse_on}"
        if has_fallen(verdict.agreement, self.state.top_agreement):
            return "it had fallen behind an earlier one"
        return ""

    def _consider(self, detector: Detector, step: int) -> dict[str, float]:
        """The choice is the latest detector that is sound, clearly above the source, and near the best so far."""
        state, verdict = self.state, self._judge.examine(detector.eval())
        state.objection = self._objection(verdict)
        rising = not verdict.drift and verdict.agreement > state.top_agreement
        state.top_agreement = verdict.agreement if rising else state.top_agreement
        # External labels don't drift with the student, so one that nears them is catching up.
        catching_up = self._judge.has_external and verdict.agreement > state.last_agreement
        state.last_agreement = float(np.nan_to_num(verdict.agreement))
        state.misses = 0 if rising or catching_up or not state.objection or step == 0 else state.misses + 1
        if not state.objection:
            state.chosen_step, state.threshold = step, verdict.threshold
            state.ahead, state.groups = verdict.ahead, verdict.groups
            self.weights = {key: t.detach().to("cpu", copy=True) for key, t in detector.state_dict().items()}
        values = {name: getattr(verdict, name) for name in ("agreement", "box_size", "box_count")}
        values["source_agreement"] = self._judge.source.agreement
        return {f"selection/{name}": value for name, value in values.items()}

    def check(self, teacher: Detector, step: int, steps: int) -> dict[str, float]:
        """At step 0, `teacher` is what training starts from, which AdaBN or an earlier stage may have changed."""
        values = self._consider(teacher, step)
        self.state.steps, self.state.stopped = steps, self.state.misses >= PATIENCE and step < steps
        if self.state.stopped:
            logger.info("Stopping early at step %d: the detector is no longer improving.", step)
        return values

    def _reason(self) -> str:
        state = self.state
        if state.chosen_step is None:
            reason = "The export is the source detector, unchanged: without labels, training showed no clear gain."
        else:
            moment = f"after step {self._first + state.chosen_step:,}" if state.chosen_step else "before self-training"
            clear = binomtest(state.ahead, state.groups, alternative="greater").pvalue < _CHANCE
            reason = (
                f"The export is the detector {moment}. Without labels, it looks better than the source detector"
                f"{'' if clear else ', but the evidence is weak'}. Only labelled images can measure its accuracy."
            )
        if state.objection:
            reason += f" The last step's detector, kept in stages/last, was passed over: {state.objection}."
        return reason + " Training stopped early." * state.stopped

    def conclude(self, teacher: Detector, source: Detector) -> tuple[Detector, dict[str, Any]]:
        """The detector to export, and the summary's account of it."""
        step, facts = self.state.chosen_step, {"mode": "auto", "reason": self._reason()}
        if step is None:
            return source, facts | {"step": self._source_step, "is_source": True}
        assert self.state.threshold is not None
        teacher.load_state_dict(self.weights)
        teacher.threshold = self.state.threshold
        lead = {"groups_of_images": self.state.groups, "ahead_on": self.state.ahead}
        return teacher, facts | {"step": self._first + step, "is_source": False, "lead": lead}

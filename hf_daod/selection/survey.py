"""All that is found out about the target before teaching: its norms, its pseudo-labels and the judge's reference."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from hf_daod.core.errors import require
from hf_daod.core.records import CONFIDENT, Detections
from hf_daod.pseudo_labels.ensemble import Ensemble
from hf_daod.pseudo_labels.second_opinion import (
    NO_SECOND_OPINION,
    layers_read,
)
from hf_daod.selection.calibration_set import CalibrationSet


@dataclass(frozen=True, kw_only=True)
class SurveyOptions:
    calibrate: bool = False
    """AdaBN: measure the backbone's batch-norm statistics on the target, if that clearly helps."""
    tta: bool = False
    """Let the source detector vote on pseudo-labels, under test-time augmentation."""
    second_opinion: str = NO_SECOND_OPINION
    """A frozen vision transformer, as a folder or a Hub id, on which a small head learns to vote too; or none."""
    threshold: float | None = CONFIDENT
    """The score above which a detection becomes a pseudo-label. With null, each class's is found on the target."""

    def __post_init__(self) -> None:
        require(self.threshold is None or 0 <= self.threshold < 1, "teacher.threshold", "from 0 to below 1")

    @property
    def needs_survey(self) -> bool:
        return self.calibrate or self.tta or self.second_opinion != NO_SECOND_OPINION or self.threshold is None

    def lets_vote(self, ensemble: Ensemble) -> bool:
        return self.tta or bool(ensemble.heads)

    @property
    def fixed_threshold(self) -> float:
        """For scores of another kind than those that thresholds were found for, such as another model's."""
        return CONFIDENT if self.threshold is None else self.threshold


@dataclass(frozen=True)
class Survey:
    chosen: dict[str, Any]  # for the summary: "norms", and what became of the "second_opinion"
    thresholds: np.ndarray  # (classes,), for pseudo-labels
    ensemble: Ensemble  # its detector is the source detector, with the norms that the student takes
    calibration: CalibrationSet
    # On the calibration set: the judge's boxes, with any external labels, and the source detector's plain ones.
    reference: list[Detections]
    plain: list[Detections]
    has_external: bool  # labels, from --pseudo_labels, --labeller or --target_labels
    parts: dict[str, list[int]]  # places in the calibration set, by words for the user
    source: CalibrationSet  # labelled images of the old domain, if the export must keep that
    source_labels: list[Detections]
    training_images: int  # that it was drawn for
    step: int = 0  # of the stage, at which it was taken

    @property
    def has_source_head(self) -> bool:
        """Whether the second opinion brings the source's labels to bear, in a head beside those for the target."""
        return len(self.ensemble.heads) - ("target_labels" in self.chosen) > len(layers_read(self.ensemble.heads))

    @property
    def bears_mosaics(self) -> bool:
        """Only a run with test-time augmentation finds out that the detector doesn't."""
        return self.chosen.get("bears_mosaics", True)

    @property
    def statistics(self) -> dict[str, Tensor]:
        """The buffers that AdaBN changed."""
        return {} if self.chosen["norms"] == "source" else dict(self.ensemble.detector.named_buffers())

"""All that is found out about the target before teaching: its norms, its pseudo-labels and the judge's reference."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_daod.batches.views import Sample
from hf_daod.core.errors import require
from hf_daod.core.records import CONFIDENT, Dataset, Detections
from hf_daod.inference.tta import Augmentation, allowed_views
from hf_daod.models.detector import Detector
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.pseudo_labels.constants import MOST_LABELLED_AHEAD, MOST_SOURCE_IMAGES, MOST_TARGET_IMAGES, TEACHING_VIEWS
from hf_daod.pseudo_labels.ensemble import Ensemble
from hf_daod.pseudo_labels.second_opinion import (
    NO_SECOND_OPINION,
    Fitting,
    backbone_if_available,
    images_that_fit,
    patch_grid,
)
from hf_daod.pseudo_labels.sources import with_external
from hf_daod.pseudo_labels.thresholds import class_thresholds
from hf_daod.selection.adabn import choose_norms
from hf_daod.selection.calibration_set import CalibrationSet, draw_samples, draw_target
from hf_daod.selection.constants import JUDGING_VIEWS

logger = logging.getLogger(__name__)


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

    @property
    def fixed_threshold(self) -> float:
        """For scores of another kind than those that thresholds were found for, such as another model's."""
        return CONFIDENT if self.threshold is None else self.threshold

    def views(self, mirror: bool) -> tuple[Augmentation, ...]:
        return allowed_views(TEACHING_VIEWS, mirror) if self.tta else (Augmentation(),)


@dataclass(frozen=True)
class Survey:
    chosen: dict[str, Any]  # for the summary: "norms", and what became of the "second_opinion"
    thresholds: np.ndarray  # (classes,), for pseudo-labels
    ensemble: Ensemble  # its detector is the source detector, with the chosen norms
    calibration: CalibrationSet
    # On the calibration set: the judge's boxes, with any external labels, and that detector's plain ones.
    reference: list[Detections]
    plain: list[Detections]
    has_external: bool = False  # labels, from --pseudo_labels or --labeller

    @property
    def has_source_head(self) -> bool:
        """Whether the second opinion brings the source's labels to bear, in a head beside the one for the target."""
        return len(self.ensemble.heads) > 1

    @property
    def statistics(self) -> dict[str, Tensor]:
        """The buffers that AdaBN changed."""
        return {} if self.chosen["norms"] == "source" else dict(self.ensemble.detector.named_buffers())


def _reference(
    ensemble: Ensemble, samples: Sequence[Sample], fitting: Fitting | None, options: SurveyOptions, mirror: bool
) -> list[Detections]:
    """The judge's boxes: the same voters, but on other views and with other heads."""
    labelled, views = [sample.objects for sample in samples], allowed_views(JUDGING_VIEWS, mirror)
    found = replace(ensemble, views=views, heads=()).compute([sample.pixels for sample in samples], labelled)
    found = found if fitting is None else fitting.reference(found)
    if ensemble.labeller_knows:
        return found
    external = (own.above(options.fixed_threshold) for own in labelled)  # they are certain, whatever their scores
    return list(map(with_external, found, (replace(own, scores=own.scores**0) for own in external)))


def take_survey(
    options: SurveyOptions,
    source: Detector,
    preprocessing: Preprocessing,
    datasets: Mapping[str, Dataset],
    training_images: int,
    seed: int,
    mirror: bool = True,
    labeller_knows: Sequence[bool] = (),
) -> Survey:
    """`datasets` has the target, and may have the source. It looks at no more images than training will.

    `labeller_knows` is for a target whose external labels are a labeller's, and says which classes it has.
    """
    logger.info("Looking at the target images before training.")
    torch.manual_seed(seed)
    target, fitted = datasets["target"], min(MOST_TARGET_IMAGES, training_images)
    labels_all = target.size is not None and target.size <= min(MOST_LABELLED_AHEAD, training_images)
    first, others = draw_target(target, preprocessing, training_images, training_images if labels_all else fitted, seed)
    backbone, outcome = backbone_if_available(options.second_opinion, source.device)
    grid = patch_grid([sample.size for sample in first])
    if backbone is not None:
        fitted = min(max(fitted, len(first)), images_that_fit(backbone, grid))
        first = first[:fitted]
    calibration = CalibrationSet([sample.pixels for sample in first], preprocessing)
    chosen, detector = {"norms": "source"}, source
    if options.calibrate and source.has_norms:
        chosen, detector = choose_norms(source, calibration, mirror)

    votes = options.tta or backbone is not None  # the papers' teacher has no ensemble
    ensemble = Ensemble(detector, preprocessing, options.views(mirror), options.second_opinion, grid=grid)
    ensemble.labeller_knows = labeller_knows if votes else ()
    fitting = None
    if backbone is not None:
        chosen["backbone_type"] = backbone.model_type
        most = min(MOST_SOURCE_IMAGES, fitted)
        labelled = draw_samples(datasets["source"], preprocessing, most, seed) if "source" in datasets else iter(())
        fitting = ensemble.fit_heads(backbone, itertools.islice(itertools.chain(first, others), fitted), labelled)
    found = ensemble.label_ahead(first) if fitting is None else fitting.labels
    if votes and labels_all:
        ensemble.label_ahead(others)

    return Survey(
        chosen | {"second_opinion": outcome},
        class_thresholds(found, len(source.classes)),
        ensemble,
        calibration,
        _reference(ensemble, first, fitting, options, mirror),
        calibration.detect(detector),
        has_external=any(len(sample.objects) for sample in first),
    )

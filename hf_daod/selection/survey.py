"""All that is found out about the target before teaching: its norms, its pseudo-labels and the judge's reference."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import mean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_daod.batches.views import Sample
from hf_daod.core.errors import require
from hf_daod.core.records import CONFIDENT, Dataset, Detections
from hf_daod.inference.tta import Augmentation
from hf_daod.models.detector import Detector
from hf_daod.models.foundation import FoundationModel
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.pseudo_labels.constants import MOST_LABELLED_AHEAD, MOST_SOURCE_IMAGES, MOST_TARGET_IMAGES
from hf_daod.pseudo_labels.ensemble import Ensemble, image_key
from hf_daod.pseudo_labels.second_opinion import (
    NO_SECOND_OPINION,
    Fitting,
    backbone_if_available,
    images_that_fit,
    patch_grid,
)
from hf_daod.pseudo_labels.sources import with_external
from hf_daod.pseudo_labels.thresholds import class_thresholds
from hf_daod.selection.adabn import choose_norms_by_look
from hf_daod.selection.calibration_set import CalibrationSet
from hf_daod.selection.consistency import flip_consistency
from hf_daod.selection.constants import SCALE_BOXES, SCALE_IMAGES
from hf_daod.selection.sampling import TargetSample, calibration_size, draw_samples, part_size
from hf_daod.selection.views import bears_mosaics, judging_views, suited_scales, teaching_views, try_scales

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


@dataclass(frozen=True)
class Survey:
    chosen: dict[str, Any]  # for the summary: "norms", and what became of the "second_opinion"
    thresholds: np.ndarray  # (classes,), for pseudo-labels
    ensemble: Ensemble  # its detector is the source detector, with the norms that the student takes
    calibration: CalibrationSet
    # On the calibration set: the judge's boxes, with any external labels, and the source detector's plain ones.
    reference: list[Detections]
    plain: list[Detections]
    has_external: bool  # labels, from --pseudo_labels or --labeller
    parts: dict[str, list[int]]  # places in the calibration set, by words for the user
    source: CalibrationSet  # labelled images of the old domain, if the export must keep that
    source_labels: list[Detections]
    training_images: int  # that it was drawn for
    step: int = 0  # of the stage, at which it was taken

    @property
    def has_source_head(self) -> bool:
        """Whether the second opinion brings the source's labels to bear, in a head beside the one for the target."""
        return len(self.ensemble.heads) > 1

    @property
    def bears_mosaics(self) -> bool:
        """Only a run with test-time augmentation finds out that the detector doesn't."""
        return self.chosen.get("bears_mosaics", True)

    @property
    def statistics(self) -> dict[str, Tensor]:
        """The buffers that AdaBN changed."""
        return {} if self.chosen["norms"] == "source" else dict(self.ensemble.detector.named_buffers())


def _reference(
    ensemble: Ensemble,
    views: Sequence[Augmentation],
    drawn: TargetSample,
    fitting: Fitting | None,
    options: SurveyOptions,
) -> list[Detections]:
    """The judge's boxes: the same voters, but on other views and with other heads."""
    samples = drawn.at(drawn.calibration)
    labelled = [sample.objects for sample in samples]
    found = replace(ensemble, views=views, heads=()).compute([sample.pixels for sample in samples], labelled)
    found = found if fitting is None else fitting.reference(drawn.calibration, found)
    if ensemble.labeller_knows:
        return found
    external = (own.above(options.fixed_threshold) for own in labelled)  # they are certain, whatever their scores
    return list(map(with_external, found, (replace(own, scores=own.scores**0) for own in external)))


@dataclass(frozen=True)
class Surveyor:
    """It looks at no more images than training will."""

    options: SurveyOptions
    source: Detector
    preprocessing: Preprocessing
    datasets: Mapping[str, Dataset]  # the target, and maybe the source
    training_images: int
    seed: int = 0
    reading_seed: int = 0  # of the order in which training reads the target
    mirror: bool = True
    keeps_source: bool = False  # the export must do as well as before on the source
    labeller_knows: Sequence[bool] = ()  # by class, where the target's external labels are a labeller's

    def _draw(self, dataset: Dataset, count: int, among: int = 1) -> Iterator[Sample]:
        """`among` datasets share what training reads."""
        reading = self.reading_seed, self.training_images // among
        return draw_samples(dataset, self.preprocessing, count, self.seed, reading)

    def _images(self, samples: Sequence[Sample]) -> CalibrationSet:
        return CalibrationSet([sample.pixels for sample in samples], self.preprocessing)

    def _draw_target(self, backbone: FoundationModel | None) -> tuple[TargetSample, Iterator[Sample]]:
        """And the other images, if the target is small enough to be labelled whole."""
        target, images = self.datasets["target"], self.training_images
        most = max(calibration_size(images), min(MOST_TARGET_IMAGES, images))
        is_small = target.size is not None and target.size <= min(MOST_LABELLED_AHEAD, images)
        samples = self._draw(target, max(most, images * is_small))
        first = list(itertools.islice(samples, most))
        if backbone is not None and first:
            most = min(
                most, images_that_fit(backbone, patch_grid([each.size for each in first[: calibration_size(images)]]))
            )
        several = target.targets()
        share = max(1, min(part_size(images), most // (2 * len(several) or 1)))
        targets = {own.name: self._draw(own, share, len(several)) for own in several}
        return TargetSample.of(first, targets, images, most), samples if is_small else iter(())

    def _ensemble(self, drawn: TargetSample) -> tuple[dict[str, Any], Ensemble]:
        """Without heads, and with the summary's account of its norms."""
        options, chosen, start, by_look = self.options, {"norms": "source"}, self.source, list[Detector]()
        if options.calibrate and start.has_norms:
            looks = [
                self._images(drawn.at([place for place in drawn.calibration if place in own])) for own in drawn.by_look
            ]
            chosen, start, by_look = choose_norms_by_look(start, looks, self.keeps_source, self.mirror)
        grid = patch_grid([sample.size for sample in drawn.at(drawn.calibration)])
        ensemble = Ensemble(start, self.preprocessing, [Augmentation()], options.second_opinion, grid=grid)
        return chosen, replace(ensemble, looks=drawn.looks, by_look=by_look)

    def _try_scales(
        self, ensemble: Ensemble, pixels: Sequence[Tensor], plain: Sequence[Detections]
    ) -> dict[float, float]:
        boxes = np.cumsum([len(each.above(self.source.threshold)) for each in plain])
        pixels, classes = pixels[: max(SCALE_IMAGES, int(boxes.searchsorted(SCALE_BOXES)))], len(self.source.classes)
        detect = partial(ensemble.detect_in_view, pixels)
        side = max(min(image.shape[1:]) for image in pixels)
        return try_scales(lambda scale: mean(flip_consistency(detect, classes, self.mirror, scale)), side)

    def take(self) -> Survey:
        logger.info("Looking at the target images before training.")
        torch.manual_seed(self.seed)
        backbone, outcome = backbone_if_available(self.options.second_opinion, self.source.device)
        drawn, others = self._draw_target(backbone)
        chosen, ensemble = self._ensemble(drawn)
        calibration, fitting, scales = drawn.at(drawn.calibration), None, [1.0]
        images = self._images(calibration)
        plain = ensemble.detect_in_view(images.pixels, Augmentation())
        if self.options.tta:
            tried = self._try_scales(ensemble, images.pixels, plain)
            scales = suited_scales(tried)
            chosen |= {"scales": scales, "bears_mosaics": bears_mosaics(tried)}
            chosen["consistency_by_scale"] = {str(scale): round(value, 2) for scale, value in tried.items()}
            ensemble.views = teaching_views(scales, self.mirror)
        if votes := self.options.tta or backbone is not None:  # the papers' teacher has no ensemble
            ensemble.labeller_knows, ensemble.threshold = self.labeller_knows, self.source.default_threshold
        most = min(MOST_SOURCE_IMAGES, self.training_images)
        labelled = self._draw(self.datasets["source"], most) if "source" in self.datasets else iter(())
        kept = list(itertools.islice(labelled, 2 * part_size(self.training_images) * self.keeps_source))
        if backbone is not None:
            chosen["backbone_type"] = backbone.model_type
            fitting = ensemble.fit_heads(backbone, drawn.samples, itertools.chain(kept, labelled))
        found = ensemble.label_ahead(calibration) if fitting is None else fitting.labels
        if votes:
            ensemble.label_ahead(
                each for each in itertools.chain(drawn.samples, others) if image_key(each.pixels) not in ensemble.known
            )
        return Survey(
            chosen | {"second_opinion": outcome},
            class_thresholds(found, len(self.source.classes)),
            ensemble,
            images,
            _reference(ensemble, judging_views(scales, self.mirror), drawn, fitting, self.options),
            plain,
            any(len(sample.objects) for sample in calibration),
            drawn.parts(),
            self._images(kept),
            [sample.objects for sample in kept],
            self.training_images,
        )

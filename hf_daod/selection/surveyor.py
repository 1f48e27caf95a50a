"""Takes the survey: draws images, tries AdaBN and views, fits the second opinion and makes the reference."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import mean
from typing import Any

import numpy as np
from torch import Tensor

from hf_daod.batches.views import Sample
from hf_daod.core.errors import UserError
from hf_daod.core.records import CONFIDENT, Dataset, Detections, Record
from hf_daod.inference.passes import Passes, image_key
from hf_daod.inference.tta import Augmentation
from hf_daod.models.detector import Detector
from hf_daod.models.foundation import FoundationModel
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.pseudo_labels.constants import MOST_SOURCE_IMAGES, MOST_TARGET_IMAGES
from hf_daod.pseudo_labels.ensemble import Ensemble
from hf_daod.pseudo_labels.from_labels import LabelledImages, relative_truth
from hf_daod.pseudo_labels.labeller import LabelledTarget
from hf_daod.pseudo_labels.labelling import Reading, plain_sample
from hf_daod.pseudo_labels.second_opinion import (
    Fitting,
    backbone_if_available,
    images_that_fit,
    patch_grid,
    source_examples,
)
from hf_daod.pseudo_labels.sources import with_external
from hf_daod.pseudo_labels.thresholds import class_thresholds
from hf_daod.selection.adabn import choose_norms_by_look
from hf_daod.selection.calibration_set import CalibrationSet
from hf_daod.selection.consistency import flip_consistency
from hf_daod.selection.constants import SCALE_BOXES, SCALE_IMAGES
from hf_daod.selection.sampling import TargetSample, as_samples, calibration_size, draw_records, part_size
from hf_daod.selection.survey import Survey, SurveyOptions
from hf_daod.selection.views import bears_mosaics, judging_views, suited_scales, teaching_views, try_scales

logger = logging.getLogger(__name__)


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
    judging = replace(ensemble, views=views, heads=(), passes=ensemble.passes.titled("Making the judge's reference"))
    found = judging.compute([sample.pixels for sample in samples], labelled)
    found = found if fitting is None else fitting.reference(drawn.calibration, found)
    if ensemble.labeller_knows:
        return found
    external = (own.above(options.fixed_threshold) for own in labelled)  # they are certain, whatever their scores
    return list(map(with_external, found, (replace(own, scores=own.scores**0) for own in external)))


@dataclass(frozen=True)
class Surveyor:
    """It looks at no more images than training will. All processes take the same survey, and share its passes."""

    options: SurveyOptions
    source: Detector
    preprocessing: Preprocessing
    datasets: Mapping[str, Dataset]  # the target, and maybe the source and the target's labelled images
    reading: Reading  # of the target
    seed: int = 0
    mirror: bool = True
    keeps_source: bool = False  # the export must do as well as before on the source
    passes: Passes = Passes()
    workers: int = 0  # threads that decode images

    def _draw(self, dataset: Dataset, count: int, among: int = 1) -> Iterator[Sample]:
        """`among` datasets share what training reads."""
        records = draw_records(dataset, count, replace(self.reading, images=self.reading.images // among))
        records = dataset.labelled(records) if isinstance(dataset, LabelledTarget) else records
        return as_samples(records, self.preprocessing, self.workers)

    def _images(self, samples: Sequence[Sample], title: str = "Judging") -> CalibrationSet:
        return CalibrationSet([sample.pixels for sample in samples], self.preprocessing, self.passes.titled(title))

    @cached_property
    def _labelled_records(self) -> list[tuple[Record, Sample]]:
        """Of the target's labelled images."""
        if "target_labels" not in self.datasets:
            return []
        records = draw_records(self.datasets["target_labels"], MOST_SOURCE_IMAGES, self.reading)
        if len(pairs := [(own, sample) for own in records if (sample := plain_sample(self.preprocessing, own))]) < 2:
            raise UserError("--target_labels needs at least two readable images. About twenty are a good start.")
        return pairs

    @property
    def _labelled(self) -> list[Sample]:
        return [sample for _, sample in self._labelled_records]

    def _unlabelled(self, samples: Iterable[Sample]) -> list[Sample]:
        """The student learns the labelled images by heart, so they say nothing about it."""
        keys = {image_key(each.pixels) for each in self._labelled}
        return [each for each in samples if not keys or image_key(each.pixels) not in keys]

    def _draw_target(self, backbone: FoundationModel | None) -> TargetSample:
        target, images = self.datasets["target"], self.reading.images
        most = max(calibration_size(images), min(MOST_TARGET_IMAGES, images))
        first = self._unlabelled(self._draw(target, most)) or self._labelled[:most]
        if backbone is not None and first:
            grid = patch_grid([each.size for each in first[: calibration_size(images)]])
            most = min(most, images_that_fit(backbone, grid))
        several = target.targets()
        share = max(1, min(part_size(images), most // (2 * len(several) or 1)))
        targets = {own.name: self._unlabelled(self._draw(own, share, len(several))) for own in several}
        return TargetSample.of(first, targets, images, most)

    def _ensemble(self, drawn: TargetSample) -> tuple[dict[str, Any], Ensemble]:
        """Without heads, and with the summary's account of its norms."""
        options, chosen, start, by_look = self.options, {"norms": "source"}, self.source, list[Detector]()
        if options.calibrate and start.has_norms:
            places = ([place for place in drawn.calibration if place in own] for own in drawn.by_look)
            looks = [self._images(drawn.at(own), "Trying AdaBN") for own in places]
            chosen, start, by_look = choose_norms_by_look(start, looks, self.keeps_source, self.mirror)
        grid = patch_grid([sample.size for sample in drawn.at(drawn.calibration)])
        ensemble = Ensemble(start, self.preprocessing, [Augmentation()], options.second_opinion, grid=grid)
        return chosen, replace(ensemble, looks=drawn.looks, by_look=by_look, passes=self.passes.titled("Trying views"))

    def _try_scales(
        self, ensemble: Ensemble, pixels: Sequence[Tensor], plain: Sequence[Detections]
    ) -> dict[float, float]:
        boxes = np.cumsum([len(each.above(self.source.threshold)) for each in plain])
        pixels, classes = pixels[: max(SCALE_IMAGES, int(boxes.searchsorted(SCALE_BOXES)))], len(self.source.classes)
        detect = partial(ensemble.detect_in_view, pixels)
        side = max(min(image.shape[1:]) for image in pixels)
        return try_scales(lambda scale: mean(flip_consistency(detect, classes, self.mirror, scale)), side)

    def _labelled_images(self, ensemble: Ensemble, backbone: FoundationModel | None) -> LabelledImages | None:
        if not (pixels := [each.pixels for each in self._labelled]):
            return None
        found, truths = ensemble.compute(pixels), [relative_truth(record) for record, _ in self._labelled_records]
        images = LabelledImages(len(self.source.classes), [each.objects for each in self._labelled], found, truths)
        if backbone is None:
            logger.warning(
                "Without a second opinion, the labels can't show the detector what it misses in other images."
            )
            return images
        tokens = partial(self.passes.titled("Asking for a second opinion").tokens, backbone, grid=ensemble.grid)
        return replace(images, tokens=tokens(pixels), mirrored_tokens=tokens([p.flip(2) for p in pixels] * self.mirror))

    def _label(
        self, ensemble: Ensemble, samples: Sequence[Sample], backbone: FoundationModel | None, source: Iterator[Sample]
    ) -> tuple[np.ndarray, Fitting | None]:
        """Gives the thresholds. With a `backbone`, adds the second opinion, which learns from all other voters."""
        pixels, passes = [sample.pixels for sample in samples], self.passes.titled("Asking for a second opinion")
        ensemble.passes, classes = self.passes.titled("Labelling"), len(self.source.classes)
        found, fitting = ensemble.compute(pixels, [sample.objects for sample in samples]), None
        labelled = self._labelled_images(ensemble, backbone)
        if backbone is not None:
            examples = passes.tokens(backbone, pixels, ensemble.grid), found, *source_examples(source, backbone, passes)
            fitting = Fitting(classes, self.source.device, *examples, passes, self.seed, labelled)
            ensemble.heads, found = fitting.teaching_heads, fitting.labels
        ensemble.known = dict(zip(map(image_key, pixels), found, strict=True))
        thresholds = class_thresholds(found, classes)
        if ensemble.is_enlarged:  # sure of its large objects, it would lose the small ones. No teacher breeds errors.
            thresholds = thresholds.clip(max=CONFIDENT)
        if labelled is None:
            return thresholds, fitting
        trust = np.ones(classes) if fitting is None else fitting.trust(ensemble.heads)
        ensemble.trust = trust.tolist()
        ensemble.known |= {image_key(each.pixels): each.objects for each in self._labelled}
        merged = labelled.found if fitting is None else fitting.on_labelled(ensemble.heads)(trust)
        return labelled.thresholds(merged, thresholds), fitting

    def take(self) -> Survey:
        logger.info("Looking at the target images before training.")
        backbone, outcome = backbone_if_available(self.options.second_opinion, self.source.device)
        drawn = self._draw_target(backbone)
        chosen, ensemble = self._ensemble(drawn)
        calibration, scales, training_images = drawn.at(drawn.calibration), [1.0], self.reading.images
        images = self._images(calibration)
        plain = ensemble.detect_in_view(images.pixels, Augmentation())
        if self.options.tta:
            tried = self._try_scales(ensemble, images.pixels, plain)
            scales = suited_scales(tried)
            chosen |= {"scales": scales, "bears_mosaics": bears_mosaics(tried)}
            chosen["consistency_by_scale"] = {str(scale): round(value, 2) for scale, value in tried.items()}
            ensemble.views = teaching_views(scales, self.mirror)
        if self.options.tta or backbone is not None:  # the papers' teacher has no ensemble
            target, ensemble.threshold = self.datasets["target"], self.source.default_threshold
            ensemble.labeller_knows = target.known if isinstance(target, LabelledTarget) else ()
        most = min(MOST_SOURCE_IMAGES, training_images)
        wants_source = "source" in self.datasets and (self.keeps_source or backbone is not None)
        labelled = self._draw(self.datasets["source"], most) if wants_source else iter(())
        kept = list(itertools.islice(labelled, 2 * part_size(training_images) * self.keeps_source))
        if backbone is not None:
            chosen["backbone_type"] = backbone.model_type
        samples = calibration if backbone is None else drawn.samples
        thresholds, fitting = self._label(ensemble, samples, backbone, itertools.chain(kept, labelled))
        if self._labelled:
            boxes = sum(len(each.objects) for each in self._labelled)
            chosen["target_labels"] = {"images": len(self._labelled), "boxes": boxes, "has_head": fitting is not None}
        return Survey(
            chosen | {"second_opinion": outcome},
            thresholds,
            ensemble,
            images,
            _reference(ensemble, judging_views(scales, self.mirror), drawn, fitting, self.options),
            plain,
            any(len(sample.objects) for sample in (*calibration, *self._labelled)),
            drawn.parts(),
            self._images(kept),
            [sample.objects for sample in kept],
            training_images,
        )

"""Takes the survey: AdaBN, the ensemble's labels, the thresholds and the judge's reference boxes."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from hf_daod.batches.views import Sample
from hf_daod.core.errors import UserError
from hf_daod.core.grouping import batched
from hf_daod.core.records import Dataset, Detections
from hf_daod.inference.tta import allowed_views
from hf_daod.label_free import constants
from hf_daod.label_free.adabn import choose_norms
from hf_daod.label_free.calibration_set import CalibrationSet, draw_samples
from hf_daod.label_free.ensemble import Ensemble, image_key
from hf_daod.label_free.pseudo_labels import class_thresholds, with_external
from hf_daod.label_free.second_opinion import Fitting, images_that_fit, load_backbone, patch_grid
from hf_daod.label_free.survey import NO_SECOND_OPINION, Survey, SurveyOptions
from hf_daod.models.detector import Detector
from hf_daod.models.foundation import FoundationModel, Unavailable
from hf_daod.models.preprocessing import Preprocessing

logger = logging.getLogger(__name__)

_IMAGES_AT_A_TIME = 16  # beyond the calibration set, only tokens and boxes are kept


def _each_once(samples: Iterable[Sample]) -> Iterator[Sample]:
    """A stream of unknown length may start again. Its repeats would pass for independent images."""
    seen = set()
    for sample in samples:
        if (key := image_key(sample.pixels)) not in seen:
            seen.add(key)
            yield sample


def _backbone(location: str, device: torch.device) -> tuple[FoundationModel | None, str]:
    """And what the summary says of it."""
    if location == NO_SECOND_OPINION:
        return None, NO_SECOND_OPINION
    try:
        return load_backbone(location, device), "used"
    except Unavailable as error:
        logger.warning("Going on without a second opinion, so the run may gain less. %s", error)
        return None, "unavailable"


def _source_examples(samples: Iterator[Sample], backbone: FoundationModel) -> tuple[list[Tensor], list[Detections]]:
    if not (first := list(itertools.islice(samples, _IMAGES_AT_A_TIME))):
        return [], []
    grid = patch_grid([sample.size for sample in first])
    kept = itertools.islice(itertools.chain(first, samples), images_that_fit(backbone, grid))
    pairs = [(backbone.tokens(sample.pixels, grid), sample.objects) for sample in kept]
    return [tokens for tokens, _ in pairs], [objects for _, objects in pairs]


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
    torch.manual_seed(seed)
    share = max(4, training_images // constants.TRAINING_IMAGES_PER_CALIBRATION_IMAGE)
    count = min(constants.MOST_CALIBRATION_IMAGES, share)
    most = max(count, min(constants.MOST_TARGET_IMAGES, training_images))
    size = datasets["target"].size
    whole = size is not None and size <= min(constants.MOST_LABELLED_AHEAD, training_images)
    samples = draw_samples(datasets["target"], preprocessing, max(most, training_images * whole), seed)
    if size is None:
        samples = _each_once(samples)
    if not (first := list(itertools.islice(samples, count))):
        raise UserError(f"None of {most} random images of --target is readable. Repair or remove them.")
    backbone, outcome = _backbone(options.second_opinion, source.device)
    grid = patch_grid([sample.size for sample in first])
    most = len(first) if backbone is None else min(most, images_that_fit(backbone, grid))
    first = first[:most]
    calibration, classes = CalibrationSet([sample.pixels for sample in first], preprocessing), len(source.classes)
    if options.calibrate and not source.has_norms:
        logger.info("Leaving out AdaBN, since this %s has no batch norm in its backbone.", source.title)
    calibrates = options.calibrate and source.has_norms
    norms, detector = choose_norms(source, calibration, mirror) if calibrates else ("source", source)
    ensemble = Ensemble(detector, preprocessing, options.views(mirror), options.second_opinion, grid=grid)
    if options.tta or backbone is not None:  # the papers' teacher has no ensemble, and takes its boxes as they are
        ensemble.labeller_knows = labeller_knows
    judging_views = allowed_views(constants.JUDGING_VIEWS, mirror)
    reference = replace(ensemble, views=judging_views).detect_augmented(calibration.pixels)
    reference = ensemble.with_labeller(reference, [sample.objects for sample in first])

    keys, found, tokens = list[str](), list[Detections](), list[Tensor]()
    if backbone is not None:
        logger.info("Fitting a second opinion on the tokens of %s.", options.second_opinion)
    for chunk in batched(itertools.islice(itertools.chain(first, samples), most), _IMAGES_AT_A_TIME):
        pixels = [sample.pixels for sample in chunk]
        keys += map(image_key, pixels)
        found += ensemble.compute(pixels, [sample.objects for sample in chunk])  # it has no heads yet
        tokens += [] if backbone is None else [backbone.tokens(image, grid) for image in pixels]
    if backbone is not None:
        most = min(constants.MOST_SOURCE_IMAGES, most)
        labelled = draw_samples(datasets["source"], preprocessing, most, seed) if "source" in datasets else iter(())
        fitting = Fitting(classes, source.device, tokens, found, *_source_examples(labelled, backbone))
        ensemble.heads = fitting.teaching_heads()
        found = fitting.merged(ensemble.heads)
        reference = fitting.reference(reference, found)
    ensemble.known = dict(zip(keys, found, strict=True))

    for chunk in batched(samples if whole and (options.tta or ensemble.heads) else (), _IMAGES_AT_A_TIME):
        pixels = [sample.pixels for sample in chunk]
        answers = ensemble.compute(pixels, [sample.objects for sample in chunk])
        ensemble.known |= zip(map(image_key, pixels), answers, strict=True)

    if not ensemble.labeller_knows:  # external labels are certain to the judge, whatever their scores
        external = [sample.objects.above(options.fixed_threshold) for sample in first]
        reference = list(map(with_external, reference, (replace(own, scores=own.scores**0) for own in external)))
    chosen, plain = {"norms": norms, "second_opinion": outcome}, calibration.detect(detector)
    has_external = any(len(sample.objects) for sample in first)
    return Survey(chosen, class_thresholds(found, classes), ensemble, calibration, reference, plain, has_external)

"""Decides once, when a run begins, whether it may mirror images."""

import logging
from collections.abc import Sequence
from typing import Literal

from hf_daod.core.records import Dataset
from hf_daod.inference.tta import Augmentation
from hf_daod.label_free.calibration_set import CalibrationSet, draw_samples
from hf_daod.label_free.mirroring import handed_names, turned_classes
from hf_daod.models.detector import Detector
from hf_daod.models.preprocessing import Preprocessing

logger = logging.getLogger(__name__)

_IMAGES_ASKED = 32
_LEAST_SCORE = 0.5  # as a share of the detector's threshold, since it is less sure in a new domain
_CLASSES_NAMED = 4


def mirrors_by_names(option: bool | Literal["auto"], classes: Sequence[str]) -> bool:
    if option is False or not (handed := handed_names(classes)):
        return bool(option)
    names = ", ".join(handed[:_CLASSES_NAMED])
    if option == "auto":
        logger.info("Not mirroring images, since a mirror changes classes such as %s. --mirror true does.", names)
        return False
    logger.warning("Mirroring images may corrupt classes such as %s. --mirror false turns it off.", names)
    return True


def mirrors_by_answers(detector: Detector, preprocessing: Preprocessing, dataset: Dataset, seed: int) -> bool:
    """False if the detector, which is in evaluation mode, gives a class's mirror images another class."""
    samples = draw_samples(dataset, preprocessing, _IMAGES_ASKED, seed)
    images = CalibrationSet([sample.pixels for sample in samples], preprocessing)
    least = _LEAST_SCORE * detector.threshold
    plain = [found.above(least) for found in images.detect(detector)]
    mirrored = [found.above(least) for found in images.detect(detector, Augmentation(mirrored=True))]
    if turned := turned_classes(plain, mirrored, len(detector.classes)):
        first, second = (detector.classes[label] for label in turned[0])
        logger.info(
            "Not mirroring images, since to the detector a mirror swaps %s and %s. --mirror true does.", first, second
        )
    return not turned

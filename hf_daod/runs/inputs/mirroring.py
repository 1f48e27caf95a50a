"""Whether a run may mirror images. A mirrored left arrow is a right one, and a mirrored 3 is no digit."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from typing import Literal

import numpy as np

from hf_daod.core.records import Dataset, Detections
from hf_daod.inference.passes import Passes
from hf_daod.inference.tta import SAME_OBJECT, Augmentation, overlaps, suppressed
from hf_daod.models.detector import Detector
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.pseudo_labels.labelling import Reading
from hf_daod.selection.calibration_set import CalibrationSet
from hf_daod.selection.sampling import as_samples, draw_records

logger = logging.getLogger(__name__)

_IMAGES_ASKED = 32
_LEAST_SCORE = 0.5  # as a share of the detector's threshold, since it is less sure in a new domain
_CLASSES_NAMED = 4
_SIDES = re.compile(
    r"\b(left|right)(wards?|most|hand(ed)?|turn|arrow)?\b|\b(counter|anti)?clockwise\b|\bc?cw\b"
    r"|\b(north|south)?(east|west)(bound|wards?)?\b"
    r"|\b(links|rechts|linke[rs]?|rechte[rs]?|gauche|droite?|izquierd[ao]|derech[ao]|esquerd[ao]|direit[ao])\b"
    r"|\b(sinistr[ao]|destr[ao]|(на|в)?(лев|прав)(о|ый|ая|ое))\b|[左右←→↖↗↘↙⬅➡]|왼쪽|오른쪽|[좌우]회전"
)
# A number or a letter with a word that says so. In `class 1` or `type b` it only tells classes apart.
_WRITING = re.compile(
    r"\b(digit|number|num|letter|char|character|limit|speed) (\d+|\w)\b|\b\d+ (kmh?|kph|mph)\b"
    r"|^(\d+|zero|one|two|three|four|five|six|seven|eight|nine)$"
)
# Fewer objects may turn by chance. A detector that merely confuses two classes keeps as many as it turns.
_LEAST_TURNED, _TURNED_PER_KEPT = 6, 3


def _words(name: str) -> str:
    """`turnLeft_2` as `turn left 2`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\d)(?=\D)|(?<=\D)(?=\d)|[_\-/.,:()]", " ", name)
    return " ".join(spaced.casefold().split())


def _is_letter(words: str) -> bool:
    """A Chinese character is a word."""
    return len(words) == 1 and "LETTER" in unicodedata.name(words, "")


def handed_names(classes: Sequence[str]) -> list[str]:
    """The classes whose names say that a mirror changes them."""
    words = {name: _words(name) for name in classes}
    known = set(words.values())

    def has_twin(own: str) -> bool:
        """As `hand_L` has in `hand_R`, and `keepleft` in `keepright`."""
        swaps = ((r"\bl\b", "r"), (r"\br\b", "l"), ("left", "right"), ("right", "left"))
        return any(re.sub(side, other, own) in known for side, other in swaps if re.search(side, own))

    return [
        name
        for name, own in words.items()
        if _SIDES.search(own) or _WRITING.search(own) or _is_letter(own) or has_twin(own)
    ]


def turned_classes(plain: Sequence[Detections], mirrored: Sequence[Detections], classes: int) -> list[tuple[int, int]]:
    """Pairs of classes that turn into each other. The boxes on the mirror images are placed in the originals."""
    counts = np.zeros((classes, classes), np.int64)  # objects by their class in the image, and in its mirror image
    for pair in zip(plain, mirrored, strict=True):
        first, second = (suppressed(found, SAME_OBJECT, by_class=False) for found in pair)
        rows, columns = np.nonzero(overlaps(first, second) > SAME_OBJECT)
        np.add.at(counts, (first.labels[rows], second.labels[columns]), 1)
    turned, kept = np.triu(counts + counts.T, 1), counts.diagonal()[:, None] + counts.diagonal()
    return [(a, b) for a, b in np.argwhere((turned >= _LEAST_TURNED) & (turned >= _TURNED_PER_KEPT * kept)).tolist()]


def mirrors_by_names(option: bool | Literal["auto"], classes: Sequence[str]) -> bool:
    if option is False or not (handed := handed_names(classes)):
        return bool(option)
    names = ", ".join(handed[:_CLASSES_NAMED])
    if option == "auto":
        logger.info("Not mirroring images, since a mirror changes classes such as %s. --mirror true does.", names)
        return False
    logger.warning("Mirroring images may corrupt classes such as %s. --mirror false turns it off.", names)
    return True


def mirrors_by_answers(
    detector: Detector, preprocessing: Preprocessing, dataset: Dataset, seed: int, bf16: bool = False
) -> bool:
    """False if the detector, which is in evaluation mode, gives a class's mirror images another class."""
    samples = as_samples(draw_records(dataset, _IMAGES_ASKED, Reading(seed, _IMAGES_ASKED)), preprocessing)
    images = CalibrationSet([sample.pixels for sample in samples], preprocessing, Passes(bf16))
    least = _LEAST_SCORE * detector.threshold
    plain = [found.above(least) for found in images.detect(detector)]
    mirrored = [found.above(least) for found in images.detect(detector, Augmentation(mirrored=True))]
    if turned := turned_classes(plain, mirrored, len(detector.classes)):
        first, second = (detector.classes[label] for label in turned[0])
        logger.info(
            "Not mirroring images, since to the detector a mirror swaps %s and %s. --mirror true does.", first, second
        )
    return not turned

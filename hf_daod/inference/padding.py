"""Finds how a model learnt its padded canvas, which none of its files says.

transformers' guide drops the processor's pixel mask, and other scripts keep it. Run the other way, a model squashes or
stretches its boxes. So an image's content is moved, and the right way is that in which the boxes move as far.
"""

import copy
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from statistics import mean

import numpy as np
from torch import Tensor

from hf_daod.batches.views import read_pixels, resize_to_bytes
from hf_daod.core.grouping import batched
from hf_daod.core.records import Detections, Record
from hf_daod.data.images.decoding import UnreadableImage
from hf_daod.data.tiles import some_tiles
from hf_daod.inference.predictor import best_classes, in_batches
from hf_daod.inference.tta import SAME_OBJECT, overlaps, suppressed
from hf_daod.models import runtime
from hf_daod.models.detector import Detector, Padding
from hf_daod.models.predict_only.stock_detector import StockDetector
from hf_daod.models.preprocessing import Preprocessing

logger = logging.getLogger(__name__)

IMAGES_AT_A_TIME, _MOST_IMAGES = 8, 48
_MOST_FILLED = 0.8  # of the canvas's side. Without padding, all ways are the same.
_ROLLS = (0.25, 0.5, 0.75)  # shares of the padded side
_NEAR_THE_BEST = 0.8  # of an image's highest score
_HEAD_START = 1.05  # of the likeliest way
_CLEAR_LEAD = 1.5  # in images whose objects are all found again
_WORDS = {"masked": "with a pixel mask", "visible": "without a pixel mask", "excluded": "with boxes of the image alone"}


def _padded_side(pixels: Tensor, preprocessing: Preprocessing) -> tuple[Tensor, int]:
    """The image, cut if it fills the canvas, and its dimension that has most padding."""
    assert preprocessing.pad_size is not None
    side = int(np.argmin(np.divide(pixels.shape[1:], preprocessing.pad_size)))
    length = min(pixels.shape[1 + side], round(_MOST_FILLED * preprocessing.pad_size[side]))
    return pixels.narrow(1 + side, 0, length), 1 + side


def _surest(found: Detections) -> Detections:
    return suppressed(found.above(_NEAR_THE_BEST * found.scores.max()), SAME_OBJECT, by_class=False)


def _found_again(plain: Detections, rolled: Detections, share: float, dimension: int) -> float:
    """From 0 to 1. `rolled` are on the image whose content has moved by this share of a side, and wrapped around."""
    boxes, columns = rolled.boxes.copy(), [1, 3] if dimension == 1 else [0, 2]
    centres = boxes[:, columns].mean(1, keepdims=True)
    boxes[:, columns] += (centres - share) % 1 - centres
    return float((overlaps(plain, replace(rolled, boxes=boxes)) ** 2).max(1, initial=0).sum() / max(1, len(plain)))


def _steadiness(detector: Detector, preprocessing: Preprocessing, pixels: Tensor, dimension: int) -> float:
    """From 0 to 1. An image in which the detector is sure of nothing counts for less."""
    images = [pixels.roll(round(share * pixels.shape[dimension]), dimension) for share in (0, *_ROLLS)]
    with runtime.plain_inference(detector.device):
        found = in_batches(lambda own: best_classes(detector.predict(own)), images, preprocessing, detector.device)
    plain, *rolled = map(_surest, found)
    again = mean(_found_again(plain, own, share, dimension) for own, share in zip(rolled, _ROLLS, strict=True))
    return again * min(1, float(found[0].scores.max()) / detector.threshold)


@dataclass
class PaddingTrial:
    detector: Detector | StockDetector
    preprocessing: Preprocessing
    _evidence: Counter[Padding] = field(default_factory=Counter)
    _images: int = 0

    @property
    def is_open(self) -> bool:
        return isinstance(self.detector, Detector) and not self.detector.is_padding_known

    def look_at(self, records: Sequence[Record]) -> None:
        """The detector takes the way that leads so far. It records one that leads clearly."""
        detector = self.detector
        assert isinstance(detector, Detector)
        views = []
        for record in (view for own in records for view in some_tiles(own, self.preprocessing.tile)):
            with suppress(UnreadableImage):
                pixels = resize_to_bytes(read_pixels(record), self.preprocessing)
                views.append(_padded_side(pixels, self.preprocessing))
        # An export that records no way has learnt to exclude the padding, unless it was trained on since.
        ways: list[Padding] = ["excluded", "masked", "visible"] if detector.is_export else ["visible", "masked"]
        for way in ways:
            tried = copy.copy(detector)
            tried.padding = way
            again = sum(_steadiness(tried, self.preprocessing, *view) for view in views)
            self._evidence[way] += again * (_HEAD_START if way == ways[0] else 1)  # type: ignore[assignment]
        (detector.padding, best), (_, second) = self._evidence.most_common(2)
        is_first, self._images = not self._images, self._images + len(views)
        if best - second > _CLEAR_LEAD:
            detector.record_padding(detector.padding)
            logger.info(
                "The model pads its images, and its boxes show that it was trained %s.", _WORDS[detector.padding]
            )
        elif self._images >= _MOST_IMAGES:
            self._conclude_in_doubt(detector)
        elif is_first and len(records) < IMAGES_AT_A_TIME:  # no more may come
            self._warn(detector)

    def _warn(self, detector: Detector) -> None:
        logger.warning(
            "The model pads its images, and these don't show clearly how it was trained. It seems to be %s. To be "
            "sure, set detection_padding in its config.json: to visible if training had no pixel_mask, as in "
            "transformers' guide, and to masked if it had.",
            _WORDS[detector.padding],
        )

    def _conclude_in_doubt(self, detector: Detector) -> None:
        detector.record_padding(detector.padding)
        self._warn(detector)

    def settle(self, records: Iterable[Record]) -> None:
        """On as many of the first records as it takes."""
        chunks = batched(islice(records, _MOST_IMAGES), IMAGES_AT_A_TIME) if self.is_open else iter(())
        while self.is_open and (chunk := next(chunks, None)):
            self.look_at(chunk)
        if self.is_open and isinstance(self.detector, Detector):
            self._conclude_in_doubt(self.detector)

"""The names of suggested images. Each has a digest of its model-labelled boxes, which outlives any labelling tool."""

import logging
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np
import xxhash

from hf_daod.core.class_names import class_key
from hf_daod.core.errors import UserError
from hf_daod.core.records import Dataset

logger = logging.getLogger(__name__)

_MARK = re.compile(r"-model-([0-9a-f]{8})")
_LONGEST_STEM = 60


def _digest(boxes: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> str:
    """Boxes are corners in pixels. Suggested ones are whole, so no format's rounding changes them."""
    rows = zip((class_key(classes[label]) for label in labels), boxes.round().astype(int).tolist(), strict=True)
    return xxhash.xxh32_hexdigest(ascii(sorted(rows)).encode())


def marked_stem(number: int, name: str, boxes: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> str:
    """`name` may be anything, and no separator survives."""
    path = PurePosixPath(name)
    stem = re.sub(r"[^\w-]+", "_", path.name if "#t=" in name else path.stem, flags=re.ASCII)
    return f"{number:02d}_{_MARK.sub('', stem)[-_LONGEST_STEM:]}-model-{_digest(boxes, labels, classes)}"


def require_corrections(dataset: Dataset) -> None:
    """Refuse labels that are all still the model's own."""
    unchanged = [
        (mark := _MARK.search(record.name)) is not None and mark[1] == _digest(own.boxes, own.labels, dataset.classes)
        for record in dataset
        if (own := record.annotations) is not None
    ]
    if unchanged and all(unchanged):
        raise UserError(
            f"{dataset.name} has the boxes of `hf-daod suggest`, and none was corrected. They are model-labelled, and "
            "would teach the detector its own errors. Correct them in a labelling tool, and give its export."
        )
    if any(unchanged):
        logger.warning(
            "%d of the %d images of %s still have the suggested boxes. Were those checked too?",
            *(sum(unchanged), len(unchanged), dataset.name),
        )

"""Which images to label: random ones, without near copies. docs/accuracy.md has the choices that did no better."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
from PIL import Image

from hf_daod.core.records import Record
from hf_daod.data.images.decoding import UnreadableImage, decode

_SIDE = 32  # of a thumbnail
_NEAR_COPY = 0.02  # the root mean square difference of two thumbnails, from 0 to 1


def _with_thumbnails(records: Iterable[Record]) -> Iterator[tuple[Record, np.ndarray]]:
    for record in records:
        with suppress(UnreadableImage):
            yield record, np.asarray(decode(record).resize((_SIDE, _SIDE), Image.Resampling.BOX), np.float32) / 255


def without_near_copies(records: Iterable[Record], labelled: Iterable[Record]) -> Iterator[Record]:
    """The readable ones that are unlike those before them, and unlike those labelled."""
    seen = [thumbnail for _, thumbnail in _with_thumbnails(labelled)]
    for record, own in _with_thumbnails(records):
        if all(np.square(own - other).mean() > _NEAR_COPY**2 for other in seen):
            seen.append(own)
            yield record

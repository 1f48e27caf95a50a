"""Tell when a model's input size is too small for the data's objects."""

import logging
from contextlib import suppress
from itertools import islice

import numpy as np

from hf_daod.core.records import Dataset, Frame
from hf_daod.data.cleaning import box_areas
from hf_daod.data.images.decoding import UnreadableImage, image_size
from hf_daod.models.preprocessing import Preprocessing

logger = logging.getLogger(__name__)

_IMAGES_JUDGED = 32
_TINY_SIDE = 3  # pixels; a backbone's finest features are 8 apart
_MANY = 0.1  # a share of the objects
_STEEP_SHRINKING = 10  # times; without labels, this alone is told


def warn_of_shrinking(dataset: Dataset, preprocessing: Preprocessing) -> None:
    """Log a sentence if resizing leaves too little of the objects in the first images."""
    factors, sides = list[float](), [np.empty(0)]
    for record in islice(dataset, _IMAGES_JUDGED):
        if factors and callable(record.image) and not record.size:
            continue  # one download is enough to pay for a warning
        with suppress(UnreadableImage):
            width, height = record.size or image_size(record)
            factors.append(np.sqrt(width * height / np.prod(preprocessing.resized((height, width)))))
            if record.annotations is not None:
                sides.append(np.sqrt(box_areas(record.annotations.boxes)) / factors[-1])
        if isinstance(record.image, Frame):
            break  # the next have the same size, and a still camera's may be minutes away
    factor, tiny = np.median(factors or [1]), np.concatenate(sides) < _TINY_SIDE
    if len(tiny) and factor > 1 and tiny.mean() >= _MANY:
        effect = f"{tiny.mean():.0%} of the objects are left smaller than {_TINY_SIDE} pixels, too small to be found"
    elif not len(tiny) and factor >= _STEEP_SHRINKING:
        effect = f"objects under {_TINY_SIDE * factor:.0f} pixels become too small to be found"
    else:
        return
    logger.warning(
        f"The images of {dataset.name} shrink {factor:.3g} times to the model's input size, and {effect}. "
        "Cut the images into tiles, or train with a larger --image_size."
    )

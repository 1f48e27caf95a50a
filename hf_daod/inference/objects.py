"""An image's confident detections, as a user wants them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hf_daod.data.cleaning import clean_boxes
from hf_daod.inference.predictor import Result


@dataclass(frozen=True)
class Prediction:
    """The objects in one image, best first."""

    image: str  # its path inside the data
    width: int
    height: int
    boxes: np.ndarray  # (n, 4): x1, y1, x2, y2 in pixels, inside the image
    scores: np.ndarray  # (n,)
    labels: np.ndarray  # (n,) into the model's classes
    names: tuple[str, ...]  # the class of each box


def confident(result: Result, classes: Sequence[str], threshold: float) -> Prediction:
    """A box that passes the threshold in several classes keeps its best, since an object has one label."""
    found, (height, width) = result.detections, result.size
    boxes, has_area = clean_boxes(found.boxes, (width, height), Counter())
    rows = np.sort(np.unique(found.boxes, axis=0, return_index=True)[1])
    rows = rows[has_area[rows] & (found.scores[rows] > threshold)]
    names = tuple(classes[label] for label in found.labels[rows])
    return Prediction(result.record.name, width, height, boxes[rows], found.scores[rows], found.labels[rows], names)

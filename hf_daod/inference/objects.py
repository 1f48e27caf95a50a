"""An image's confident detections, as a user wants them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hf_daod.core.records import Detections, Frame
from hf_daod.data.cleaning import clean_boxes
from hf_daod.inference.predictor import Result


@dataclass(frozen=True)
class Prediction(Detections):
    """The objects in one image, best first. Boxes are in pixels, inside the image."""

    image: str  # its path inside the data
    width: int
    height: int
    names: tuple[str, ...]  # the class of each box
    video: str | None = None  # for a frame, its video's path inside the data
    time: float | None = None  # and the seconds since that video's first frame


def confident(result: Result, classes: Sequence[str], threshold: float) -> Prediction:
    """A box that passes the threshold in several classes keeps its best, since an object has one label."""
    found, (height, width) = result.detections, result.size
    clipped, has_area = clean_boxes(found.boxes, (width, height), Counter())
    firsts = np.sort(np.unique(found.boxes, axis=0, return_index=True)[1])
    kept = replace(found, boxes=clipped).only(firsts[has_area[firsts]]).above(threshold)
    names = tuple(classes[label] for label in kept.labels)
    prediction = Prediction(kept.boxes, kept.labels, kept.scores, result.record.name, width, height, names)
    frame = result.record.image
    return replace(prediction, video=frame.video_name, time=frame.time) if isinstance(frame, Frame) else prediction

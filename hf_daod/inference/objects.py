"""An image's confident detections, as a user wants them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from hf_daod.core.errors import require
from hf_daod.core.records import Detections, Frame
from hf_daod.data.cleaning import clean_boxes

if TYPE_CHECKING:
    from hf_daod.inference.predictor import Result


@dataclass(frozen=True)
class Prediction(Detections):
    """The objects in one image, best first. Boxes are in pixels, inside the image."""

    image: str  # its path inside the data; for an image in memory, its index
    width: int
    height: int
    names: tuple[str, ...]  # the class of each box
    video: str | None = None  # for a frame, its video's path inside the data
    time: float | None = None  # and the seconds since that video's first frame
    frame: int | None = None  # and its number, from 0


def check_threshold(threshold: float | None) -> None:
    require(threshold is None or 0 <= threshold <= 1, "threshold", "from 0 to 1")


def of_labels(found: Detections, labels: Sequence[int] | None) -> Detections:
    """None stands for all."""
    return found if labels is None else found.only(np.isin(found.labels, labels))


def confident(
    result: "Result", classes: Sequence[str], threshold: float, labels: Sequence[int] | None = None
) -> Prediction:
    """A box that passes the threshold in several classes keeps its best, since an object has one label.

    It is left out if that isn't among `labels`.
    """
    found, (height, width) = result.detections.above(threshold), result.size
    clipped, has_area = clean_boxes(found.boxes, (width, height), Counter())
    firsts = np.sort(np.unique(found.boxes, axis=0, return_index=True)[1])
    if result.most is not None:  # joining tiles has moved the box of each class a little
        from hf_daod.inference.seams import unrivalled

        firsts = unrivalled(found)
    kept = of_labels(replace(found, boxes=clipped).only(firsts[has_area[firsts]]), labels)
    names = tuple(classes[label] for label in kept.labels)
    prediction = Prediction(kept.boxes, kept.labels, kept.scores, result.record.name, width, height, names)
    if isinstance(frame := result.record.image, Frame):
        return replace(prediction, video=frame.video_name, time=frame.time, frame=frame.number)
    return prediction

"""Clip boxes to their image, drop the empty ones, and count what was wrong."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from hf_daod.core.records import Annotations, Dataset

logger = logging.getLogger(__name__)

CLIPPED = "boxes past the image's edge, clipped"
DROPPED = "boxes of no area or outside the image, dropped"
CROWDED_FROM = 101  # objects in one image
CROWDED = "images with over 100 objects, of which scores count only the 100 best detections without --tile"
FILES_NAMED, _FILES_LOGGED = 20, 3  # of each problem
_ROUNDING = 1.0  # pixels past the edge that inclusive corners and rounded fractions explain: clipped, not counted


def box_areas(boxes: np.ndarray) -> np.ndarray:
    """(n,) areas of (n, 4) corners."""
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def clean_boxes(boxes: np.ndarray, sizes: ArrayLike | None, problems: Counter[str]) -> tuple[np.ndarray, np.ndarray]:
    """The (n, 4) corners clipped, and an (n,) mask of those to keep. Adds to `problems`.

    `sizes` is one (width, height) or one for each box. Where it is None or 0, the box isn't clipped.
    """
    limits = np.tile(np.zeros(2) if sizes is None else np.asarray(sizes, np.float64), 2)
    clipped = np.where(limits > 0, np.clip(boxes, 0, limits), boxes)
    keep = np.isfinite(boxes).all(1) & (clipped[:, 2:] > clipped[:, :2]).all(1)
    moved = ((boxes < clipped - _ROUNDING) | (boxes > clipped + _ROUNDING)).any(1)
    problems += Counter({CLIPPED: int((moved & keep).sum()), DROPPED: int((~keep).sum())})
    return clipped, keep


def clean_annotations(
    boxes: ArrayLike,
    labels: ArrayLike,
    size: tuple[int, int] | None,
    problems: Counter[str],
    crowd: ArrayLike | None = None,
    areas: ArrayLike | None = None,
) -> Annotations:
    """One image's objects after `clean_boxes`. An area that is absent or NaN becomes the box's."""
    corners, keep = clean_boxes(np.asarray(boxes, np.float64).reshape(-1, 4), size, problems)
    if keep.sum() >= CROWDED_FROM:
        problems[CROWDED] += 1

    def kept(values: ArrayLike | None, default: float, dtype: type) -> np.ndarray:
        return np.broadcast_to(np.asarray(default if values is None else values, dtype), keep.shape)[keep]

    return Annotations(
        boxes=corners[keep],
        labels=kept(labels, 0, np.int64),
        crowd=kept(crowd, False, bool),
        difficult=kept(None, False, bool),
        areas=fill_areas(kept(areas, np.nan, np.float64), corners[keep]),
    )


def fill_areas(stated: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """The stated areas, and the box's where the file states none that is positive."""
    return np.where(stated > 0, stated, box_areas(boxes))


def describe_problem(problem: str, count: int, files: Sequence[str]) -> str:
    """With its count, and the files that are given."""
    return f"{problem}: {count:,}" + (f" ({', '.join(files)}{', ...' * (count > len(files))})" if files else "")


def why_no_labels(dataset: Dataset) -> str:
    """Sentences on what it holds that may be its labels."""
    files = dataset.problem_files.items()
    told = (describe_problem(own, dataset.problems[own], names[:_FILES_LOGGED]) for own, names in files)
    return "".join(f" It has {each}." for each in told if "label" in each or "boxes" in each)


def log_problems(name: str, problems: Mapping[str, int], files: Mapping[str, Sequence[str]]) -> None:
    """One line for all that was wrong with a dataset."""
    if lines := [describe_problem(each, problems[each], files.get(each, ())[:_FILES_LOGGED]) for each in problems]:
        logger.warning("%s: %s.", name, "; ".join(lines))

"""Which images are most worth labelling: one of each kind, and of its kind a typical one that has objects.

Not those that the detector is least sure of: the labels also weigh its vote, and its worst images would silence it.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning

from hf_daod.core.records import Detections
from hf_daod.data.images.decoding import decode
from hf_daod.inference.predictor import Result
from hf_daod.inference.tta import FAINT, SAME_OBJECT, on_common_scale, suppressed

_SIDE, _COARSE = 32, 4  # of a thumbnail, and of the part of it that tells kinds apart
_NEAR_COPY = 0.02  # the root mean square difference of two thumbnails, from 0 to 1


@dataclass(frozen=True)
class Candidate:
    thumbnail: np.ndarray  # (side, side, 3), from 0 to 1
    found: Detections  # with scores on the common scale

    @classmethod
    def of(cls, result: Result, threshold: float) -> "Candidate":
        thumbnail = np.asarray(decode(result.record).resize((_SIDE, _SIDE), Image.Resampling.BOX), np.float32) / 255
        found = on_common_scale(result.detections, np.clip(threshold, 0.01, 0.99)).above(FAINT)
        return cls(thumbnail, suppressed(found, SAME_OBJECT))

    @property
    def objects(self) -> float:
        return float((self.found.scores**2).sum())


def _features(candidates: Sequence[Candidate]) -> np.ndarray:
    """Coarse colours, detail and the classes found, of which each group has the same weight."""
    thumbnails = np.stack([each.thumbnail for each in candidates])
    cells = thumbnails.reshape(-1, _COARSE, _SIDE // _COARSE, _COARSE, _SIDE // _COARSE, 3)
    classes = 1 + max(each.found.labels.max(initial=0) for each in candidates)
    masses = np.array([np.bincount(each.found.labels, each.found.scores**2, classes) for each in candidates])
    groups = (own.reshape(len(own), -1) for own in (cells.mean((2, 4)), cells.std((2, 4)), np.sqrt(masses)))
    return np.hstack([own / max(np.sqrt(own.var(0).sum()), 1e-6) for own in groups])


def most_worth_labelling(
    candidates: Sequence[Candidate], labelled: Sequence[Candidate], count: int, seed: int
) -> list[int]:
    """Places of up to `count` candidates. None is a near copy of another, or of a labelled image."""
    both = [*candidates, *labelled]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # of fewer distinct images than kinds
        means = KMeans(min(count + len(labelled), len(both)), n_init=1, random_state=seed)
        distances = means.fit_transform(_features(both))  # (images, kinds)
    kinds, objects = distances.argmin(1), np.array([each.objects for each in both])
    is_sparse = objects < [np.median(objects[kinds == kind]) for kind in kinds]
    sizes, taken = np.bincount(kinds), np.bincount(kinds[len(candidates) :], minlength=kinds.max() + 1)
    left = sorted(range(len(candidates)), key=lambda place: (is_sparse[place], distances[place].min()))
    thumbnails, chosen = [each.thumbnail for each in labelled], list[int]()
    while left and len(chosen) < count:
        left.remove(place := min(left, key=lambda place: (taken[kinds[place]], -sizes[kinds[place]])))
        own = candidates[place].thumbnail
        if all(np.square(own - other).mean() > _NEAR_COPY**2 for other in thumbnails):
            chosen.append(place)
            thumbnails.append(own)
            taken[kinds[place]] += 1
    return chosen

"""The difference between two detectors' AP50 on the same images, with a paired bootstrap interval."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from hf_daod.core.records import Annotations, Detections
from hf_daod.evaluation.scoring import DETECTION_LIMITS, matches_by_class, scored_labels, weighted_ap50

_RESAMPLES, _CONFIDENCE = 1000, 0.95
LEAST_SCENES = 5  # with objects. Fewer tell too little of how scenes differ.


def _interval(difference: float, resampled: np.ndarray, scenes: int) -> dict[str, float | None]:
    """Plain percentiles are too narrow for few scenes. These are widened as Student's t is (Hesterberg, 2015)."""
    if scenes < LEAST_SCENES:
        return {"AP50": difference, "low": None, "high": None}
    tail = special.ndtr(np.sqrt(scenes / (scenes - 1)) * special.stdtrit(scenes - 1, (1 - _CONFIDENCE) / 2))
    low, high = np.nanquantile(resampled, [tail, 1 - tail]).tolist()
    return {"AP50": difference, "low": low, "high": high}


def compare(
    truths: Sequence[Annotations],
    first: Sequence[Detections],
    second: Sequence[Detections],
    scenes: np.ndarray,
    classes: Sequence[str],
    scored: Sequence[str] | None = None,
    limit: int | None = DETECTION_LIMITS[-1],
) -> dict[str, Any]:
    """What the first gains over the second, as plain JSON. `scenes` numbers each image's, from 0."""
    ours, theirs = (matches_by_class(truths, found, limit) for found in (first, second))
    labels, count = [label for label in scored_labels(classes, scored) if label in ours], int(scenes.max()) + 1

    def gains(weights: np.ndarray) -> list[float]:
        return [weighted_ap50(ours[label], weights) - weighted_ap50(theirs[label], weights) for label in labels]

    rng, whole = np.random.default_rng(0), gains(np.ones(len(truths)))
    draws = (np.bincount(rng.integers(count, size=count), minlength=count)[scenes] for _ in range(_RESAMPLES))
    resampled = np.ma.masked_invalid(list(map(gains, draws)))  # (resamples, labels)
    showing = [set(scenes[ours[label].object_images].tolist()) for label in labels]
    by_class = {
        classes[label]: _interval(gain, column.compressed(), len(own))
        for label, gain, column, own in zip(labels, whole, resampled.T, showing, strict=True)
    }
    mean = _interval(float(np.mean(whole)), resampled.mean(1).compressed(), len(set().union(*showing)))
    return mean | {"images": len(truths), "scenes": count, "per_class": by_class}


def as_range(gain: Mapping[str, Any]) -> str:
    return "too few" if gain["low"] is None else f"{gain['low']:+.1f} to {gain['high']:+.1f}"


def in_words(gain: Mapping[str, Any]) -> str:
    """Of what `compare` gave."""
    images = f"{gain['images']:,} images" + f" of {gain['scenes']:,} scenes" * (gain["scenes"] != gain["images"])
    if gain["low"] is None:
        return (
            f"The difference in AP50 is {gain['AP50']:+.1f}, but {images} are too few to tell if that holds on others."
        )
    words = f"The difference in AP50 is {gain['AP50']:+.1f}, with a 95% interval from {as_range(gain)} on {images}."
    is_open = gain["low"] <= 0 <= gain["high"] and gain["low"] < gain["high"]
    return words + " Those are too few to tell which detector is better." * is_open

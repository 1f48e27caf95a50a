"""AdaBN: the backbone's batch-norm statistics measured again on the target, where that clearly helps."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from hf_daod.inference.passes import image_key, weights_key
from hf_daod.models.detector import Detector
from hf_daod.selection.calibration_set import CalibrationSet
from hf_daod.selection.consistency import Consistency, flip_consistency
from hf_daod.selection.constants import (
    ADABN_CONSISTENCY,
    ADABN_GAIN,
    ADABN_IMAGES,
    CONSISTENCY_DOUBT,
    FIRST_ADABN_IMAGES,
)


def _with_norms_of(detector: Detector, images: CalibrationSet) -> dict[str, Detector]:
    """Copies with new statistics, in the "stem" and in the whole "backbone". One pass measures both."""

    key = " ".join(map(image_key, images.pixels))
    (statistics,) = images.passes.tensors(
        f"norms of {weights_key(detector)}, {images.preprocessing}",
        detector.norms_of,
        [(key, images.crops(detector.device))],
    )
    return {part: detector.with_norms(statistics, stem_only=part == "stem") for part in ("stem", "backbone")}


def _may_be_taken(own: Consistency, source: Consistency, doubt: float) -> bool:
    return np.subtract(own, source).max() + doubt >= ADABN_GAIN and own.pooled + doubt >= ADABN_CONSISTENCY


def choose_norms(detector: Detector, images: CalibrationSet, mirror: bool = True) -> tuple[dict[str, Any], Detector]:
    """The summary's account, and the "source" detector or a copy with new statistics in its "stem" or "backbone".

    The images are doubled until no copy could still be taken, or all have been seen.
    """
    images, count = images.first(ADABN_IMAGES), FIRST_ADABN_IMAGES
    candidates, values = {"source": detector} | _with_norms_of(detector, images), dict[str, Consistency]()
    running = list(candidates)
    while len(running) > 1:
        is_last = count >= len(images.pixels)
        for name in running:
            values[name] = flip_consistency(
                partial(images.first(count).detect, candidates[name]), len(detector.classes), mirror
            )
        if is_last:
            break
        doubt = CONSISTENCY_DOUBT / count**0.5
        running = [name for name in running if name == "source" or _may_be_taken(values[name], values["source"], doubt)]
        count *= 2
    best = max(running, key=lambda name: sum(values[name]))
    norms = best if _may_be_taken(values[best], values["source"], 0) else "source"
    measured = {name: {key: round(value, 2) for key, value in own._asdict().items()} for name, own in values.items()}
    return {"norms": norms, "consistency": measured}, candidates[norms]


def choose_norms_by_look(
    source: Detector, looks: Sequence[CalibrationSet], keeps_source: bool, mirror: bool
) -> tuple[dict[str, Any], Detector, list[Detector]]:
    """The summary's account, the detector that the student starts from, and each look's if they differ from that.

    The student has to serve all looks, and perhaps the source, so it takes the mean of their statistics.
    """
    most = max(ADABN_IMAGES // len(looks), ADABN_IMAGES // 2)
    trials = [choose_norms(source, own.first(most), mirror) for own in looks]
    accounts, by_look = [account for account, _ in trials], [detector for _, detector in trials]
    norms = max((own["norms"] for own in accounts), key=("source", "stem", "backbone").index)
    account, served = {"norms": norms, "norms_by_look": accounts}, by_look + [source] * keeps_source
    if norms == "source" or len(served) == 1:
        return account, served[0], []
    start = source.frozen_copy()
    for name, buffer in start.named_buffers():
        if "running_" in name:
            buffer.copy_(torch.stack([own.get_buffer(name) for own in served]).mean(0))
    return account, start, by_look

"""AdaBN: the backbone's batch-norm statistics measured again on the target, where that clearly helps."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from hf_daod.models.detector import Detector
from hf_daod.selection.calibration_set import CalibrationSet
from hf_daod.selection.consistency import flip_consistency
from hf_daod.selection.constants import ADABN_CONSISTENCY, ADABN_GAIN, ADABN_IMAGES


def choose_norms(detector: Detector, images: CalibrationSet, mirror: bool = True) -> tuple[dict[str, Any], Detector]:
    """The summary's account, and the "source" detector or a copy with new statistics in its "stem" or "backbone"."""
    images = replace(images, pixels=images.pixels[:ADABN_IMAGES])
    crops, classes = images.crops(detector.device), len(detector.classes)
    candidates = {"source": detector}
    candidates |= {part: detector.with_norms_of(crops, part == "stem") for part in ("stem", "backbone")}
    values = {name: flip_consistency(partial(images.detect, own), classes, mirror) for name, own in candidates.items()}
    best = max(values, key=lambda name: sum(values[name]))
    gain = np.subtract(values[best], values["source"]).max()
    norms = best if gain >= ADABN_GAIN and values[best].pooled >= ADABN_CONSISTENCY else "source"
    measured = {name: {key: round(value, 2) for key, value in own._asdict().items()} for name, own in values.items()}
    return {"norms": norms, "consistency": measured}, candidates[norms]


def choose_norms_by_look(
    source: Detector, looks: Sequence[CalibrationSet], keeps_source: bool, mirror: bool
) -> tuple[dict[str, Any], Detector, list[Detector]]:
    """The summary's account, the detector that the student starts from, and each look's if they differ from that.

    The student has to serve all looks, and perhaps the source, so it takes the mean of their statistics.
    """
    most = max(ADABN_IMAGES // len(looks), ADABN_IMAGES // 2)
    trials = [choose_norms(source, replace(own, pixels=own.pixels[:most]), mirror) for own in looks]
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

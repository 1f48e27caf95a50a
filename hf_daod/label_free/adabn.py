"""Choices made before teaching, by how steady the detector is: whether it finds the same in a mirrored image.

Steadiness tracks accuracy only among detectors that were not trained for it. Self-training raises it regardless.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_iou

from hf_daod.inference.tta import MIRROR, SAME_OBJECT, TILE_SHARE, TILES, WHOLE, Look, corners
from hf_daod.label_free.calibration_set import Probe
from hf_daod.models.detector import Detector

logger = logging.getLogger(__name__)

_SILENCE = 0.05  # squared score an image, added to each class's total so that finding nothing is not steady
_GAIN_FOR_NEW_NORMS = 1.03
_STEADINESS_FOR_TILES = 0.93  # of that on whole images. Detectors that were not trained on crops stay far below.


def steadiness(
    detector: Detector, probe: Probe, looks: Sequence[Look] = (WHOLE,), mirrored: Sequence[Look] = (MIRROR,)
) -> float:
    """From 0 to 1, as a mean over classes: the share of squared scores that the mirror image repeats, times the IoU."""
    shared, whole = torch.zeros(2, len(detector.classes))
    for look, other in zip(looks, mirrored, strict=True):
        for first, second in zip(probe.look(detector, look), probe.look(detector, other), strict=True):
            overlaps = box_iou(first.boxes, second.boxes).nan_to_num()
            same = (overlaps > SAME_OBJECT) & (first.labels[:, None] == second.labels)
            weights = same * overlaps * first.scores[:, None] * second.scores
            rows, columns = linear_sum_assignment(weights.numpy(), maximize=True)
            shared.index_add_(0, first.labels[rows], weights[rows, columns])
            for found in (first, second):
                whole.index_add_(0, found.labels, found.scores.square() / 2)
            whole += _SILENCE * look.share**2
    return (shared / whole).mean().item()


@dataclass(frozen=True)
class Survey:
    norms: str  # "source", or what was measured on target images: "stem" or "backbone"
    looks: str
    statistics: dict[str, Tensor] = field(default_factory=dict)  # the buffers that change, on the host


def survey(detector: Detector, probe: Probe, calibrate: bool, looks: str) -> Survey:
    if not calibrate and looks != "auto":
        return Survey("source", looks)
    candidates = {"source": detector}
    if calibrate:
        patches = probe.patches()
        candidates |= {part: detector.with_norms_of(patches, part == "stem") for part in ("stem", "backbone")}
    values = {name: steadiness(candidate, probe) for name, candidate in candidates.items()}
    norms = max(values, key=lambda name: values[name] * (_GAIN_FOR_NEW_NORMS if name == "source" else 1))
    if looks == "auto":
        values["tiles"] = steadiness(candidates[norms], probe, TILES, corners(TILE_SHARE, opposite=True))
        looks = "tiles" if values["tiles"] > _STEADINESS_FOR_TILES * values[norms] else "mirror"
    measured = ", ".join(f"{name} {value:.3f}" for name, value in values.items())
    logger.info("Steadiness on target images: %s. Norms: %s. Looks: %s.", measured, norms, looks)
    buffers = {} if norms == "source" else dict(candidates[norms].named_buffers())
    return Survey(norms, looks, {name: buffer.cpu() for name, buffer in buffers.items()})

"""Test-time augmentation, and the merging of several opinions on one image. Boxes are relative."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torchvision import ops

from hf_daod.core.records import CONFIDENT, Detections
from hf_daod.core.structures import Images
from hf_daod.inference.predictor import best_classes, unsuppressed
from hf_daod.models.detector import Detector

SAME_OBJECT = 0.5  # IoU
_ENLARGED = 1.2  # times the usual size
FAINT = 0.03  # fainter detections change no merged score by much, and are most of the work


@dataclass(frozen=True)
class Augmentation:
    scale: float = 1.0
    mirrored: bool = False

    @property
    def is_enlarged(self) -> bool:
        """Enough to show objects that the usual size hides."""
        return self.scale > _ENLARGED


def allowed_views(views: Sequence[Augmentation], mirror: bool) -> tuple[Augmentation, ...]:
    """Without `mirror`, the same scales unmirrored, each once."""
    return tuple(dict.fromkeys(Augmentation(view.scale, view.mirrored and mirror) for view in views))


def overlaps(first: Detections, second: Detections) -> np.ndarray:
    """(first, second) IoU. A box of no area overlaps nothing."""
    return ops.box_iou(torch.from_numpy(first.boxes), torch.from_numpy(second.boxes)).nan_to_num().numpy()


def suppressed(found: Detections, iou: float, by_class: bool = True) -> Detections:
    return found.only(unsuppressed(found, iou, by_class))


def detect_augmented(detector: Detector, images: Images, augmentation: Augmentation) -> list[Detections]:
    """Every query's best class, placed in the original image. The images must have no padding."""
    pixels = images.pixels.flip(3) if augmentation.mirrored else images.pixels
    if augmentation.scale != 1:
        size = [max(1, round(side * augmentation.scale)) for side in pixels.shape[2:]]
        pixels = F.interpolate(pixels, size, mode="bilinear", antialias=True)
        if detector.pad_size and detector.padding == "masked":  # it can't see its canvas, and expects the usual share
            height, width = (round(side * augmentation.scale) for side in detector.pad_size)
            detector = copy.copy(detector)
            detector.pad_size = height, width
    found = best_classes(detector.predict(Images(pixels, ((pixels.shape[2], pixels.shape[3]),) * len(pixels))))
    return [each.mirrored() for each in found] if augmentation.mirrored else found


def on_common_scale(found: Detections, threshold: float) -> Detections:
    """Multiplies the odds so that a detector's own threshold becomes `CONFIDENT`. Kinds of scores differ widely."""
    if threshold == CONFIDENT:
        return found
    odds, scores = CONFIDENT / (1 - CONFIDENT) * (1 - threshold) / threshold, found.scores
    return replace(found, scores=(scores * odds / (scores * odds + 1 - scores)).astype(scores.dtype))


def merge(opinions: Sequence[Detections], weights: np.ndarray | None = None) -> Detections:
    """An object's score is its weighted mean over the opinions, counting 0 for a miss, and its box their mean by score.

    `weights` is (opinions,), or (opinions, classes).
    """
    opinions = [found.above(FAINT) for found in opinions]
    leaders = suppressed(together := Detections.joined(opinions), SAME_OBJECT)
    if not len(leaders):
        return leaders
    shared = overlaps(leaders, together) * (leaders.labels[:, None] == together.labels)
    members = (shared == shared.max(0)) & (shared > SAME_OBJECT)  # (leaders, boxes)
    weights = np.ones(len(opinions)) if weights is None else weights
    shares = (weights / weights.sum(0)).astype(np.float32)
    scores, sums = np.zeros_like(leaders.scores), np.zeros_like(leaders.boxes)
    ends = np.cumsum([len(found) for found in opinions])
    for found, share, own in zip(opinions, shares, np.split(members, ends[:-1], 1), strict=True):
        if len(found):
            votes = own * found.scores
            vote = votes.max(1) * (share[leaders.labels] if share.ndim else share)  # duplicates don't add up
            scores, sums = scores + vote, sums + vote[:, None] * found.boxes[votes.argmax(1)]
    voted = scores > 0
    return Detections(sums[voted] / scores[voted, None], leaders.labels[voted], scores[voted])

"""Each family's loss on classes, with its published constants. All give sums over layers, images and queries."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_daod.core.structures import ClassTerm, Predictions
from hf_daod.models.losses.matching import CLASS_WEIGHT, FOCAL_ALPHA

NO_OBJECT_WEIGHT = 0.1  # DETR's, against an object's 1
_VARIFOCAL_ALPHA = 0.75
_CONFIDENCE_SHARE = 0.25  # of an IoU-aware target's logarithm; the rest is the IoU's
_LEAST_QUALITY = 0.01


@dataclass(frozen=True)
class Positives:
    """The matched queries."""

    index: tuple[Tensor, Tensor, Tensor, Tensor]  # (matches,) each: layer, image, query and class
    certainty: Tensor  # (matches,): 1, or for soft labels their confidence
    iou: Callable[[], Tensor]  # (matches,): with its box, without gradients

    def placed(self, values: Tensor, elsewhere: Tensor) -> Tensor:
        return elsewhere.index_put_(self.index, values)


def _focal(predictions: Predictions, positives: Positives) -> Tensor:
    """Σ w·|s − p|²·BCE(p, s), which with s = 1 at every match is the focal loss with γ = 2."""
    logits = predictions.logits
    wanted = positives.placed(positives.certainty, torch.zeros_like(logits))
    weights = positives.placed(
        torch.full_like(positives.certainty, FOCAL_ALPHA), torch.full_like(logits, 1 - FOCAL_ALPHA)
    )
    entropy = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    return (weights * (wanted - logits.sigmoid()).square() * entropy).sum() * CLASS_WEIGHT


def _softmax(predictions: Predictions, positives: Positives) -> Tensor:
    """Cross-entropy, in which an unmatched query should say "no object"."""
    no_object, certainty = predictions.no_object, positives.certainty
    assert no_object is not None
    weights = torch.full_like(no_object, NO_OBJECT_WEIGHT).index_put_(positives.index[:3], 1 - certainty)
    return -(certainty * F.logsigmoid(predictions.logits[positives.index])).sum() - (weights * no_object).sum()


def _varifocal(predictions: Predictions, positives: Positives) -> Tensor:
    """A match should score its IoU, and weighs that much."""
    logits, quality = predictions.logits, positives.iou() * positives.certainty
    weights = positives.placed(quality, _VARIFOCAL_ALPHA * logits.detach().sigmoid().square())
    wanted = positives.placed(quality, torch.zeros_like(logits))
    return F.binary_cross_entropy_with_logits(logits, wanted, weights, reduction="sum")


def _iou_aware(predictions: Predictions, positives: Positives) -> Tensor:
    """A match should score a geometric mean of its IoU and its own score. The other queries have a focal weight."""
    logits = predictions.logits
    scores = logits.sigmoid()
    quality = scores.detach()[positives.index] ** _CONFIDENCE_SHARE * positives.iou() ** (1 - _CONFIDENCE_SHARE)
    quality = quality.clamp(min=_LEAST_QUALITY) * positives.certainty
    against = positives.placed(1 - quality, scores.square())
    return -(quality * F.logsigmoid(logits[positives.index])).sum() - (against * F.logsigmoid(-logits)).sum()


CLASS_TERMS: dict[ClassTerm, Callable[[Predictions, Positives], Tensor]] = {
    "focal": _focal,
    "softmax": _softmax,
    "varifocal": _varifocal,
    "iou_aware": _iou_aware,
}

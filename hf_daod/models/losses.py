"""The set-prediction losses. Each is averaged over decoder layers and divided by `boxes`, the whole batch's count."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_daod.core.boxes import generalised_iou
from hf_daod.core.structures import Predictions, Targets
from hf_daod.models.matching import CLASS_WEIGHT, FOCAL_ALPHA, GIOU_WEIGHT, L1_WEIGHT, Matches, match


@dataclass(frozen=True)
class DetectionLoss:
    """Weighted terms. A class-only loss has zeros for the two of the boxes."""

    focal: Tensor
    l1: Tensor
    giou: Tensor
    matches: Matches

    @property
    def total(self) -> Tensor:
        return self.focal + self.l1 + self.giou

    def named(self, prefix: str) -> dict[str, Tensor]:
        return {f"{prefix}_focal": self.focal, f"{prefix}_l1": self.l1, f"{prefix}_giou": self.giou}


def _focal(logits: Tensor, targets: Targets, matches: Matches, soft: bool) -> Tensor:
    """Σ w·|s − p|²·BCE(p, s), which with s = 1 at every match is the focal loss with γ = 2."""
    matched = (matches.layer, matches.image, matches.query, targets.labels[matches.image, matches.box])
    scores = targets.scores[matches.image, matches.box]
    wanted = torch.zeros_like(logits).index_put_(matched, scores if soft else torch.ones_like(scores))
    weights = torch.full_like(logits, 1 - FOCAL_ALPHA).index_put_(matched, torch.full_like(scores, FOCAL_ALPHA))
    entropy = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    return (weights * (wanted - logits.sigmoid()).square() * entropy).sum()


def detection_loss(
    predictions: Predictions, targets: Targets, boxes: float, class_only: bool = False, soft: bool = False
) -> DetectionLoss:
    """`class_only` drops the box terms but not the box costs. `soft` aims at each label's confidence, not at 1."""
    matches = match(predictions, targets)
    scale = 1 / (max(boxes, 1) * len(predictions.logits))
    focal = _focal(predictions.logits, targets, matches, soft) * (CLASS_WEIGHT * scale)
    l1 = giou = focal.new_zeros(())
    if not class_only:
        predicted = predictions.boxes[matches.layer, matches.image, matches.query]
        wanted = targets.boxes[matches.image, matches.box]
        l1 = (predicted - wanted).abs().sum() * (L1_WEIGHT * scale)
        giou = (1 - generalised_iou(predicted, wanted)).sum() * (GIOU_WEIGHT * scale)
    if predictions.proposals is not None:
        objects = replace(targets, labels=torch.zeros_like(targets.labels))
        extra = detection_loss(predictions.proposals, objects, boxes, class_only, soft)
        focal, l1, giou = focal + extra.focal, l1 + extra.l1, giou + extra.giou
    return DetectionLoss(focal, l1, giou, matches)

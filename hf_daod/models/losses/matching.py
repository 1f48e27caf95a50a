"""One-to-one matching of queries to boxes, for all decoder layers at once."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from hf_daod.core.boxes import generalised_iou
from hf_daod.core.structures import Predictions, Targets

# The matcher's costs and the loss's terms have the same weights. The class's is the focal loss's.
CLASS_WEIGHT, L1_WEIGHT, GIOU_WEIGHT = 2.0, 5.0, 2.0
FOCAL_ALPHA = 0.25


@dataclass(frozen=True)
class Matches:
    """Four index vectors with one entry a matched pair."""

    layer: Tensor
    image: Tensor
    query: Tensor
    box: Tensor


def _costs(predictions: Predictions, targets: Targets) -> Tensor:
    """(layers, images, queries, boxes)."""
    logits = predictions.logits
    p = logits.gather(3, targets.labels[None, :, None].expand(*logits.shape[:3], -1)).sigmoid()
    if predictions.class_term == "softmax":
        classes = -p
    else:
        positive = -FOCAL_ALPHA * (1 - p) ** 2 * (p + 1e-8).log()
        negative = -(1 - FOCAL_ALPHA) * p**2 * (1 - p + 1e-8).log()
        classes = CLASS_WEIGHT * (positive - negative)
    predicted, wanted = predictions.boxes[:, :, :, None], targets.boxes[None, :, None]
    distance = (predicted - wanted).abs().sum(-1)
    return classes + L1_WEIGHT * distance - GIOU_WEIGHT * generalised_iou(predicted, wanted)


@torch.no_grad()
def match(predictions: Predictions, targets: Targets) -> Matches:
    pairs = [np.zeros((4, 0), np.int64)]
    if targets.total:
        # One transfer for all layers. A diverged model's costs must not stop here: its loss skips the step.
        costs = _costs(predictions, targets).nan_to_num(0, 0, 0).cpu().numpy()
        for layer, image in np.ndindex(*costs.shape[:2]):
            queries, boxes = linear_sum_assignment(costs[layer, image, :, : targets.counts[image]])
            pairs.append(np.stack([np.full_like(boxes, layer), np.full_like(boxes, image), queries, boxes]))
    return Matches(*torch.from_numpy(np.concatenate(pairs, 1)).to(predictions.logits.device, non_blocking=True))

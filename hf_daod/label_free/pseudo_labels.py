"""A detector's confident predictions, as labels."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import nms

from hf_daod.core.boxes import to_centres, to_corners
from hf_daod.core.structures import Predictions, Targets
from hf_daod.inference.tta import Found, best_classes


def as_found(targets: Targets) -> list[Found]:
    rows = zip(to_corners(targets.boxes), targets.labels, targets.scores, targets.counts, strict=True)
    return [Found(boxes[:count], labels[:count], scores[:count]) for boxes, labels, scores, count in rows]


def as_targets(images: Sequence[Found]) -> Targets:
    return Targets.stack([to_centres(f.boxes) for f in images], [f.labels for f in images], [f.scores for f in images])


def confident(found: Found, thresholds: Tensor | float, nms_iou: float | None = None) -> Found:
    """What passes its class's threshold, and then NMS across classes."""
    found = found.only(found.scores > (thresholds[found.labels] if isinstance(thresholds, Tensor) else thresholds))
    return found if nms_iou is None else found.only(nms(found.boxes, found.scores, nms_iou))


def pseudo_labels(predictions: Predictions, threshold: float, nms_iou: float | None = None) -> Targets:
    """From one pass, on the host."""
    return as_targets([confident(found, threshold, nms_iou) for found in best_classes(predictions)])


def counts_by_class(targets: Targets, classes: int) -> Tensor:
    labels = torch.cat([row[:count] for row, count in zip(targets.labels, targets.counts, strict=True)])
    return labels.bincount(minlength=classes).double()

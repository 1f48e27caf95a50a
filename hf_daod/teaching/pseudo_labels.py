"""A detector's confident predictions, as labels."""

import torch
from torch import Tensor
from torchvision.ops import nms

from hf_daod.boxes import to_corners
from hf_daod.structures import Predictions, Targets


def pseudo_labels(predictions: Predictions, thresholds: Tensor | float, nms_iou: float | None = None) -> Targets:
    """The last layer's queries whose best class passes its threshold, on the host. NMS ignores classes."""
    scores, labels = predictions.logits[-1].sigmoid().max(-1)
    limits = thresholds[labels] if isinstance(thresholds, Tensor) else thresholds
    columns = [predictions.boxes[-1], *(column[..., None].float() for column in (labels, scores, scores > limits))]
    images = [rows[rows[:, 6] > 0] for rows in torch.cat(columns, -1).cpu()]  # one transfer for the whole batch
    if nms_iou is not None:
        images = [rows[nms(to_corners(rows[:, :4]), rows[:, 5], nms_iou)] for rows in images]
    return Targets.stack([r[:, :4] for r in images], [r[:, 4].long() for r in images], [r[:, 5] for r in images])


def counts_by_class(targets: Targets, classes: int) -> Tensor:
    labels = torch.cat([row[:count] for row, count in zip(targets.labels, targets.counts, strict=True)])
    return labels.bincount(minlength=classes).double()

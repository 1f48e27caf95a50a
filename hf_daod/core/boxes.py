"""Box arithmetic that broadcasts over any leading axes."""

import torch
from torch import Tensor


def to_corners(boxes: Tensor) -> Tensor:
    """Centre and size to x1, y1, x2, y2."""
    centres, halves = boxes[..., :2], boxes[..., 2:] / 2
    return torch.cat([centres - halves, centres + halves], -1)


def to_centres(boxes: Tensor) -> Tensor:
    """x1, y1, x2, y2 to centre and size."""
    low, high = boxes[..., :2], boxes[..., 2:]
    return torch.cat([(low + high) / 2, high - low], -1)


def generalised_iou(first: Tensor, second: Tensor) -> Tensor:
    """GIoU of boxes given by centre and size. torchvision's takes neither batches nor aligned pairs of them."""
    ax1, ay1, ax2, ay2 = to_corners(first).unbind(-1)
    bx1, by1, bx2, by2 = to_corners(second).unbind(-1)
    overlap_width = (torch.minimum(ax2, bx2) - torch.maximum(ax1, bx1)).clamp(min=0)
    overlap = overlap_width * (torch.minimum(ay2, by2) - torch.maximum(ay1, by1)).clamp(min=0)
    union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - overlap
    hull = (torch.maximum(ax2, bx2) - torch.minimum(ax1, bx1)) * (torch.maximum(ay2, by2) - torch.minimum(ay1, by1))
    return overlap / union - (hull - union) / hull

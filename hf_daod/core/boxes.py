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


def _overlap_union_hull(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    (a_low, a_high), (b_low, b_high) = to_corners(first).chunk(2, -1), to_corners(second).chunk(2, -1)

    def area(sides: Tensor) -> Tensor:
        width, height = sides.unbind(-1)
        return width * height

    overlap = area((torch.minimum(a_high, b_high) - torch.maximum(a_low, b_low)).clamp(min=0))
    union = area(a_high - a_low) + area(b_high - b_low) - overlap
    return overlap, union, area(torch.maximum(a_high, b_high) - torch.minimum(a_low, b_low))


def iou(first: Tensor, second: Tensor) -> Tensor:
    """Of boxes given by centre and size."""
    overlap, union, _ = _overlap_union_hull(first, second)
    return overlap / union


def generalised_iou(first: Tensor, second: Tensor) -> Tensor:
    """GIoU of boxes given by centre and size. torchvision's takes neither batches nor aligned pairs of them."""
    overlap, union, hull = _overlap_union_hull(first, second)
    return overlap / union - (hull - union) / hull

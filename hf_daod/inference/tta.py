"""Several looks at one image, mirrored or cut into tiles, and their detections merged into better ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_iou

from hf_daod.core.boxes import to_corners
from hf_daod.core.structures import Images, Predictions
from hf_daod.models.detector import Detector

SAME_OBJECT = 0.5  # IoU
FAINT = 0.03  # fainter detections change no merged score by much, and are most of the work
_CUT_MARGIN = 0.012  # of the image's side: a box this near a tile's inner edge is likely cut off by it
_INWARD = torch.tensor([1.0, 1.0, -1.0, -1.0])
_EVERYWHERE = -torch.inf * _INWARD


@dataclass(frozen=True)
class Look:
    """A corner of the image at its own scale."""

    share: float = 1.0  # of the height and of the width
    right: bool = False
    bottom: bool = False
    mirrored: bool = False


WHOLE, MIRROR = Look(), Look(mirrored=True)


def corners(share: float, opposite: bool = False) -> tuple[Look, ...]:
    """Four looks that cover the image, two of them mirrored; with `opposite`, the other two."""
    places = [(right, bottom) for bottom in (False, True) for right in (False, True)]
    return tuple(Look(share, right, bottom, (right != bottom) != opposite) for right, bottom in places)


TILE_SHARE = 0.7
TILES = corners(TILE_SHARE)


@dataclass(frozen=True)
class Found:
    """What one look, or several merged, found in one image. On the host."""

    boxes: Tensor  # (n, 4): x1, y1, x2, y2, relative to the whole image
    labels: Tensor
    scores: Tensor
    # (4,): the region in which a box is seen whole. It is unbounded at the image's own edges.
    sight: Tensor = _EVERYWHERE

    def only(self, kept: Tensor) -> "Found":
        return Found(self.boxes[kept], self.labels[kept], self.scores[kept], self.sight)


def _within(boxes: Tensor, region: Tensor) -> Tensor:
    return ((boxes[:, :2] > region[:2]) & (boxes[:, 2:] < region[2:])).all(1)


def _cut(images: Images, look: Look) -> tuple[Images, Tensor]:
    """The look's pixels, and (images, 4) its relative corners."""

    def part(side: int) -> int:
        return max(1, round(side * look.share))

    canvas = [part(side) for side in images.pixels.shape[2:]]
    pixels, windows = images.pixels.new_zeros(len(images), *canvas, 3).permute(0, 3, 1, 2), []
    for slot, image, (height, width) in zip(pixels, images.pixels, images.sizes, strict=True):
        h, w = part(height), part(width)
        top, left = (height - h) * look.bottom, (width - w) * look.right
        tile = image[:, top : top + h, left : left + w]
        slot[:, :h, :w] = tile.flip(2) if look.mirrored else tile
        windows.append((left / width, top / height, (left + w) / width, (top + h) / height))
    return Images(pixels, tuple((part(h), part(w)) for h, w in images.sizes)), torch.tensor(windows)


def best_classes(predictions: Predictions) -> list[Found]:
    """The last layer's queries, each with its best class. One transfer serves the whole batch."""
    scores, labels = predictions.logits[-1].sigmoid().max(-1)
    table = torch.cat([to_corners(predictions.boxes[-1]), labels[..., None].float(), scores[..., None]], -1).cpu()
    return [Found(rows[:, :4], rows[:, 4].long(), rows[:, 5]) for rows in table]


def _placed(found: Found, look: Look, window: Tensor, faintest: float) -> Found:
    boxes = found.boxes
    if look.mirrored:
        boxes = torch.stack([1 - boxes[:, 2], boxes[:, 1], 1 - boxes[:, 0], boxes[:, 3]], 1)
    boxes = boxes * (window[2:] - window[:2]).repeat(2) + window[:2].repeat(2)
    sight = torch.where((window > 0) & (window < 1), window + _CUT_MARGIN * _INWARD, _EVERYWHERE)
    return Found(boxes, found.labels, found.scores, sight).only((found.scores > faintest) & _within(boxes, sight))


def look_at(detector: Detector, images: Images, looks: Sequence[Look], faintest: float = FAINT) -> list[list[Found]]:
    """By look, then image. Every pass is queued on the device before the host waits for the first."""
    cuts = [_cut(images, look) for look in looks]
    passes = [detector.predict(cut) for cut, _ in cuts]
    return [
        [
            _placed(found, look, window, faintest)
            for found, window in zip(best_classes(predictions), windows, strict=True)
        ]
        for look, (_, windows), predictions in zip(looks, cuts, passes, strict=True)
    ]


def joined(parts: Sequence[Found]) -> Found:
    return Found(*(torch.cat([getattr(part, name) for part in parts]) for name in ("boxes", "labels", "scores")))


def merge(looks: Sequence[Found]) -> Found:
    """One image's looks. An object's score is its mean over the looks that had it in sight, counting 0 for a miss."""
    together = joined(looks)
    boxes, labels, scores = together.boxes, together.labels, together.scores
    if not len(scores):
        return together
    leaders = batched_nms(boxes, scores, labels, SAME_OBJECT)
    overlaps = box_iou(boxes[leaders], boxes).nan_to_num() * (labels[leaders, None] == labels)
    members = (overlaps == overlaps.amax(0)) & (overlaps > SAME_OBJECT)  # (leaders, boxes)
    votes, sums, watchers = torch.zeros(len(leaders)), torch.zeros(len(leaders), 4), torch.zeros(len(leaders))
    for look, own in zip(looks, members.split([len(look.scores) for look in looks], 1), strict=True):
        vote = torch.zeros(len(leaders))
        if len(look.scores):
            vote, best = (own * look.scores).max(1)  # a look's duplicates don't add up
            votes, sums = votes + vote, sums + vote[:, None] * look.boxes[best]
        watchers += (vote > 0) | _within(boxes[leaders], look.sight)
    # A box of no area overlaps nothing, not even itself, and gets no vote.
    return Found(sums / votes[:, None], labels[leaders], votes / watchers).only(votes > 0)


def with_hints(found: Found, hints: Found) -> Found:
    """Add another model's detections. Where both have an object, whatever its class, the hint stands."""
    return joined([hints, found.only(~(box_iou(found.boxes, hints.boxes) > SAME_OBJECT).any(1))])

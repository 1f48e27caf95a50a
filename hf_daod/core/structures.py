"""The records that pass between loader, detector, losses and methods.

Boxes here are centre x, centre y, width and height, relative to each image without its padding.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_daod.core.boxes import to_centres
from hf_daod.core.records import Detections

Size = tuple[int, int]  # height, width
ClassTerm = Literal["focal", "softmax", "varifocal", "iou_aware"]


@dataclass(frozen=True)
class Images:
    """Normalised images at the top left of one canvas of zeros."""

    pixels: Tensor  # (images, 3, height, width)
    sizes: tuple[Size, ...]  # each image's own size

    def __len__(self) -> int:
        return len(self.sizes)

    @staticmethod
    def joined(parts: "Sequence[Images]") -> "Images":
        """They share a canvas."""
        pixels = parts[0].pixels if len(parts) == 1 else torch.cat([part.pixels for part in parts])
        return Images(pixels, tuple(size for part in parts for size in part.sizes))


@dataclass(frozen=True)
class Stem:
    """The frozen stem's output. It is the same for a student and its copies, so a view needs it once."""

    maps: Tensor
    canvas: Size
    sizes: tuple[Size, ...]


@dataclass(frozen=True)
class Targets:
    """The boxes of a batch, padded to the image that has most. Image i owns its first `counts[i]` rows."""

    boxes: Tensor  # (images, most, 4)
    labels: Tensor  # (images, most) int64
    scores: Tensor  # (images, most): a pseudo-label's confidence, 1 for a true label
    counts: tuple[int, ...]

    @classmethod
    def stack(
        cls, boxes: Sequence[Tensor], labels: Sequence[Tensor], scores: Sequence[Tensor] | None = None
    ) -> "Targets":
        """Join one tensor an image."""
        scores = [torch.ones(len(each)) for each in labels] if scores is None else scores
        padded = [pad_sequence(list(field), batch_first=True) for field in (boxes, labels, scores)]
        return cls(padded[0], padded[1], padded[2], tuple(len(each) for each in labels))

    @classmethod
    def of(cls, images: Sequence[Detections]) -> "Targets":
        """From relative corners, on the host."""
        return cls.stack(
            [to_centres(torch.from_numpy(found.boxes)) for found in images],
            [torch.from_numpy(found.labels) for found in images],
            [torch.from_numpy(found.scores) for found in images],
        )

    def to(self, device: torch.device) -> "Targets":
        boxes, labels, scores = (t.to(device, non_blocking=True) for t in (self.boxes, self.labels, self.scores))
        return Targets(boxes, labels, scores, self.counts)

    @property
    def total(self) -> int:
        return sum(self.counts)


@dataclass(frozen=True)
class Edges:
    """D-FINE's distributions over where each box's left, top, right and bottom edge lie, for the last few layers."""

    logits: Tensor  # (layers, images, queries, 4, bins)
    references: Tensor  # (images, queries, 4): the boxes whose edges they move
    bins: Tensor  # (bins,) rising: each bin's move outwards, as a share of the reference's side


@dataclass(frozen=True)
class Predictions:
    """What each decoder layer predicts, always in float32. In every family a logit's sigmoid is the score."""

    logits: Tensor  # (layers, images, queries, classes)
    boxes: Tensor  # (layers, images, queries, 4)
    proposals: "Predictions | None" = None  # a two-stage Deformable DETR's encoder, as one layer with a query a token
    class_term: ClassTerm = "focal"  # the loss that its family learns classes by
    no_object: Tensor | None = None  # (layers, images, queries): its log-probability, where classes share a softmax
    edges: Edges | None = None

    def of(self, images: slice) -> "Predictions":
        edges = self.edges and Edges(self.edges.logits[:, images], self.edges.references[images], self.edges.bins)
        return Predictions(
            self.logits[:, images],
            self.boxes[:, images],
            self.proposals and self.proposals.of(images),
            self.class_term,
            None if self.no_object is None else self.no_object[:, images],
            edges,
        )

    def stretched(self, factors: Tensor) -> "Predictions":
        """With each image's boxes multiplied by its (images, 1, 4) factors."""
        edges = self.edges and replace(self.edges, references=self.edges.references * factors)
        proposals = self.proposals and self.proposals.stretched(factors)
        return replace(self, boxes=self.boxes * factors, proposals=proposals, edges=edges)

    @classmethod
    def from_softmax(cls, logits: Tensor, boxes: Tensor) -> "Predictions":
        """From logits that compete, with "no object" last."""
        log_p = logits.log_softmax(-1)
        # log(1 − p). Only the likeliest class can be so near 1 that it needs the others' sum.
        likeliest = torch.zeros_like(logits, dtype=torch.bool).scatter_(-1, logits.argmax(-1, keepdim=True), True)
        others = log_p.masked_fill(likeliest, -torch.inf)
        log_rest = torch.where(likeliest, others.logsumexp(-1, keepdim=True), (-others.exp()).log1p())
        return cls((log_p - log_rest)[..., :-1], boxes, class_term="softmax", no_object=log_p[..., -1])


@dataclass(frozen=True)
class SourceBatch:
    """Labelled images."""

    images: Images
    targets: Targets


@dataclass(frozen=True)
class TargetBatch:
    """Views of unlabelled images, which share their geometry. There is no field for labels."""

    weak: Images
    strong: Images
    masked: Images | None = None
    seeds: tuple[int, ...] = ()  # one an image, for a method's own random choices
    # These are on the host, one an image.
    external: tuple[Detections, ...] = ()  # from --pseudo_labels or --labeller, with relative corners
    pixels: tuple[Tensor, ...] = ()  # the weak view's, as (3, height, width) uint8
    mirrored: tuple[bool, ...] = ()
    stem: Stem | None = None  # the weak view's, where a method has it at hand


@dataclass(frozen=True)
class Batch:
    """What one process works on at a time: its share of a step, or a part of that under accumulation."""

    source: SourceBatch | None = None
    target: TargetBatch | None = None
    target_labels: SourceBatch | None = None

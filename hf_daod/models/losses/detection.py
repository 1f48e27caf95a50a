"""The set-prediction losses. Each is averaged over decoder layers and divided by `boxes`, the whole batch's count."""

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from hf_daod.core.boxes import generalised_iou, iou, to_corners
from hf_daod.core.structures import Edges, Predictions, Targets
from hf_daod.models.losses.class_terms import CLASS_TERMS, NO_OBJECT_WEIGHT, Positives
from hf_daod.models.losses.matching import GIOU_WEIGHT, L1_WEIGHT, Matches, match

_EDGE_WEIGHT = 0.15  # D-FINE's


@dataclass(frozen=True)
class DetectionLoss:
    # Weighted, by name: the family's class term, "l1", "giou", and D-FINE's "edges". Without boxes those are zero.
    terms: dict[str, Tensor]
    matches: Matches

    @property
    def total(self) -> Tensor:
        first, *others = self.terms.values()
        return sum(others, first)

    def named(self, prefix: str) -> dict[str, Tensor]:
        return {f"{prefix}_{name}": term for name, term in self.terms.items()}


def _edge_loss(edges: Edges, layer: Tensor, matches: Matches, wanted: Tensor, quality: Tensor) -> Tensor:
    """Cross-entropy with the two bins around each true edge, weighted by IoU. A negative `layer` has no edges."""
    references = edges.references[matches.image, matches.query]
    outwards = (to_corners(wanted) - to_corners(references)) * wanted.new_tensor([-1, -1, 1, 1])
    moves = (outwards / references[:, 2:].repeat(1, 2).clamp(min=1e-16)).clamp(edges.bins[0], edges.bins[-1])
    above = torch.bucketize(moves, edges.bins).clamp(1, len(edges.bins) - 1)  # (matches, 4); NaN lies past the last
    share = (moves - edges.bins[above - 1]) / (edges.bins[above] - edges.bins[above - 1])
    log_p = edges.logits[layer.clamp(min=0), matches.image, matches.query].log_softmax(-1)
    lower, upper = log_p.take_along_dim(torch.stack([above - 1, above], -1), -1).unbind(-1)
    return -(torch.lerp(lower, upper, share).sum(1) * quality * (layer >= 0)).sum()


def detection_loss(
    predictions: Predictions,
    targets: Targets,
    boxes: float,
    class_only: bool = False,
    soft: bool = False,
    images: int | None = None,
) -> DetectionLoss:
    """`class_only` drops the box terms but not the box costs. `soft` aims at each label's confidence, not at 1.

    `images` is the whole batch's size, where these are only a part of it.
    """
    matches, (layers, own_images, queries, _) = match(predictions, targets), predictions.logits.shape
    predicted = predictions.boxes[matches.layer, matches.image, matches.query]
    wanted, scores, labels = (t[matches.image, matches.box] for t in (targets.boxes, targets.scores, targets.labels))
    positives = Positives(
        (matches.layer, matches.image, matches.query, labels),
        scores if soft else torch.ones_like(scores),
        cache(lambda: iou(predicted.detach(), wanted)),
    )
    kind, scale = predictions.class_term, 1 / (max(boxes, 1) * layers)
    class_scale = scale
    if kind == "softmax":  # a weighted mean over all queries
        class_scale = 1 / (layers * (boxes + NO_OBJECT_WEIGHT * max(0, (images or own_images) * queries - boxes)))
    terms: dict[str, Tensor] = {kind: CLASS_TERMS[kind](predictions, positives) * class_scale}
    terms |= dict.fromkeys(("l1", "giou"), scores.new_zeros(()))
    if not class_only:
        terms["l1"] = (predicted - wanted).abs().sum() * (L1_WEIGHT * scale)
        terms["giou"] = (1 - generalised_iou(predicted, wanted)).sum() * (GIOU_WEIGHT * scale)
        if (edges := predictions.edges) is not None:
            layer = matches.layer - (layers - len(edges.logits))
            terms["edges"] = _edge_loss(edges, layer, matches, wanted, positives.iou()) * (_EDGE_WEIGHT * scale)
    if predictions.proposals is not None:
        objects = replace(targets, labels=torch.zeros_like(targets.labels))
        extra = detection_loss(predictions.proposals, objects, boxes, class_only, soft).terms
        terms = {name: term + extra[name] for name, term in terms.items()}
    return DetectionLoss(terms, matches)

"""COCO's box scores, computed for all images and classes at once. The numbers are those of pycocotools."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hf_daod.core.class_names import places_in
from hf_daod.core.errors import UserError
from hf_daod.core.records import EVERY_CLASS, Annotations, Detections
from hf_daod.data.cleaning import box_areas

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_LEVELS = np.linspace(0, 1, 101)
AREA_RANGES = np.array([(0, 1e10), (0, 32**2), (32**2, 96**2), (96**2, 1e10)])  # all, small, medium, large
DETECTION_LIMITS = (1, 10, 100)  # for each image and class
_PAIRS_AT_A_TIME = 20_000
UNDEFINED = -1.0  # COCO's value for a size of object that the ground truth lacks


@dataclass(frozen=True)
class Scores:
    """From 0 to 100. Means are over the scored classes that have ground truth."""

    AP: float
    AP50: float
    per_class_AP50: dict[str, float]
    coco: tuple[float, ...]  # AP, AP50, AP75, APs, APm, APl, AR1, AR10, AR100, ARs, ARm, ARl; or UNDEFINED
    # Of the scored classes' boxes above a threshold, where one is known.
    threshold: float | None = None
    precision: float | None = None
    recall: float | None = None
    F1: float | None = None
    against: dict[str, Any] | None = None  # another detector's scores, and as "gain" what `comparison.compare` gives


class _Outcomes(NamedTuple):
    """What became of every detection. d detections and g objects; a area ranges, t IoU thresholds."""

    labels: np.ndarray  # (d,)
    scores: np.ndarray  # (d,)
    ranks: np.ndarray  # (d,): the place by score among those of its image and class
    hits: np.ndarray  # (d, a, t) bool
    false_alarms: np.ndarray  # (d, a, t) bool; an ignored detection is neither
    images: np.ndarray  # (d,)
    truth_labels: np.ndarray  # (g,)
    truth_counts: np.ndarray  # (g, a) bool: whether missing it lowers recall


class ClassMatches(NamedTuple):
    """A class's detections by falling score, at an IoU of 0.5 and without the ignored ones, and its objects."""

    scores: np.ndarray  # (d,)
    hits: np.ndarray  # (d,) bool
    images: np.ndarray  # (d,)
    object_images: np.ndarray  # (g,)


class _Pairs(NamedTuple):
    """Detections and objects of one image and class that overlap enough to match."""

    detections: np.ndarray
    truths: np.ndarray
    overlaps: np.ndarray


def scored_labels(classes: Sequence[str], scored: Sequence[str] | None) -> list[int]:
    """The labels of the classes to score: all, unless some are named."""
    if not scored:
        return list(range(len(classes)))
    labels = places_in(classes, scored)
    if unknown := [name for name, label in zip(scored, labels, strict=True) if label is None]:
        raise UserError(f"--score_classes names {', '.join(unknown)}, but the classes are {', '.join(classes)}.")
    return sorted({label for label in labels if label is not None})


def limit_for(is_tiled: bool) -> int | None:
    """Each tile has had its own."""
    return None if is_tiled else DETECTION_LIMITS[-1]


def score(
    truths: Sequence[Annotations],
    detections: Sequence[Detections],
    classes: Sequence[str],
    scored: Sequence[str] | None = None,
    limit: int | None = DETECTION_LIMITS[-1],
) -> Scores:
    """Score each image's detections against its objects. Only the `limit` best of an image and class count."""
    wanted = scored_labels(classes, scored)
    outcomes = _judge(truths, detections, IOU_THRESHOLDS, AREA_RANGES, limit) if truths else None
    present = set() if outcomes is None else set(outcomes.truth_labels[outcomes.truth_counts[:, 0]].tolist())
    labels = [label for label in wanted if label in present]
    if outcomes is None or not labels:
        raise UserError(
            f"The data has no object to score in the classes {', '.join(classes[label] for label in wanted)}. "
            "Check its labels, --class_map and --score_classes."
        )
    ap, recall = map(np.stack, zip(*(_score_class(outcomes, label) for label in labels), strict=True))
    sizes = range(1, len(AREA_RANGES))
    statistics = [
        *(ap[:, 0], ap[:, 0, 0], ap[:, 0, 5]),
        *(ap[:, size] for size in sizes),
        *(recall[:, limit, 0] for limit in range(len(DETECTION_LIMITS))),
        *(recall[:, -1, size] for size in sizes),
    ]
    coco = tuple(UNDEFINED if np.isnan(values).all() else 100 * float(np.nanmean(values)) for values in statistics)
    per_class = {classes[label]: 100 * float(value) for label, value in zip(labels, ap[:, 0, 0], strict=True)}
    return Scores(coco[0], coco[1], per_class, coco)


def precision_recall(
    truths: Sequence[Annotations],
    detections: Sequence[Detections],
    classes: Sequence[str],
    threshold: float,
    scored: Sequence[str] | None = None,
) -> tuple[float, float, float]:
    """Precision, recall and F1, from 0 to 100, of the detections that score at least `threshold`. IoU is 0.5."""
    if not truths:
        return 0.0, 0.0, 0.0
    outcomes = _judge(truths, detections, IOU_THRESHOLDS[:1], AREA_RANGES[:1], limit=None)
    wanted = scored_labels(classes, scored)
    kept = (outcomes.scores >= threshold) & np.isin(outcomes.labels, wanted)
    hits, false_alarms = int(outcomes.hits[kept].sum()), int(outcomes.false_alarms[kept].sum())
    objects = int(outcomes.truth_counts[np.isin(outcomes.truth_labels, wanted)].sum())
    return (
        100 * hits / max(hits + false_alarms, 1),
        100 * hits / max(objects, 1),
        200 * hits / max(hits + false_alarms + objects, 1),
    )


def matches_by_class(
    truths: Sequence[Annotations], detections: Sequence[Detections], limit: int | None = DETECTION_LIMITS[-1]
) -> dict[int, ClassMatches]:
    """By label, for the classes that have objects."""
    outcomes = _judge(truths, detections, IOU_THRESHOLDS[:1], AREA_RANGES[:1], limit)
    owners, counts = np.repeat(np.arange(len(truths)), [len(own.labels) for own in truths]), outcomes.truth_counts[:, 0]
    order = np.argsort(-outcomes.scores, kind="stable")
    order, matches = order[(outcomes.hits | outcomes.false_alarms)[order, 0, 0]], {}
    for label in np.unique(outcomes.truth_labels[counts]).tolist():
        rows, objects = order[outcomes.labels[order] == label], owners[counts & (outcomes.truth_labels == label)]
        matches[label] = ClassMatches(outcomes.scores[rows], outcomes.hits[rows, 0, 0], outcomes.images[rows], objects)
    return matches


def weighted_ap50(matches: ClassMatches, weights: np.ndarray) -> float:
    """From 0 to 100, as if each image were there as many times as its weight. NaN if that leaves no object."""
    if not (objects := weights[matches.object_images].sum()):
        return np.nan
    own = weights[matches.images]
    counted = matches.hits & (own > 0)
    return 100 * _area_under(own[counted].cumsum(), own.cumsum()[counted], objects)


def _score_class(outcomes: _Outcomes, label: int) -> tuple[np.ndarray, np.ndarray]:
    """AP (a, t) and recall (limits, a, t); NaN for an area range without objects."""
    rows = np.flatnonzero(outcomes.labels == label)
    rows = rows[np.argsort(-outcomes.scores[rows], kind="stable")]
    hits, false_alarms, ranks = outcomes.hits[rows], outcomes.false_alarms[rows], outcomes.ranks[rows]
    counts = outcomes.truth_counts[outcomes.truth_labels == label].sum(0)
    objects = np.where(counts > 0, counts, np.nan)
    ap = np.full(hits.shape[1:], np.nan)
    for size, threshold in np.ndindex(ap.shape):
        if counts[size]:
            ap[size, threshold] = _average_precision(
                hits[:, size, threshold], false_alarms[:, size, threshold], counts[size]
            )
    return ap, np.stack([hits[ranks < limit].sum(0) / objects[:, None] for limit in (*DETECTION_LIMITS[:-1], np.inf)])


def _average_precision(hits: np.ndarray, false_alarms: np.ndarray, objects: int) -> float:
    """Of detections in order of falling score. Precision peaks only at hits, so the others need no point."""
    places = np.flatnonzero(hits[hits | false_alarms]) + 1
    return _area_under(np.arange(1, len(places) + 1), places, objects)


def _area_under(found: np.ndarray, places: np.ndarray, objects: int) -> float:
    """At each hit: the hits so far, and the detections so far."""
    best_from_here = np.maximum.accumulate((found / places)[::-1])[::-1]
    return float(np.append(best_from_here, 0)[np.searchsorted(found / objects, RECALL_LEVELS)].mean())


def _judge(
    truths: Sequence[Annotations],
    detections: Sequence[Detections],
    thresholds: np.ndarray,
    area_ranges: np.ndarray,
    limit: int | None,
) -> _Outcomes:
    by_image = [ranked(found, limit) for found in detections]
    pairs, detections_before, truths_before = [], 0, 0
    for truth, (found, _) in zip(truths, by_image, strict=True):
        rows, columns, overlaps = _overlapping(found, truth, thresholds[0])
        pairs.append((rows + detections_before, columns + truths_before, overlaps))
        detections_before, truths_before = detections_before + len(found.labels), truths_before + len(truth.labels)

    def joined(parts: Sequence[object], field: str) -> np.ndarray:
        return np.concatenate([getattr(part, field) for part in parts])

    def within(areas: np.ndarray) -> np.ndarray:
        return (areas[:, None] >= area_ranges[:, 0]) & (areas[:, None] <= area_ranges[:, 1])

    kept, ranks = Detections.joined([found for found, _ in by_image]), np.concatenate([ranks for _, ranks in by_image])
    reusable = np.logical_or(joined(truths, "crowd"), joined(truths, "difficult"))
    counts = within(joined(truths, "areas")) & ~reusable[:, None]
    matched, hits = _match(_Pairs(*map(np.concatenate, zip(*pairs, strict=True))), ranks, counts, reusable, thresholds)
    false_alarms = ~matched & within(box_areas(kept.boxes))[:, :, None]
    images = np.repeat(np.arange(len(by_image)), [len(found) for found, _ in by_image])
    return _Outcomes(kept.labels, kept.scores, ranks, hits, false_alarms, images, joined(truths, "labels"), counts)


def ranked(found: Detections, limit: int | None) -> tuple[Detections, np.ndarray]:
    """One image's detections by class and falling score, at most `limit` a class, and the place of each."""
    labels, scores = np.asarray(found.labels, np.int64), np.asarray(found.scores, np.float64)
    order = np.lexsort((-scores, labels))
    ranks = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    if limit is not None:
        order, ranks = order[ranks < limit], ranks[ranks < limit]
    return Detections(np.asarray(found.boxes, np.float64).reshape(-1, 4)[order], labels[order], scores[order]), ranks


def _candidates(found: Detections, truth: Annotations, rows: np.ndarray, columns: np.ndarray) -> Iterator[np.ndarray]:
    """(2, pairs): these detections with these objects of their class. A crowded image is halved, again and again."""
    if len(rows) * len(columns) <= _PAIRS_AT_A_TIME or len(rows) == 1:
        own, theirs = np.nonzero(
            (found.labels[rows, None] == truth.labels[columns]) | (truth.labels[columns] == EVERY_CLASS)
        )
        yield np.stack([rows[own], columns[theirs]])
        return
    boxes, objects = found.boxes[rows], truth.boxes[columns]
    for half in np.array_split(boxes[:, np.ptp(boxes, 0).argmax()].argsort(), 2):
        near = ((objects[:, :2] < boxes[half, 2:].max(0)) & (objects[:, 2:] > boxes[half, :2].min(0))).all(1)
        yield from _candidates(found, truth, rows[half], columns[near])


def _overlapping(found: Detections, truth: Annotations, least: float) -> _Pairs:
    """The overlap is IoU, or for a crowd the share of the detection that lies in it."""
    rows, columns = np.hstack(list(_candidates(found, truth, np.arange(len(found)), np.arange(len(truth.labels)))))
    ours, theirs = found.boxes[rows], truth.boxes.reshape(-1, 4)[columns]
    sides = (np.minimum(ours[:, 2:], theirs[:, 2:]) - np.maximum(ours[:, :2], theirs[:, :2])).clip(0)
    shared, own = sides[:, 0] * sides[:, 1], box_areas(ours)
    union = np.where(truth.crowd[columns], own, own + box_areas(theirs) - shared)
    overlaps = np.divide(shared, union, out=np.zeros_like(shared), where=shared > 0)
    enough = overlaps >= least
    return _Pairs(rows[enough], columns[enough], overlaps[enough])


def _match(
    pairs: _Pairs, ranks: np.ndarray, counts: np.ndarray, reusable: np.ndarray, thresholds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Two (d, a, t) masks: matched to any object, and to one that counts.

    By falling score, each detection takes the free object that it overlaps most, and one that counts before one that
    doesn't. Detections of equal rank belong to different images or classes, so they all choose at once.
    """
    order = np.lexsort((pairs.truths, pairs.overlaps, pairs.detections, ranks[pairs.detections]))
    shape = (counts.shape[1], len(thresholds))
    matched, hits, taken = (np.zeros((size, *shape), bool) for size in (len(ranks), len(ranks), len(counts)))
    rounds = np.split(order, np.flatnonzero(np.diff(ranks[pairs.detections[order]])) + 1) if len(order) else []
    for rows in rounds:
        detections, truths, overlaps = (values[rows] for values in pairs)
        free = (overlaps[:, None, None] >= thresholds) & ~taken[truths]
        # A detection's pairs ascend by overlap, so the largest place is its best.
        preference = np.arange(len(rows))[:, None] + len(rows) * counts[truths]
        firsts = np.flatnonzero(np.diff(detections, prepend=-1))
        best = np.maximum.reduceat(np.where(free, preference[:, :, None], -1), firsts)
        matched[detections[firsts]], hits[detections[firsts]] = best >= 0, best >= len(rows)
        _, sizes, levels = choices = np.nonzero(best >= 0)
        chosen = truths[best[choices] % len(rows)]
        taken[chosen, sizes, levels] = ~reusable[chosen]
    return matched, hits

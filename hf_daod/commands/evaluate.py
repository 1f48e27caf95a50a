"""`hf-daod evaluate`."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import rich

from hf_daod.commands.flags import PathOrObject, call_with_flags, data_options
from hf_daod.core.errors import UserError
from hf_daod.core.records import CONFIDENT, Annotations, Dataset, Detections
from hf_daod.core.tiling import Grid, check_tile
from hf_daod.data.classes import NO_CLASS, ClassMap, mapped_names, match_classes, new_labels
from hf_daod.data.cleaning import why_no_labels
from hf_daod.data.holdout import HeldOut, check_share
from hf_daod.data.images.decoding import image_size
from hf_daod.data.images.in_memory import are_given_images
from hf_daod.data.opening import check_images, open_dataset, path_of
from hf_daod.evaluation.comparison import compare, in_words
from hf_daod.evaluation.detection_files import read_detections
from hf_daod.evaluation.scenes import scenes_of
from hf_daod.evaluation.scoring import DETECTION_LIMITS, Scores, limit_for, precision_recall, ranked, score
from hf_daod.evaluation.tables import as_json, score_table
from hf_daod.inference.objects import check_threshold


@dataclass(frozen=True)
class _Contestant:
    classes: Sequence[str]  # that its labels and those of its `truths` count in
    known: Sequence[str]  # those of them that it detects
    truths: Sequence[Annotations]
    found: Sequence[Detections]
    threshold: float
    is_tiled: bool  # then each tile has had its limit on boxes

    def scores(self, scored: Sequence[str] | None) -> Scores:
        scores = score(self.truths, self.found, self.classes, scored or self.known, limit_for(self.is_tiled))
        # As for AP, a class that the data has no object of is left out.
        quality = precision_recall(self.truths, self.found, self.classes, self.threshold, list(scores.per_class_AP50))
        return replace(scores, threshold=self.threshold, precision=quality[0], recall=quality[1], F1=quality[2])


def _read(detections: str | os.PathLike, dataset: Dataset, threshold: float | None, tile: int | None) -> _Contestant:
    found = read_detections(os.fspath(detections), dataset)
    truths = [record.annotations for record in dataset if record.annotations is not None]
    if tile:
        tiles = (len(Grid(record.size or image_size(record), tile)) for record in dataset)
        found = [ranked(own, DETECTION_LIMITS[-1] * count)[0] for own, count in zip(found, tiles, strict=True)]
    threshold = CONFIDENT if threshold is None else threshold
    return _Contestant(dataset.classes, dataset.classes, truths, found, threshold, bool(tile))


def _run(model: Any, threshold: float | None, dataset: Dataset, class_map: ClassMap, **execution: Any) -> _Contestant:
    # torch takes seconds to import, and a file of detections doesn't need it.
    from hf_daod.inference.loaded_predictor import Predictor
    from hf_daod.inference.validation import truths_and_detections
    from hf_daod.inference.visibility import Visibility, queries_of
    from hf_daod.models.storage import is_zero_shot

    check_images(dataset)
    needs_prompts = not isinstance(model, Predictor) and is_zero_shot(model)
    prompts = mapped_names(dataset, class_map) if needs_prompts else None
    predictor = Predictor(model, threshold=threshold, classes=prompts, **execution)
    dataset = match_classes(dataset, predictor.classes, class_map)
    Visibility.of(dataset, predictor.preprocessing, queries_of(predictor.detector.stock)).warn()
    predictor.padding.settle(dataset)
    with predictor.workspace.lent():
        truths, found = truths_and_detections(predictor.detector, predictor.preprocessing, dataset)
    known = [predictor.classes[label] for label in predictor.labels]
    return _Contestant(dataset.classes, known, truths, found, predictor.threshold, bool(predictor.preprocessing.tile))


def _compared(first: _Contestant, second: _Contestant, scored: Sequence[str] | None, dataset: Dataset) -> Scores:
    """On the first one's classes. One that the second lacks counts as not found."""
    table = new_labels(second.classes, first.classes)
    renumbered = (replace(own, labels=table[own.labels]) for own in second.found)
    found = [own.only(own.labels != NO_CLASS) for own in renumbered]
    first = replace(first, is_tiled=first.is_tiled or second.is_tiled)  # both have one limit on boxes
    second = replace(first, found=found, threshold=second.threshold)
    scores, others = first.scores(scored), as_json(second.scores(scored))
    scenes = scenes_of((record for record in dataset if record.annotations is not None), dataset.size)
    limit = limit_for(first.is_tiled)
    gain = compare(first.truths, first.found, second.found, scenes, first.classes, scored or first.known, limit)
    return replace(scores, against=others | {"gain": gain})


def evaluate(
    data: PathOrObject,
    model: PathOrObject | None = None,
    detections: str | os.PathLike | None = None,
    class_map: dict[str, str | None] | None = None,
    score_classes: list[str] | None = None,
    attention: Literal["auto", "numba", "triton", "hub", "torch"] = "auto",
    device: str = "auto",
    val_share: float | None = None,
    val_seed: int = 0,
    threshold: float | None = None,
    against: PathOrObject | None = None,
    tile: int | None = None,
    **options: Any,
) -> Scores:
    """Score a model, or a file of detections, on labelled images.

    Args:
        data: A file, a folder or hf://datasets/ORG/NAME, and in Python also a `datasets` object. Where it has splits,
            the validation one is taken.
        model: A model folder, a run's output folder or a Hub id. In Python also a Predictor, or a transformers
            detector or pipeline. A zero-shot model is prompted with the data's classes, after --class_map.
        detections: In place of a model, a COCO results or dataset file, or Scalabel predictions.
        class_map: Renames, merges or drops (null) the data's classes, to match them with the model's.
        score_classes: The classes to score. By default all that the model and the data share.
        attention: The attention backend.
        device: Such as cpu, cuda or cuda:1. By default a GPU if there is one, and on a Mac the CPU.
        val_share: Score only the share of the data that a run with this --val_share has held out.
        val_seed: That run's --val_seed.
        threshold: The score from which a box counts for precision, recall and F1. By default the model's own, and 0.3
            for a file of detections.
        against: Another model, or a file of detections, to compare with on the same images. It keeps its own threshold.
        tile: See a larger image as overlapping tiles of this many pixels a side. By default as the model records; 0
            takes images whole.
    """
    check_tile(tile)
    if (model is None) == (detections is None):
        raise UserError("Give either --model or --detections.")
    if are_given_images(data):
        raise UserError(
            "Images in memory or in a list have no labels to score against. Put them with their boxes in a "
            "datasets.Dataset with the columns image and objects (bbox, category), or use hf_daod.predict."
        )
    check_share(val_share)
    check_threshold(threshold)
    dataset = open_dataset(data, data_options(options), purpose="val" if val_share is None else "train")
    if not dataset.classes:
        given = path_of(data) or dataset.name
        raise UserError(
            f"--data {given} has no labels to score against.{why_no_labels(dataset)} "
            "For unlabelled images, use hf-daod predict."
        )
    if val_share is not None:
        check_images(dataset)  # the share depends on them
        dataset = HeldOut(dataset, val_share, val_seed).dataset
    is_file = isinstance(against, str | os.PathLike) and os.path.isfile(os.path.expanduser(against))
    if class_map and (detections is not None or is_file):
        raise UserError("--class_map is for --model. Detections carry the data's own classes.")
    run = partial(_run, dataset=dataset, class_map=class_map or {}, tile=tile, attention=attention, device=device)
    first = run(model, threshold) if detections is None else _read(detections, dataset, threshold, tile)
    if against is None:
        return first.scores(score_classes)
    second = _read(against, dataset, None, tile) if is_file else run(against, None)
    return _compared(first, second, score_classes, dataset)


def main(argv: Sequence[str]) -> None:
    scores, wants_json = call_with_flags(evaluate, argv, json=True)
    if wants_json:
        print(json.dumps(as_json(scores)))
    elif scores.against is None:
        rich.print(score_table({"score": as_json(scores)}))
    else:
        rich.print(score_table({"score": as_json(scores), "against": scores.against}, scores.against["gain"]))
        print(in_words(scores.against["gain"]))

"""Read another program's detections: COCO's results format, or Scalabel's predictions."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np

from hf_daod.core.errors import UserError
from hf_daod.core.grouping import grouped
from hf_daod.core.records import Dataset, Detections
from hf_daod.data.classes import NO_CLASS, MatchedDataset, class_key
from hf_daod.data.coco_schema import Result, pixel_corners
from hf_daod.data.formats.bdd100k import RENAMED, read_frames
from hf_daod.data.frames import UNSIZED
from hf_daod.data.label_files import read_head, read_json

logger = logging.getLogger(__name__)

_Row = tuple[int, str, Sequence[float], float]  # the image's place in the dataset, class, corners, score
_SCALABEL = re.compile(rb'"(frames|labels|name)"\s*:')


class _Results(msgspec.Struct):
    annotations: list[Result]


def read_detections(path: str | Path, dataset: Dataset) -> list[Detections]:
    """The detections of each image, in the dataset's order and classes. The images need not exist."""
    if dataset.problems.get(UNSIZED):
        raise UserError(f"{dataset.name} has relative boxes, and images are missing or unreadable. Restore them.")
    images = [(record.id, record.name) for record in dataset]
    head = read_head(path)
    if b'"image_id"' not in head and _SCALABEL.search(head):
        rows, label_of = _scalabel_rows(path, [name for _, name in images]), _labels_by_name(dataset)
    else:
        rows, label_of = _coco_rows(path, [id_ for id_, _ in images]), _labels_by_id(dataset)

    found: list[list[tuple[float, ...]]] = [[] for _ in images]
    unknown: Counter[str] = Counter()
    for image, category, box, score in rows:
        if not all(map(math.isfinite, (*box, score))):
            raise UserError(f"{path}: a detection in {images[image][1]} has a value that isn't finite. Remove it.")
        if category not in label_of:
            unknown[category] += 1
        elif label_of[category] != NO_CLASS:
            found[image].append((*box, label_of[category], score))
    if unknown:
        _report_unknown(unknown, any(found), path, dataset)
    tables = (np.array(own, np.float64).reshape(-1, 6) for own in found)
    return [Detections(table[:, :4], table[:, 4].astype(np.int64), table[:, 5]) for table in tables]


def _report_unknown(unknown: Counter[str], any_known: bool, path: str | Path, dataset: Dataset) -> None:
    classes = ", ".join(f"{id_} ({name})" for id_, name in zip(dataset.category_ids, dataset.classes, strict=True))
    message = f"{path} has {unknown.total():,} detections of classes that {dataset.name} lacks: {', '.join(unknown)}."
    # Ids from 0 against ids from 1 would score each class as its neighbour.
    if not any_known or "0" in unknown:
        raise UserError(f"{message} Write them with the data's own: {classes}.")
    logger.warning("%s They are left out.", message)


def _labels_by_id(dataset: Dataset) -> dict[str, int]:
    labels = {str(id_): label for label, id_ in enumerate(dataset.category_ids)}
    if isinstance(dataset, MatchedDataset):
        labels |= {id_: int(dataset.labels[label]) for id_, label in _labels_by_id(dataset.original).items()}
    return labels


def _labels_by_name(dataset: Dataset) -> dict[str, int]:
    labels = {class_key(name): label for label, name in enumerate(dataset.classes)}
    if isinstance(dataset, MatchedDataset):
        labels |= {name: int(dataset.labels[label]) for name, label in _labels_by_name(dataset.original).items()}
    return {old: labels[new] for old, new in RENAMED.items() if new in labels} | labels


def _coco_rows(path: str | Path, ids: Sequence[int | str]) -> Iterator[_Row]:
    content = read_json(path, list[Result] | _Results, "COCO's results format")
    places = {str(id_): place for place, id_ in enumerate(ids)}
    results = content if isinstance(content, list) else content.annotations
    for result, box in zip(results, pixel_corners([result.bbox for result in results], str(path)), strict=True):
        if str(result.image_id) not in places:
            raise _foreign_image(path, f"id {result.image_id}", ids)
        yield places[str(result.image_id)], str(result.category_id), box.tolist(), result.score


def _scalabel_rows(path: str | Path, names: Sequence[str]) -> Iterator[_Row]:
    """Frames go by file name. Those of other images are skipped, since a filter may have left them out."""
    namesakes = grouped((name.rpartition("/")[2], place) for place, name in enumerate(names))
    frames, skipped = read_frames(path), 0
    for frame in frames:
        name = frame.name.replace("\\", "/")
        places = namesakes.get(name.rpartition("/")[2], [])
        if len(places) > 1:
            places = [place for place in places if f"/{names[place]}".endswith(f"/{name}")]
            if len(places) != 1:
                raise UserError(f"{path}: several images are called {name}. Name each by its path inside the data.")
        skipped += not places
        for label in (frame.labels or ()) if places else ():
            if label.box2d is not None:
                if label.score is None or not label.category:
                    raise UserError(f"{path}: a box in {name} lacks its score or category. Are these predictions?")
                yield places[0], class_key(label.category), label.box2d.corners, label.score
    if frames and skipped == len(frames):
        raise _foreign_image(path, frames[0].name, names)
    if skipped:
        logger.warning("%s: leaving out %d frames whose images aren't in the data.", path, skipped)


def _foreign_image(path: str | Path, image: str, own: Sequence[int | str]) -> UserError:
    return UserError(
        f"{path} has detections for the image {image}, which isn't among the data's "
        f"({', '.join(map(str, own[:3]))}, ...). Choose the --split and --filter that they were made with."
    )

"""Read another program's detections: COCO's results format, or Scalabel's predictions."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import msgspec
import numpy as np

from hf_daod.core.class_names import class_key, places_in
from hf_daod.core.errors import UserError
from hf_daod.core.records import Dataset, Detections
from hf_daod.data.classes import NO_CLASS, MatchedDataset
from hf_daod.data.files.label_files import read_head, read_json
from hf_daod.data.formats.bdd100k import RENAMED, read_frames
from hf_daod.data.formats.coco_schema import Result, look_up, pixel_corners, refuse_corners, rows_by_id
from hf_daod.data.listings.upright_boxes import UNSIZED
from hf_daod.evaluation.image_names import places_by_name

logger = logging.getLogger(__name__)

_SCALABEL = re.compile(rb'"(frames|labels|name)"\s*:')
_COCO = re.compile(rb'"(image_id|file_name|annotations|categories)"')


class _Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str = ""


class _Category(msgspec.Struct):
    id: int | str
    name: str | int = ""


class _Results(msgspec.Struct):
    annotations: list[Result]
    images: list[_Image] = []
    categories: list[_Category] = []


class _Table(NamedTuple):
    """A file's n detections. Images and classes are given by name where the file has names, and else by id."""

    images: list[str]
    classes: list[str]
    boxes: np.ndarray  # (n, 4) corners
    scores: np.ndarray  # (n,)
    image_names: list[str] | None  # of all the file's images, also those without detections
    has_class_names: bool


def read_detections(path: str | Path, dataset: Dataset) -> list[Detections]:
    """The detections of each image, in the dataset's order and classes. The images need not exist."""
    if dataset.problems.get(UNSIZED):
        raise UserError(f"{dataset.name} has relative boxes, and images are missing or unreadable. Restore them.")
    ids, names, sizes = zip(*((record.id, record.name, record.size or (0, 0)) for record in dataset), strict=True)
    head = read_head(path)
    is_scalabel = _SCALABEL.search(head) and (b'"box2d"' in head or not _COCO.search(head))
    table = _scalabel_table(path) if is_scalabel else _coco_table(path, names_tell=len(set(names)) == len(names))
    owners = _owners(table, ids, names, dataset.format == "coco" or ids != tuple(range(1, len(ids) + 1)), path)
    kept = np.flatnonzero(owners >= 0)
    if len(unsound := kept[~np.isfinite(np.column_stack([table.boxes, table.scores])[kept]).all(1)]):
        raise UserError(f"{path}: a detection in {names[owners[unsound[0]]]} has a value that isn't finite. Remove it.")
    if not is_scalabel:
        refuse_corners(table.boxes[kept], np.array(sizes)[owners[kept]], str(path))

    label_of = _labels_by_name(dataset) if table.has_class_names else _labels_by_id(dataset)
    key_of = {name: name for name in table.classes}
    if table.has_class_names:
        known, theirs = list(label_of), list(key_of)
        places = places_in(known, theirs)
        key_of |= {name: known[place] for name, place in zip(theirs, places, strict=True) if place is not None}
    labels = np.array([label_of.get(key_of[name], NO_CLASS) for name in table.classes], np.int64)
    kept_classes = (table.classes[row] for row in kept)
    if unknown := Counter(name for name in kept_classes if key_of[name] not in label_of):
        _report_unknown(unknown, unknown.total() < len(kept), table.has_class_names, path, dataset)
    kept = kept[labels[kept] != NO_CLASS]
    return Detections(table.boxes, labels, table.scores).by_image(owners, kept, len(ids))


def _places_by_id(used: set[str], ids: Sequence[int | str], names: Sequence[str], has_own_ids: bool) -> dict[str, int]:
    """Ultralytics takes a file's stem for its id, as a number if it is one. That goes before a mere position."""
    by_id = {str(id_): place for place, id_ in enumerate(ids)}
    stems = (PurePosixPath(name).stem for name in names)
    by_stem = {
        key: place for place, stem in enumerate(stems) for key in (stem, stem.isdecimal() and str(int(stem))) if key
    }
    fits_stems = used <= by_stem.keys() and len(set(by_stem.values())) == len(names)
    return by_stem if fits_stems and not (has_own_ids and used <= by_id.keys()) else by_id


def _owners(
    table: _Table, ids: Sequence[int | str], names: Sequence[str], has_own_ids: bool, path: str | Path
) -> np.ndarray:
    """(n,): each detection's image in the data, or -1. Named images may be others, which a filter or split left out."""
    if table.image_names is None:
        places = _places_by_id(set(table.images), ids, names, has_own_ids)
        if foreign := next((image for image in table.images if image not in places), None):
            raise _foreign_image(path, f"id {foreign}", ids)
    else:
        places = places_by_name(table.image_names, names, path)
        if table.image_names and not places:
            raise _foreign_image(path, table.image_names[0], names)
        if skipped := [name for name in table.image_names if name not in places]:
            logger.warning(
                "%s: leaving out %d images that aren't in the data, such as %s.", path, len(skipped), skipped[0]
            )
        if absent := sorted(set(range(len(names))) - set(places.values())):
            logger.warning(
                "%s has nothing for %d of the data's images, such as %s.", path, len(absent), names[absent[0]]
            )
    return np.array([places.get(image, -1) for image in table.images], np.int64)


def _report_unknown(unknown: Counter[str], any_known: bool, by_name: bool, path: str | Path, dataset: Dataset) -> None:
    classes = ", ".join(f"{id_} ({name})" for id_, name in zip(dataset.category_ids, dataset.classes, strict=True))
    message = f"{path} has {unknown.total():,} detections of classes that {dataset.name} lacks: {', '.join(unknown)}."
    # Ids from 0 against ids from 1 would score each class as its neighbour.
    if not any_known or ("0" in unknown and not by_name):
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


def _coco_table(path: str | Path, names_tell: bool) -> _Table:
    """Unless the data's `names_tell` its images apart, as a stream's may not, they go by id."""
    content = read_json(path, list[Result] | _Results, "COCO's results format")
    content, file = _Results(content) if isinstance(content, list) else content, str(path)
    results = content.annotations

    image_ids, class_ids = [str(each.image_id) for each in results], [str(each.category_id) for each in results]
    listed_files = [(image.id, image.file_name) for image in content.images]
    files = _names_by_id(listed_files, [(each.image_id, each.file_name) for each in results], "image_id", file)
    listed_classes = [(category.id, str(category.name)) for category in content.categories]
    stated_classes = [(each.category_id, each.category_name) for each in results]
    categories = _names_by_id(listed_classes, stated_classes, "category_id", file)
    image_names = list(files.values()) if files and names_tell else None
    if repeated := [name for name, count in Counter(image_names).items() if count > 1]:
        raise UserError(f"{path} has several images called {repeated[0]}. Give each its path inside the data.")
    images = [files[id_] for id_ in image_ids] if image_names else image_ids
    classes = [categories[id_] for id_ in class_ids] if categories else class_ids
    scores = np.array([result.score for result in results], np.float64)
    return _Table(images, classes, pixel_corners(results, file), scores, image_names, bool(categories))


def _names_by_id(
    listed: Sequence[tuple[int | str, str]], stated: Sequence[tuple[int | str, str | None]], field: str, file: str
) -> dict[str, str]:
    """From the file's list of images or categories, or else as every detection states them. Empty without names."""
    if not listed or not all(name for _, name in listed):
        return {str(id_): name for id_, name in stated if name} if all(name for _, name in stated) else {}
    rows = rows_by_id([id_ for id_, _ in listed], "images" if field == "image_id" else "categories", file)
    look_up([id_ for id_, _ in stated], rows, field, file)  # raises for an id that the list lacks
    return {str(id_): name for id_, name in listed}


def _scalabel_table(path: str | Path) -> _Table:
    frames = read_frames(path)
    images, classes, numbers = [], [], []
    for frame in frames:
        for label in frame.labels or ():
            if label.box2d is not None:
                if label.score is None or not label.category:
                    raise UserError(
                        f"{path}: a box in {frame.name} lacks its score or category. Are these predictions?"
                    )
                images.append(frame.name)
                classes.append(label.category)
                numbers.append((*label.box2d.corners, label.score))
    table = np.array(numbers, np.float64).reshape(-1, 5)
    return _Table(images, classes, table[:, :4], table[:, 4], list(dict.fromkeys(each.name for each in frames)), True)


def _foreign_image(path: str | Path, image: str, own: Sequence[int | str]) -> UserError:
    return UserError(
        f"{path} has detections for the image {image}, which isn't among the data's "
        f"({', '.join(map(str, own[:3]))}, ...). Choose the --split and --filter that they were made with."
    )

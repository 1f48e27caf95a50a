"""Another model's detections on the target images, from a COCO dataset file whose annotations have scores."""

import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from hf_daod.core.errors import UserError
from hf_daod.core.grouping import grouped
from hf_daod.core.records import Dataset, Detections, Record
from hf_daod.data.classes import NO_CLASS, ClassMap, MappedDataset, label_table
from hf_daod.data.cleaning import clean_boxes, log_problems
from hf_daod.data.coco_schema import Box, Category, Image, look_up, pixel_corners, refuse_corners, rows_by_id
from hf_daod.data.indexed import IndexedDataset
from hf_daod.data.label_files import read_json

logger = logging.getLogger(__name__)

_STREAMED_IMAGES_TO_MATCH = 200
_HIGHEST_SCORE = 1.01  # with rounding


class _Detection(Box):
    score: float | None = None  # optional, so that a file of labels gets a message of its own


class _File(msgspec.Struct):
    images: list[Image]
    annotations: list[_Detection]
    categories: list[Category]


def _scores(annotations: Sequence[_Detection], where: str) -> np.ndarray:
    scores = np.array([each.score for each in annotations], np.float64)
    if np.isnan(scores).any():
        raise UserError(f"{where} has boxes without a score. It takes a model's detections, not labels.")
    if len(scores) and not (scores.min() >= 0 and scores.max() <= _HIGHEST_SCORE):
        raise UserError(
            f"{where} has scores from {scores.min():g} to {scores.max():g}, such as percentages or logits. "
            "Write them from 0 to 1."
        )
    return np.minimum(scores, 1)


def _sizes_by_name(images: Sequence[Image], where: str) -> dict[str, tuple[float, float]]:
    sizes = {}
    for image in images:
        name = image.file_name.replace("\\", "/")
        if name in sizes:
            raise UserError(f"{where} lists {name} twice. Give each file_name once, as its path inside --target.")
        if image.width is None or image.height is None or min(image.width, image.height) <= 0:
            raise UserError(f"{where} gives {name} no size. Fill in its width and height.")
        sizes[name] = image.width, image.height
    return sizes


def _read(path: str, classes: Sequence[str], class_map: ClassMap, threshold: float) -> dict[str, Detections]:
    """By file name, with boxes relative to the size that the file states."""
    content = read_json(Path(path).expanduser(), _File, "a COCO dataset with images, annotations and categories")
    where, annotations, problems = f"--pseudo_labels {path}", content.annotations, Counter[str]()
    image_rows = rows_by_id([image.id for image in content.images], "images", where)
    category_rows = rows_by_id([category.id for category in content.categories], "categories", where)
    table = label_table(path, [str(category.name) for category in content.categories], classes, class_map)
    owners = look_up([each.image_id for each in annotations], image_rows, "image_id", where)
    labels = table[look_up([each.category_id for each in annotations], category_rows, "category_id", where)]
    scores, by_name = _scores(annotations, where), _sizes_by_name(content.images, where)
    sizes = np.reshape(list(by_name.values()), (-1, 2))[owners]
    boxes = pixel_corners(annotations, where)
    refuse_corners(boxes, sizes, where)
    boxes, sound = clean_boxes(boxes, sizes, problems)
    log_problems(where, problems, files={})
    found = Detections(boxes / np.tile(sizes, 2), labels, scores)
    kept = np.flatnonzero(sound & (labels != NO_CLASS) & (scores > threshold))
    return dict(zip(by_name, found.by_image(owners, kept, len(by_name)), strict=False))


class ExternallyLabelled(MappedDataset):
    """Unlabelled images, each with the detections of the file name that ends like its own."""

    def __init__(
        self, images: Dataset, path: str, classes: Sequence[str], class_map: ClassMap, threshold: float
    ) -> None:
        super().__init__(images)
        self.path, self.classes, self.category_ids = path, (), ()
        self._found = _read(path, classes, class_map, threshold)
        self._by_last_part = grouped((name.rpartition("/")[2], name) for name in self._found)
        claimed, tried = dict[str, str](), 0
        most = None if isinstance(images, IndexedDataset) else _STREAMED_IMAGES_TO_MATCH
        for record in itertools.islice(images, most):
            name, tried = self._name_of(record.name), tried + 1
            if name is not None and claimed.setdefault(name, record.name) != record.name:
                raise UserError(
                    f"In --pseudo_labels {path}, {name} could be {claimed[name]} or {record.name}. "
                    "Give each file_name as its path inside --target."
                )
        if not claimed:
            raise UserError(f"--pseudo_labels {path} names none of the images of {images.name}. Compare its file_name.")
        logger.info("--pseudo_labels covers %d of the %d target images that were compared.", len(claimed), tried)

    def _name_of(self, own: str) -> str | None:
        names = [own] if own in self._found else self._by_last_part.get(own.rpartition("/")[2], [])
        names = [name for name in names if f"/{name}".endswith(f"/{own}") or own.endswith(f"/{name}")]
        if len(names) > 1:
            raise UserError(f"In --pseudo_labels {self.path}, both {names[0]} and {names[1]} could be {own}. Keep one.")
        return names[0] if names else None

    def mapped(self, record: Record) -> Record:
        name = self._name_of(record.name)
        return record if name is None else replace(record, external=self._found[name])

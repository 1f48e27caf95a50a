"""Another model's detections on the target images: a COCO dataset file with scores, or YOLO's text files."""

import logging
import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from hf_daod.core.errors import UserError
from hf_daod.core.grouping import grouped
from hf_daod.core.records import Dataset, Detections, Frame, Record
from hf_daod.data.classes import NO_CLASS, ClassMap, MappedDataset, label_table
from hf_daod.data.cleaning import clean_boxes, log_problems
from hf_daod.data.files.label_files import read_json
from hf_daod.data.formats.coco_schema import Box, Category, Image, look_up, pixel_corners, refuse_corners, rows_by_id
from hf_daod.data.formats.yolo.detections import find_run, read_yolo_detections
from hf_daod.data.formats.yolo.names import YAML_SUFFIXES
from hf_daod.data.indexed import to_compare

logger = logging.getLogger(__name__)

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


def _read_coco(file: Path, where: str) -> tuple[list[str], dict[str, Detections]]:
    """The classes' names, and the detections by file name, with boxes relative to the size that the file states."""
    if file.suffix.lower() in (".pt", ".pth", ".txt", *YAML_SUFFIXES):
        raise UserError(
            f"{where} is no COCO file. For an Ultralytics model, give the whole folder that "
            "`yolo predict save_txt=True save_conf=True` wrote, such as runs/detect/predict."
        )
    content = read_json(file, _File, "a COCO dataset with images, annotations and categories")
    annotations, problems = content.annotations, Counter[str]()
    image_rows = rows_by_id([image.id for image in content.images], "images", where)
    category_rows = rows_by_id([category.id for category in content.categories], "categories", where)
    owners = look_up([each.image_id for each in annotations], image_rows, "image_id", where)
    labels = look_up([each.category_id for each in annotations], category_rows, "category_id", where)
    scores, by_name = _scores(annotations, where), _sizes_by_name(content.images, where)
    sizes = np.reshape(list(by_name.values()), (-1, 2))[owners]
    boxes = pixel_corners(annotations, where)
    refuse_corners(boxes, sizes, where)
    boxes, sound = clean_boxes(boxes, sizes, problems)
    log_problems(where, problems, files={})
    found = Detections(boxes / np.tile(sizes, 2), labels, scores)
    by_image = found.by_image(owners, np.flatnonzero(sound), len(by_name))
    return [str(category.name) for category in content.categories], dict(zip(by_name, by_image, strict=False))


def pseudo_label_files(path: str) -> list[Path]:
    """All that is read for `--pseudo_labels PATH`, in a fixed order. A file is listed even if it doesn't exist."""
    if not (place := Path(path).expanduser()).is_dir():
        return [place]
    run = find_run(place)
    return list(map(Path, [*run.name_files, *run.label_files]))


class ExternallyLabelled(MappedDataset):
    """Unlabelled images, each with the detections of the name that ends like its own. YOLO's names have no suffix."""

    def __init__(
        self, images: Dataset, path: str, classes: Sequence[str], class_map: ClassMap, threshold: float = 0
    ) -> None:
        place = Path(path).expanduser()
        self.path, self._is_yolo = path, place.is_dir()
        names, found = (read_yolo_detections if self._is_yolo else _read_coco)(place, f"--pseudo_labels {path}")
        table = label_table(path, names, classes, class_map)
        for name, own in found.items():
            labels = table[own.labels]
            found[name] = replace(own, labels=labels).only((labels != NO_CLASS) & (own.scores > threshold))
        super().__init__(images)
        self.classes, self.category_ids, self._found = (), (), found
        self._by_last_part = grouped((name.rpartition("/")[2], name) for name in found)
        self._compare(images)

    def _compare(self, images: Dataset) -> None:
        claimed, tried, last = dict[str, str](), 0, ""
        for record in to_compare(images):
            name, tried, last = self._name_of(record), tried + 1, record.name
            if name is not None and claimed.setdefault(name, record.name) != record.name:
                remedy = (
                    "Give the images different stems, or lay the text files out in folders as the images are."
                    if self._is_yolo
                    else "Give each file_name as its path inside --target."
                )
                raise UserError(
                    f"In --pseudo_labels {self.path}, {self._shown(name)} could be {claimed[name]} or {record.name}. "
                    + remedy
                )
        if not claimed:
            example = "".join(f" It has {self._shown(name)}, and they have {last}." for name in list(self._found)[:1])
            raise UserError(f"--pseudo_labels {self.path} names none of the images of {images.name}.{example}")
        logger.info("--pseudo_labels covers %d of the %d target images that were compared.", len(claimed), tried)

    def _shown(self, name: str) -> str:
        return f"{name}.txt" if self._is_yolo else name

    def _name_of(self, record: Record) -> str | None:
        own = record.name
        key = posixpath.splitext(own)[0] if self._is_yolo else own
        if self._is_yolo and isinstance(frame := record.image, Frame):  # Ultralytics counts frames from 1
            key = f"{posixpath.splitext(own.rpartition('#t=')[0])[0]}_{frame.number + 1}"
        names = [key] if key in self._found else self._by_last_part.get(key.rpartition("/")[2], [])
        names = [name for name in names if f"/{name}".endswith(f"/{key}") or key.endswith(f"/{name}")]
        if len(names) > 1:
            first, second = map(self._shown, names[:2])
            raise UserError(f"In --pseudo_labels {self.path}, both {first} and {second} could be {own}. Keep one.")
        return names[0] if names else None

    def mapped(self, record: Record) -> Record:
        name = self._name_of(record)
        return record if name is None else replace(record, external=self._found[name])

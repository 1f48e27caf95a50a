"""Another model's detections on the target images, from a COCO dataset file whose annotations have scores."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from hf_daod.data.classes import NO_CLASS, ClassMap, label_table
from hf_daod.data.indexed import IndexedDataset
from hf_daod.data.label_files import read_json
from hf_daod.data.records import Cursor, Dataset, Detections, Record
from hf_daod.errors import UserError

logger = logging.getLogger(__name__)

_STREAMED_IMAGES_TO_MATCH = 200


class _Image(msgspec.Struct):
    id: int | str
    file_name: str
    width: float
    height: float


class _Detection(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, float, float, float]
    score: float | None = None


class _Category(msgspec.Struct):
    id: int | str
    name: str


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Detection]
    categories: list[_Category]


def _read(path: str, classes: Sequence[str], class_map: ClassMap, threshold: float) -> dict[str, Detections]:
    """By file name, with boxes relative to the size that the file states."""
    content = read_json(Path(path).expanduser(), _File, "a COCO dataset with images, annotations and categories")
    table = label_table(path, [category.name for category in content.categories], classes, class_map)
    labels = {str(category.id): label for category, label in zip(content.categories, table, strict=False)}
    rows: dict[str, list[tuple[float, ...]]] = {str(image.id): [] for image in content.images}
    for each in content.annotations:
        if each.score is None:
            raise UserError(
                f"--pseudo_labels {path} has boxes without a score. It takes a model's detections, not labels."
            )
        if str(each.image_id) not in rows or str(each.category_id) not in labels:
            raise UserError(
                f"--pseudo_labels {path} doesn't list image {each.image_id} or category {each.category_id}."
            )
        (x, y, width, height), label = each.bbox, labels[str(each.category_id)]
        if label != NO_CLASS and each.score > threshold:
            rows[str(each.image_id)].append((x, y, x + width, y + height, label, min(each.score, 1)))
    found = {}
    for image in content.images:
        if min(image.width, image.height) <= 0:
            raise UserError(f"--pseudo_labels {path} gives {image.file_name} no size. Fill in its width and height.")
        own = np.reshape(rows[str(image.id)], (-1, 6))
        boxes = own[:, :4] / ((image.width, image.height) * 2)
        found[image.file_name.replace("\\", "/")] = Detections(boxes, own[:, 4].astype(np.int64), own[:, 5])
    return found


class HintedDataset(Dataset):
    """Unlabelled images, each with the detections of the file name that ends like its own."""

    def __init__(
        self, images: Dataset, path: str, classes: Sequence[str], class_map: ClassMap, threshold: float
    ) -> None:
        self.images, self.path, self.classes, self.category_ids = images, path, (), ()
        self.name, self.format, self.size = images.name, images.format, images.size
        self._found = _read(path, classes, class_map, threshold)
        self._by_last_part = defaultdict(list)
        for file_name in self._found:
            self._by_last_part[file_name.rpartition("/")[2]].append(file_name)
        claimed, tried = dict[str, str](), 0
        for record in itertools.islice(
            images, None if isinstance(images, IndexedDataset) else _STREAMED_IMAGES_TO_MATCH
        ):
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

    def _hinted(self, record: Record) -> Record:
        name = self._name_of(record.name)
        return record if name is None else replace(record, hints=self._found[name])

    def __iter__(self) -> Iterator[Record]:
        return map(self._hinted, self.images)

    def endless(
        self, seed: int, cursor: Cursor = None, shard: tuple[int, int] = (0, 1)
    ) -> Iterator[tuple[Record, Cursor]]:
        return ((self._hinted(record), after) for record, after in self.images.endless(seed, cursor, shard))

"""COCO's JSON: as published, as Roboflow exports it, and with `*_cocostyle.json` apart from the images."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np

from hf_daod.core.errors import UserError
from hf_daod.core.grouping import grouped
from hf_daod.core.records import Annotations
from hf_daod.data.files.label_files import HEAD_BYTES, read_head, read_json
from hf_daod.data.files.tree import Tree, stem_of
from hf_daod.data.filters import names_value, parse_filter
from hf_daod.data.formats.coco_schema import Annotation, Category, Image, look_up, pixel_corners, rows_by_id
from hf_daod.data.listings.listing import NO_SPLIT, Listing, Objects, Readers, attribute_columns
from hf_daod.data.listings.locating import locate_images
from hf_daod.data.options import DataOptions
from hf_daod.data.splits import split_of_folders, split_of_stem

_SECTION = re.compile(rb'"(images|annotations)"\s*:\s*\[\s*([]{]|$)')
_CATEGORIES = re.compile(rb'"categories"\s*:\s*\[')
_USUAL_NAME = re.compile(r"^instances_|^_?annotations(\.coco)?$|_cocostyle$")
_COMPANION = re.compile(r"^(captions|person_keypoints|panoptic|stuff)_|_caronly_")  # other tasks; a subset of classes
_PLAIN_FIELDS = {"id", "file_name", "width", "height", "coco_url", "flickr_url", "date_captured", "license"}
_MOST_FILES = 256  # more JSON files in one folder are one for each image, in some other format


class _Images(msgspec.Struct):
    images: list[Image]


class _Labels(_Images):
    annotations: list[Annotation] | None = None
    categories: list[Category] = []


class _Attributes(msgspec.Struct):
    images: list[dict[str, Any]]


def find(tree: Tree, options: DataOptions) -> Readers:
    """A split is named by its file (`instances_val2017.json`) or by its folder (`valid/_annotations.coco.json`)."""
    files = [file for file in json_candidates(tree) if _is_coco(file)]
    files = [file for file in files if not _COMPANION.search(stem_of(file))] or files
    if options.fog is not None:
        files = [file for file in files if names_value(stem_of(file), "foggy") == (options.fog > 0)] or files
    for value in parse_filter(options.filter).values():
        files = [file for file in files if names_value(stem_of(file), value)] or files
    return {split: partial(_read, own, split, tree, options) for split, own in files_by_split(files, tree).items()}


def json_candidates(tree: Tree) -> list[str]:
    """The JSON files that may each describe many images."""
    return [
        file
        for files in tree.by_folder(".json").values()
        for file in files
        if "_gtFine_" not in file and (len(files) <= _MOST_FILES or split_of_stem(stem_of(file)))
    ]


def files_by_split(files: Sequence[str], tree: Tree) -> dict[str, list[str]]:
    """Label files by split. Among several, a file that names no split is one by its own stem."""
    named = {file: split_of_stem(stem_of(file)) or split_of_folders(tree.folders_of(file)) for file in files}
    return grouped((named[file] or (stem_of(file) if len(files) > 1 else NO_SPLIT), file) for file in files)


def only_file(files: Sequence[str]) -> str:
    """The one label file of a split."""
    if len(files) > 1:
        raise UserError(f"Several label files fit: {', '.join(files)}. Give one of them in place of the folder.")
    return files[0]


def _is_coco(file: str) -> bool:
    """By name too, so that a damaged file is reported and its images don't pass for unlabelled."""
    head = read_head(file)
    if head.startswith(b"[") or b'"frames"' in head:
        return False
    # Categories may fill the head. A file of nothing else, as Label Studio's `notes.json`, isn't COCO's.
    starts_with_categories = _CATEGORIES.search(head) and os.path.getsize(file) > HEAD_BYTES
    return bool(_USUAL_NAME.search(stem_of(file)) or _SECTION.search(head) or starts_with_categories)


def _read(files: list[str], split: str, tree: Tree, options: DataOptions, labels: bool) -> Listing:
    file = only_file(files)
    content = read_json(file, _Labels if labels else _Images, "COCO's format")
    # COCO's evaluation breaks ties between scores by image id, so this order gives its numbers exactly.
    ids = [image.id for image in content.images]
    order = sorted(range(len(ids)), key=lambda row: (isinstance(ids[row], str), ids[row]))
    images = [content.images[row] for row in order]
    rows = rows_by_id([image.id for image in images], "images", file)
    attributes = {}
    if options.filter:
        entries = read_json(file, _Attributes, "COCO's format").images
        attributes = attribute_columns([_attributes(entries[row]) for row in order])
    return Listing(
        paths=locate_images([image.file_name for image in images], file, split, tree),
        objects=_objects(content, rows, file, options.box_format) if labels and content.annotations else None,
        ids=[image.id for image in images],
        stated_sizes=np.array([(image.width or 0, image.height or 0) for image in images]).reshape(-1, 2),
        attributes=attributes,
        label_file=file,
    )


def _attributes(image: dict[str, Any]) -> dict[str, Any]:
    nested = image.get("attributes")
    own = {name: value for name, value in image.items() if name not in _PLAIN_FIELDS}
    return own | (nested if isinstance(nested, dict) else {})


def _objects(content: _Labels, image_rows: dict[str, int], file: str, box_format: str | None) -> Objects:
    if box_format not in (None, "xywh", "xyxy"):
        raise UserError(f"--box_format {box_format} doesn't apply to {file}. COCO's boxes are in pixels: xywh or xyxy.")
    annotations = content.annotations or []
    category_ids = [annotation.category_id for annotation in annotations]
    categories = _real_categories(content.categories, set(map(str, category_ids)))
    if nameless := [category.id for category in categories if not str(category.name).strip()]:
        raise UserError(f"{file}: the category {nameless[0]} has no name. Give it one, since classes match by name.")
    category_rows = rows_by_id([category.id for category in categories], "categories", file)
    boxes = pixel_corners(annotations, file, are_corners=box_format == "xyxy")
    values = Annotations(
        boxes=boxes,
        labels=look_up(category_ids, category_rows, "category_id", file),
        crowd=np.array([annotation.iscrowd for annotation in annotations], bool),
        difficult=np.zeros(len(boxes), bool),
        areas=np.array([annotation.area for annotation in annotations], np.float64),
    )
    return Objects(
        owners=look_up([annotation.image_id for annotation in annotations], image_rows, "image_id", file),
        values=values,
        classes=tuple(str(category.name).strip() for category in categories),
        category_ids=tuple(category.id for category in categories),
        may_be_corners=box_format is None,
    )


def _real_categories(categories: list[Category], used: set[str]) -> list[Category]:
    """Without unused ones that only head others, as Roboflow's category 0 does, or that stand for the background."""
    parents = Counter(str(category.supercategory) for category in categories)

    def is_placeholder(category: Category) -> bool:
        children = parents[str(category.name)] - (category.supercategory == category.name)
        return children > 0 or str(category.name).strip("_").lower() == "background"

    return [category for category in categories if str(category.id) in used or not is_placeholder(category)]

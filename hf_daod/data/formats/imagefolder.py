"""The image folders of `datasets`: a `metadata.jsonl` above the images lists their objects and attributes."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from hf_daod.core.errors import UserError
from hf_daod.data.files.label_files import MAX_JSON_BYTES, read_bytes, within_memory
from hf_daod.data.files.tree import Tree
from hf_daod.data.formats.folder import group_by_split, main_images
from hf_daod.data.listings.listing import Listing, ObjectCollector, Objects, Readers, attribute_columns
from hf_daod.data.listings.upright_boxes import read_headers
from hf_daod.data.options import DataOptions
from hf_daod.data.streams.metadata import FOLDER_INDEX, entry_objects, read_entries
from hf_daod.data.streams.objects import IMAGES_JUDGED, infer_box_format, to_corners
from hf_daod.data.streams.rows import own_id

_Entries = Mapping[str, tuple[str, dict[str, Any]]]  # for each image, the file and line that lists it, and its fields


def find(tree: Tree, options: DataOptions) -> Readers:
    """Folders named like splits are splits."""
    indexes, entries = tree.ending(f"/{FOLDER_INDEX}"), {}
    for index in indexes:
        with within_memory(index):
            for where, name, fields in read_entries(read_bytes(index, MAX_JSON_BYTES), index):
                path = os.path.normpath(os.path.join(options.images or os.path.dirname(index), name))
                entries[os.path.abspath(os.path.expanduser(path))] = where, fields
    if not indexes:
        return {}
    if not entries:
        raise UserError(f"{indexes[0]} is empty. Export it again, or remove it.")
    images = dict.fromkeys([*([] if tree.is_file else main_images(tree)), *entries])
    groups = group_by_split(images, tree)
    return {split: partial(_read, paths, entries, indexes, options) for split, paths in groups.items()}


def _read(paths: list[str], entries: _Entries, indexes: list[str], options: DataOptions, labels: bool) -> Listing:
    listed = [path for path in paths if path in entries]
    labelled = labels and any(options.objects_column in entries[path][1] for path in listed)
    if labels and listed and not labelled and options.objects_column != DataOptions.objects_column:
        known = ", ".join(entries[listed[0]][1])
        raise UserError(f"{indexes[0]} has no '{options.objects_column}'. Set --objects_column to one of: {known}.")
    paths = listed if labelled else paths
    rows = [entries[path][1] if path in entries else {} for path in paths]
    ids = [id_ for fields in rows if (id_ := own_id(fields)) is not None]
    return Listing(
        paths,
        objects=_objects(paths, entries, indexes[0], options) if labelled else None,
        ids=ids if len(set(map(str, ids))) == len(paths) else None,
        attributes=attribute_columns(rows) if options.filter else {},
        own_files=indexes if labelled else (),
    )


def _objects(paths: list[str], entries: _Entries, index: str, options: DataOptions) -> Objects:
    found = [entry_objects(entries[path][1], options, entries[path][0]) for path in paths]
    box_format: str | None = options.box_format
    if box_format is None:
        boxed = ((path, own) for path, own in zip(paths, found, strict=True) if own.classes)
        judged = dict(islice(boxed, IMAGES_JUDGED))
        sized = zip(judged.values(), read_headers(list(judged)).tolist(), strict=True)
        box_format = infer_box_format([(own.boxes, (size[0], size[1])) for own, size in sized if size[0]], index)
    collector = ObjectCollector(options.class_names or ())
    for image, own in enumerate(found):
        corners = to_corners(own.boxes, box_format, (1, 1)).tolist()
        for name, box, crowd in zip(own.classes, corners, own.crowd.tolist(), strict=True):
            collector.add(image, name, box, crowd)
    objects = collector.finish()
    if box_format.startswith("relative"):  # beside relative boxes, an area could be in either unit
        return replace(objects, relative=True)
    return replace(objects, values=replace(objects.values, areas=np.concatenate([own.areas for own in found])))

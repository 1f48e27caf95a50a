"""Layouts whose index is read whole, and whose images are files fetched one by one: FiftyOne's, and image folders."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import compress
from pathlib import Path
from typing import Any

import msgspec

from hf_daod.core.errors import UserError
from hf_daod.data.files.kinds import UNLISTED
from hf_daod.data.files.label_files import parse_json
from hf_daod.data.images.decoding import is_image_name
from hf_daod.data.listings.fog import fog_mask
from hf_daod.data.options import DataOptions
from hf_daod.data.splits import Purpose, split_role
from hf_daod.data.streams.catalog import chosen_splits
from hf_daod.data.streams.metadata import entry_objects
from hf_daod.data.streams.objects import read_objects
from hf_daod.data.streams.rows import Layout, Row, own_id, stated_size
from hf_daod.data.streams.storage.loading import load, reporting_damage
from hf_daod.data.streams.storage.paths import FIFTYONE_INDEX, is_label_file
from hf_daod.data.streams.storage.stores import Store

_INDEXES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_NOT_STREAMED = "files that may be labels, which a stream can't use: download and unpack the data"


class Listing(Layout):
    """One block, so that a pass is shuffled as a whole."""

    parts = 1

    def __init__(self, store: Store, splits: Mapping[str, Sequence[str]], options: DataOptions) -> None:
        super().__init__(store, splits, options)
        self._rows: list[Row] = []
        self._category_names: set[str] = set()
        self.counts: dict[str, int] = {}

    def blocks(self, part: int, start: int = 0) -> Iterator[list[Row]]:
        yield self._rows

    def category_names(self) -> set[str]:
        return self._category_names

    def _add(self, row: Row, attributes: Mapping[str, Any]) -> None:
        self._category_names.update(row.objects.classes if row.objects else ())
        if self.filter.keeps(attributes):
            self._rows.append(row)
            self.counts[row.name] = 1


class ImageFolder(Listing):
    """Images, with attributes and objects where an index above them, such as `metadata.jsonl`, lists them."""

    def __init__(
        self, store: Store, splits: Mapping[str, Sequence[str]], options: DataOptions, labels: bool, format: str
    ) -> None:
        super().__init__(store, splits, options)
        self.format = format
        folders = {parent for folder in set(map(posixpath.dirname, self.files)) for parent in Path(folder, "_").parents}
        listed = {}
        for index in sorted(filter(store.sizes.get, ((own / name).as_posix() for own in folders for name in _INDEXES))):
            with reporting_damage(store.where(index)):
                for fields in load("imagefolder", store, index):
                    name = (fields.get(options.image_column or "image") or "").removeprefix(store.url())
                    # Arrow has parsed what looks like a date, which the filter compares as text.
                    dates = {key: own.isoformat() for key, own in fields.items() if isinstance(own, datetime)}
                    fields |= {key: own.removesuffix("T00:00:00") for key, own in dates.items()}
                    listed[_listed_file(store, name, store.where(index))] = fields
        self.labelled = labels and self.has_objects(sorted({name for fields in listed.values() for name in fields}))
        paths = list(compress(self.files, fog_mask(self.files, options.fog, labels, Path(store.name))))
        if self.labelled and (unlisted := [path for path in paths if path not in listed]):
            self.unused[UNLISTED] = unlisted
            paths = [path for path in paths if path in listed]
        for path in paths:
            fields = listed.get(path, {})
            objects = entry_objects(fields, options, store.where(path)) if self.labelled else None
            self._add(Row(path, store.image(path), own_id(fields), objects, stated_size(fields)), fields)
        if labels and not self.labelled and (ignored := list(filter(is_label_file, store.sizes))):
            self.unused[_NOT_STREAMED] = ignored


class _Samples(msgspec.Struct):
    samples: list[msgspec.Raw]  # parsed one by one: as Python objects, they take ten times the file's size


class _Head(msgspec.Struct):
    filepath: str
    tags: list[str] | None = None


class FiftyOne(Listing):
    """`samples.json` beside `data/`. Tags such as `train` and `validation` are the splits."""

    format = "fiftyone"
    box_format = "relative_xywh"

    def __init__(self, store: Store, options: DataOptions, purpose: Purpose, labels: bool) -> None:
        where = store.where(FIFTYONE_INDEX)
        samples, tagged = {}, dict[str, list[str]]()
        for sample in parse_json(store.read(FIFTYONE_INDEX), _Samples, where).samples:
            head = parse_json(sample, _Head, where)
            samples[path := _listed_file(store, head.filepath, where)] = sample
            for tag in filter(split_role, head.tags or ()):
                tagged.setdefault(tag, []).append(path)
        super().__init__(store, chosen_splits(tagged, list(samples), options, purpose, store.location), options)

        images = (path for path in store.sizes if path.startswith("data/") and is_image_name(path))
        if unlisted := [path for path in images if path not in samples]:
            self.unused[UNLISTED] = unlisted

        def fields_of(path: str) -> dict[str, Any]:
            return parse_json(samples[path], dict[str, Any], where)

        column = self._detections_column(map(fields_of, self.files)) if labels else None
        self.labelled = column is not None
        names = replace(options, box_column="bounding_box", category_column="label")
        for path in self.files:
            fields = fields_of(path)
            detections = (fields.get(column or "") or {}).get("detections")
            objects = read_objects(detections, names, None, f"{path} in {where}") if column else None
            self._add(Row(path, store.image(path), None, objects, stated_size(fields.get("metadata") or {})), fields)

    def _detections_column(self, samples: Iterator[dict[str, Any]]) -> str | None:
        found = {
            name
            for fields in samples
            for name, value in fields.items()
            if isinstance(value, dict) and "detections" in value
        }
        if self.has_objects(sorted(found)):
            return self.options.objects_column
        if len(found) > 1:
            raise UserError(
                f"{self.store.location} has several sets of boxes. "
                f"Set `objects_column` to one of: {', '.join(sorted(found))}."
            )
        return next(iter(found), None)


def _listed_file(store: Store, name: str, where: str) -> str:
    path = posixpath.normpath(name.replace("\\", "/"))
    if path not in store.sizes:
        raise UserError(f"{where} lists the image {name}, which the dataset doesn't hold. Add it, or remove the entry.")
    return path

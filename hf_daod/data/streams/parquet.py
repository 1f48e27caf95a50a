"""Parquet files with `datasets`' features, read a row group at a time and only in the columns needed."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import ClassLabel, Features

from hf_daod.core.errors import UserError
from hf_daod.data.options import DataOptions
from hf_daod.data.streams.objects import class_name, read_objects
from hf_daod.data.streams.rows import BLOCK_BYTES, BLOCK_ROWS, BUFFER_BYTES, LANES, Key, Layout, Place, Row, own_id
from hf_daod.data.streams.stores import Store

logger = logging.getLogger(__name__)

_MOST_FOOTERS = 64  # kept in memory, and read at the start for the sake of a size
_THREADS = 8


class Parquet(Layout):
    """A part is a file, or a run of its row groups where there are too few files to mix."""

    format = "parquet"

    def __init__(self, store: Store, splits: Mapping[str, Sequence[str]], options: DataOptions, labels: bool) -> None:
        super().__init__(store, splits, options)
        self._footer = lru_cache(_MOST_FOOTERS)(self._read_footer)
        with self._opened(self.files[0]) as file:
            schema = file.schema_arrow
        self._label_path = (options.objects_column, options.category_column)
        self.labelled = labels and self.has_objects(schema.names)
        if self.labelled:
            self.declared_classes = _class_label(schema, self._label_path)
        self._image = self._image_column(schema)
        self._columns = [self._image, *({"image_id"} & set(schema.names))] + [options.objects_column] * self.labelled
        self._attributes = {name: self._attribute_path(schema, name) for name in self.filter.conditions}
        self._parts = [(path, groups) for path in self.files for groups in self._runs(path)]
        self.parts = len(self._parts)

    def blocks(
        self, part: int, shuffle: Key | None = None, start: Place | None = None
    ) -> Iterator[tuple[Place, list[Row]]]:
        path, run = self._parts[part]
        first_rank, first_batch = start or (0, 0)
        with self._opened(path) as file:
            if missing := set(self._columns) - set(file.schema_arrow.names):
                raise UserError(f"{self.store.where(path)} lacks the other files' {', '.join(missing)}. Move it away.")
            names = _class_label(file.schema_arrow, self._label_path) if self.labelled else None
            shapes = [file.metadata.row_group(group) for group in range(file.num_row_groups)]
            first_rows = [0, *accumulate(shape.num_rows for shape in shapes)]
            groups = list(range(file.num_row_groups)[run])
            if shuffle is not None:
                np.random.default_rng(shuffle).shuffle(groups)
            for rank, group in list(enumerate(groups))[first_rank:]:
                kept, shape = self._kept(file, group), shapes[group]
                if not any(kept):
                    continue
                length = min(BLOCK_ROWS, 1 + shape.num_rows * BLOCK_BYTES // max(1, shape.total_byte_size))
                done = 0
                for number, batch in enumerate(file.iter_batches(length, [group], self._columns, use_threads=False)):
                    if rank > first_rank or number >= first_batch:
                        rows = [
                            self._row(fields, names, path, first_rows[group] + index)
                            for index, fields in enumerate(batch.to_pylist(), done)
                            if kept[index]
                        ]
                        yield [rank, number], rows
                    done += len(batch)

    def category_names(self) -> set[str]:
        logger.info("Reading the class names of %s; `class_names` would spare this.", self.store.location)
        next(self.rows(), None)  # A wrong column, or numbers without names, shows in the first rows already.
        with ThreadPoolExecutor(_THREADS) as threads:
            return set().union(*threads.map(self._category_names, self._parts))

    def counts(self) -> Mapping[str, int] | None:
        if self.filter.conditions or (self.store.commit and len(self.files) > _MOST_FOOTERS):
            return None
        with ThreadPoolExecutor(_THREADS) as threads:
            return dict(zip(self.files, threads.map(lambda path: self._footer(path).num_rows, self.files), strict=True))

    def _read_footer(self, path: str) -> pq.FileMetaData:
        with self._reporting_damage(path):
            return pq.read_metadata(self.store.open(path))

    @contextmanager
    def _opened(self, path: str) -> Iterator[pq.ParquetFile]:
        # The buffer keeps a row group of gigabytes from being held whole.
        # Without pre_buffer, every read happens on this thread, and none is pending when the process exits.
        with self._reporting_damage(path):
            yield pq.ParquetFile(
                self.store.open(path), metadata=self._footer(path), buffer_size=BUFFER_BYTES, pre_buffer=False
            )

    @contextmanager
    def _reporting_damage(self, path: str) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowInvalid, OSError) as error:
            raise UserError(f"{self.store.where(path)} is no whole parquet file ({error}). Replace it.") from error

    def _runs(self, path: str) -> list[slice]:
        if len(self.files) >= LANES:
            return [slice(None)]
        groups = self._footer(path).num_row_groups
        return [slice(*ends) for ends in pairwise(sorted({groups * lane // LANES for lane in range(LANES + 1)}))]

    def _image_column(self, schema: pa.Schema) -> str:
        candidates = [field.name for field in schema if _holds_files(field.type)]
        wanted = self.options.image_column or (candidates[0] if len(candidates) == 1 else "image")
        if wanted not in candidates:
            remedy = (
                f"Set `image_column` to one of: {', '.join(candidates)}" if candidates else "Images must be embedded"
            )
            raise UserError(
                f"{self.store.location} has no images in '{wanted}'; its columns are {', '.join(schema.names)}. "
                f"{remedy}."
            )
        return wanted

    def _attribute_path(self, schema: pa.Schema, name: str) -> tuple[str, ...]:
        if name in schema.names:
            return (name,)
        for field in schema:
            if pa.types.is_struct(field.type) and name in field.type.names:
                return (field.name, name)
        raise UserError(f"--filter: {self.store.location} has no '{name}'. Its columns are {', '.join(schema.names)}.")

    def _kept(self, file: pq.ParquetFile, group: int) -> list[bool]:
        """Whether each row passes the filter, from the attributes' columns alone."""
        if not self._attributes:
            return [True] * file.metadata.row_group(group).num_rows
        columns = []
        for path in self._attributes.values():
            table = file.read_row_group(group, [".".join(path)], use_threads=False)
            if not table.num_columns:
                return []
            values = (table.flatten() if len(path) > 1 else table).column(0).to_pylist()
            names = dict(enumerate(_class_label(file.schema_arrow, path) or ()))
            columns.append([names.get(value) for value in values] if names else values)
        return [self.filter.keeps(dict(zip(self._attributes, row, strict=True))) for row in zip(*columns, strict=True)]

    def _row(self, fields: dict[str, Any], names: Sequence[str] | None, path: str, number: int) -> Row:
        where = f"row {number} of {self.store.where(path)}"
        cell = fields[self._image]
        image, origin = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
        if image is None and origin:
            if origin not in self.store.sizes:
                raise UserError(f"The image of {where} lies outside the dataset, at {origin}. Embed the images.")
            image = self.store.image(origin)
        # The path is the one on the author's machine: its folders mean nothing here.
        name = (origin or "").replace("\\", "/").rpartition("/")[2] or f"{path}/{number}"
        column = self.options.objects_column
        objects = read_objects(fields[column], self.options, names, where) if self.labelled else None
        return Row(name, image or b"", own_id(fields), objects)

    def _category_names(self, part: tuple[str, slice]) -> set[str]:
        path, run = part
        with self._opened(path) as file:
            leaves = [column.path.split(".") for column in file.schema]
            wanted = [
                ".".join(leaf)
                for leaf in leaves
                if leaf[0] == self.options.objects_column and self.options.category_column in leaf[1:]
            ]
            table = file.read_row_groups(range(file.num_row_groups)[run], wanted[:1], use_threads=False)
        if not wanted:
            return set()
        labels = table.column(0).combine_chunks()
        while pa.types.is_nested(labels.type):
            labels = labels.flatten()[0] if pa.types.is_struct(labels.type) else labels.flatten()
        return {class_name(label, None, self.store.where(path)) for label in labels.unique().to_pylist()}


def _holds_files(kind: pa.DataType) -> bool:
    return "bytes" in kind.names if pa.types.is_struct(kind) else kind in (pa.binary(), pa.large_binary())


def _class_label(schema: pa.Schema, path: Sequence[str]) -> tuple[str, ...] | None:
    """The names of the `ClassLabel` at this path of fields, through any lists on the way."""
    feature: Any = Features.from_arrow_schema(schema)
    for name in path:
        feature = feature.get(name) if isinstance(feature, dict) else None
        while hasattr(feature, "feature"):
            feature = feature.feature
    return tuple(feature.names) if isinstance(feature, ClassLabel) else None

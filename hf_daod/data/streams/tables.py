"""The examples that `datasets` streams, as rows: which column holds what, the filter, and blocks of bounded size."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import pyarrow as pa
from PIL import Image

from hf_daod.core.errors import UserError
from hf_daod.data.options import DataOptions
from hf_daod.data.streams.objects import Objects, class_name, read_objects
from hf_daod.data.streams.rows import Layout, Row, own_id
from hf_daod.data.streams.storage.loading import load, reporting_damage
from hf_daod.data.streams.storage.stores import Store

Example = dict[str, Any]
Features = Mapping[str, Any]  # of `datasets`, by column; None for a column whose type is unknown

# Cursors count in blocks, so a change to these breaks resuming.
BLOCK_BYTES = 16 << 20
BLOCK_ROWS = 1000
_PEEKED = 20  # examples, to learn the columns where nothing declares them
_MOST_BYTES_SEARCHED = 256 << 20  # for the names of the classes
_FILE_TYPES = (datasets.Image.dtype, "binary", "large_binary")


class Shard(NamedTuple):
    name: str
    features: Features | None
    examples: Iterable[tuple[int, Example]]  # numbered, with their images undecoded


class Table(Layout):
    """A part is a shard, which can only be read from its start. By default it is a file, and `format` its builder."""

    def __init__(
        self, store: Store, splits: Mapping[str, Sequence[str]], options: DataOptions, labels: bool, format: str
    ) -> None:
        super().__init__(store, splits, options)
        self.format, self.parts = format, len(self.files)
        self._find_parts()
        if not self.parts:
            raise self.filter.nothing_kept(store.location)
        with self._opened(0) as (_, features, examples):
            if features is None:
                cells = {name: cell for _, example in islice(examples, _PEEKED) for name, cell in example.items()}
                features = {name: datasets.Image() if _length(cell) else None for name, cell in cells.items()}
        if not features:
            raise self.filter.nothing_kept(store.location)
        images = [name for name, feature in features.items() if _holds_files(feature)]
        self._image = options.image_column or (images[0] if len(images) == 1 else "image")
        columns = ", ".join(features)
        if self._image not in features:
            remedy = f"Set `image_column` to one of: {', '.join(images)}" if images else "Images must be embedded"
            raise UserError(f"{store.location} has no images in '{self._image}'; its columns are {columns}. {remedy}.")
        self._attributes: list[str] = []
        for name in self.filter.conditions if None not in features.values() else ():
            holders = [key for key, own in features.items() if key == name or (isinstance(own, dict) and name in own)]
            if not holders:
                raise UserError(f"--filter: {store.location} has no '{name}'. Its columns are {columns}.")
            self._attributes += holders
        self.labelled = labels and self.has_objects(features)
        self._needed = {self._image, *[options.objects_column] * self.labelled}
        self.declared_classes = self._class_label(features)

    def shard(self, part: int) -> Shard:
        with reporting_damage(self.store.where(path := self.files[part])):
            dataset = load(self.format, self.store, path, typed=True)
        return Shard(path, dataset.features, enumerate(dataset))

    def rows(self) -> Iterator[Row]:
        return (row for part in range(self.parts) for block in self.blocks(part, length=1) for row in block)

    def blocks(self, part: int, start: int = 0, length: int | None = None) -> Iterator[list[Row]]:
        rows: list[Row] = []
        block = count = size = 0
        with self._opened(part) as (name, features, examples):
            names = self._class_label(features)
            if missing := features and self._needed - features.keys():
                raise UserError(f"{self.store.where(name)} lacks the other files' {', '.join(missing)}. Move it away.")
            for number, example in examples:
                if size >= BLOCK_BYTES or count == (length or BLOCK_ROWS):
                    if block >= start:
                        yield rows
                    rows, block, count, size = [], block + 1, 0, 0
                count, size = count + 1, size + _length(example.get(self._image))
                if block >= start and self._keeps(example, features):
                    rows.append(self._row(example, names, name, number))
        yield rows

    def category_names(self) -> set[str]:
        next(self.rows(), None)  # A wrong column, or numbers without names, shows in the first rows already.
        batches = self._label_batches()
        found = self._labels_of_examples() if batches is None else set()
        for labels in (batch.column(0).combine_chunks() for batch in batches or ()):
            while pa.types.is_nested(labels.type):
                is_struct = pa.types.is_struct(labels.type)
                labels = labels.field(self.options.category_column) if is_struct else labels.flatten()
            found.update(labels.drop_null().unique().to_pylist())
        return {class_name(label, None, self.store.location) for label in found}

    def _labels_of_examples(self) -> set[str]:
        found, read, known = set[str](), 0, sum(self.store.sizes.get(path, 0) for path in self.files)
        for part in range(self.parts):
            with self._opened(part) as (name, _, examples):
                for number, example in examples:
                    if max(known, read := read + _length(example.get(self._image))) > _MOST_BYTES_SEARCHED:
                        raise UserError(
                            f"Finding the classes of {self.store.location} would read all of it. List them in "
                            "--class_names (in a recipe, --source_options.class_names or --val_options.class_names)."
                        )
                    found.update(self._objects(example, None, f"row {number} of {self.store.where(name)}").classes)
        return found

    def _find_parts(self) -> None:
        """Set `parts` and `counts`."""

    def _label_batches(self) -> Iterator[pa.Table] | None:
        """One column that holds the classes, if it can be read without the images."""
        return None

    def _linked_image(self, path: str, where: str) -> Path | Callable[[], bytes]:
        if path not in self.store.sizes:
            raise UserError(f"The image of {where} lies outside the dataset, at {path}. Images must be embedded.")
        return self.store.image(path)

    @contextmanager
    def _opened(self, part: int) -> Iterator[Shard]:
        shard = self.shard(part)
        with reporting_damage(self.store.where(shard.name)):
            yield shard

    def _class_label(self, features: Features | None) -> tuple[str, ...] | None:
        feature: Any = features
        for name in (self.options.objects_column, self.options.category_column):
            feature = feature.get(name) if isinstance(feature, dict) else None
            while hasattr(feature, "feature"):  # a list
                feature = feature.feature
        return tuple(feature.names) if isinstance(feature, datasets.ClassLabel) else None

    def _objects(self, example: Example, names: Sequence[str] | None, where: str) -> Objects:
        return read_objects(example.get(self.options.objects_column), self.options, names, where)

    def _keeps(self, example: Example, features: Features | None) -> bool:
        return not self.filter.conditions or self.filter.keeps(_with_names(example, features))

    def _row(self, example: Example, names: Sequence[str] | None, shard: str, number: int) -> Row:
        where, cell = f"row {number} of {self.store.where(shard)}", example.get(self._image)
        image, origin = (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell, None)
        if isinstance(image, Image.Image):  # a `map` has decoded it. TIFF takes any mode, without loss.
            image.save(file := io.BytesIO(), "TIFF")
            image = file.getvalue()
        elif isinstance(image, str) or (image is None and origin):
            image = self._linked_image(origin := str(image or origin), where)
        elif not isinstance(image, bytes | None):
            raise UserError(f"'{self._image}' of {where} is no image. Set `image_column`, or cast it to an Image.")
        # The path is the one on the author's machine: its folders mean nothing here.
        name = (origin or "").partition("::")[0].replace("\\", "/").rpartition("/")[2] or f"{shard}/{number}"
        objects = self._objects(example, names, where) if self.labelled else None
        return Row(cell.get("name", name) if isinstance(cell, dict) else name, image or b"", own_id(example), objects)


def _length(cell: Any) -> int:
    """Bytes of an image in memory, at least 1; 0 for other values."""
    if isinstance(cell, dict) and "bytes" in cell:
        return len(cell["bytes"] or " ")
    return 3 * cell.width * cell.height if isinstance(cell, Image.Image) else len(cell) if type(cell) is bytes else 0


def _holds_files(feature: Any) -> bool:
    return "bytes" in feature if isinstance(feature, dict) else getattr(feature, "dtype", "") in _FILE_TYPES


def _with_names(value: Any, feature: Any) -> Any:
    """Each `ClassLabel`'s number as its name."""
    if isinstance(feature, dict) and isinstance(value, dict):
        return {name: _with_names(inner, feature.get(name)) for name, inner in value.items()}
    if isinstance(feature, datasets.ClassLabel):
        return feature.names[value] if value in range(len(feature.names)) else None
    return value

"""What all streamed layouts share: rows, read a block at a time, and the filter on their attributes."""

import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_daod.core.errors import UserError
from hf_daod.data.files.kinds import unread_media
from hf_daod.data.filters import RowFilter
from hf_daod.data.options import DataOptions
from hf_daod.data.streams.objects import Objects

if TYPE_CHECKING:  # the stores import fsspec, which a local folder needn't pay for
    from hf_daod.data.streams.storage.stores import Store

OTHER_COLUMNS = (
    "columns that may hold boxes, left out. Name the one that has both boxes and classes with --objects_column, "
    "--box_column and --category_column, or join them into one with Dataset.map"
)
_BOXES = re.compile(r"box|rect|x_?min", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Row:
    """One image as its file describes it."""

    name: str
    image: Path | bytes | Callable[[], bytes]
    id: int | str | None = None
    objects: Objects | None = None
    size: tuple[int, int] | None = None  # width and height, where the file states them


class Layout(ABC):
    """One split in one file format: parts that can be read independently, each a series of blocks."""

    format: str
    parts: int
    labelled = False
    box_format: str | None = None  # where the format fixes it
    declared_classes: tuple[str, ...] | None = None  # numbered from 0
    counts: Mapping[str, int] | None = None  # the rows that pass the filter in each file, if that is cheap to know

    def __init__(self, store: "Store", splits: Mapping[str, Sequence[str]], options: DataOptions) -> None:
        """`splits` holds the files of each split to read, or all files under ""."""
        self.store, self.splits, self.options = store, splits, options
        self.files = list(dict.fromkeys(path for paths in splits.values() for path in paths))
        self.filter = RowFilter(options.filter)
        self.unused: dict[str, list[str]] = unread_media(store.sizes)  # the files of each problem

    @abstractmethod
    def blocks(self, part: int, start: int = 0) -> Iterator[list[Row]]:
        """The rows that pass the filter, from the block of this number on. A block is held and shuffled whole."""

    @abstractmethod
    def category_names(self) -> set[str]:
        """Every class that occurs, whatever the filter."""

    def rows(self) -> Iterator[Row]:
        return (row for part in range(self.parts) for block in self.blocks(part) for row in block)

    def version(self) -> str:
        """The commit, or on disk a checksum of the files' names and sizes."""
        if self.store.commit:
            return self.store.commit
        sizes = [(path, self.store.sizes[path]) for path in self.files]
        return f"{zlib.crc32(ascii(sizes).encode()):08x}"

    def has_objects(self, columns: Mapping[str, Any] | Sequence[str]) -> bool:
        """Data may lack the default column of objects, but not one that the user named. A mapping has their types."""
        column = self.options.objects_column
        if column not in columns and isinstance(columns, Mapping) and (likely := _likely_labels(columns)):
            self.unused[OTHER_COLUMNS] = likely
        if column not in columns and column != DataOptions.objects_column:
            raise UserError(
                f"{self.store.location} has no '{column}'. Set `objects_column` to one of: {', '.join(columns)}."
            )
        return column in columns


def _likely_labels(features: Mapping[str, Any]) -> list[str]:
    return [name for name, feature in features.items() if _BOXES.search(f"{name} {feature}")]


def own_id(row: Mapping[str, Any]) -> int | str | None:
    return value if isinstance(value := row.get("image_id"), int | str) else None


def stated_size(fields: Mapping[str, Any]) -> tuple[int, int] | None:
    width, height = fields.get("width"), fields.get("height")
    return (width, height) if isinstance(width, int) and isinstance(height, int) and min(width, height) > 0 else None

"""A `Dataset`, an `IterableDataset` or a dict of either, as a caller in Python hands it over."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import xxhash
from datasets.utils.file_utils import is_local_path, xopen

from hf_daod.data.options import DataOptions
from hf_daod.data.splits import Purpose
from hf_daod.data.streams.catalog import chosen_splits
from hf_daod.data.streams.storage.stores import Store
from hf_daod.data.streams.tables import Shard, Table

_ROWS_DIGESTED = 64  # of each split


class InMemory(Table):
    """A part is one row of a `Dataset`, so that it is shuffled as a whole, or a shard of an `IterableDataset`."""

    def __init__(self, data: Any, options: DataOptions, purpose: Purpose, labels: bool) -> None:
        splits = dict(data) if isinstance(data, dict) else {"": data}
        store = Store()
        store.name = next((split.info.dataset_name for split in splits.values()), None) or "dataset"
        store.location, store.sizes = f"the {type(data).__name__} '{store.name}'", {}
        named = {str(name): [name] for name in splits if name}
        chosen = chosen_splits(named, list(splits), options, purpose, store.location)
        self._splits = {name: _undecoded(splits[name]) for names in chosen.values() for name in names}
        super().__init__(store, chosen, options, labels, "datasets")

    def shard(self, part: int) -> Shard:
        for name, split in self._splits.items():
            if part >= (parts := _parts(split)):
                part -= parts
            elif isinstance(split, datasets.Dataset):
                return Shard(name or "rows", split.info.features, enumerate(split[part].to_pylist(), part))
            else:
                shard = split.shard(parts, part) if parts > 1 else split
                return Shard(f"{name or 'shard'}-{part}", split.features, enumerate(shard))
        raise IndexError(part)

    def version(self) -> str:
        """A digest of the content. The fingerprints of `datasets` depend on paths, and some are random."""
        digest = xxhash.xxh3_64(repr([(_parts(split), split.features) for split in self._splits.values()]).encode())
        for part in range(0, self.parts, -(-self.parts // _ROWS_DIGESTED)) if self._indexed else [0]:
            with self._opened(part) as (name, features, examples):
                first = list(islice(examples, _ROWS_DIGESTED))
            for number, example in first:
                row = self._row(example, self._class_label(features), name, number)
                image = row.image.read_bytes() if isinstance(row.image, Path) and row.image.is_file() else row.image
                digest.update(image if isinstance(image, bytes) else row.name.encode())
                digest.update(repr(row.objects and (row.objects.boxes.tolist(), row.objects.classes)).encode())
        return digest.hexdigest()

    def _find_parts(self) -> None:
        counts = {name: _parts(split) for name, split in self._splits.items()}
        self._indexed = all(isinstance(split, datasets.Dataset) for split in self._splits.values())
        self.parts, self.counts = sum(counts.values()), counts if self._indexed and not self.filter.conditions else None

    def _label_batches(self) -> Iterator[pa.Table] | None:
        columns = (split.select_columns(self.options.objects_column) for split in self._splits.values())
        return (batch for column in columns for batch in column.iter(1000)) if self._indexed else None

    def _linked_image(self, path: str, where: str) -> Path | Callable[[], bytes]:
        return Path(path) if is_local_path(path) else partial(_download, path)


def _undecoded(split: Any) -> Any:
    if isinstance(split, datasets.Dataset):
        return split.with_format("arrow")
    return (split.decode(False) if split.features else split).with_format(None)


def _parts(split: Any) -> int:
    """The shards together are other rows than the whole after `take`, `skip`, a mix, or a step that counts rows."""
    if isinstance(split, datasets.Dataset):
        return len(split)
    step = split._ex_iterable
    while hasattr(step, "ex_iterable") and not _spans_shards(step):
        step = step.ex_iterable
    return 1 if _spans_shards(step) else split.num_shards


def _spans_shards(step: Any) -> bool:
    counts_rows = any(getattr(step, name, False) for name in ("with_indices", "batched"))
    return counts_rows or any(hasattr(step, name) for name in ("split_when_sharding", "ex_iterables", "step"))


def _download(url: str) -> bytes:
    with xopen(url, "rb") as file:
        return file.read()

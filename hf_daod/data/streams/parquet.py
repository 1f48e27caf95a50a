"""Parquet files, read a row group at a time and only in the columns needed."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import accumulate

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from hf_daod.data.streams.storage.loading import reporting_damage
from hf_daod.data.streams.storage.stores import BUFFER_BYTES
from hf_daod.data.streams.tables import Example, Features, Shard, Table

_MOST_FOOTERS = 64  # kept in memory, and requested from the Hub at the start
_THREADS = 8
_BATCH_ROWS = 100


class Parquet(Table):
    """A part is a row group, or a file where there are too many to ask each for its groups."""

    def shard(self, part: int) -> Shard:
        path, group = self._parts[part]
        file, features, _ = self._footer(path)
        groups = range(file.num_row_groups) if group is None else [group]
        return Shard(path, features, (found for group in groups for found in self._examples(path, group)))

    def _find_parts(self) -> None:
        self._footer = lru_cache(_MOST_FOOTERS)(self._read_footer)
        self._parts: list[tuple[str, int | None]] = [(path, None) for path in self.files]
        if not self.store.commit or len(self.files) <= _MOST_FOOTERS:
            with ThreadPoolExecutor(_THREADS) as threads:
                starts = dict(zip(self.files, threads.map(lambda path: self._footer(path)[2], self.files), strict=True))
            self._parts = [(path, group) for path in self.files for group in range(len(starts[path]) - 1)]
            self.counts = None if self.filter.conditions else {path: starts[path][-1] for path in self.files}
        self.parts = len(self._parts)

    def _label_batches(self) -> Iterator[pa.Table]:
        def read(path: str) -> pa.Table:
            objects, category = self.options.objects_column, self.options.category_column
            leaves = (leaf.path.split(".") for leaf in self._footer(path)[0].schema)
            return self._peek(path, [".".join(own) for own in leaves if own[0] == objects and category in own[1:]])

        with ThreadPoolExecutor(_THREADS) as threads:
            yield from (labels for labels in threads.map(read, self.files) if labels.num_columns)

    def _examples(self, path: str, group: int) -> Iterator[tuple[int, Example]]:
        _, features, starts = self._footer(path)
        attributes = self._peek(path, self._attributes, group).to_pylist() if self._attributes else [{}]
        if any(self._keeps(row, features) for row in attributes):
            # Requests column by column are the same whichever other columns a reader wants, and so meet in the cache.
            # Arrow's own threads would abort a process that exits in mid-stream.
            file = self._file(path, buffer_size=BUFFER_BYTES)
            columns = [name for name in features if name in {*self._needed, *self._attributes, "image_id"}]
            batches = file.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False)
            yield from enumerate((example for batch in batches for example in batch.to_pylist()), starts[group])

    def _file(self, path: str, buffer_size: int = 0) -> pq.ParquetFile:
        footer = self._footer(path)[0]
        return pq.ParquetFile(self.store.open(path), metadata=footer, pre_buffer=False, buffer_size=buffer_size)

    def _peek(self, path: str, columns: list[str], group: int | None = None) -> pa.Table:
        """Small columns, without the images beside them."""
        with reporting_damage(self.store.where(path)):
            file = self._file(path)
            return file.read_row_groups(range(file.num_row_groups) if group is None else [group], columns, False)

    def _read_footer(self, path: str) -> tuple[pq.FileMetaData, Features, list[int]]:
        """With the columns, and the first row of each group and of a further one."""
        with reporting_damage(self.store.where(path)):
            file = pq.ParquetFile(self.store.open(path))
        lengths = (file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))
        return file.metadata, datasets.Features.from_arrow_schema(file.schema_arrow), [0, *accumulate(lengths)]

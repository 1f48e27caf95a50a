"""Several unlabelled datasets as one."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, chain, count, zip_longest
from pathlib import Path

from hf_daod.core.grouping import grouped
from hf_daod.core.records import Cursor, Dataset, Record
from hf_daod.data.indexed import IndexedDataset


class Joined(Dataset):
    """Each part's prefix stands before the names of its images."""

    def __init__(self, name: str, parts: Sequence[Dataset], prefixes: Sequence[str]) -> None:
        self.name, self.parts, self._prefixes = name, parts, prefixes
        self.format = " + ".join(dict.fromkeys(part.format for part in parts if part.size != 0))
        self.classes, self.category_ids = (), ()
        sizes = [part.size for part in parts if part.size is not None]
        self.size = sum(sizes) if len(sizes) == len(parts) else None

    # Streams and videos count their problems as they are read.
    @property
    def problems(self) -> Mapping[str, int]:  # type: ignore[override]
        return sum((Counter(part.problems) for part in self.parts), Counter())

    @property
    def problem_files(self) -> Mapping[str, Sequence[str]]:  # type: ignore[override]
        return grouped(
            (problem, prefix + name)
            for part, prefix in zip(self.parts, self._prefixes, strict=True)
            for problem, names in part.problem_files.items()
            for name in names
        )

    def image_folders(self) -> list[Path]:
        return [folder for part in self.parts for folder in part.image_folders()]

    def missing_images(self) -> list[Path]:
        return [path for part in self.parts for path in part.missing_images()]

    def targets(self) -> Sequence[Dataset]:
        named = [(part, prefix) for part, prefix in zip(self.parts, self._prefixes, strict=True) if prefix]
        return [_joined(prefix[:-1], [part], [prefix]) for part, prefix in named]

    def _named(self, part: int, record: Record) -> Record:
        return replace(record, name=self._prefixes[part] + record.name)

    def _records(self, part: int) -> Iterator[Record]:
        return (self._named(part, record) for record in self.parts[part])


class Concatenated(Joined, IndexedDataset):
    """Parts that can be reached by number, and so are shuffled as one."""

    parts: Sequence[IndexedDataset]

    def __init__(self, name: str, parts: Sequence[IndexedDataset], prefixes: Sequence[str]) -> None:
        super().__init__(name, parts, prefixes)
        self._starts = [0, *accumulate(part.size for part in parts)]

    def _place(self, index: int) -> tuple[int, int]:
        part = bisect_right(self._starts, index) - 1
        return part, index - self._starts[part]

    def __getitem__(self, index: int) -> Record:
        part, within = self._place(index)
        return self._named(part, self.parts[part][within])

    def is_dropped(self, index: int) -> bool:
        part, within = self._place(index)
        return self.parts[part].is_dropped(within)

    def __iter__(self) -> Iterator[Record]:
        return chain.from_iterable(map(self._records, range(len(self.parts))))


class Interleaved(Joined):
    """Parts that take turns: in proportion to their sizes, or equally often if one's is unknown."""

    def __iter__(self) -> Iterator[Record]:
        """In turns too, since only the first images of a stream are looked at."""
        turns = zip_longest(*map(self._records, range(len(self.parts))))
        return (record for turn in turns for record in turn if record is not None)

    def endless(
        self, seed: int, cursor: Cursor = None, shard: tuple[int, int] = (0, 1)
    ) -> Iterator[tuple[Record, Cursor]]:
        """The cursor has each part's count of records, and its own cursor."""
        numbers = range(len(self.parts))
        taken: list[int] = list(cursor[0]) if cursor else [0 for _ in numbers]
        cursors: list[Cursor] = list(cursor[1]) if cursor else [None for _ in numbers]
        weights = [(self.size and part.size) or 1 for part in self.parts]
        streams = [self.parts[part].endless(seed + part, cursors[part], shard) for part in numbers]
        while True:
            part = min(numbers, key=lambda part: (taken[part] + 0.5) / weights[part])
            record, cursors[part] = next(streams[part])
            taken[part] += 1
            yield self._named(part, record), [list(taken), list(cursors)]


def _joined(name: str, parts: Sequence[Dataset], prefixes: Sequence[str]) -> Dataset:
    indexed = [part for part in parts if isinstance(part, IndexedDataset)]
    return Concatenated(name, indexed, prefixes) if len(indexed) == len(parts) else Interleaved(name, parts, prefixes)


def join(parts: Sequence[Dataset]) -> Dataset:
    """An image's name begins with its dataset's, which is numbered from its second use: `images/`, `images-2/`."""
    if len(parts) == 1:
        return parts[0]
    prefixes: list[str] = []
    for part in parts:
        candidates = chain([f"{part.name}/"], (f"{part.name}-{number}/" for number in count(2)))
        prefixes.append(next(prefix for prefix in candidates if prefix not in prefixes))
    return _joined(" + ".join(prefix[:-1] for prefix in prefixes), parts, prefixes)


def parts_of(dataset: Dataset) -> list[Dataset]:
    """What it is joined from, at any depth, or else itself."""
    return [each for part in dataset.parts for each in parts_of(part)] if isinstance(dataset, Joined) else [dataset]

"""Datasets whose images can be reached by number."""

import os
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, islice
from pathlib import Path

import msgspec
import numpy as np

from hf_daod.core.records import Annotations, Cursor, Dataset, Record

_STREAMED_IMAGES_COMPARED = 200


def endless_order(size: int, seed: int, cursor: Cursor, shard: tuple[int, int]) -> Iterator[tuple[int, int]]:
    """Numbers below `size`, each with the cursor that resumes after it: how many this shard has taken.

    Shuffled passes are laid end to end and dealt out in turn, so every shard is served whatever the size.
    """
    rank, shards = shard
    shuffled_pass, order = -1, np.empty(0, np.int64)
    for taken in count(cursor or 0):
        this_pass, place = divmod(taken * shards + rank, size)
        if this_pass != shuffled_pass:
            shuffled_pass, order = this_pass, np.random.default_rng([seed % 2**64, this_pass]).permutation(size)
        yield int(order[place]), taken + 1


class IndexedDataset(Dataset):
    """A subclass sets `size` and gives `__getitem__`; order, shuffling, sharding and resuming follow."""

    size: int
    is_shuffled_whole = True

    @abstractmethod
    def __getitem__(self, index: int) -> Record: ...

    def is_dropped(self, index: int) -> bool:
        """Whether reading passes this image over, as it does a video's still frames. `size` counts it."""
        return False

    def __iter__(self) -> Iterator[Record]:
        return listed(self)

    def endless(
        self, seed: int, cursor: Cursor = None, shard: tuple[int, int] = (0, 1)
    ) -> Iterator[tuple[Record, Cursor]]:
        for index, after in endless_order(self.size, seed, cursor, shard):
            if not self.is_dropped(index):
                yield self[index], after


def listed(dataset: Dataset) -> Iterator[Record]:
    """The records in order, with the dropped ones. Unlike iterating, this decodes no video."""
    return map(dataset.__getitem__, range(dataset.size)) if isinstance(dataset, IndexedDataset) else iter(dataset)


def to_compare(dataset: Dataset) -> Iterator[Record]:
    """The records that a check against other data looks at: all, or only the first of a stream."""
    return islice(listed(dataset), None if isinstance(dataset, IndexedDataset) else _STREAMED_IMAGES_COMPARED)


class PackedAnnotations:
    """The objects of many images in five arrays. `owners` (n,) is the image of each object, and ascends."""

    def __init__(self, objects: Annotations, owners: np.ndarray, images: int) -> None:
        self._objects = objects
        self._starts = np.searchsorted(owners, np.arange(images + 1))

    def __getitem__(self, image: int) -> Annotations:
        own = slice(*self._starts[image : image + 2])
        return Annotations(**{field: values[own].copy() for field, values in vars(self._objects).items()})


class FileDataset(IndexedDataset):
    """Image files below one folder.

    Everything lies in a few arrays: with a Python object for each image, reference counts would copy the memory into
    every forked worker.
    """

    def __init__(
        self,
        *,
        name: str,
        format: str,
        folder: Path,
        names: Sequence[str],
        ids: Sequence[int | str],
        sizes: np.ndarray,  # (images, 2): width and height, 0 where unknown
        annotations: PackedAnnotations | None,
        classes: Sequence[str],
        category_ids: Sequence[int | str],
        splits: Mapping[str, int],
        problems: Mapping[str, int],
        problem_files: Mapping[str, Sequence[str]],
    ) -> None:
        self.name, self.format, self.size = name, format, len(names)
        self.classes, self.category_ids = tuple(classes), tuple(category_ids)
        self.splits, self.problems, self.problem_files = dict(splits), dict(problems), dict(problem_files)
        self._folder, self._sizes = folder, sizes
        self._names = np.array([os.fsencode(name) for name in names], np.bytes_)
        self._ids = np.array([msgspec.json.encode(id_) for id_ in ids], np.bytes_)  # as JSON, to keep 1 and "1" apart
        self._annotations = annotations

    def __getitem__(self, index: int) -> Record:
        name = os.fsdecode(self._names[index])
        annotations = None if self._annotations is None else self._annotations[index]
        width, height = self._sizes[index].tolist()
        size = (width, height) if width else None
        return Record(name, msgspec.json.decode(self._ids[index]), self._folder / name, annotations, size=size)

    def unmeasured_images(self) -> list[str]:
        """The files whose header wasn't read for the labels."""
        folder = os.path.join(self._folder, "")
        return [folder + os.fsdecode(name) for name in self._names[self._sizes[:, 0] == 0].tolist()]

    def image_folders(self) -> list[Path]:
        return [self._folder / os.fsdecode(name) for name in {os.path.dirname(name) for name in self._names.tolist()}]

    def missing_images(self) -> list[Path]:
        folder = os.fsencode(self._folder) + b"/"
        return [self._folder / os.fsdecode(name) for name in self._names.tolist() if not os.path.isfile(folder + name)]

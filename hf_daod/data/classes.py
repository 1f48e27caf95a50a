"""Match a dataset's classes with a detector's, by name."""

import copy
import logging
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import MappingProxyType

import numpy as np

from hf_daod.core.class_names import class_key, places_in
from hf_daod.core.errors import UserError
from hf_daod.core.records import EVERY_CLASS, Annotations, Cursor, Dataset, Record

logger = logging.getLogger(__name__)

ClassMap = Mapping[str, str | None]
NO_MAP: ClassMap = MappingProxyType({})
NO_CLASS = -2  # in a table of new labels: the class is dropped


def distinct_names(names: Iterable[str]) -> tuple[str, ...]:
    """The first spelling of each class, in order."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(class_key(name), name)
    return tuple(spellings.values())


def new_labels(old: Sequence[str | None], names: Sequence[str]) -> np.ndarray:
    """For each old class its place in `names`, or NO_CLASS. Indexed with EVERY_CLASS, the table gives that back."""
    places = places_in(names, [name or "" for name in old])
    labels = [NO_CLASS if name is None or place is None else place for name, place in zip(old, places, strict=True)]
    return np.array([*labels, EVERY_CLASS], np.int64)


def assign_ids(own: Sequence[int | str | None], reserved: Iterable[int | str] = ()) -> tuple[int | str, ...]:
    """The given category ids, with a new number in place of each None or repeat. None of those is in `reserved`."""
    taken = {str(id_) for id_ in (*own, *reserved)}
    fresh = (number for number in count(1) if str(number) not in taken)
    ids: dict[str, int | str] = {}
    for id_ in own:
        chosen = next(fresh) if id_ is None or str(id_) in ids else id_
        ids[str(chosen)] = chosen
    return tuple(ids.values())


def mapped_names(dataset: Dataset, class_map: ClassMap = NO_MAP) -> tuple[str, ...]:
    """The classes that a new detector gets from this data."""
    names = distinct_names(name for name in renamed(dataset.classes, class_map) if name is not None)
    if dataset.classes and not names:
        raise UserError(f"--class_map drops every class of {dataset.name}: {', '.join(dataset.classes)}. Keep one.")
    return names


def label_table(
    data: str, classes: Sequence[str], names: Sequence[str], class_map: ClassMap, warn: bool = True
) -> np.ndarray:
    """`new_labels` for the mapped classes of `data`, which must share one with `names`."""
    mapped = renamed(classes, class_map)
    labels = new_labels(mapped, names)
    if not (labels >= 0).any():
        raise UserError(
            f"{data} and the detector share no class. The data has: {', '.join(classes) or 'none'}. "
            f"The detector has: {', '.join(names)}. Rename the data's classes with --class_map."
        )
    unmatched = [name for name, label in zip(mapped, labels[:-1], strict=True) if name and label == NO_CLASS]
    if unmatched and warn:
        logger.warning(
            "%s: leaving out the classes that the detector lacks: %s. --class_map can rename them.",
            data,
            ", ".join(distinct_names(unmatched)),
        )
    return labels


def match_classes(dataset: Dataset, names: Sequence[str], class_map: ClassMap = NO_MAP) -> Dataset:
    """A view of the data whose classes are `names`. The map renames, merges and drops (None) the data's classes."""
    return MatchedDataset(dataset, tuple(names), label_table(dataset.name, dataset.classes, names, class_map))


def renamed(classes: Sequence[str], class_map: ClassMap) -> list[str | None]:
    """What each class becomes. None is for a dropped one."""
    by_key: dict[str, str | None] = {}
    for old, new in class_map.items():
        if by_key.setdefault(class_key(old), new) != new:
            raise UserError(f"--class_map maps '{old}' twice, since letter case doesn't count. Keep one.")
    return [by_key.get(class_key(name), name) for name in classes]


def unused_keys(classes: Sequence[str], class_map: ClassMap) -> list[str]:
    """The map's keys that name none of the classes."""
    return [old for old in class_map if class_key(old) not in map(class_key, classes)]


class MappedDataset(Dataset):
    """Another dataset, with each record changed as it is read."""

    def __init__(self, original: Dataset) -> None:
        self.original, self.name, self.format, self.size = original, original.name, original.format, original.size
        self.splits, self.problems, self.problem_files = original.splits, original.problems, original.problem_files
        self.is_shuffled_whole = original.is_shuffled_whole

    @abstractmethod
    def mapped(self, record: Record) -> Record: ...

    def __iter__(self) -> Iterator[Record]:
        return map(self.mapped, self.original)

    def endless(
        self, seed: int, cursor: Cursor = None, shard: tuple[int, int] = (0, 1)
    ) -> Iterator[tuple[Record, Cursor]]:
        for record, after in self.original.endless(seed, cursor, shard):
            yield self.mapped(record), after

    def targets(self) -> Sequence[Dataset]:
        views = [copy.copy(self) for _ in self.original.targets()]
        for view, target in zip(views, self.original.targets(), strict=True):
            MappedDataset.__init__(view, target)
        return views

    def missing_images(self) -> list[Path]:
        return self.original.missing_images()


class MatchedDataset(MappedDataset):
    """Another dataset with its labels renumbered by a table from `new_labels`."""

    def __init__(self, original: Dataset, classes: tuple[str, ...], labels: np.ndarray) -> None:
        super().__init__(original)
        self.labels, self.classes = labels, classes
        own: list[int | str | None] = [None] * len(classes)
        for name, id_, label in zip(original.classes, original.category_ids, labels[:-1], strict=True):
            # Of merged classes, the one that kept its name gives the id.
            if label != NO_CLASS and (own[label] is None or class_key(name) == class_key(classes[label])):
                own[label] = id_
        self.category_ids = assign_ids(own, reserved=original.category_ids)

    def mapped(self, record: Record) -> Record:
        if record.annotations is None:
            return record
        objects = replace(record.annotations, labels=self.labels[record.annotations.labels])
        keep = objects.labels != NO_CLASS
        kept = Annotations(**{field: values[keep] for field, values in vars(objects).items()})
        return replace(record, annotations=kept)

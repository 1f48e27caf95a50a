"""What a reader hands over: one split as its files state it, before anything is selected or cleaned."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from hf_daod.core.records import EVERY_CLASS, Annotations

_LONGEST_VALUE = 64  # characters of an attribute
_MOST_ATTRIBUTES = 64


@dataclass(frozen=True)
class Objects:
    """The objects of all images of a listing."""

    owners: np.ndarray  # (n,) int64: the image of each
    values: Annotations  # an area that the file doesn't state is NaN
    classes: tuple[str, ...]
    category_ids: tuple[int | str, ...] | None = None
    relative: bool = False  # the corners are fractions of the image, not pixels
    may_be_corners: bool = False  # widths and heights were read, and nobody has vouched that they are

    def take(self, rows: np.ndarray) -> "Objects":
        """The objects that a mask or indices pick."""
        values = Annotations(**{name: column[rows] for name, column in vars(self.values).items()})
        return replace(self, owners=self.owners[rows], values=values)


@dataclass(frozen=True)
class Listing:
    """Images, and their objects if the split has labels and they are wanted."""

    paths: Sequence[str]  # absolute; the files need not exist
    objects: Objects | None = None
    ids: Sequence[int | str] | None = None
    stated_sizes: np.ndarray | None = None  # (images, 2): width and height by the label file, 0 where it has none
    attributes: Mapping[str, np.ndarray] = field(default_factory=dict)  # each (images,) of str; "" where unknown
    label_file: str = ""  # where one file describes all images
    problems: Counter[str] = field(default_factory=Counter)
    # Where each image has a label file of its own:
    own_files: Sequence[str] = ()  # those that were read
    unmatched: Sequence[str] = ()  # the images that found none, whether or not `paths` holds them
    looked_for: str = ""  # the file that the first of those should have had, where a rule gives its path
    searched: Sequence[str] = ()  # folders that the data's own settings name, which may lie outside the given one

    def keep(self, wanted: np.ndarray) -> "Listing":
        """The images that an (images,) mask picks, with their objects."""
        if wanted.all():
            return self
        rows, objects = np.flatnonzero(wanted).tolist(), self.objects
        if objects is not None:
            objects = objects.take(wanted[objects.owners])
            objects = replace(objects, owners=(np.cumsum(wanted) - 1)[objects.owners])
        return replace(
            self,
            paths=[self.paths[row] for row in rows],
            objects=objects,
            ids=None if self.ids is None else [self.ids[row] for row in rows],
            stated_sizes=None if self.stated_sizes is None else self.stated_sizes[rows],
            attributes={name: values[rows] for name, values in self.attributes.items()},
        )


# A format's `find` gives a reader for each split, or one under NO_SPLIT, or none if the files aren't in that format.
# A reader's argument says whether labels are wanted.
Readers = dict[str, Callable[[bool], Listing]]
NO_SPLIT = ""


class ObjectCollector:
    """Gathers objects one at a time. Classes other than the given ones follow them, in alphabetical order."""

    def __init__(self, classes: Sequence[str] = ()) -> None:
        self._classes = tuple(classes)
        self._names: list[str | None] = []
        self._numbers: list[float] = []  # seven for each object

    def add(
        self, image: int, name: str | None, box: Sequence[float], crowd: bool = False, difficult: bool = False
    ) -> None:
        """One object, by its corners. A crowd region without a name holds for every class."""
        self._names.append(name)
        self._numbers += (image, *box, crowd, difficult)

    def finish(self) -> Objects:
        """All objects, in the order of adding."""
        classes = (*self._classes, *sorted({name for name in self._names if name is not None} - set(self._classes)))
        label_of = {None: EVERY_CLASS} | {name: label for label, name in enumerate(classes)}
        labels = np.array([label_of[name] for name in self._names], np.int64)
        numbers = np.array(self._numbers, np.float64).reshape(-1, 7)
        areas = np.full(len(labels), np.nan)
        values = Annotations(numbers[:, 1:5], labels, numbers[:, 5] > 0, numbers[:, 6] > 0, areas)
        return Objects(numbers[:, 0].astype(np.int64), values, classes)


def objects_to_arrays(objects: Objects) -> dict[str, np.ndarray]:
    """For the cache. It holds neither category ids nor relative corners."""
    return {"owners": objects.owners, "classes": np.array(objects.classes, str), **vars(objects.values)}


def objects_from_arrays(arrays: Mapping[str, np.ndarray]) -> Objects:
    """The inverse of `objects_to_arrays`."""
    values = Annotations(**{name: arrays[name] for name in Annotations.__dataclass_fields__})
    return Objects(arrays["owners"], values, tuple(arrays["classes"].tolist()))


def attribute_columns(images: Sequence[Mapping[str, object] | None]) -> dict[str, np.ndarray]:
    """Each image's attributes as columns. Only single, short values can be filtered on."""
    columns: dict[str, list[str]] = {}
    for row, attributes in enumerate(images):
        for name, value in (attributes or {}).items():
            if isinstance(value, str | int | float) and len(text := str(value)) <= _LONGEST_VALUE:
                if name not in columns and len(columns) < _MOST_ATTRIBUTES:
                    columns[name] = [""] * len(images)
                if name in columns:
                    columns[name][row] = text
    return {name: np.array(values, str) for name, values in columns.items()}

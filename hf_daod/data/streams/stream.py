"""A layout as a `Dataset`: its classes, its boxes in pixels, and cursors that hold on to one revision."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np

from hf_daod.core.errors import UserError
from hf_daod.core.records import Cursor, Dataset, Record
from hf_daod.data.cleaning import FILES_NAMED, clean_annotations, log_problems
from hf_daod.data.formats import bdd100k
from hf_daod.data.images.decoding import UnreadableImage, image_size
from hf_daod.data.options import DataOptions
from hf_daod.data.streams.objects import IMAGES_JUDGED, infer_box_format, to_corners
from hf_daod.data.streams.rows import Layout, Row
from hf_daod.data.streams.shuffling import endless_rows

logger = logging.getLogger(__name__)

_ROWS_SEARCHED = 2000  # for images with boxes, on which their convention is judged


class Stream(Dataset):
    """`reopen` gives the same data at another commit."""

    def __init__(self, layout: Layout, options: DataOptions, reopen: Callable[[str], "Stream"]) -> None:
        self._layout, self._reopen, self._location = layout, reopen, layout.store.location
        self.name, self.format, self.revision = layout.store.name, layout.format, layout.version()
        self._unused = {problem: len(files) for problem, files in layout.unused.items()}
        self.problem_files = {problem: files[:FILES_NAMED] for problem, files in layout.unused.items()}
        self.problems: Counter[str] = Counter(self._unused)
        self._problems_logged = False
        if not layout.files or next(layout.rows(), None) is None:
            raise layout.filter.nothing_kept(self._location)

        counts = layout.counts
        self.size = None if counts is None else sum(counts.values())
        self.splits = {
            split: None if counts is None else sum(counts.get(path, 0) for path in paths)
            for split, paths in layout.splits.items()
            if split
        }

        self.classes, self.category_ids = (), ()
        if layout.labelled:
            self._set_classes(options.class_names or layout.declared_classes)
            self._box_format = layout.box_format or options.box_format or self._infer_box_format()

    def __iter__(self) -> Iterator[Record]:
        self._restart_counts()
        for position, row in enumerate(self._layout.rows(), 1):
            yield self._record(row, position, self.problems)
        self._log_problems()

    def endless(
        self, seed: int, cursor: Cursor = None, shard: tuple[int, int] = (0, 1)
    ) -> Iterator[tuple[Record, Cursor]]:
        """A row's position in the data is unknown here, so a record without an id of its own has its name as id."""
        if cursor and cursor["shard"] != list(shard):
            raise UserError(
                f"This run read {self._location} as shard {cursor['shard'][0]} of {cursor['shard'][1]}. "
                "Resume it with the same number of processes, and --separate_shards as it was."
            )
        if cursor and cursor["revision"] != self.revision:
            yield from self._as_it_was(cursor["revision"]).endless(seed, cursor, shard)
        self._restart_counts()
        for row, position in endless_rows(self._layout, seed, shard, cursor):
            if position["pass"]:
                self._log_problems()
            record = self._record(row, row.name, Counter() if position["pass"] else self.problems)
            yield record, {"revision": self.revision, "shard": list(shard), **position}

    def _set_classes(self, numbered: tuple[str, ...] | None) -> None:
        names = numbered or sorted(self._layout.category_names())
        # Copies of BDD100k get the classes that its own label files get, whichever release they were made from.
        aliases = bdd100k.RENAMED | bdd100k.IGNORED_AS
        if "bdd" not in self.name.lower() or not set(names) <= {*bdd100k.CLASSES, *aliases}:
            aliases = {}
        ids = {name: id_ for id_, name in enumerate(names, 0 if numbered else 1)}
        self.classes = tuple(dict.fromkeys(aliases.get(name, name) for name in names))
        ids = {aliases.get(name, name): id_ for name, id_ in ids.items()} | ids
        self.category_ids = tuple(ids[name] for name in self.classes)
        self._labels = {name: self.classes.index(aliases.get(name, name)) for name in names}
        self._ignored = aliases.keys() & bdd100k.IGNORED_AS.keys()

    def _as_it_was(self, revision: str) -> "Stream":
        if self._layout.store.commit is None:
            raise UserError(f"The data of {self._location} changed since this run began. Restore it, or start anew.")
        earlier = self._reopen(revision)
        if earlier.classes != self.classes:
            raise UserError(
                f"The classes of {self._location} changed since this run began. Set `revision` to {revision}."
            )
        logger.info("%s has changed; reading on at this run's commit, %s.", self._location, revision)
        earlier.problems = self.problems
        return earlier

    def _restart_counts(self) -> None:
        self.problems.clear()
        self.problems.update(self._unused)

    def _log_problems(self) -> None:
        if not self._problems_logged:  # the unused files were told at the opening
            log_problems(self.name, self.problems - Counter(self._unused), files={})
        self._problems_logged = True

    def _infer_box_format(self) -> str:
        rows = islice(self._layout.rows(), _ROWS_SEARCHED)
        boxed = ((row.objects.boxes, row) for row in rows if row.objects and row.objects.classes)
        samples = [(boxes, size) for boxes, row in islice(boxed, IMAGES_JUDGED) if (size := _size(row, fetch=True))]
        box_format = infer_box_format(samples, self._location)
        logger.info("The boxes of %s are %s, by their values.", self._location, box_format)
        return box_format

    def _record(self, row: Row, default_id: int | str, problems: Counter[str]) -> Record:
        record = Record(row.name, default_id if row.id is None else row.id, row.image, None)
        if (objects := row.objects) is None:
            return record
        if unknown := sorted(set(objects.classes) - self._labels.keys()):
            raise UserError(
                f"{row.name} in {self._location} has the class '{unknown[0]}', which is not among "
                f"{', '.join(self._labels)}. List all classes in `class_names`."
            )
        relative = self._box_format.startswith("relative")
        size = _size(row, fetch=relative) if objects.classes else None
        # Only an unreadable image leaves relative boxes without a size, and whoever decodes it will report it.
        corners = to_corners(objects.boxes, self._box_format, size or (1, 1))
        labels = np.array([self._labels[name] for name in objects.classes], np.int64)
        crowd = objects.crowd | np.array([name in self._ignored for name in objects.classes], bool)
        areas = None if relative else objects.areas  # beside relative boxes, an area could be in either unit
        annotations = clean_annotations(corners, labels, size, problems, crowd, areas=areas)
        return replace(record, annotations=annotations, size=size)


def _size(row: Row, fetch: bool) -> tuple[int, int] | None:
    """Width and height. The header decides where it is at hand, since only it tells of an EXIF rotation."""
    if not callable(row.image) or (fetch and row.size is None):
        with suppress(UnreadableImage):
            return image_size(Record(row.name, 0, row.image, None))
    return row.size

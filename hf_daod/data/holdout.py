"""A seeded share of a labelled set for validation, and training data without it."""

import logging
import os
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import xxhash

from hf_daod.core.errors import UserError, require
from hf_daod.core.grouping import grouped
from hf_daod.core.records import Cursor, Dataset, Record
from hf_daod.data.images.scenes import Thumbnails
from hf_daod.data.indexed import IndexedDataset, listed

logger = logging.getLogger(__name__)

_FAR_OFF = 1.5  # times the share that was asked for


def check_share(share: float | None) -> None:
    require(share is None or 0 < share < 1, "val_share", "between 0 and 1, such as 0.2")


class HeldOut:
    """Whole scenes of `pool`, chosen by their names and the seed alone."""

    def __init__(self, pool: Dataset, share: float, seed: int) -> None:
        logger.info("Comparing the images of %s, to keep copies and the frames of one video on one side.", pool.name)
        images = Thumbnails.of(pool)
        scenes = list(grouped(zip(images.scenes().tolist(), range(len(images.names)), strict=True)).values())
        if len(scenes) < 2:
            raise UserError(
                f"--val_share can't part {pool.name}: its images are all copies of one, or frames of one video or "
                "fixed camera. Give other labelled images as --val, without --val_share."
            )
        scenes.sort(key=lambda rows: min(xxhash.xxh3_64_intdigest(os.fsencode(images.names[r]), seed) for r in rows))
        held, room = np.zeros(len(images.names), bool), share * len(images.names)
        for rows in scenes:
            if len(rows) < 2 * room and len(rows) < len(held) - held.sum():  # it brings the share nearer
                held[rows], room = True, room - len(rows)
        if not held.any():
            held[min(scenes, key=len)] = True
        if not 1 / _FAR_OFF < held.mean() / share < _FAR_OFF:
            logger.warning(
                "%s has only %d separate scenes, so %.0f%% of it is held out in place of --val_share %g.",
                *(pool.name, len(scenes), 100 * held.mean(), share),
            )
        self._images = images.only(held)
        self.dataset = _subset(pool, set(self._images.names), len(self._images.names))

    def removed_from(self, training: Dataset) -> Dataset:
        """Without every scene of which an image is held out."""
        images = Thumbnails.of(training)
        scenes = images.scenes()
        gone = images.only(np.isin(scenes, scenes[images.copies_of(self._images)])).names
        size = (training.size or len(images.names)) - len(gone)
        if not size:
            raise UserError(f"--val_share leaves no image of {training.name} to train on. Give a smaller share.")
        logger.info("Not training on %d images of %s, which are held out.", len(gone), training.name)
        return _subset(training, set(gone), size, inverted=True)


def _subset(whole: Dataset, names: Collection[str], size: int, inverted: bool = False) -> Dataset:
    return (_IndexedSubset if isinstance(whole, IndexedDataset) else _Subset)(whole, names, size, inverted)


class _Subset(Dataset):
    """The records with these names, or the others."""

    def __init__(self, whole: Dataset, names: Collection[str], size: int, inverted: bool) -> None:
        self._whole, self._names, self._inverted = whole, names, inverted
        self.name, self.format, self.size, self.revision = whole.name, whole.format, size, whole.revision
        self.classes, self.category_ids = whole.classes, whole.category_ids
        self.problems, self.problem_files = whole.problems, whole.problem_files

    def _holds(self, record: Record) -> bool:
        return (record.name in self._names) != self._inverted

    def image_folders(self) -> list[Path]:
        return self._whole.image_folders()

    def __iter__(self) -> Iterator[Record]:
        return filter(self._holds, self._whole)

    def endless(
        self, seed: int, cursor: Cursor = None, shard: tuple[int, int] = (0, 1)
    ) -> Iterator[tuple[Record, Cursor]]:
        return (pair for pair in self._whole.endless(seed, cursor, shard) if self._holds(pair[0]))


class _IndexedSubset(_Subset, IndexedDataset):
    _whole: IndexedDataset
    endless = IndexedDataset.endless

    def __init__(self, whole: Dataset, names: Collection[str], size: int, inverted: bool) -> None:
        super().__init__(whole, names, size, inverted)
        self._rows = np.flatnonzero(list(map(self._holds, listed(whole))))

    def __getitem__(self, index: int) -> Record:
        return self._whole[int(self._rows[index])]

    def is_dropped(self, index: int) -> bool:
        return self._whole.is_dropped(int(self._rows[index]))

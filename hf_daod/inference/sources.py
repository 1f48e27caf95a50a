"""The images to predict on, with the ids by which `evaluate` knows them and their classes."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from hf_daod.core.errors import UserError
from hf_daod.core.records import Dataset, Record
from hf_daod.data.classes import ClassMap, MappedDataset, assign_ids, match_classes
from hf_daod.data.files.kinds import VIDEO
from hf_daod.data.images.in_memory import GivenImages
from hf_daod.data.indexed import IndexedDataset, listed
from hf_daod.data.opening import Data, open_dataset
from hf_daod.data.options import DataOptions

logger = logging.getLogger(__name__)


class _Renumbered(MappedDataset):
    """Images with the ids that `labelled` has for the same files. The others get unused numbers."""

    def __init__(self, images: Dataset, labelled: Dataset) -> None:
        super().__init__(images)
        self.classes, self.category_ids = (), ()
        own = {record.image: record.id for record in labelled}
        files = [record.image for record in listed(images)]
        self._ids = dict(zip(files, assign_ids(list(map(own.get, files)), own.values()), strict=True))

    def mapped(self, record: Record) -> Record:
        return replace(record, id=self._ids[record.image])


def with_own_ids(
    images: Dataset, data: Data, options: DataOptions, classes: Sequence[str], class_map: ClassMap
) -> tuple[Dataset, Sequence[int | str], Sequence[str]]:
    """Images with the data's ids, and the data's id and name for each of the model's classes.

    Only label files know ids, but bad ones stop nothing.
    """
    unnumbered = images, range(1, len(classes) + 1), classes
    if images.format == VIDEO or isinstance(images, GivenImages):
        return unnumbered
    try:
        labelled = open_dataset(data, replace(options, frame_rate=0), partly_labelled=True, log=False)
        if not labelled.classes:
            return unnumbered
        category_ids = match_classes(labelled, classes, class_map).category_ids
    except UserError as error:
        logger.warning("Numbering the model's classes from 1, in place of the data's own ids. %s", error)
        return unnumbered
    names = dict(zip(category_ids, classes, strict=True))
    names |= zip(labelled.category_ids, labelled.classes, strict=True)
    if isinstance(labelled, IndexedDataset):  # a stream's rows carry their ids
        same_files = Counter(record.image for record in listed(images)) == Counter(record.image for record in labelled)
        images = labelled if same_files else _Renumbered(images, labelled)  # a label file has its own order
    return images, category_ids, [names[id_] for id_ in category_ids]


def with_distinct_ids(records: Iterable[Record]) -> Iterator[Record]:
    """The splits of a stream may each count from the same number. A repeat gets its position appended."""
    seen = set()
    for position, record in enumerate(records, 1):
        yield replace(record, id=f"{record.id}#{position}") if str(record.id) in seen else record
        seen.add(str(record.id))


def fetched_once(records: Iterable[Record]) -> Iterator[Record]:
    """Each record keeps its downloaded image while it lives, so that drawing it downloads nothing again."""
    return (replace(record, image=cache(record.image)) if callable(record.image) else record for record in records)

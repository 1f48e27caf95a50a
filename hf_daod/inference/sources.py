"""The images to predict on, with the ids by which `evaluate` knows them and their classes."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from hf_daod.core.errors import UserError
from hf_daod.core.records import Dataset, Record
from hf_daod.data.classes import ClassMap, match_classes
from hf_daod.data.indexed import IndexedDataset
from hf_daod.data.opening import open_dataset
from hf_daod.data.options import DataOptions

logger = logging.getLogger(__name__)


def with_own_ids(
    images: Dataset, location: str, options: DataOptions, classes: Sequence[str], class_map: ClassMap
) -> tuple[Dataset, Sequence[int | str]]:
    """The images, and a category id for each of `classes`. Only label files know ids, but bad ones stop nothing."""
    numbers = range(1, len(classes) + 1)
    try:
        labelled = open_dataset(location, options, partly_labelled=True)
        if not labelled.classes:
            return images, numbers
        category_ids = match_classes(labelled, classes, class_map).category_ids
    except UserError as error:
        logger.warning("Numbering the model's classes from 1, in place of the data's own ids. %s", error)
        return images, numbers
    if not isinstance(labelled, IndexedDataset):  # a stream's rows carry their ids
        return images, category_ids
    if labelled.size != images.size:
        logger.warning("The labels of %s list other images than it holds, so image ids may differ.", images.name)
        return images, category_ids
    return labelled, category_ids  # a label file may order the images, and so number them, in its own way


def with_distinct_ids(records: Iterable[Record]) -> Iterator[Record]:
    """The splits of a stream may each count from the same number. A repeat gets its position appended."""
    seen = set()
    for position, record in enumerate(records, 1):
        yield replace(record, id=f"{record.id}#{position}") if str(record.id) in seen else record
        seen.add(str(record.id))


def fetched_once(records: Iterable[Record]) -> Iterator[Record]:
    """Each record keeps its downloaded image while it lives, so that drawing it downloads nothing again."""
    return (replace(record, image=cache(record.image)) if callable(record.image) else record for record in records)

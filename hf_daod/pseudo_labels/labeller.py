"""A stronger detector labels the target once."""

import itertools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from hf_daod.core.errors import UserError
from hf_daod.core.records import PLACEHOLDER, Dataset, Detections, Frame, Record
from hf_daod.data.classes import NO_CLASS, ClassMap, MappedDataset, label_table
from hf_daod.data.cleaning import box_areas
from hf_daod.inference.padding import PaddingTrial
from hf_daod.inference.predictor import Result, readable_results
from hf_daod.inference.tiled import detect
from hf_daod.inference.tta import FAINT, on_common_scale
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.pseudo_labels.labelling import Reading, label
from hf_daod.shared_work import Job, SharedWork

logger = logging.getLogger(__name__)

LABELS, KNOWN = "labels", "known classes"  # the names of its jobs


def _boxes(result: Result, table: np.ndarray, threshold: float) -> Detections:
    own = result.detections
    found = Detections((own.boxes / (result.size[::-1] * 2)).clip(0, 1), table[own.labels], own.scores)
    found = on_common_scale(found, np.clip(threshold, 0.01, 0.99))
    return found.only((found.labels != NO_CLASS) & (box_areas(found.boxes) > 0)).above(FAINT)


def _require_own_names(records: Iterable[Record]) -> None:
    """Images that are fetched later are known by their names alone, which a stream's rows may repeat."""
    names: set[str] = set()
    for record in itertools.takewhile(lambda own: not isinstance(own.image, bytes | Path | Frame), records):
        if record.name in names:
            raise UserError(
                f"--labeller needs a name of its own for each image of --target, but {record.name} repeats."
            )
        names.add(record.name)


class LabelledTarget(MappedDataset):
    """Its records get the labeller's boxes, relative, once they have been labelled."""

    def __init__(
        self,
        images: Dataset,
        load: Callable[[], tuple[Any, Preprocessing]],
        classes: Sequence[str],
        class_map: ClassMap,
        work: SharedWork,
        workers: int | None = None,
    ) -> None:
        super().__init__(images)
        self.classes, self.category_ids, self._found = (), (), dict[str, Detections]()
        self._load, self._work, self._workers = cache(load), work, workers
        self._table = lambda own: label_table("--labeller", own, classes, class_map, warn=False)
        self._job = Job(LABELS, self._labels, "--labeller")
        # By class, whether the labeller has it.
        self.known = list(map(bool, work.once(KNOWN, partial(self._known, classes))))
        self.release()

    def _known(self, classes: Sequence[str]) -> bytes:
        labeller, _ = self._load()
        known = np.isin(range(len(classes)), self._table(labeller.classes))
        if lacking := [name for name, has in zip(classes, known, strict=True) if not has and name != PLACEHOLDER]:
            logger.warning("--labeller lacks %s, so those are adapted without it.", ", ".join(lacking))
        logger.info("--labeller is a %s. Its boxes count from a score of %g.", labeller.title, labeller.threshold)
        return known.tobytes()

    def _labels(self, records: list[Record]) -> list[bytes]:
        labeller, preprocessing = self._load()
        PaddingTrial(labeller, preprocessing).settle(self.original)  # on the same images in every process and sitting
        table = self._table(labeller.classes)
        find = partial(detect, labeller, preprocessing, all_above=labeller.threshold, workers=self._workers)
        results = readable_results(find, records)  # training names and counts the others
        found = {each.record.key: _boxes(each, table, labeller.threshold).to_bytes() for each in results}
        return [found.get(record.key, b"") for record in records]

    def mapped(self, record: Record) -> Record:
        return replace(record, external=self._found.get(record.key))

    def label_what_is_read(self, reading: Reading) -> None:
        _require_own_names(itertools.islice(self.original, reading.count(self.original)))
        label(self._work, self._job, self.original, reading)
        self._found |= ((key, Detections.from_bytes(rows)) for key, rows in self._work.saved(LABELS))

    def labelled(self, records: list[Record]) -> list[Record]:
        """Also those that training won't read."""
        results = self._work.results(self._job, ((record.key, record) for record in records), len(records))
        return [replace(own, external=Detections.from_bytes(rows)) for rows, own in zip(results, records, strict=True)]

    def release(self) -> None:
        """Free the labeller's memory."""
        self._load.cache_clear()


def labeller_inputs(record: Mapping[str, Any]) -> dict[str, Any]:
    """What a labeller's boxes depend on, of a run's record."""
    inputs = {role: own["parts"] for role, own in record["inputs"].items() if role in ("target", "labeller")}
    flags = {name: record["requested"].get(name) for name in ("labeller", "target", "target_options", "class_map")}
    return {"inputs": inputs, "classes": record["classes"], **flags}

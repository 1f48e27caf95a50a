"""A stronger detector labels the target once. Its file grows as it works, so that a stopped run loses little."""

import itertools
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hf_daod import distributed
from hf_daod.core.errors import UserError
from hf_daod.core.files import explaining_writes, write_text
from hf_daod.core.grouping import batched
from hf_daod.core.records import PLACEHOLDER, Dataset, Detections, Record
from hf_daod.data.classes import NO_CLASS, ClassMap, MappedDataset, label_table
from hf_daod.data.cleaning import box_areas
from hf_daod.data.images.decoding import UnreadableImage
from hf_daod.inference.predictor import Result, detect
from hf_daod.inference.tta import FAINT, on_common_scale
from hf_daod.models.preprocessing import Preprocessing

logger = logging.getLogger(__name__)

_IMAGES_AT_A_TIME = 64  # for each process, between writes
_REPORTS = 10  # of progress


class LabelledTarget(MappedDataset):
    def __init__(self, images: Dataset, known: list[bool], found: dict[str, Detections]) -> None:
        """`known` says for each class whether the labeller has it. Boxes are relative."""
        super().__init__(images)
        self.classes, self.category_ids, self.known, self._found = (), (), known, found

    def mapped(self, record: Record) -> Record:
        return replace(record, external=self._found.get(record.key))


def _readable_results(labeller: Any, preprocessing: Preprocessing, records: Sequence[Record]) -> list[Result]:
    """Training names and counts the unreadable images."""
    try:
        return list(detect(labeller, preprocessing, records, labeller.threshold))
    except UnreadableImage:
        singly = (_readable_results(labeller, preprocessing, [each]) for each in records if len(records) > 1)
        return [result for results in singly for result in results]


def _rows(result: Result, table: np.ndarray, threshold: float) -> list[list[float]]:
    own = result.detections
    found = Detections((own.boxes / (result.size[::-1] * 2)).clip(0, 1), table[own.labels], own.scores)
    found = on_common_scale(found, np.clip(threshold, 0.01, 0.99))
    kept = found.only((found.labels != NO_CLASS) & (box_areas(found.boxes) > 0)).above(FAINT)
    return kept.rows().astype(np.float64).round(5).tolist()


def _entries(path: Path, key: Any) -> Iterator[Any]:
    """A heading, a line for each few images, and null at the end. Nothing if it was written for other inputs."""
    with suppress(FileNotFoundError, ValueError), path.open("rb") as lines:  # the last line may be cut off
        if (heading := json.loads(next(lines, b""))).get("key") == key:
            yield heading
            yield from map(json.loads, lines)


def _append(path: Path, entry: Any) -> None:
    with explaining_writes(path), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(entry) + "\n")


def _label(
    labeller: Any, preprocessing: Preprocessing, table: np.ndarray, target: Dataset, done: int, path: Path
) -> None:
    """All processes share the images after the first `done`."""
    rank, processes, reported = distributed.rank(), distributed.world_size(), 0
    files: set[str] = set()
    for records in batched(itertools.islice(target, done, None), _IMAGES_AT_A_TIME * processes):
        for name in (record.name for record in records if not isinstance(record.image, bytes)):
            if name in files:
                raise UserError(f"--labeller needs a name of its own for each image of --target, but {name} repeats.")
            files.add(name)
        results = _readable_results(labeller, preprocessing, records[rank::processes])
        shares = distributed.gather([[each.record.key, _rows(each, table, labeller.threshold)] for each in results])
        done += len(records)
        distributed.on_main(partial(_append, path, {"done": done, "images": list(itertools.chain(*shares))}))
        if done - reported >= (target.size or done) / _REPORTS:
            logger.info("--labeller has seen %d images.", done)
            reported = done
    distributed.on_main(lambda: _append(path, None))


def labelled_target(
    load: Callable[[], tuple[Any, Preprocessing]],
    target: Dataset,
    classes: Sequence[str],
    class_map: ClassMap,
    path: Path,
    key: Any,
) -> LabelledTarget:
    """From the file if it is whole and has this `key`, which is plain JSON. Otherwise the labeller completes it."""
    entries = distributed.on_main(lambda: list(_entries(path, key)))
    if not entries or entries[-1] is not None:
        labeller, preprocessing = load()
        table = label_table("--labeller", labeller.classes, classes, class_map, warn=False)
        known = np.isin(range(len(classes)), table).tolist()
        if lacking := [name for name, has in zip(classes, known, strict=True) if not has and name != PLACEHOLDER]:
            logger.warning("--labeller lacks %s, so those are adapted without it.", ", ".join(lacking))
        logger.info(
            "--labeller is a %s. Its boxes count from a score of %g, on all of --target.",
            labeller.title,
            labeller.threshold,
        )
        entries = entries or [{"key": key, "known": known, "done": 0}]
        distributed.on_main(lambda: write_text(path, "".join(json.dumps(entry) + "\n" for entry in entries)))
        _label(labeller, preprocessing, table, target, entries[-1]["done"], path)
        entries = distributed.on_main(lambda: list(_entries(path, key)))
    found = {name: Detections.from_rows(rows) for entry in entries[1:-1] for name, rows in entry["images"]}
    return LabelledTarget(target, entries[0]["known"], found)

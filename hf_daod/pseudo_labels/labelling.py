"""The labelling pass: each image that training will read is labelled once, before the first step."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from hf_daod.batches.views import Sample, View, make_sample
from hf_daod.core.records import Dataset, Detections, Record
from hf_daod.data.images.decoding import UnreadableImage
from hf_daod.inference.passes import image_key
from hf_daod.inference.tta import FAINT
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.pseudo_labels.ensemble import Ensemble
from hf_daod.shared_work import Job, SharedWork

_REPEATS_AT_THE_END = 200  # in a row, by which a stream of unknown length has started again


def _each_once(records: Iterable[Record]) -> Iterator[Record]:
    seen, repeats = set(), 0
    for record in records:
        repeats = repeats + 1 if (key := record.key) in seen else 0
        if repeats == _REPEATS_AT_THE_END:
            return
        if not repeats:
            seen.add(key)
            yield record


@dataclass(frozen=True)
class Reading:
    """How training reads a dataset."""

    seed: int  # of the order
    images: int  # with repeats
    shards: int = 1  # that are read side by side
    version: Any = None  # plain JSON that changes with the dataset's content

    def count(self, dataset: Dataset) -> int:
        """At most so many different images."""
        return min(self.images, dataset.size or self.images)

    def records(self, dataset: Dataset) -> Iterator[Record]:
        """In training's order, each once."""
        shards = self.shards if self.images < (dataset.size or self.images + 1) else 1
        streams = (dataset.endless(self.seed, None, (shard, shards)) for shard in range(shards))
        in_turns = (record for turn in zip(*streams, strict=False) for record, _ in turn)
        return _each_once(itertools.islice(in_turns, self.count(dataset)))


def label(work: SharedWork, job: Job[Record], target: Dataset, reading: Reading) -> None:
    """A later sitting doesn't read the target again, unless it has changed or the run has grown."""

    def items() -> Iterator[tuple[str, Record]]:
        yield from ((record.key, record) for record in reading.records(target))

    count = reading.count(target)
    work.cover(job, items(), target.size and count, [reading.seed, count, reading.shards, reading.version])


def plain_sample(preprocessing: Preprocessing, record: Record) -> Sample | None:
    """Resized and not augmented. None if it is unreadable, which training names and counts."""
    try:
        return make_sample(record, View(mirror=False), preprocessing, 0)
    except UnreadableImage:
        return None


def _ensemble_labels(ensemble: Ensemble, each: Callable[..., Iterable[Any]], records: list[Record]) -> list[bytes]:
    """For each record: the key of its pixels, a space and its boxes. Nothing for one that needs none."""
    samples = list(each(partial(plain_sample, ensemble.preprocessing), records))
    keys = [sample and image_key(sample.pixels) for sample in samples]
    new = {key: sample for key, sample in zip(keys, samples, strict=True) if key and key not in ensemble.known}
    found = ensemble.compute([own.pixels for own in new.values()], [own.objects for own in new.values()])
    labels = {key: f"{key} ".encode() + own.above(FAINT).to_bytes() for key, own in zip(new, found, strict=True)}
    return [labels.get(key, b"") for key in keys]


def label_by_ensemble(ensemble: Ensemble, target: Dataset, reading: Reading, work: SharedWork, workers: int) -> None:
    """Complete what the ensemble knows."""
    with ThreadPoolExecutor(max(1, workers)) as pool:
        job = Job("labels", partial(_ensemble_labels, ensemble, pool.map), "Labelling the rest of the target")
        label(work, job, target, reading)
    for key, _, rows in (value.partition(b" ") for _, value in work.saved(job.name) if value):
        ensemble.known.setdefault(key.decode(), Detections.from_bytes(rows))

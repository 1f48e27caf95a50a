"""Endless training batches that don't depend on the number of processes, threads or accumulation steps.

Every process walks the same seeded stream of undecoded records and decodes its own share of each batch. Workers are
threads: decoding and resizing release the interpreter lock, and threads copy no annotations and outlive no run.
"""

import itertools
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from hf_daod import distributed
from hf_daod.batches.collation import source_batch, target_batch
from hf_daod.batches.prefetch import prefetched
from hf_daod.batches.views import Sample, View, make_sample
from hf_daod.core.errors import UserError
from hf_daod.core.records import Dataset, Record
from hf_daod.core.structures import Batch
from hf_daod.data.images.decoding import UnreadableImage
from hf_daod.models.preprocessing import Preprocessing

Position = dict[str, Any]  # by stream: the batches drawn so far, and the dataset's cursor. Plain JSON.

_MOST_UNREADABLE_IN_A_ROW = 50
_CANVAS_STEP = 32  # pixels


def stream_seed(seed: tuple[int, ...], stream: str, *parts: int) -> int:
    """Of a stream's order, or with `parts` of one of its samples."""
    return int(np.random.SeedSequence([*seed, zlib.crc32(stream.encode()), *parts]).generate_state(1)[0])


@dataclass(frozen=True)
class Draw:
    """One step's images, for this process."""

    batches: list[Batch]  # one for each accumulation step
    position: Position = field(default_factory=dict)  # where the next draw starts
    unreadable: dict[str, str] = field(default_factory=dict)  # the reason, by "stream: image name"


@dataclass(frozen=True)
class Loader:
    datasets: Mapping[str, Dataset]  # "source", "target" or both
    views: Mapping[str, View]
    preprocessing: Preprocessing
    batch_size: int  # over all processes and accumulation steps
    seed: tuple[int, ...]
    device: torch.device
    accumulation: int = 1
    workers: int = 0
    separate_shards: bool = False

    def _pinned(self, sample: Sample) -> Sample:
        """Only page-locked pixels travel to a GPU while it works."""
        if self.device.type != "cuda":
            return sample
        with torch.cuda.device(self.device):  # a new thread starts on GPU 0
            return replace(sample, pixels=sample.pixels.pin_memory())

    def _first_readable(self, stream: str, records: list[Record], seed: int) -> tuple[Sample | None, dict[str, str]]:
        unreadable: dict[str, str] = {}
        for record in records:
            try:
                assert stream != "target" or record.annotations is None, "target labels must never reach training"
                return self._pinned(make_sample(record, self.views[stream], self.preprocessing, seed)), unreadable
            except UnreadableImage as error:
                unreadable[f"{stream}: {record.name}"] = str(error)
        return None, unreadable

    def _jobs(self, stream: str, start: Any) -> Iterator[tuple[Any, Sequence[Callable[[], Any]]]]:
        """For each batch, the position after it and one job for each of this process's images."""
        rank, processes = distributed.rank(), distributed.world_size()
        share = self.batch_size // processes
        shard = (rank, processes) if self.separate_shards else (0, 1)
        drawn, cursor = start or (0, None)
        records = self.datasets[stream].endless(stream_seed(self.seed, stream), cursor, shard)
        for number in itertools.count(drawn):
            taken = list(itertools.islice(records, self.batch_size // shard[1]))
            batch, jobs = [record for record, _ in taken], []
            for slot in range(rank * share, (rank + 1) * share):
                # The batch's next image stands in for an unreadable one, on whichever process the slot falls.
                candidates = batch[slot % len(batch) :] + batch[: slot % len(batch)]
                jobs.append(
                    partial(self._first_readable, stream, candidates, stream_seed(self.seed, stream, number, slot))
                )
            yield [number + 1, taken[-1][1]], jobs

    def _samples(self, stream: str, start: Any) -> Generator[tuple[Any, list[Sample], dict[str, str]], None, None]:
        unreadable: dict[str, str] = {}
        failures = 0
        with closing(prefetched(self._jobs(stream, start), self.workers)) as batches:
            for position, results in batches:
                unreadable |= {name: reason for _, reasons in results for name, reason in reasons.items()}
                if results[0][0] is not None:
                    yield position, [sample for sample, _ in results], unreadable
                    unreadable, failures = {}, 0
                # Otherwise no image of the batch is readable. Every process has found that, and takes the next.
                elif (failures := failures + self.batch_size) >= max(_MOST_UNREADABLE_IN_A_ROW, 10 * self.batch_size):
                    reason = next(reversed(unreadable.values()))
                    raise UserError(f"{failures} images of --{stream} in a row are unreadable. The last: {reason}")

    def require_mostly_readable(self, unreadable: Sequence[str], drawn: int) -> None:
        """Stop once more than five images, and more than a tenth of those tried, have proved unreadable."""
        for stream, dataset in self.datasets.items():
            bad = [name for name in unreadable if name.startswith(f"{stream}: ")]
            tried = max(drawn, 200)  # a few early failures say little about a large dataset
            if len(bad) > max(5, min(tried, dataset.size or tried) / 10):
                raise UserError(f"{len(bad)} images are unreadable, such as {bad[0]}. Repair or remove them.")

    def _collate(self, samples: dict[str, list[Sample]]) -> list[Batch]:
        # Padding changes predictions, so every part of a batch gets the whole batch's canvas.
        own = torch.stack([torch.tensor([sample.size for sample in each]).amax(0) for each in samples.values()])
        parts: list[dict[str, Any]] = [{} for _ in range(self.accumulation)]
        for (stream, each), canvas in zip(samples.items(), distributed.largest(own).tolist(), strict=True):
            if self.views[stream].largest_side is not None and self.preprocessing.pad_size is None:
                # Each new shape costs oneDNN and cuDNN a plan for every layer, so random sizes share a few canvases.
                canvas = [-(-side // _CANVAS_STEP) * _CANVAS_STEP for side in canvas]
            collate: Any = source_batch
            if stream == "target":
                collate = partial(target_batch, block=self.views[stream].mask_block)
            size = len(each) // self.accumulation
            for i, part in enumerate(parts):
                part[stream] = collate(each[i * size : (i + 1) * size], self.preprocessing, tuple(canvas), self.device)
        return [Batch(**part) for part in parts]

    def draws(self, start: Position) -> Generator[Draw, None, None]:
        """Draws without end, from a draw's `position` or, given an empty one, from the beginning."""
        with ExitStack() as stack:
            streams = {name: stack.enter_context(closing(self._samples(name, start.get(name)))) for name in self.views}
            while True:
                position, samples, unreadable = {}, {}, dict[str, str]()
                for stream, batches in streams.items():
                    position[stream], samples[stream], reasons = next(batches)
                    unreadable |= reasons
                yield Draw(self._collate(samples), position, unreadable)

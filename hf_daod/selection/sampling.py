"""Which images of the target are looked at before training, and which of those the judge keeps."""

import heapq
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import xxhash

from hf_daod.batches.prefetch import prefetched
from hf_daod.batches.views import Sample
from hf_daod.core.errors import UserError
from hf_daod.core.grouping import grouped
from hf_daod.core.progress import tracked
from hf_daod.core.records import Dataset, Record
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.pseudo_labels.labelling import Reading, plain_sample
from hf_daod.pseudo_labels.looks import Looks, thumbnail
from hf_daod.selection import constants


def calibration_size(training_images: int) -> int:
    share = training_images // constants.TRAINING_IMAGES_PER_CALIBRATION_IMAGE
    return min(constants.MOST_CALIBRATION_IMAGES, max(4, share))


def part_size(training_images: int) -> int:
    """The images that the judge wants of each part."""
    return max(4, calibration_size(training_images) // constants.CALIBRATION_IMAGES_PER_PART_IMAGE)


def draw_records(dataset: Dataset, count: int, reading: Reading) -> list[Record]:
    """Up to `count` random images of those that training reads, or more if it reads fewer.

    A stream is read as far as training will, since it may be sorted by camera.
    """
    length = count if dataset.is_shuffled_whole else max(count, min(reading.images, constants.MOST_STREAMED_IMAGES))
    reading = replace(reading, images=length)
    read = tracked(reading.records(dataset), "Drawing images", dataset.size and reading.count(dataset))
    if dataset.is_shuffled_whole:
        return list(read)
    return heapq.nsmallest(count, read, lambda own: xxhash.xxh3_64_intdigest(os.fsencode(own.key), reading.seed))


def as_samples(records: Sequence[Record], preprocessing: Preprocessing, workers: int = 0) -> Iterator[Sample]:
    """The readable ones, resized and not augmented. `workers` threads decode them."""
    jobs = ((None, [partial(plain_sample, preprocessing, record)]) for record in records)
    with closing(prefetched(jobs, workers, ahead=2 * workers)) as samples:
        yield from filter(None, (sample for _, (sample,) in tracked(samples, "Reading images", len(records))))


class _DistinctImages:
    """Copies of one frame are no independent evidence, even with their own noise."""

    def __init__(self, most: int) -> None:
        self.samples, self._thumbnails, self._most = list[Sample](), list[np.ndarray](), most

    def place_of(self, sample: Sample) -> int | None:
        """That of its first copy, or else a new one. None if there is no room."""
        own = thumbnail(sample.pixels)
        for place, other in enumerate(self._thumbnails):
            if np.abs(own - other).max() < constants.SAME_FRAME:
                return place
        if len(self.samples) == self._most:
            return None
        self.samples.append(sample)
        self._thumbnails.append(own)
        return len(self.samples) - 1


@dataclass(frozen=True)
class TargetSample:
    samples: list[Sample]  # all different
    looks: Looks
    # Places among the samples.
    by_look: list[list[int]]  # one list if all look alike
    by_target: dict[str, list[int]]  # empty with one --target
    calibration: list[int]

    @classmethod
    def of(
        cls, drawn: Iterable[Sample], targets: Mapping[str, Iterable[Sample]], training_images: int, most: int
    ) -> "TargetSample":
        """`drawn` are of the whole target. However small a part is, the calibration set gets its share of that too."""
        distinct = _DistinctImages(most)
        by_target = {
            name: sorted({p for p in map(distinct.place_of, own) if p is not None}) for name, own in targets.items()
        }
        places = list(dict.fromkeys(place for place in map(distinct.place_of, drawn) if place is not None))
        if not (samples := distinct.samples):
            raise UserError("None of the random images of --target is readable. Repair or remove them.")
        looks = Looks.among([sample.pixels for sample in samples])
        by_look = grouped((looks.of(sample.pixels), place) for place, sample in enumerate(samples))
        shares = [*by_target.values(), *(own[: part_size(training_images)] for own in by_look.values())]
        calibration = list(dict.fromkeys(itertools.chain(places[: calibration_size(training_images)], *shares)))
        return cls(
            samples, looks, [by_look.get(look, []) for look in range(len(looks.centres) or 1)], by_target, calibration
        )

    def at(self, places: Sequence[int]) -> list[Sample]:
        return [self.samples[place] for place in places]

    def parts(self) -> dict[str, list[int]]:
        """Places in the calibration set, by words for the user."""
        parts = {f"the images of {name}": own for name, own in self.by_target.items()}
        for number, own in enumerate(self.by_look if self.looks.centres else (), 1):
            parts[f"kind {number} of the target's images, {len(own) / len(self.samples):.0%} of them"] = own
        return {name: np.flatnonzero(np.isin(self.calibration, own)).tolist() for name, own in parts.items()}

"""A few of a dataset's images, and what a detector finds in them."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from hf_daod.batches.views import read_pixels, resize_to_bytes
from hf_daod.core.errors import UserError
from hf_daod.core.records import Dataset, Detections, Record
from hf_daod.core.structures import Images
from hf_daod.data.classes import MatchedDataset
from hf_daod.data.images.decoding import UnreadableImage
from hf_daod.data.indexed import IndexedDataset
from hf_daod.data.tiles import Tiled
from hf_daod.inference.predictor import best_classes, in_batches, unsuppressed
from hf_daod.models.detector import Detector
from hf_daod.models.preprocessing import Preprocessing

logger = logging.getLogger(__name__)

_MOST_TRIED = 64  # images of a dataset, with the unreadable ones
_CPU_PIXELS = 2_500_000  # of a dataset's resized images: three at the papers' size


@dataclass(frozen=True)
class Sample:
    record: Record
    pixels: Tensor  # (3, height, width) uint8, resized for the model


@dataclass(frozen=True)
class Finding(Detections):
    """Those above the detector's threshold. Corners are fractions of the image."""

    features: np.ndarray  # (n, width): the last decoder layer's output for each


def _candidates(dataset: Dataset) -> Iterator[Record]:
    """Files are drawn at random, since neighbours are often frames of one scene. A stream gives its first rows."""
    original = dataset.original if isinstance(dataset, MatchedDataset) else dataset
    if isinstance(original, IndexedDataset | Tiled):
        return (record for record, _ in islice(original.endless(seed=0), original.size))
    return iter(original)


def take_samples(dataset: Dataset, preprocessing: Preprocessing, count: int, device: torch.device) -> list[Sample]:
    """At most `count`, and on a CPU fewer if they are large. Data that fails now must not fail a finished run."""
    samples, pixels = [], 0
    try:
        for record in islice(_candidates(dataset), _MOST_TRIED):
            with suppress(UnreadableImage):
                samples.append(Sample(record, resize_to_bytes(read_pixels(record), preprocessing)))
                pixels += samples[-1].pixels[0].numel()
            if len(samples) == count or (device.type == "cpu" and pixels >= _CPU_PIXELS):
                break
    except UserError as error:
        logger.warning("The report shows fewer images of %s. %s", dataset.name, error)
    return samples


def find_objects(detector: Detector, preprocessing: Preprocessing, samples: Sequence[Sample]) -> list[Finding]:
    def find(images: Images) -> Iterator[Finding]:
        output = detector(images)
        for found, features in zip(best_classes(output.predictions), output.queries.cpu().numpy(), strict=True):
            kept = np.arange(len(found)) if detector.nms is None else unsuppressed(found, detector.nms)
            kept = kept[found.scores[kept] > detector.threshold]
            yield Finding(found.boxes[kept], found.labels[kept], found.scores[kept], features[kept])

    return in_batches(find, [sample.pixels for sample in samples], preprocessing, detector.device)

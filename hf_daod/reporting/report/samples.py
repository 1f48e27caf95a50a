"""A few of a dataset's images, and what a detector finds in them."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from hf_daod.batches.collation import batches_of_one_size, normalise, to_unit
from hf_daod.batches.views import read_pixels, resize
from hf_daod.core.boxes import to_corners
from hf_daod.core.errors import UserError
from hf_daod.core.records import CONFIDENT, Dataset, Detections, Record
from hf_daod.data.classes import MatchedDataset
from hf_daod.data.images import UnreadableImage
from hf_daod.data.indexed import IndexedDataset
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
class Finding:
    detections: Detections  # the confident ones; corners are fractions of the image
    features: np.ndarray  # (n, width): the last decoder layer's output for each


def _candidates(dataset: Dataset) -> Iterator[Record]:
    """Files are drawn at random, since neighbours are often frames of one scene. A stream gives its first rows."""
    original = dataset.original if isinstance(dataset, MatchedDataset) else dataset
    if isinstance(original, IndexedDataset):
        return (record for record, _ in islice(original.endless(seed=0), original.size))
    return iter(original)


def take_samples(dataset: Dataset, preprocessing: Preprocessing, count: int, device: torch.device) -> list[Sample]:
    """At most `count`, and on a CPU fewer if they are large. Data that fails now must not fail a finished run."""
    samples, pixels = [], 0
    try:
        for record in islice(_candidates(dataset), _MOST_TRIED):
            try:
                samples.append(Sample(record, resize(read_pixels(record), preprocessing)))
            except UnreadableImage:
                continue
            pixels += samples[-1].pixels[0].numel()
            if len(samples) == count or (device.type == "cpu" and pixels >= _CPU_PIXELS):
                break
    except UserError as error:
        logger.warning("The report shows fewer images of %s. %s", dataset.name, error)
    return samples


@torch.no_grad()
def find_objects(detector: Detector, preprocessing: Preprocessing, samples: Sequence[Sample]) -> list[Finding]:
    found, sizes = {}, [(sample.pixels.shape[1], sample.pixels.shape[2]) for sample in samples]
    for batch in batches_of_one_size(sizes, detector.device):
        output = detector(normalise([to_unit(samples[i].pixels, detector.device) for i in batch], preprocessing))
        scores, labels = output.predictions.logits[-1].sigmoid().max(-1)
        columns = (to_corners(output.predictions.boxes[-1]), labels, scores, output.queries)
        for row, index in enumerate(batch):
            *detections, features = (column[row][scores[row] > CONFIDENT].cpu().numpy() for column in columns)
            found[index] = Finding(Detections(*detections), features)
    return [found[index] for index in range(len(samples))]

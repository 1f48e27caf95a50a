"""A detector's detections on many images, in their order and in bounded memory."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from hf_daod.batches.collation import batches_of_one_size, normalise, to_unit
from hf_daod.batches.prefetch import prefetched
from hf_daod.batches.views import read_pixels, resize
from hf_daod.core.boxes import to_corners
from hf_daod.core.records import Detections, Record
from hf_daod.core.structures import Predictions, Size
from hf_daod.models.detector import Detector
from hf_daod.models.preprocessing import Preprocessing

MOST_DETECTIONS = 100
_IMAGES_AT_A_TIME = 16  # are sorted into batches of one size


@dataclass(frozen=True)
class Result:
    record: Record
    size: Size  # of the image as a viewer shows it
    detections: Detections  # best first


def _load(record: Record, preprocessing: Preprocessing) -> tuple[Size, Tensor]:
    pixels = read_pixels(record)
    return (pixels.shape[1], pixels.shape[2]), resize(pixels, preprocessing)


def best_detections(predictions: Predictions, sizes: list[Size]) -> list[Detections]:
    """Each image's best (query, class) pairs, in its pixels."""
    probabilities, classes = predictions.logits[-1].sigmoid().flatten(1).cpu(), predictions.logits.shape[-1]
    scores, pairs = probabilities.topk(min(MOST_DETECTIONS, probabilities.shape[1]))
    boxes = to_corners(predictions.boxes[-1].cpu()).take_along_dim(pairs[..., None] // classes, 1)
    boxes = boxes * torch.tensor(sizes).flip(1).repeat(1, 2)[:, None]
    return [Detections(*each) for each in zip(boxes.numpy(), (pairs % classes).numpy(), scores.numpy(), strict=True)]


def detect(
    detector: Detector, preprocessing: Preprocessing, records: Iterable[Record], workers: int = 2
) -> Iterator[Result]:
    """In float32 on the detector's device, which must be in evaluation mode."""
    remaining, device = iter(records), detector.device
    chunks = iter(lambda: list(itertools.islice(remaining, _IMAGES_AT_A_TIME)), [])
    jobs = ((chunk, [partial(_load, record, preprocessing) for record in chunk]) for chunk in chunks)
    with closing(prefetched(jobs, workers, ahead=1)) as loaded:
        for chunk, images in loaded:
            found: dict[int, Detections] = {}
            for batch in batches_of_one_size([(pixels.shape[1], pixels.shape[2]) for _, pixels in images], device):
                with torch.no_grad():
                    predictions = detector.predict(
                        normalise([to_unit(images[i][1], device) for i in batch], preprocessing)
                    )
                found |= zip(batch, best_detections(predictions, [images[i][0] for i in batch]), strict=True)
            yield from (Result(record, images[i][0], found[i]) for i, record in enumerate(chunk))

"""A detector's detections on many images, in their order and in bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision import ops

from hf_daod.batches.collation import normalise, to_unit
from hf_daod.batches.prefetch import prefetched
from hf_daod.batches.views import TORCHS_FILTERS, read_pixels, resize
from hf_daod.core.boxes import to_corners
from hf_daod.core.grouping import batched, grouped
from hf_daod.core.records import Detections, Record
from hf_daod.core.structures import Images, Predictions, Size
from hf_daod.data.images.decoding import UnreadableImage
from hf_daod.data.images.pixels import shared_pixels
from hf_daod.models import runtime
from hf_daod.models.detector import Detector
from hf_daod.models.predict_only.stock_detector import Prepared, StockDetector
from hf_daod.models.preprocessing import Preprocessing

MOST_DETECTIONS = 100
_IMAGES_AT_A_TIME = 16  # are sorted into batches of one size
# Resized pixels in a batch for inference. A CPU is fastest while its activations stay in cache.
_BATCH_PIXELS = {"cpu": 400_000}
_ACCELERATOR_BATCH_PIXELS = 8_000_000
_WORKERS, _ACCELERATOR_WORKERS = {"cpu": 2}, 8
T = TypeVar("T")

_pixels_that_fit: dict[torch.device, int] = {}  # in a batch, on each device whose memory has run out


@dataclass(frozen=True)
class Result:
    record: Record
    size: Size  # of the image as a viewer shows it
    detections: Detections  # best first
    most: int | None = None  # that are scored, if not the usual number


def _prepared(detector: StockDetector, record: Record) -> tuple[Size, Prepared]:
    pixels = read_pixels(record)
    return (pixels.shape[1], pixels.shape[2]), detector.prepare(pixels)


def _resized(preprocessing: Preprocessing, record: Record) -> tuple[Size, Tensor]:
    """For a small model, copying a large image out of Pillow would take a tenth of the time, so it is read in place."""
    shared = None
    # Pillow's filters would take the filler in the fourth channel for alpha.
    if isinstance(record.image, Image.Image) and preprocessing.resample in TORCHS_FILTERS:
        with suppress(ValueError, TypeError, BufferError):  # the last two from an older Pillow or NumPy
            shared = torch.from_dlpack(shared_pixels(record.image)).permute(2, 0, 1)
    pixels = read_pixels(record) if shared is None else shared
    return (pixels.shape[1], pixels.shape[2]), resize(pixels, preprocessing)[:3]


def best_pairs(predictions: Predictions, all_above: float = 1.0) -> list[Detections]:
    """Each image's best (query, class) pairs, as the stock processor picks them, and any more that pass `all_above`.

    Boxes are relative.
    """
    probabilities, (queries, classes) = predictions.logits[-1].sigmoid().cpu(), predictions.logits.shape[2:]
    candidates = queries * classes
    if predictions.class_term == "softmax":  # a query has one class
        best, labels = probabilities.max(-1, keepdim=True)
        probabilities, candidates = torch.full_like(probabilities, -1).scatter_(-1, labels, best), queries
    probabilities = probabilities.flatten(1)
    counts = (probabilities > all_above).sum(1).clamp(min=min(MOST_DETECTIONS, candidates)).tolist()
    scores, pairs = probabilities.topk(max(counts))
    boxes = to_corners(predictions.boxes[-1].cpu()).take_along_dim(pairs[..., None] // classes, 1)
    found = zip(boxes.numpy(), (pairs % classes).numpy(), scores.numpy(), strict=True)
    return [Detections(*each).only(np.arange(count)) for each, count in zip(found, counts, strict=True)]


def best_classes(predictions: Predictions) -> list[Detections]:
    """Each image's queries with their best class. Boxes are relative. One transfer serves the whole batch."""
    scores, labels = predictions.logits[-1].sigmoid().max(-1)
    table = torch.cat([to_corners(predictions.boxes[-1]), labels[..., None].float(), scores[..., None]], -1)
    return [Detections.from_rows(rows) for rows in table.cpu().numpy()]


def unsuppressed(found: Detections, iou: float, by_class: bool = True) -> np.ndarray:
    """The places of the boxes that non-maximum suppression leaves, the best first."""
    boxes, labels, scores = map(torch.from_numpy, (found.boxes, found.labels * by_class, found.scores))
    return ops.batched_nms(boxes, scores, labels, iou).numpy()


def _by_size(
    work: Callable[[list[int]], Iterable[T]], pixels: Sequence[Tensor], device: torch.device, zoom: float = 1
) -> list[T]:
    """`work`'s result for each image, in their order. It gets the places of a batch of images of one size."""
    results: dict[int, T] = {}
    for size, indices in grouped((image.shape[1:], index) for index, image in enumerate(pixels)).items():
        each = max(1, round(size.numel() * zoom**2))
        while indices:
            most = _pixels_that_fit.get(device, _BATCH_PIXELS.get(device.type, _ACCELERATOR_BATCH_PIXELS))
            batch = indices[: max(1, most // each)]
            try:
                results |= dict(zip(batch, work(batch), strict=True))
                del indices[: len(batch)]
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                _pixels_that_fit[device] = len(batch) // 2 * each
    return [results[index] for index in range(len(pixels))]


@torch.no_grad()
def in_batches(
    work: Callable[[Images], Iterable[T]],
    pixels: Sequence[Tensor],
    preprocessing: Preprocessing,
    device: torch.device,
    zoom: float = 1,
) -> list[T]:
    """`work`'s result for each resized uint8 image, in their order. A batch has no padding, which would change it.

    `zoom` is the most by which `work` enlarges the images, so that a batch still fits.
    """
    return _by_size(
        lambda batch: work(normalise([to_unit(pixels[index], device) for index in batch], preprocessing)),
        pixels,
        device,
        zoom,
    )


def _own_pass(
    detector: Detector, preprocessing: Preprocessing, pixels: Sequence[Tensor], sizes: Sequence[Size], all_above: float
) -> list[Detections]:
    found = in_batches(
        lambda batch: best_pairs(detector.predict(batch), all_above), pixels, preprocessing, detector.device
    )
    if detector.nms is not None:
        found = [each.only(unsuppressed(each, detector.nms)) for each in found]
    return [
        replace(each, boxes=each.boxes * np.array(size[::-1] * 2, np.float32))
        for each, size in zip(found, sizes, strict=True)
    ]


def _stock_pass(detector: StockDetector, images: Sequence[Prepared], all_above: float) -> list[Detections]:
    canvases = [image.pixels for image in images]
    found = _by_size(lambda batch: detector.detect([images[index] for index in batch]), canvases, detector.device)
    counts = (max(MOST_DETECTIONS, int((each.scores > all_above).sum())) for each in found)
    return [
        each.only(np.argsort(-each.scores, kind="stable")[:count]) for each, count in zip(found, counts, strict=True)
    ]


def detect_whole(
    detector: Detector | StockDetector,
    preprocessing: Preprocessing,
    records: Iterable[Record],
    all_above: float = 1.0,
    workers: int | None = None,
) -> Iterator[Result]:
    """In float32 on the detector's device, which must be in evaluation mode. `workers` threads prepare the images."""
    load: Callable[[Record], tuple[Size, Any]] = (
        partial(_prepared, detector) if isinstance(detector, StockDetector) else partial(_resized, preprocessing)
    )
    chunks = batched(records, _IMAGES_AT_A_TIME)
    jobs = ((chunk, [partial(load, record) for record in chunk]) for chunk in chunks)
    is_alone = isinstance(records, Sized) and len(records) == 1  # then threads have nothing to overlap
    workers = _WORKERS.get(detector.device.type, _ACCELERATOR_WORKERS) if workers is None else workers
    with closing(prefetched(jobs, workers=0 if is_alone else workers, ahead=1)) as loaded:
        for chunk, pairs in loaded:
            sizes, images = zip(*pairs, strict=True)
            with runtime.plain_inference(detector.device):
                if isinstance(detector, StockDetector):
                    found = _stock_pass(detector, images, all_above)
                else:
                    found = _own_pass(detector, preprocessing, images, sizes, all_above)
            yield from map(Result, chunk, sizes, found)


def readable_results(
    results: Callable[[list[Record]], Iterable[Result]], records: Iterable[Record]
) -> Iterator[Result]:
    """What `results` gives, without the images that can't be read."""
    for chunk in batched(records, _IMAGES_AT_A_TIME):
        try:
            yield from list(results(chunk))
        except UnreadableImage:
            yield from (each for record in chunk if len(chunk) > 1 for each in readable_results(results, [record]))

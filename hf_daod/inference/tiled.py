"""Detection in a large image, tile by tile."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from queue import SimpleQueue

import numpy as np

from hf_daod.core.records import Dataset, Detections, Record
from hf_daod.core.tiling import Grid
from hf_daod.data.cleaning import box_areas
from hf_daod.data.images.decoding import decode
from hf_daod.data.tiles import as_tile, whole_view
from hf_daod.inference.predictor import MOST_DETECTIONS, Result, detect_whole, readable_results, unsuppressed
from hf_daod.models.detector import Detector
from hf_daod.models.predict_only.stock_detector import StockDetector
from hf_daod.models.preprocessing import Preprocessing

_FAINT = 0.01  # Most of a tile's boxes score less, and would only slow the joining.
_IMAGES_ASKED = 8
_DUPLICATE = 0.7  # IoU


def _in_image(result: Result, tile: np.ndarray, least: float) -> Detections:
    """`tile` has the corners of what the result's image shows."""
    found, origin = result.detections.above(least), np.tile(tile[:2], 2)
    boxes = found.boxes * np.tile((tile[2:] - tile[:2]) / result.size[::-1], 2) + origin
    found = replace(found, boxes=boxes.clip(origin, np.tile(tile[2:], 2)).astype(np.float32))
    found = found.only(box_areas(found.boxes) > 0)
    return found.only(unsuppressed(found, _DUPLICATE))


def _in_tiles(
    find: Callable[[Iterable[Record]], Iterator[Result]], records: Iterable[Record], side: int, threshold: float
) -> Iterator[Result]:
    """What `find` gives in each image's tiles, and in the whole of it if that is larger than a tile."""
    from hf_daod.inference.seams import joined  # SciPy's graphs are slow to import

    begun: SimpleQueue[tuple[Record, Grid]] = SimpleQueue()  # `find` reads ahead, in another thread

    def views() -> Iterator[Record]:
        for record in records:
            image = decode(record)
            begun.put((record, grid := Grid(image.size, side)))
            yield from (as_tile(record, image, tile) for tile in grid.boxes)
            if len(grid) > 1:
                yield whole_view(record, image, side)
            del image  # before the next is decoded

    with closing(find(views())) as results:  # type: ignore[type-var]
        for first in results:
            record, grid = begun.get()
            if len(grid) == 1:
                yield replace(first, record=record)
                continue
            own = zip(chain([first], islice(results, len(grid) - 1)), grid.boxes, strict=True)
            by_tile = [_in_image(result, tile, min(_FAINT, threshold)) for result, tile in own]
            whole = _in_image(next(results), np.array([0, 0, *grid.size]), threshold)
            is_large = (whole.boxes[:, 2:] - whole.boxes[:, :2]).max(1) > side
            found = joined(by_tile, whole.only(is_large), grid)
            yield Result(record, grid.size[::-1], found, MOST_DETECTIONS * len(grid))


def detect(
    detector: Detector | StockDetector,
    preprocessing: Preprocessing,
    records: Iterable[Record],
    all_above: float = 1.0,
    workers: int | None = None,
) -> Iterator[Result]:
    """As `detect_whole`, and in tiles if the preprocessing has any."""
    find = partial(detect_whole, detector, preprocessing, all_above=all_above, workers=workers)
    if preprocessing.tile is None:
        return find(records)
    return _in_tiles(find, records, preprocessing.tile, min(all_above, detector.threshold))


def finds_large_objects(detector: Detector, preprocessing: Preprocessing, dataset: Dataset) -> bool:
    """Whether it is sure of any that is larger than a tile, in the first whole images."""
    find = partial(detect_whole, detector, preprocessing, workers=0)
    results = readable_results(find, islice(dataset, _IMAGES_ASKED))
    boxes = (result.detections.above(detector.threshold).boxes for result in results)
    return any((own[:, 2:] - own[:, :2] > preprocessing.tile).any() for own in boxes)

"""A detector's detections on labelled images, shared among the processes so that each image counts once."""

import itertools
import math
from collections.abc import Callable

from hf_daod import distributed
from hf_daod.core.progress import tracked
from hf_daod.core.records import Annotations, Dataset, Detections
from hf_daod.inference.tiled import detect
from hf_daod.models.detector import Detector
from hf_daod.models.predict_only.stock_detector import StockDetector
from hf_daod.models.preprocessing import Preprocessing


def truths_and_detections(
    detector: Detector | StockDetector,
    preprocessing: Preprocessing,
    dataset: Dataset,
    cancelled: Callable[[], bool] = lambda: False,
) -> tuple[list[Annotations], list[Detections]]:
    """In the dataset's order, on every process. Both are empty if any process was cancelled."""
    own = itertools.islice(dataset, distributed.rank(), None, distributed.world_size())
    results = itertools.takewhile(lambda _: not cancelled(), detect(detector, preprocessing, own))
    share = dataset.size and math.ceil(dataset.size / distributed.world_size())
    pairs = [(result.record.annotations, result.detections) for result in tracked(results, "Scoring", share)]
    shares, stopped = zip(*distributed.gather((pairs, cancelled())), strict=True)
    in_order = [] if any(stopped) else [pair for turn in itertools.zip_longest(*shares) for pair in turn if pair]
    return [truth for truth, _ in in_order], [found for _, found in in_order]

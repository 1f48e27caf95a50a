"""`hf-daod predict`."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from hf_daod.commands.flags import PathOrObject, call_with_flags, data_options
from hf_daod.core.errors import UserError
from hf_daod.core.progress import tracked
from hf_daod.core.terminal import printable
from hf_daod.core.tiling import check_tile
from hf_daod.data.images.in_memory import GivenImages, are_given_images
from hf_daod.data.opening import check_images, open_dataset, path_of
from hf_daod.data.splits import ALL_SPLITS
from hf_daod.inference.folder import ANNOTATIONS, DETECTIONS, PICTURES, check_output, replacing
from hf_daod.inference.objects import Prediction, check_threshold
from hf_daod.inference.sources import fetched_once, with_distinct_ids, with_own_ids

logger = logging.getLogger(__name__)


def predict(
    model: PathOrObject,
    data: PathOrObject,
    output: str | os.PathLike | None = None,
    threshold: float | None = None,
    pictures: bool = False,
    class_map: dict[str, str | None] | None = None,
    attention: Literal["auto", "numba", "triton", "hub", "torch"] = "auto",
    device: str = "auto",
    classes: list[str] | None = None,
    tile: int | None = None,
    **options: Any,
) -> list[Prediction] | Path:
    """Detect objects in images or video.

    Gives the output folder, or without one a prediction for each image.

    Args:
        model: A model folder, a run's output folder or a Hub id. In Python also a Predictor, or a transformers
            detector or pipeline.
        data: An image, a video, a folder or any dataset. All its splits are taken, unless --split names some. In
            Python also a `datasets` object, a PIL image, an RGB array or tensor, or a list of images.
        output: The folder for detections.json and annotations.json. Without it the objects are printed.
        threshold: The score above which a box counts as an object. By default the model's own, or the usual one for
            its family. detections.json holds the boxes below it too.
        pictures: Also write each image and video with its boxes.
        class_map: Renames the data's classes, so that the model's get their category ids.
        attention: The attention backend.
        device: Such as cpu, cuda or cuda:1. By default a GPU if there is one, and on a Mac the CPU.
        classes: What a zero-shot detector should find. Of another detector's classes, only these are kept.
        tile: See a larger image as overlapping tiles of this many pixels a side. By default as the model records; 0
            takes images whole.
    """
    check_tile(tile)
    check_threshold(threshold)
    if pictures and output is None:
        raise UserError("--pictures needs --output, the folder to write them in.")
    reading = data_options(options)
    # A parked car is there in every frame, and whoever counts objects over time needs them all.
    reading = replace(reading, split=reading.split or ALL_SPLITS, still_frames=reading.still_frames or "keep")
    if are_given_images(data) and options:
        raise UserError(f"{next(iter(options))} is for a dataset, not for images in memory or in a list. Leave it out.")
    dataset = GivenImages(data) if are_given_images(data) else open_dataset(data, reading, labels=False)
    folder = None if output is None else Path(output).expanduser()
    names = [DETECTIONS, ANNOTATIONS] + [PICTURES] * pictures
    if folder is not None:
        inputs = dataset.paths() if isinstance(dataset, GivenImages) else [path_of(data), reading.images]
        check_output(folder, names, list(filter(None, inputs)))
    if not isinstance(dataset, GivenImages):
        check_images(dataset)

    # torch takes seconds to import, and the help or a mistake above doesn't need it.
    from hf_daod.inference.loaded_predictor import Predictor
    from hf_daod.inference.visibility import Visibility
    from hf_daod.inference.writers import write_results

    predictor = Predictor(model, threshold=threshold, classes=classes, tile=tile, attention=attention, device=device)
    Visibility.of(dataset, predictor.preprocessing).warn()
    if folder is None:
        return predictor.predictions(dataset)
    dataset, category_ids, category_names = with_own_ids(dataset, data, reading, predictor.classes, class_map or {})
    results = predictor.results(fetched_once(with_distinct_ids(dataset)))
    shown = tracked(results, "predict", dataset.size)
    with replacing(folder, names) as drafts:
        images, objects = write_results(
            shown, drafts, predictor.classes, category_ids, predictor.threshold, category_names, predictor.labels
        )
    logger.info("Images: %d. Objects above %g: %d.", images, predictor.threshold, objects)
    return folder


def main(argv: Sequence[str]) -> None:
    outcome, _ = call_with_flags(predict, argv)
    if isinstance(outcome, Path):
        print(f"Results: {outcome}")
        return
    for found in outcome:
        for name, score, box in zip(found.names, found.scores, found.boxes, strict=True):
            print(printable(found.image), printable(name), f"{score:.3f}", *(f"{side:.1f}" for side in box), sep="\t")

"""`hf-daod suggest`."""

import logging
import os
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from hf_daod.commands.flags import PathOrObject, call_with_flags, data_options
from hf_daod.core.errors import UserError, require
from hf_daod.core.progress import tracked
from hf_daod.core.records import Dataset, Record
from hf_daod.core.tiling import check_tile
from hf_daod.data.opening import check_images, open_dataset, path_of
from hf_daod.inference.folder import ANNOTATIONS, check_output, replacing

logger = logging.getLogger(__name__)

_MOST_SUGGESTIONS, _CANDIDATES_FOR_EACH, _LEAST_CANDIDATES, _MOST_LABELLED = 1000, 10, 500, 5000
_STREAMED_FOR_EACH = 10  # images of a stream that are read for each candidate, since it may be sorted


def suggest(
    model: PathOrObject,
    data: PathOrObject,
    output: str | os.PathLike,
    count: int = 20,
    labelled: PathOrObject | None = None,
    classes: list[str] | None = None,
    seed: int = 0,
    attention: Literal["auto", "numba", "triton", "hub", "torch"] = "auto",
    device: str = "auto",
    tile: int | None = None,
    **options: Any,
) -> Path:
    """Pick random images or frames to label, without near copies, and copy them with the detector's boxes.

    Gives the output folder.

    Args:
        model: A model folder, a run's output folder or a Hub id. In Python also a Predictor, or a transformers
            detector or pipeline.
        data: The target's images or video, as for --target.
        output: The folder for images/, annotations.json and extras/.
        count: How many to pick.
        labelled: Images that you have labelled already. Others are picked, and unlike them.
        classes: What a zero-shot detector should find. Of another detector's classes, only these are kept.
        seed: Decides which images are picked.
        attention: The attention backend.
        device: Such as cpu, cuda or cuda:1. By default a GPU if there is one, and on a Mac the CPU.
        tile: See a larger image as overlapping tiles of this many pixels a side. By default as the model records; 0
            takes images whole.
    """
    check_tile(tile)
    require(0 < count <= _MOST_SUGGESTIONS, "count", f"from 1 to {_MOST_SUGGESTIONS}")
    require(0 <= seed < 2**32, "seed", "0 or more, and below 2 ** 32")
    reading, folder = data_options(options), Path(output).expanduser()
    dataset = open_dataset(data, reading, labels=False)
    done = None if labelled is None else open_dataset(labelled, labels=False)

    # torch takes seconds to import, and the help or a mistake above doesn't need it.
    from hf_daod.inference.loaded_predictor import Predictor
    from hf_daod.inference.objects import confident
    from hf_daod.inference.suggestion_files import EXTRAS, IMAGES, write_suggestions
    from hf_daod.pseudo_labels.labelling import Reading
    from hf_daod.selection.sampling import draw_records
    from hf_daod.selection.worth_labelling import without_near_copies

    names = [IMAGES, ANNOTATIONS, EXTRAS]
    check_output(folder, names, list(filter(None, [path_of(data), reading.images, labelled and path_of(labelled)])))
    check_images(dataset)
    predictor = Predictor(model, classes=classes, tile=tile, attention=attention, device=device)

    def drawn(images: Dataset, most: int) -> list[Record]:
        return draw_records(images, most, Reading(seed, most * _STREAMED_FOR_EACH))

    candidates = drawn(dataset, max(_LEAST_CANDIDATES, _CANDIDATES_FOR_EACH * count))
    others = [] if done is None else drawn(done, _MOST_LABELLED)
    if not (chosen := list(islice(without_near_copies(candidates, others), count))):
        raise UserError(f"{dataset.name} has no readable image that differs from those labelled. Give more images.")
    if len(chosen) < count:
        logger.warning("Only %d images differ enough from each other and from those labelled.", len(chosen))
    found = [
        (each.record, confident(each, predictor.classes, predictor.threshold, predictor.labels))
        for each in tracked(predictor.results(chosen), "Detecting", len(chosen))
    ]
    with replacing(folder, names) as drafts:
        write_suggestions(found, drafts, predictor.classes, predictor.labels)
    return folder


def main(argv: Sequence[str]) -> None:
    folder, _ = call_with_flags(suggest, argv)
    print(f"Suggestions: {folder}")
    print("Their boxes are model-labelled. Correct them, and give the result to hf-daod adapt as --target_labels.")

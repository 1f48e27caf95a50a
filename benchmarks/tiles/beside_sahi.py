"""Beside SAHI, with the same model, tiles and overlap: python -m benchmarks.tiles.beside_sahi --model M --data D

It needs `pip install sahi`. The labelled images, which must have one size, are pasted into one sheet.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from sahi import AutoDetectionModel
from sahi.predict import get_sliced_prediction

import hf_daod
from benchmarks.machine import describe
from benchmarks.tiles.sheets import SHEET, write_sheets
from hf_daod.core.records import Detections, Record
from hf_daod.core.tiling import OVERLAP
from hf_daod.data.classes import match_classes
from hf_daod.data.images.decoding import decode
from hf_daod.data.opening import open_dataset
from hf_daod.evaluation.scoring import score


def by_sahi(model: Any, tile: int, image: Any, **options: Any) -> Detections:
    found = get_sliced_prediction(image, model, tile, tile, OVERLAP, OVERLAP, verbose=0, **options)
    return Detections.from_rows(
        [[*own.bbox.to_xyxy(), own.category.id, own.score.value] for own in found.object_prediction_list]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--tile", type=int, default=128)
    parser.add_argument("--sheet", type=int, nargs=2, default=SHEET)
    options = parser.parse_args()
    predictor = hf_daod.Predictor(options.model, tile=options.tile, device="cpu")
    images = match_classes(open_dataset(options.data, purpose="val"), predictor.classes)
    with tempfile.TemporaryDirectory() as folder:
        sheets = write_sheets(list(images), images.classes, Path(folder), size=tuple(options.sheet))
        record = next(iter(open_dataset(sheets, log=False)))
        sheet = decode(record)

    def ours(image: Any) -> Detections:
        return next(predictor.results([Record("sheet", 1, image, None)])).detections

    def theirs(threshold: float, **more: Any) -> Callable[[Any], Detections]:
        model = AutoDetectionModel.from_pretrained(
            "huggingface", model_path=options.model, confidence_threshold=threshold, device="cpu"
        )
        return partial(by_sahi, model, options.tile, **more)

    # SAHI is fastest at the model's threshold, and scores best with the faint boxes too.
    rows = {
        "hf_daod": ours,
        "SAHI": theirs(predictor.threshold),
        "SAHI, batches of 16": theirs(predictor.threshold, batch_size=16),
        "SAHI, batches of 16, from a score of 0.05": theirs(0.05, batch_size=16),
    }
    print(describe("cpu"))
    for name, find in rows.items():
        find(sheet.crop((0, 0, 2 * options.tile, 2 * options.tile)))
        start = time.perf_counter()
        found = find(sheet)
        seconds, scores = time.perf_counter() - start, score([record.annotations], [found], images.classes, limit=None)
        print(f"{name}: AP50 {scores.AP50:.1f} in {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()

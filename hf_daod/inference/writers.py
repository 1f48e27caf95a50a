"""COCO files and pictures, written an image at a time."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import IO, Any

import numpy as np

from hf_daod.core.records import Detections, Record
from hf_daod.inference.folder import ANNOTATIONS, DETECTIONS, PICTURES
from hf_daod.inference.objects import confident, of_labels
from hf_daod.inference.pictures import Pictures
from hf_daod.inference.predictor import MOST_DETECTIONS, Result


class _JsonList:
    """The items of a list, without its brackets."""

    def __init__(self, file: IO[str]) -> None:
        self.file, self.length = file, 0

    def append(self, item: dict[str, Any]) -> None:
        self.file.write((",\n" if self.length else "\n") + json.dumps(item))
        self.length += 1


def _coco_rows(record: Record, found: Detections, category_ids: Sequence[int | str]) -> list[dict]:
    """Unrounded, so that scoring the file gives the same numbers as scoring the model."""
    boxes = found.boxes.astype(np.float64)
    boxes[:, 2:] -= boxes[:, :2]
    return [
        {"image_id": record.id, "category_id": category_ids[label], "bbox": box, "score": score}
        for box, label, score in zip(boxes.tolist(), found.labels.tolist(), found.scores.tolist(), strict=True)
    ]


def write_results(
    results: Iterable[Result],
    paths: Mapping[str, Path],
    classes: Sequence[str],
    category_ids: Sequence[int | str],
    threshold: float,
    scored_as: Sequence[str] | None = None,
    labels: Sequence[int] | None = None,
) -> tuple[int, int]:
    """Gives the numbers of images and of objects above the threshold. Pictures are drawn if `paths` names them.

    `scored_as` has the data's name for each class, where that may differ from the model's. With `labels`, only those
    classes are written.
    """
    names = dict(zip(category_ids, scored_as or classes, strict=True))
    info = {"description": f"Model-labelled by hf_daod: boxes that score above {threshold:g}. No person checked them."}
    categories = [
        {"id": category_ids[label], "name": classes[label], "supercategory": ""}
        for label in (range(len(classes)) if labels is None else labels)
    ]
    with (
        closing(Pictures(paths[PICTURES], classes)) if PICTURES in paths else nullcontext() as pictures,
        paths[DETECTIONS].open("w") as results_file,
        paths[ANNOTATIONS].open("w") as dataset_file,
        tempfile.TemporaryFile("w+", dir=paths[ANNOTATIONS].parent) as waiting,  # objects follow the last image
    ):
        results_file.write("[")
        dataset_file.write(f'{{"info": {json.dumps(info)}, "licenses": [], "images": [')
        detections, images, objects = _JsonList(results_file), _JsonList(dataset_file), _JsonList(waiting)
        for result in results:
            record, kept = result.record, confident(result, classes, threshold, labels)
            moment = {"video": kept.video, "time": kept.time, "frame": kept.frame} if kept.video else {}
            place = {"file_name": record.name} | moment
            images.append({"id": record.id, **place, "width": kept.width, "height": kept.height})
            # The names let `evaluate` match the file with labels that number images and classes otherwise.
            best = result.detections.only(np.arange(min(len(result.detections), result.most or MOST_DETECTIONS)))
            for row in _coco_rows(record, of_labels(best, labels), category_ids):
                detections.append({**row, **place, "category_name": names[row["category_id"]]})
            for row in _coco_rows(record, kept, category_ids):
                area = row["bbox"][2] * row["bbox"][3]
                objects.append({"id": objects.length + 1, **row, "area": area, "iscrowd": 0, "segmentation": []})
            if pictures is not None:
                pictures.add(images.length, record, kept)
        results_file.write("\n]\n")
        dataset_file.write(f'\n], "categories": {json.dumps(categories)}, "annotations": [')
        waiting.seek(0)
        shutil.copyfileobj(waiting, dataset_file)
        dataset_file.write("\n]}\n")
    return images.length, objects.length

"""Suggested images with their model-labelled boxes, as CVAT and Label Studio import them."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from PIL import Image

from hf_daod.core.drawing import draw, grid
from hf_daod.core.records import Record
from hf_daod.data.cleaning import box_areas
from hf_daod.data.images.decoding import decode
from hf_daod.data.suggested import marked_stem
from hf_daod.inference.folder import ANNOTATIONS
from hf_daod.inference.objects import Prediction

IMAGES, EXTRAS = "images", "extras"
_NOTE = "Model-labelled by hf_daod. No person has checked these boxes: correct them before you train on them."
_PLAIN_FORMATS = {"JPEG": ".jpg", "PNG": ".png"}
_COLUMNS, _CELL_SIDE, _MOST_ON_A_SHEET = 5, 400, 100


def _copy(record: Record, folder: Path, stem: str) -> Path:
    """A file that every tool shows as we see it is copied as it is. Anything else becomes a PNG of what we see."""
    if isinstance(record.image, Path):
        with Image.open(record.image) as image:
            is_plain = image.mode in ("RGB", "L")
            suffix = _PLAIN_FORMATS.get(image.format or "")
            if is_plain and suffix and image.convert("RGB").tobytes() == decode(record).tobytes():  # so it is upright
                return Path(shutil.copyfile(record.image, folder / f"{stem}{suffix}"))
    decode(record).save(path := folder / f"{stem}.png")
    return path


def _objects(found: Prediction) -> Iterator[tuple[list[float], int, float]]:
    """Each one's x, y, width and height, its label and its score."""
    for (x1, y1, x2, y2), label, score in zip(
        found.boxes.tolist(), found.labels.tolist(), found.scores.tolist(), strict=True
    ):
        yield [x1, y1, x2 - x1, y2 - y1], label, round(score, 3)


def _coco(files: Mapping[str, Prediction], categories: Mapping[int, str]) -> dict[str, Any]:
    images, objects = [], list[dict[str, Any]]()
    for number, (name, found) in enumerate(files.items(), 1):
        images.append({"id": number, "file_name": name, "width": found.width, "height": found.height})
        for box, label, _ in _objects(found):
            place = {"id": len(objects) + 1, "image_id": number, "category_id": label + 1}
            objects.append(place | {"bbox": box, "area": box[2] * box[3], "iscrowd": 0, "segmentation": []})
    classes = [{"id": label + 1, "name": name, "supercategory": ""} for label, name in categories.items()]
    return {
        "info": {"description": _NOTE},
        "licenses": [],
        "images": images,
        "categories": classes,
        "annotations": objects,
    }


def _label_studio_task(name: str, found: Prediction, categories: Mapping[int, str]) -> dict[str, Any]:
    shared = {"from_name": "label", "to_name": "image", "type": "rectanglelabels"}
    shared_size, regions = {"original_width": found.width, "original_height": found.height}, []
    for box, label, score in _objects(found):
        percents = (100 * value / side for value, side in zip(box, (found.width, found.height) * 2, strict=True))
        value = dict(zip(("x", "y", "width", "height"), percents, strict=True))
        regions.append(
            {**shared, **shared_size, "score": score, "value": {**value, "rectanglelabels": [categories[label]]}}
        )
    prediction = {"model_version": "model-labelled by hf_daod", "result": regions}
    return {"data": {"image": f"/data/local-files/?d={IMAGES}/{name}"}, "predictions": [prediction]}


def _label_studio_interface(classes: Sequence[str]) -> bytes:
    SubElement(view := Element("View"), "Image", name="image", value="$image", zoom="true")
    labels = SubElement(view, "RectangleLabels", name="label", toName="image")
    for name in classes:
        SubElement(labels, "Label", value=name)
    indent(view)
    return tostring(view, encoding="utf-8")


def _cell(record: Record, found: Prediction, classes: Sequence[str]) -> Image.Image:
    scale = _CELL_SIDE / max(found.width, found.height)
    image = decode(record).resize((max(1, round(found.width * scale)), max(1, round(found.height * scale))))
    return draw(image, found.boxes * scale, found.labels, classes, found.scores)


def write_suggestions(
    chosen: Sequence[tuple[Record, Prediction]],
    paths: Mapping[str, Path],
    classes: Sequence[str],
    labels: Sequence[int],
) -> None:
    """`labels` are those of the classes that are to be labelled."""
    for name in (IMAGES, EXTRAS):
        paths[name].mkdir()
    files, cells, categories = {}, [], {label: classes[label] for label in labels}
    for number, (record, found) in enumerate(chosen, 1):
        kept = replace(found, boxes=found.boxes.round()).only(box_areas(found.boxes.round()) > 0)
        found = replace(found, boxes=kept.boxes, labels=kept.labels, scores=kept.scores)
        stem = marked_stem(number, record.name, found.boxes, found.labels, classes)
        files[_copy(record, paths[IMAGES], stem).name] = found
        cells += [_cell(record, found, classes)] if number <= _MOST_ON_A_SHEET else []
    paths[ANNOTATIONS].write_text(json.dumps(_coco(files, categories), indent=1))
    tasks = [_label_studio_task(name, found, categories) for name, found in files.items()]
    (paths[EXTRAS] / "label_studio_tasks.json").write_text(json.dumps(tasks, indent=1))
    (paths[EXTRAS] / "label_studio_interface.xml").write_bytes(_label_studio_interface(list(categories.values())))
    grid(cells, _COLUMNS, [record.name for record, _ in chosen]).save(paths[EXTRAS] / "contact_sheet.jpg", quality=90)

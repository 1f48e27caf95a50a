"""Twenty images of a target with their true labels, which stand in for a person's corrections."""

import json
import shutil
from pathlib import Path

import numpy as np

import hf_daod
from benchmarks.accuracy.data import Data
from hf_daod.core.files import file_digest
from hf_daod.data.opening import open_dataset

COUNT = 20


def twenty_labels(data: Data, choice: str, seed: int, folder: Path) -> Path:
    """`choice` is "random" or "suggested". A set's twenty.txt, if it has one, is its first random draw."""
    shutil.rmtree(folder, ignore_errors=True)
    dataset, listed = open_dataset(data.target, purpose="train"), data.target.with_name("twenty.txt")
    records = list(dataset)
    if choice == "suggested":
        images = hf_daod.suggest(data.model, data.target, folder / "suggested", COUNT, seed=seed) / "images"
        digests = set(map(file_digest, images.iterdir()))
        by_digest = {file_digest(record.image): record for record in records}  # a set may have copies
        records = [record for digest, record in by_digest.items() if digest in digests]
    elif seed == 0 and listed.exists():
        records = [record for record in records if record.image.name in listed.read_text().split()]
    else:
        records = [records[place] for place in np.random.default_rng(seed).permutation(len(records))[:COUNT]]
    assert len(records) == COUNT
    (labelled := folder / "labelled").mkdir(parents=True)
    images, objects = [], []
    for number, record in enumerate(records):
        name = shutil.copyfile(record.image, labelled / f"{number}{record.image.suffix}").name
        images.append({"id": number, "file_name": name})
        for (x1, y1, x2, y2), label in zip(
            record.annotations.boxes.tolist(), record.annotations.labels.tolist(), strict=True
        ):
            objects.append(
                {"id": len(objects), "image_id": number, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            )
    categories = [{"id": label, "name": name} for label, name in enumerate(dataset.classes)]
    (labelled / "annotations.json").write_text(
        json.dumps({"images": images, "annotations": objects, "categories": categories})
    )
    return labelled

"""Shorthands for the readers' tests."""

from hf_daod.data.opening import open_dataset
from hf_daod.data.options import DataOptions
from tests.miniatures import Scene

CAR = ("car", (10, 20, 40, 50))
ONE_CAR = {"train": [Scene((CAR,))]}


def read(location, purpose="train", labels=True, **options):
    return open_dataset(location, DataOptions(**options), purpose=purpose, labels=labels)


def names(dataset):
    return [record.name for record in dataset]


def objects(dataset):
    """For each image, its (class, corners) in order."""
    return [
        [
            (dataset.classes[label] if label >= 0 else None, tuple(box))
            for label, box in zip(record.annotations.labels, record.annotations.boxes.round(6).tolist(), strict=True)
        ]
        for record in dataset
    ]


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))

"""What a file's name says about it."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from hf_daod.data.images import is_hidden

CONTAINERS = {".parquet": "parquet", ".tar": "webdataset", ".zip": "zip"}  # the format of each suffix
FIFTYONE_INDEX = "samples.json"
MOST_PREVIEWS = 10  # loose images beside containers, such as a card's pictures, that don't count as data

_LABEL_SUFFIXES = (".json", ".xml", ".txt", ".yaml", ".yml")
_DESCRIPTIONS = ("readme", "license", "dataset_info", "_info")


def container_format(path: str) -> str | None:
    return CONTAINERS.get(PurePosixPath(path).suffix.lower())


def is_label_file(path: str) -> bool:
    """Whether this may be an annotation file of COCO, VOC, YOLO and their like."""
    name = PurePosixPath(path).name.lower()
    return name.endswith(_LABEL_SUFFIXES) and not name.startswith(_DESCRIPTIONS)


def is_visible(path: str) -> bool:
    return not any(map(is_hidden, path.split("/")))


def walk(folder: Path) -> Iterator[str]:
    """The visible files, relative to `folder`, with forward slashes."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = filter(is_visible, folders)
        prefix = Path(parent).relative_to(folder)
        yield from ((prefix / name).as_posix() for name in filter(is_visible, names))

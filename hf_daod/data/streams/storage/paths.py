"""What a file's name says about it."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from hf_daod.data.files.tree import files_by_folder

CONTAINERS = {".parquet": "parquet", ".tar": "webdataset", ".zip": "zip", ".arrow": "arrow"}  # the format by suffix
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


def walk(folder: Path) -> Iterator[str]:
    """The visible files, relative to `folder`, with forward slashes."""
    for files in files_by_folder(str(folder), ()):
        yield from (Path(file).relative_to(folder).as_posix() for file in files)

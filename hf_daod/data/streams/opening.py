"""Recognise and open what is streamed: Hub datasets, tables, archives, FiftyOne's and `datasets`' objects."""

import os
import sys
import tarfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from hf_daod.core.records import Dataset
from hf_daod.data.files.kinds import is_video_name, looks_like_labels
from hf_daod.data.images.decoding import is_image_name
from hf_daod.data.options import DataOptions
from hf_daod.data.splits import Purpose
from hf_daod.data.streams.storage.paths import FIFTYONE_INDEX, MOST_PREVIEWS, container_format, is_label_file, walk

_MOST_PACKED_COMPARED = 1000  # images
_LARGEST_PREVIEWS = 10  # times the archives' size


def handles(location: Any) -> bool:
    """Whether `open_stream` is the reader of this file, folder, Hub address or object of `datasets`."""
    if not isinstance(location, str | os.PathLike):
        library = sys.modules.get("datasets")  # whoever holds one of its objects has imported it
        kinds = ("Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict")
        return library is not None and isinstance(location, tuple(getattr(library, kind) for kind in kinds))
    if _hub_address(location):
        return True
    path = Path(location).expanduser()
    if not path.is_dir():
        return path.is_file() and (container_format(path.name) is not None or path.name == FIFTYONE_INDEX)
    return ((path / FIFTYONE_INDEX).is_file() and (path / "data").is_dir()) or _holds_containers(path)


def open_stream(location: Any, options: DataOptions, *, purpose: Purpose, labels: bool) -> Dataset:
    """Open one split without downloading it. With `labels=False`, its annotations aren't read."""
    # These import datasets and pyarrow, a second that local folders needn't pay.
    from hf_daod.data.streams.in_memory import InMemory
    from hf_daod.data.streams.layouts import open_layout
    from hf_daod.data.streams.storage.hub import HubStore
    from hf_daod.data.streams.storage.stores import LocalStore
    from hf_daod.data.streams.stream import Stream

    def at(revision: str | None) -> Stream:
        if not isinstance(location, str | os.PathLike):
            return Stream(InMemory(location, options, purpose, labels), options, reopen=at)
        address = _hub_address(location)
        store = HubStore(address, revision) if address else LocalStore(Path(location).expanduser())
        return Stream(open_layout(store, options, purpose, labels), options, reopen=at)

    return at(options.revision)


def _hub_address(location: str | os.PathLike) -> str | None:
    text = str(location)
    # A `Path` has lost one of the two slashes.
    return "hf://" + text.removeprefix("hf:").lstrip("/") if text.startswith("hf:/") else None


def _holds_containers(folder: Path) -> bool:
    """False for images, videos or labels with a stray archive, such as the one that they were unpacked from."""
    images, tables, archives, label_files = [], [], [], []
    for path in walk(folder):
        if is_image_name(path) or is_video_name(path):
            images.append(path)
            if len(images) > MOST_PREVIEWS:
                return False
        elif container_format(path) in ("parquet", "arrow"):
            tables.append(path)
        elif container_format(path):
            archives.append(path)
        elif is_label_file(path):
            label_files.append(path)

    def size(paths: list[str]) -> int:
        return sum((folder / path).lstat().st_size for path in paths)

    if tables and not (images and label_files):
        return size(tables) >= size(images)
    if not (images or label_files):
        return bool(archives)
    if not archives or any(looks_like_labels(str(folder / path)) for path in label_files):
        return False
    # A clone of a Hub dataset has a thumbnail and some notes beside its archives.
    loose = {PurePosixPath(path).name for path in images}
    packed = list(islice((name for path in archives for name in _images_in(folder / path)), _MOST_PACKED_COMPARED))
    holds_more = len(packed) > len(loose) and size(archives) * _LARGEST_PREVIEWS > size(images)
    return holds_more and loose.isdisjoint(packed) and not any(map(is_video_name, images))


def _images_in(archive: Path) -> Iterator[str]:
    """Their names without folders."""
    with suppress(OSError, zipfile.BadZipFile, tarfile.TarError), ExitStack() as stack:
        if container_format(archive.name) == "zip":
            names: Iterable[str] = stack.enter_context(zipfile.ZipFile(archive)).namelist()
        else:
            names = (member.name for member in stack.enter_context(tarfile.open(archive)))
        yield from (PurePosixPath(name).name for name in names if is_image_name(name))

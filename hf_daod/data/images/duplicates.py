"""Find images whose files have the same bytes. A copy that was resized or saved again is not found."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hf_daod.core.grouping import grouped
from hf_daod.core.records import Dataset, Frame
from hf_daod.data.classes import MappedDataset
from hf_daod.data.images.decoding import image_content
from hf_daod.data.indexed import to_compare

_SAMPLE_BYTES = 256  # from the middle, past any header


class Content(NamedTuple):
    """What is needed to compare an image with others."""

    name: str
    length: int  # in bytes
    path: str  # empty where the content was at hand
    sample: bytes = b""  # and then these are known
    digest: bytes = b""


def content_of(name: str, source: Path | bytes) -> Content:
    """A file isn't read yet. A missing one raises OSError."""
    if isinstance(source, Path):
        return Content(name, os.path.getsize(source), str(source))
    middle = len(source) // 2
    return Content(name, len(source), "", source[middle : middle + _SAMPLE_BYTES], hashlib.sha256(source).digest())


def equal_groups(contents: Iterable[Content]) -> list[list[Content]]:
    """Two or more in each. Only files that agree in length and in a sample are read whole."""
    groups = [[content for content in contents if content.length]]
    for key in (lambda content: content.length, _sample, _digest):
        parted = (grouped((key(content), content) for content in group) for group in groups)
        groups = [group for parts in parted for value, group in parts.items() if value and len(group) > 1]
    return groups


def shared_images(first: Dataset, second: Dataset) -> list[tuple[str, str]]:
    """The names of each image of `first` that `second` has too. Of a stream, only the first images are compared."""
    ours = list(_contents(first))
    own = set(map(id, ours))
    pairs: list[tuple[str, str]] = []
    for group in equal_groups([*ours, *_contents(second)]):
        if id(group[-1]) not in own:  # a group keeps their order, so the second's come last
            pairs += [(content.name, group[-1].name) for content in group if id(content) in own]
    return sorted(pairs)


def _contents(dataset: Dataset) -> Iterator[Content]:
    while isinstance(dataset, MappedDataset):
        dataset = dataset.original
    for record in to_compare(dataset):
        if not isinstance(record.image, Frame):
            with suppress(OSError):
                yield content_of(record.name, image_content(record))


def _sample(content: Content) -> bytes:
    """Empty for a file that can't be read, which whoever decodes it reports."""
    if content.path:
        with suppress(OSError), open(content.path, "rb", buffering=0) as file:
            file.seek(content.length // 2)
            return file.read(_SAMPLE_BYTES)
    return content.sample


def _digest(content: Content) -> bytes:
    if content.path:
        with suppress(OSError):
            return hashlib.sha256(Path(content.path).read_bytes()).digest()
    return content.digest

"""Tell which images show one scene: copies, also resized or saved again, and the frames of one video."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from hf_daod.core.grouping import grouped
from hf_daod.core.records import Dataset, Frame, Record
from hf_daod.data.files.cache import Arrays, cached_arrays
from hf_daod.data.images.decoding import UnreadableImage, thumbnail
from hf_daod.data.indexed import FileDataset, listed

_SIDE = 24  # pixels of a thumbnail
# Correlations of two thumbnails' edges.
_COPY = 0.98
_NEXT_FRAME = 0.8  # for neighbours by name
_COMPARED_AT_A_TIME = 512  # images, each with all others of its bucket
_IMAGES_IN_A_BUCKET, _MOST_MISSED = 64, 1e-6  # about; and the chance that two copies share none
_CACHE_FROM = 200  # images
# The part of a name that its relatives share: `clip_mp4-0007`, `clip_frame_0007`, `clip/frame0007`, and the name
# from which Roboflow has made augmented copies.
_ORIGIN = re.compile(
    r".*[._](?:mp4|mov|avi|mkv|webm|m4v)(?=[-_#/])|.+(?<![a-z])frames?(?=[-_ ]?\d)|.+(?=\.rf\.[0-9a-f]{32}\.)", re.I
)


@dataclass(frozen=True)
class Thumbnails:
    names: list[str]
    pixels: np.ndarray  # (images, side, side) uint8, grey; black where an image is unreadable

    @classmethod
    def of(cls, dataset: Dataset) -> "Thumbnails":
        """Reads every image once. Those of a video file are left out."""

        def derive() -> Arrays:
            pairs = [(each.name, _grey(each)) for each in listed(dataset) if not isinstance(each.image, Frame)]
            pixels = np.array([pixels for _, pixels in pairs], np.uint8).reshape(-1, _SIDE, _SIDE)
            return {"names": np.array([name for name, _ in pairs], str), "pixels": pixels}

        if isinstance(dataset, FileDataset) and dataset.size >= _CACHE_FROM:
            files = [str(record.image) for record in dataset]
            return cls([record.name for record in dataset], cached_arrays("thumbnails", files, derive)["pixels"])
        arrays = derive()
        return cls(arrays["names"].tolist(), arrays["pixels"])

    def only(self, kept: np.ndarray) -> "Thumbnails":
        return Thumbnails([self.names[row] for row in np.flatnonzero(kept)], self.pixels[kept])

    def copies_of(self, others: "Thumbnails") -> np.ndarray:
        """(images,) bool: those that the others have too."""
        return np.isin(np.arange(len(self.names)), [own for own, _ in _copies(self, others)])

    def scenes(self) -> np.ndarray:
        """(images,): a number that the images of one scene share."""
        from scipy.sparse import coo_array  # which is slow to import
        from scipy.sparse.csgraph import connected_components

        edges, rows = _edges(self.pixels), range(len(self.names))
        order = sorted(rows, key=lambda row: _natural_order(self.names[row]))
        neighbours = [(a, b) for a, b in pairwise(order) if edges[a] @ edges[b] > _NEXT_FRAME]
        # A folder that holds all images says no more about them than no folder does.
        folders = {name.rpartition("/")[0] for name in self.names}
        names = [name.rpartition("/")[2] for name in self.names] if len(folders) == 1 else self.names
        origins = grouped(zip(map(_origin, names), rows, strict=True))
        relatives = [(own[0], row) for own in origins.values() for row in own]
        links = np.array([*neighbours, *relatives, *_copies(self, self)]).T
        return connected_components(coo_array((np.ones(links.shape[1]), tuple(links)), (len(rows),) * 2))[1]


def _grey(record: Record) -> np.ndarray:
    with suppress(UnreadableImage):  # whoever decodes it reports it
        return np.asarray(thumbnail(record, _SIDE))
    return np.zeros((_SIDE, _SIDE), np.uint8)


def _origin(name: str) -> str:
    return found[0] if (found := _ORIGIN.match(name)) else name


def _natural_order(name: str) -> list[str | int]:
    """So that 9.jpg comes before 10.jpg."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", name))]


def _edges(pixels: np.ndarray) -> np.ndarray:
    """(images, values) of length 1, or 0 for a blank image.

    Mixed second differences ignore brightness, and the horizon and vignette that unrelated images share.
    """
    edges = np.diff(np.diff(pixels.astype(np.float32), axis=1), axis=2).reshape(len(pixels), (_SIDE - 1) ** 2)
    return edges / np.maximum(np.linalg.norm(edges, axis=1, keepdims=True), 1e-6)


def _copies(first: Thumbnails, second: Thumbnails) -> Iterator[tuple[int, int]]:
    """Rows of the first, each with the earliest of its copies in the second."""
    earliest = {pixels.tobytes(): row for row, pixels in reversed(list(enumerate(second.pixels)))}
    yield from ((row, earliest[key]) for row, own in enumerate(first.pixels) if (key := own.tobytes()) in earliest)
    ours, theirs = _edges(first.pixels), _edges(second.pixels)
    copies = np.full(len(ours), len(theirs))
    for rows, columns in _buckets(ours, theirs):
        others = theirs[columns].T
        for start in range(0, len(rows), _COMPARED_AT_A_TIME):
            alike = ours[own := rows[start : start + _COMPARED_AT_A_TIME]] @ others > _COPY
            copies[own] = np.minimum(copies[own], np.where(alike.any(1), columns[alike.argmax(1)], len(theirs)))
    yield from ((row, int(copies[row])) for row in np.flatnonzero(copies < len(theirs)).tolist())


def _buckets(ours: np.ndarray, theirs: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The ascending rows of each that lie on the same sides of some random planes. Copies meet in one of the rounds."""
    bits = max(0, int(np.log2(max(1, min(len(ours), len(theirs))) / _IMAGES_IN_A_BUCKET)))
    together = (1 - np.arccos(_COPY) / np.pi) ** bits
    rounds = int(np.log(_MOST_MISSED) / np.log1p(-together)) + 1 if bits else 1
    for planes in np.random.default_rng(0).standard_normal((rounds, ours.shape[1], bits), np.float32):
        first, second = (
            grouped((code, row) for row, code in enumerate(((own @ planes > 0) @ 2 ** np.arange(bits)).tolist()))
            for own in (ours, theirs)
        )
        yield from ((np.array(rows), np.array(second[code])) for code, rows in first.items() if code in second)

"""Which images are frames of one video, by their names and their looks. Such frames are no independent evidence."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image
from scipy.cluster.hierarchy import DisjointSet

from hf_daod.core.progress import tracked
from hf_daod.core.records import Record
from hf_daod.data.images.decoding import UnreadableImage, decode

_VIDEO = re.compile(r"(.*?[._](?:mp4|mov|avi|mkv|webm))[^a-z]|(.*frame)[_ -]?\d", re.IGNORECASE)
_LAST_NUMBER = re.compile(r"\d+(?=\.\w+$)")
_LEAST_SEQUENCES = 5  # fewer kinds of numbered names are cameras, as IMG_0001 and DSC_0001 are
_SIDE, _ALIKE = 24, 0.8  # of a thumbnail; and the correlation of two thumbnails' edges
_COMPARED = 2048  # each image is compared with at least so many before it


def _edges(record: Record) -> np.ndarray:
    """A unit vector, or zeros. Edges, since all photographs of a road are bright above and dark below."""
    try:
        grey = np.asarray(decode(record).resize((_SIDE, _SIDE), Image.Resampling.BOX).convert("L"), np.float32)
    except UnreadableImage:
        grey = np.zeros((_SIDE, _SIDE), np.float32)
    edges = np.diff(np.diff(grey, axis=0), axis=1).ravel()
    return edges / np.linalg.norm(edges).clip(min=1)


def _videos(names: Sequence[str]) -> list[str]:
    sequences = [_LAST_NUMBER.sub("#", name) for name in names]
    series = sum(length > 1 for length in Counter(sequences).values())
    others = sequences if series >= _LEAST_SEQUENCES else map(str, range(len(names)))
    marked = (_VIDEO.match(name) for name in names)
    return [(match[1] or match[2]) if match else other for match, other in zip(marked, others, strict=True)]


def scenes_of(records: Iterable[Record], count: int | None = None) -> np.ndarray:
    """Each image's scene, numbered from 0."""
    names, vectors = zip(*((own.name, _edges(own)) for own in tracked(records, "Finding scenes", count)), strict=True)
    scenes, edges, firsts = DisjointSet(range(len(names))), np.stack(vectors), dict[str, int]()
    for place, video in enumerate(_videos(names)):
        scenes.merge(place, firsts.setdefault(video, place))
    for start in range(0, len(edges), _COMPARED):
        before = max(0, start - _COMPARED)
        likeness = edges[start : start + _COMPARED] @ edges[before : start + _COMPARED].T
        for place, row in enumerate(likeness, start):
            for other in np.argsort(-row[: place - before])[:2]:  # two, since an image may link two scenes
                if row[other] > _ALIKE:
                    scenes.merge(place, before + int(other))
    return np.unique([scenes[place] for place in range(len(names))], return_inverse=True)[1]

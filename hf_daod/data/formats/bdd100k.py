"""BDD100k's labels of 2018 (in one file or one for each image) and det_20, and other files in Scalabel's format."""

import os
import re
from functools import partial
from typing import Any

import msgspec
import numpy as np

from hf_daod.data.files.cache import Arrays, cached_arrays
from hf_daod.data.files.kinds import SCORE
from hf_daod.data.files.label_files import read_head, read_json
from hf_daod.data.files.tree import Tree, stem_of
from hf_daod.data.formats import cityscapes
from hf_daod.data.formats.coco import files_by_split, json_candidates, only_file
from hf_daod.data.formats.folder import group_by_split, main_images
from hf_daod.data.listings.listing import (
    NO_SPLIT,
    Listing,
    ObjectCollector,
    Readers,
    attribute_columns,
    objects_from_arrays,
    objects_to_arrays,
)
from hf_daod.data.listings.locating import locate_images
from hf_daod.data.options import DataOptions
from hf_daod.data.splits import split_role

CLASSES = (*cityscapes.CLASSES, "traffic light", "traffic sign")
RENAMED = {"pedestrian": "person", "motor": "motorcycle", "bike": "bicycle"}
# The benchmark ignores these regions when it scores the class that they resemble.
IGNORED_AS = {"other person": "person", "other vehicle": "car", "trailer": "truck"}

_DETECTION_FILE = re.compile(r"(det_(v2_)?|bdd100k_labels_images_)(train|val)(_release)?")
_FRAME = re.compile(rb'"name"\s*:')
_CONTENT = re.compile(rb'"box2d"\s*:\s*\{|"timeofday"\s*:')
_CACHE_FROM_BYTES = 2**20
_ATTRIBUTE = "attribute:"


class _Box(msgspec.Struct, gc=False):
    x1: float
    y1: float
    x2: float
    y2: float

    @property
    def corners(self) -> tuple[float, float, float, float]:
        """The file's second corner is the last pixel inside the box."""
        return self.x1, self.y1, self.x2 + 1, self.y2 + 1


class _Flags(msgspec.Struct, gc=False):
    crowd: bool | None = None
    ignored: bool | None = None


class _Label(msgspec.Struct, gc=False):
    category: str | None = None
    box2d: _Box | None = None  # lanes and drivable areas have none
    attributes: _Flags | None = None
    score: float | None = None


class _Size(msgspec.Struct, gc=False):
    width: float
    height: float


class Frame(msgspec.Struct, gc=False):
    """One image of a Scalabel file."""

    name: str
    labels: list[_Label] | None = None
    attributes: dict[str, Any] | None = None
    size: _Size | None = None


class _Export(msgspec.Struct):
    frames: list[Frame]


class _KeyFrame(msgspec.Struct, gc=False):
    objects: list[_Label] = []


class _Clip(msgspec.Struct, gc=False):
    """The file of one image, named after the video that it is from."""

    frames: list[_KeyFrame]
    attributes: dict[str, Any] | None = None


def read_frames(file: str | os.PathLike[str]) -> list[Frame]:
    """A Scalabel file, of labels or of predictions."""
    content = read_json(os.fspath(file), list[Frame] | _Export, "Scalabel's format")
    return content if isinstance(content, list) else content.frames


def find(tree: Tree, options: DataOptions) -> Readers:
    """A label file for each split. A split with images alone, as `test` is, is unlabelled."""
    heads = {file: head for file in json_candidates(tree) if _is_scalabel(file, head := read_head(file))}
    files = [file for file in heads if not SCORE.search(heads[file])] or list(heads)  # labels before predictions
    files = [file for file in files if _DETECTION_FILE.match(stem_of(file))] or files
    labelled = files_by_split(files, tree) or group_by_split(_clip_files(tree), tree)
    if not labelled:
        return {}
    folders = {} if tree.is_file else group_by_split(main_images(tree), tree)
    folders.pop(NO_SPLIT, None)
    images = {split_role(split): paths for split, paths in folders.items()}
    roles = set(map(split_role, labelled))
    unlabelled = [split for split in folders if split_role(split) not in roles and NO_SPLIT not in labelled]

    def read(split: str, labels: bool) -> Listing:
        own = images.get(split_role(split))
        if own and (split in unlabelled or not (labels or options.filter)):
            return Listing(own)
        listing = _read(labelled[split], bool(files), split, tree)
        if labels:
            return listing
        # As a target, whatever part of the images was downloaded serves.
        present = np.array(list(map(os.path.isfile, listing.paths)), bool)
        return listing.keep(present) if present.any() else listing

    return {split: partial(read, split) for split in [*labelled, *unlabelled]}


def _is_scalabel(file: str, head: bytes) -> bool:
    if _DETECTION_FILE.fullmatch(stem_of(file)):
        return b'"images"' not in head  # the same name is given to conversions to COCO
    framed = head.startswith(b"[") or (head.startswith(b"{") and b'"frames"' in head and b'"objects"' not in head)
    return framed and bool(_FRAME.search(head) and _CONTENT.search(head))


def _clip_files(tree: Tree) -> list[str]:
    by_folder = tree.by_folder(".json")
    heads = {folder: read_head(files[0]) for folder, files in by_folder.items()}
    own = [folder for folder, head in heads.items() if b'"frames"' in head and b'"objects"' in head]
    return [file for folder in own for file in by_folder[folder]]


def _read_clip(file: str) -> Frame:
    clip = read_json(file, _Clip, "BDD100k's format for one image")
    return Frame(f"{stem_of(file)}.jpg", clip.frames[0].objects if clip.frames else None, clip.attributes)


def _read(files: list[str], whole_split: bool, split: str, tree: Tree) -> Listing:
    """From one file for the `whole_split`, or from one for each image."""
    file = only_file(files) if whole_split else files[0]

    def derive() -> Arrays:
        return _to_arrays(read_frames(file) if whole_split else list(map(_read_clip, files)))

    large = sum(map(os.path.getsize, files)) >= _CACHE_FROM_BYTES
    arrays = cached_arrays("bdd100k", files, derive) if large else derive()
    names = [name.decode() for name in arrays["names"].tolist()]
    return Listing(
        paths=locate_images(names, file, split, tree),
        objects=objects_from_arrays(arrays) if len(arrays["owners"]) else None,
        stated_sizes=arrays["sizes"],
        attributes={
            key.removeprefix(_ATTRIBUTE): values for key, values in arrays.items() if key.startswith(_ATTRIBUTE)
        },
        label_file=file,
        own_files=() if whole_split else files,
    )


def _to_arrays(frames: list[Frame]) -> Arrays:
    collector = ObjectCollector(CLASSES)
    for image, frame in enumerate(frames):
        for label in frame.labels or ():
            if label.box2d is not None and (name := label.category):
                flags = label.attributes
                crowd = name in IGNORED_AS or (flags is not None and bool(flags.crowd or flags.ignored))
                collector.add(image, RENAMED.get(name) or IGNORED_AS.get(name, name), label.box2d.corners, crowd)
    attributes = attribute_columns([frame.attributes for frame in frames])
    return {
        **objects_to_arrays(collector.finish()),
        **{_ATTRIBUTE + name: values for name, values in attributes.items()},
        "names": np.array([frame.name.encode() for frame in frames], np.bytes_),
        "sizes": np.array([(frame.size.width, frame.size.height) if frame.size else (0, 0) for frame in frames]),
    }

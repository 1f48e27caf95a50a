"""Cityscapes and Foggy Cityscapes as downloaded, with boxes from instance masks or from polygons."""

import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import compress
from typing import NamedTuple

import msgspec
import numpy as np

from hf_daod.data.files.cache import Arrays, cached_arrays
from hf_daod.data.files.label_files import read_json
from hf_daod.data.files.tree import Tree
from hf_daod.data.formats.folder import group_by_split, main_images
from hf_daod.data.images.decoding import read_values
from hf_daod.data.listings.fog import fog_mask
from hf_daod.data.listings.listing import Listing, ObjectCollector, Readers, objects_from_arrays, objects_to_arrays
from hf_daod.data.listings.pairing import paired_readers
from hf_daod.data.options import DataOptions

# The classes with instances that the benchmark scores, by label id. Caravans and trailers are not among them.
CLASS_OF_ID = {
    24: "person",
    25: "rider",
    26: "car",
    27: "truck",
    28: "bus",
    31: "train",
    32: "motorcycle",
    33: "bicycle",
}
CLASSES = tuple(CLASS_OF_ID.values())
_MASK, _POLYGONS = "_gtfine_instanceids.png", "_gtfine_polygons.json"
_IMAGE = "_leftImg8bit"
EIGHT_BIT = "masks of 8 bits, which can't hold instances, taken as empty"


class _Scene(NamedTuple):
    size: tuple[int, int]
    objects: list[tuple[str, Sequence[float], bool]]  # class, corners, crowd
    eight_bit: bool = False


class _Polygon(msgspec.Struct, gc=False):
    label: str
    polygon: list[tuple[float, float]]
    deleted: bool = False


class _Polygons(msgspec.Struct, rename="camel"):
    img_width: int
    img_height: int
    objects: list[_Polygon]


def find(tree: Tree, options: DataOptions) -> Readers:
    """Labels and images meet by scene name, wherever their archives were unpacked. Masks go before polygons."""
    labelled = _tree_of_labels(tree)
    files = {_scene(file): file for suffix in (_POLYGONS, _MASK) for file in labelled.ending(suffix)}
    if not files:
        return {}
    images = [] if tree.is_file else [path for path in main_images(tree) if _IMAGE in os.path.basename(path)]
    if not images:
        images = [f"{os.path.dirname(file)}/{scene}{_IMAGE}.png" for scene, file in files.items()]
    pairs = {image: files.get(_scene(image)) for image in images}

    def read_split(split: str, paths: list[str], labels: bool) -> Listing:
        # The density is chosen first, so that each mask is read once.
        chosen = list(compress(paths, fog_mask(paths, options.fog, labels, tree.location)))
        return paired_readers(pairs, tree, _read, {split: chosen})[split](labels)

    return {split: partial(read_split, split, paths) for split, paths in group_by_split(images, tree).items()}


def _tree_of_labels(tree: Tree) -> Tree:
    """The `gtFine` beside it, when the user named `leftImg8bit_foggy` or a folder inside."""
    for folder in (tree.location, *tree.location.parents[:2]):
        if folder.name.startswith(_IMAGE[1:]) and not tree.is_file and (folder.parent / "gtFine").is_dir():
            return Tree(folder.parent / "gtFine")
    return tree


def _scene(path: str) -> str:
    """`frankfurt_000000_000294`, from any of its files."""
    return os.path.basename(path).partition(_IMAGE)[0].partition("_gtFine")[0]


def _read(pairs: dict[str, str]) -> Listing:
    files = list(pairs.values())
    arrays = cached_arrays("cityscapes", files, partial(_derive, files))
    problems = Counter({EIGHT_BIT: int(arrays["eight_bit"].sum())})
    polygons = [file.replace("_instanceIds.png", "_polygons.json") for file in files]  # the masks were drawn from them
    return Listing(
        list(pairs), objects_from_arrays(arrays), stated_sizes=arrays["sizes"], problems=problems, own_files=polygons
    )


def _derive(files: Sequence[str]) -> Arrays:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        scenes = list(pool.map(_read_scene, files))
    collector = ObjectCollector(CLASSES)
    for image, scene in enumerate(scenes):
        for name, box, crowd in scene.objects:
            collector.add(image, name, box, crowd)
    sizes, _, eight_bit = zip(*scenes, strict=True)
    return {**objects_to_arrays(collector.finish()), "sizes": np.array(sizes), "eight_bit": np.array(eight_bit)}


def _read_scene(file: str) -> _Scene:
    return _read_mask(file) if file.lower().endswith(_MASK) else _read_polygons(file)


def _read_mask(file: str) -> _Scene:
    """A pixel holds 1000 x label id + instance, or the bare label id where a group wasn't told apart."""
    mask = read_values(file)
    height, width = mask.shape
    if mask.itemsize == 1:
        return _Scene((width, height), [], eight_bit=True)
    # Runs of one value along a row are a few hundred times fewer than pixels.
    starts_run = np.ones(mask.shape, bool)
    starts_run[:, 1:] = mask[:, 1:] != mask[:, :-1]
    starts = np.flatnonzero(starts_run)
    rows, lefts = np.divmod(starts, width)
    rights = lefts + np.diff(starts, append=mask.size)
    values = mask.ravel()[starts]
    objects: list[tuple[str, Sequence[float], bool]] = []
    for value in np.unique(values).tolist():
        if name := CLASS_OF_ID.get(value // 1000 or value):
            own = values == value
            box = (lefts[own].min(), rows[own].min(), rights[own].max(), rows[own].max() + 1)
            objects.append((name, box, value < 1000))
    return _Scene((width, height), objects)


def _read_polygons(file: str) -> _Scene:
    content = read_json(file, _Polygons, "Cityscapes' polygon format")
    objects: list[tuple[str, Sequence[float], bool]] = []
    for entry in content.objects:
        name = entry.label.removesuffix("group")
        if name in CLASSES and entry.polygon and not entry.deleted:
            xs, ys = zip(*entry.polygon, strict=True)
            objects.append((name, (min(xs), min(ys), max(xs), max(ys)), name != entry.label))
    return _Scene((content.img_width, content.img_height), objects)

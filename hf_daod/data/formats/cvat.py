"""CVAT for images: one XML file with the shapes of all images."""

import re
from collections import Counter
from functools import partial
from xml.etree.ElementTree import Element

import numpy as np

from hf_daod.core.errors import UserError
from hf_daod.core.grouping import grouped
from hf_daod.data.files.label_files import parse_numbers, read_head, read_xml
from hf_daod.data.files.tree import Tree
from hf_daod.data.formats.coco import files_by_split, only_file
from hf_daod.data.formats.shapes import NOT_BOXES, Corners, around_points, around_turned
from hf_daod.data.listings.listing import NO_SPLIT, Listing, ObjectCollector, Readers
from hf_daod.data.listings.locating import locate_images
from hf_daod.data.options import DataOptions

ROOT_TAG = re.compile(rb"<annotations[\s>]")
_MOST_FILES = 256  # more XML files in one folder are one for each image, in some other format


def find(tree: Tree, options: DataOptions) -> Readers:
    """A project's subsets are its splits. Otherwise a split is named by its file or folder."""
    candidates = [file for files in tree.by_folder(".xml").values() if len(files) <= _MOST_FILES for file in files]
    readers: Readers = {}
    for split, files in files_by_split(list(filter(_is_cvats, candidates)), tree).items():
        root = read_xml(file := only_file(files))
        if root.find("track") is not None:
            raise UserError(f"{file} holds the tracks of a video. Export it as 'CVAT for images', with the images.")
        declared = [(name.text or "").strip() for name in root.iterfind("meta/*/labels/label/name")]
        subsets = grouped((image.get("subset") or NO_SPLIT, image) for image in root.iterfind("image"))
        for subset, images in (subsets if len(subsets) > 1 else {split: root.findall("image")}).items():
            if subset in readers:
                raise UserError(f"Several CVAT files have the subset '{subset}', such as {file}. Give one of them.")
            readers[subset] = partial(_read, images, list(dict.fromkeys(filter(None, declared))), file, subset, tree)
    return readers


def _is_cvats(file: str) -> bool:
    """By name too, so that a damaged file is reported and its images don't pass for unlabelled."""
    return file.endswith("/annotations.xml") or bool(ROOT_TAG.search(read_head(file)))


def _read(images: list[Element], classes: list[str], file: str, split: str, tree: Tree, labels: bool) -> Listing:
    names = [image.get("name", "") for image in images]
    if not all(names):
        raise UserError(f"{file}: an <image> has no name. Give it that of its file.")
    paths = locate_images(names, file, split, tree)
    if not labels:
        return Listing(paths, label_file=file)
    collector, sizes, problems = ObjectCollector(classes), [], Counter[str]()
    for row, (name, image) in enumerate(zip(names, images, strict=True)):
        where = f"{file}, image {name}"
        sizes.append(parse_numbers([image.get(side) or "0" for side in ("width", "height")], where))
        for shape in image:
            if box := _box(shape, where):
                if not (label := shape.get("label", "").strip()):
                    raise UserError(f"{where}: a <{shape.tag}> has no label. Give it one.")
                collector.add(row, label, box)
            elif shape.tag != "tag":  # a tag describes the whole image
                problems[NOT_BOXES] += 1
    stated = np.array(sizes).reshape(-1, 2)
    return Listing(paths, collector.finish(), stated_sizes=stated, label_file=file, problems=problems)


def _box(shape: Element, where: str) -> Corners | None:
    def numbers(*names: str) -> list[float]:
        return parse_numbers([shape.get(name, f"no {name}") for name in names], where)

    (degrees,) = numbers("rotation") if shape.get("rotation") else (0,)
    if shape.tag == "box":
        return around_turned(numbers("xtl", "ytl", "xbr", "ybr"), degrees)
    if shape.tag == "ellipse":
        x, y, across, down = numbers("cx", "cy", "rx", "ry")
        return around_turned((x - across, y - down, x + across, y + down), degrees, ellipse=True)
    if shape.tag == "mask":
        left, top, width, height = numbers("left", "top", "width", "height")
        return left, top, left + width, top + height
    if shape.tag == "polygon":
        points = parse_numbers(re.split("[,;]", shape.get("points", "no points")), where)
        return around_points(points) if len(points) > 1 else None
    return None

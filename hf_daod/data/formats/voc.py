"""Pascal VOC and Sim10k: an XML file for each image."""

import os
import re
from collections import defaultdict
from xml.etree import ElementTree

import numpy as np

from hf_daod.core.errors import UserError
from hf_daod.core.grouping import grouped
from hf_daod.data.files.label_files import parse_numbers, read_head, read_lines, read_xml
from hf_daod.data.files.tree import Tree, stem_of
from hf_daod.data.formats import cvat
from hf_daod.data.formats.folder import main_images
from hf_daod.data.listings.listing import Listing, ObjectCollector, Readers
from hf_daod.data.listings.pairing import Pairs, pair_files, paired_readers
from hf_daod.data.options import DataOptions
from hf_daod.data.splits import split_role

_ROOT_TAG = re.compile(rb"<annotation[\s>/]")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_SNIFFED_FILES = 4  # in each folder


def find(tree: Tree, options: DataOptions) -> Readers:
    """The lists in `ImageSets/Main` name the splits, or else the folders do."""
    by_folder = tree.by_folder(".xml")
    label_files = [file for folder, files in by_folder.items() if _holds_labels(folder, files) for file in files]
    if not label_files or tree.is_file:
        return {}
    pairs = pair_files(main_images(tree), label_files, tree)
    return paired_readers(pairs, tree, _read, _listed_splits(pairs, tree))


def _holds_labels(folder: str, files: list[str]) -> bool:
    heads = list(map(read_head, files[:_SNIFFED_FILES]))
    by_name = folder.endswith("/Annotations") and not any(map(cvat.ROOT_TAG.search, heads))
    return by_name or any(map(_ROOT_TAG.search, heads))


def _listed_splits(pairs: Pairs, tree: Tree) -> dict[str, list[str]]:
    """A listed image that is absent joins `pairs`, so that it is reported with the missing ones."""
    by_stem = grouped((stem_of(image), image) for image in pairs)
    splits = defaultdict(list)
    for file in tree.ending(".txt"):
        dataset, found, _ = file.rpartition("/ImageSets/Main/")
        if not found or not split_role(stem_of(file)):
            continue
        for _, line in read_lines(file):
            stem = next((text for text in (line, stem_of(line), line.split()[0]) if text in by_stem), line)
            namesakes = by_stem.get(stem, [])
            own = [image for image in namesakes if image.startswith(f"{dataset}/")] or namesakes
            if not own:
                own, label_file = [f"{dataset}/JPEGImages/{stem}.jpg"], f"{dataset}/Annotations/{stem}.xml"
                pairs[own[0]] = label_file if os.path.isfile(label_file) else None
            splits[stem_of(file)].append(own[0])
    return {split: list(dict.fromkeys(images)) for split, images in splits.items()}


def _read(pairs: dict[str, str]) -> Listing:
    collector, sizes = ObjectCollector(), []
    for image, file in enumerate(pairs.values()):
        root = _parse(file)
        sides = [_text(root, f"size/{side}") or "0" for side in ("width", "height")]
        sizes.append(parse_numbers(sides, f"{file}, <size>"))
        for number, element in enumerate(root.iterfind("object"), 1):  # direct children: a <part> is no object
            where = f"{file}, object {number}"
            name, corners = _text(element, "name"), [_text(element, f"bndbox/{corner}") for corner in _CORNERS]
            if not name or not all(corners):
                raise UserError(f"{where}: it needs a <name>, and a <bndbox> with {', '.join(_CORNERS)}.")
            difficult = _text(element, "difficult").lower() in ("1", "1.0", "true")
            collector.add(image, name, parse_numbers(corners, where), difficult=difficult)
    return Listing(list(pairs), collector.finish(), stated_sizes=np.array(sizes))


def _parse(file: str) -> ElementTree.Element:
    root = read_xml(file)
    if root.tag != "annotation":
        raise UserError(f"{file} lies among VOC labels but starts with <{root.tag}>, not <annotation>. Move it away.")
    return root


def _text(element: ElementTree.Element, path: str) -> str:
    return (element.findtext(path) or "").strip()

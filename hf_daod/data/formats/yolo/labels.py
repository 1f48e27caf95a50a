"""YOLO: a text file for each image, with class names in a YAML file or, as darknet has it, in a list."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from hf_daod.core.errors import UserError
from hf_daod.data.files.label_files import parse_numbers, read_head, read_lines
from hf_daod.data.files.tree import Tree, folder_of, stem_of
from hf_daod.data.formats.folder import main_images
from hf_daod.data.formats.kitti import has_kitti_rows
from hf_daod.data.formats.shapes import Corners, around_points
from hf_daod.data.formats.yolo.names import YAML_SUFFIXES, Schema, names_of_folder, read_schema, read_yaml, shallowest
from hf_daod.data.formats.yolo.paths import resolve
from hf_daod.data.listings.listing import Listing, ObjectCollector, Readers
from hf_daod.data.listings.locating import locate_images
from hf_daod.data.listings.pairing import pair_files, paired_readers
from hf_daod.data.options import DataOptions
from hf_daod.data.splits import split_role

logger = logging.getLogger(__name__)

NAME_LISTS = (".names", "/classes.txt", "/_darknet.labels")
_MAKESENSE_LIST = "/labels.txt"  # or the labels of an image of that name
_NAMES_KEY = re.compile(rb"""(^|[\r\n{,])\s*["']?(names|nc)["']?\s*:""")
_ROW = re.compile(rb"\d+(\.0*)?([ \t]+[-+.\deE]+){4,}\s*([\r\n]|$)")
_NO_LABELS = re.compile(r"/ImageSets/|/README[^/]*$")
_IMAGES_FOLDER = re.compile(r"^(.*)/(?:images|JPEGImages)(?=/|$)", re.IGNORECASE)
_ABSENT: tuple[object, ...] = ("", "null", "~", [])
_PAST_EDGE = 2.0  # a fraction may overshoot 1, and is clipped; a larger value is in pixels
_SNIFFED_FILES = 32


def find(tree: Tree, options: DataOptions) -> Readers:
    """The YAML file names the splits. Without one, darknet's `train.txt` and the like do, or else the folders."""
    configs = [
        file for file in tree.ending(*YAML_SUFFIXES) if stem_of(file) == "data" or _NAMES_KEY.search(read_head(file))
    ]
    if configs:
        config = shallowest(configs)
        settings = read_yaml(config)
        if splits := [key for key, value in settings.items() if split_role(key) and value not in _ABSENT]:
            if options.images:
                logger.warning("--images doesn't apply to %s, which states where its images are.", config)
            return {split: partial(_read_entry, config, settings, split) for split in splits}
    name_files = configs or tree.ending(*NAME_LISTS)
    name_files = name_files or [file for file in tree.ending(_MAKESENSE_LIST) if not _ROW.match(read_head(file))]
    if tree.is_file and not name_files and not tree.ending(*YAML_SUFFIXES):
        return {}
    return _find_loose(Tree(tree.root, options.images) if tree.is_file else tree, name_files)


def _find_loose(tree: Tree, name_files: list[str]) -> Readers:
    no_labels = (*NAME_LISTS, *name_files)
    texts = [file for file in tree.ending(".txt") if not file.endswith(no_labels) and not _NO_LABELS.search(file)]
    label_files = [file for file in texts if not split_role(stem_of(file))]
    sample = label_files[:: max(1, len(label_files) // _SNIFFED_FILES)]
    if not any(_ROW.match(read_head(file)) for file in sample) and (not name_files or has_kitti_rows(label_files)):
        return {}
    pairs = pair_files(main_images(tree), label_files, tree)
    labelled_folders = {folder_of(image) for image, file in pairs.items() if file}
    if not labelled_folders:
        return {}
    if not name_files:  # as for a split's own folder, such as `train` in Roboflow's export
        above = (tree.root.parent / name for name in ("data.yaml", "classes.txt"))
        name_files = [str(file) for file in above if file.is_file()][:1]
    if lists := {stem_of(file): file for file in texts if split_role(stem_of(file))}:
        return {split: partial(_read_list, file, split, tree, name_files) for split, file in lists.items()}
    # Where a folder has labels, an image without its file is an empty scene.
    pairs |= {image: "" for image, file in pairs.items() if not file and folder_of(image) in labelled_folders}
    return paired_readers(pairs, tree, partial(_read_labels, name_files=name_files))


def _read_entry(config: str, settings: dict[str, Any], split: str, labels: bool) -> Listing:
    entries = settings[split] if isinstance(settings[split], list) else [settings[split]]
    if not all(isinstance(entry, str) for entry in [*entries, settings.get("path", "")]):
        raise UserError(f"{config}: `path` and `{split}` should be paths, and `{split}` may be a list of them.")
    images: list[str] = []
    folders: list[str] = []
    for entry in entries:
        place = resolve(entry, settings.get("path", ""), split, Path(config))
        images += Tree(place).images if place.is_dir() else _listed_images(str(place), split, Tree(Path(config).parent))
        folders += [str(place)] * place.is_dir()
    if not labels:
        return Listing(list(dict.fromkeys(images)), searched=folders)
    read_schema(config)  # a fault in the names is told even where no label file is found
    listing = _read_images(images, [config])
    # Without any label, the whole dataset's folder is searched, to tell where some lie.
    found = filter(None, map(_IMAGES_FOLDER.match, folders))
    beside = [match[1] + (f"/labels{match.string[match.end() :]}" if listing.own_files else "") for match in found]
    return replace(listing, searched=[*folders, *beside])


def _listed_images(file: str, split: str, tree: Tree) -> list[str]:
    return locate_images([line for _, line in read_lines(file)], file, split, tree)


def _read_list(file: str, split: str, tree: Tree, name_files: Sequence[str], labels: bool) -> Listing:
    images = _listed_images(file, split, tree)
    return _read_images(images, name_files) if labels else Listing(list(dict.fromkeys(images)))


def _read_images(images: Sequence[str], name_files: Sequence[str]) -> Listing:
    """A label file lies under `labels` in place of the last `images`, or beside its image."""
    labels_folder = cache(partial(_IMAGES_FOLDER.sub, r"\1/labels"))

    def places(image: str) -> tuple[str, str]:
        folder, name = folder_of(image), f"{stem_of(image)}.txt"
        return f"{labels_folder(folder)}/{name}", f"{folder}/{name}"

    pairs = {image: next(filter(os.path.isfile, places(image)), "") for image in images}
    own_files = list(filter(None, pairs.values()))
    unmatched = [image for image, file in pairs.items() if not file]
    listing = _read_labels(pairs, name_files) if own_files else Listing(list(pairs))
    looked_for = places(unmatched[0])[0] if unmatched else ""
    return replace(listing, own_files=own_files, unmatched=unmatched, looked_for=looked_for)


def _read_labels(pairs: dict[str, str], name_files: Sequence[str]) -> Listing:
    if not name_files:
        raise UserError(
            f"{folder_of(max(pairs.values()))} has YOLO labels but no class names. Add a data.yaml with `names`, "
            "or a classes.txt with one name on each line."
        )
    schema_in = cache(read_schema)
    schema_of = cache(lambda folder: schema_in(names_of_folder(folder, name_files)))
    main_list = min(name_files, key=lambda file: (file.count("/"), not file.endswith("/obj.names")))  # orders them
    collector = ObjectCollector(list(schema_in(main_list).names.values()))
    for image, file in enumerate(pairs.values()):
        for number, line in read_lines(file) if file else ():
            if not line.startswith("#"):
                collector.add(image, *parse_row(line, schema_of(folder_of(file)), f"{file}, line {number}"))
    return Listing(list(pairs), replace(collector.finish(), relative=True))


def parse_row(line: str, schema: Schema, where: str) -> tuple[str, Corners]:
    """A class and relative corners, from a centre and size or from a polygon."""
    number, *values = parse_numbers(line.split(), where)
    has_track_id = len(values) == 5 and values[4].is_integer()
    names, values = schema.names, values[:4] if schema.keypoints or has_track_id else values
    if len(values) < 4 or len(values) % 2:
        raise UserError(
            f"{where}: found {len(values) + 1} values. A row is a class with centre x, centre y, width, height and "
            "perhaps a whole track id, or with a polygon's points. Rows with a score are detections, not labels."
        )
    if number not in names:
        raise UserError(
            f"{where}: class {number:g} has no name. The {len(names)} names cover {min(names)} to {max(names)}; add it."
        )
    if max(values) > _PAST_EDGE:
        raise UserError(f"{where}: {max(values):g} looks like pixels. Divide by the image's width and height.")
    if len(values) == 4:
        x, y, width, height = values
        return names[int(number)], (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    return names[int(number)], around_points(values)

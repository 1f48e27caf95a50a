"""Recognise the format of a file or folder on disk."""

import msgspec

from hf_daod.core.errors import UserError
from hf_daod.data.cleaning import describe_problem
from hf_daod.data.files.kinds import OTHER_FILES, other_files, unread_media
from hf_daod.data.files.label_files import read_json
from hf_daod.data.files.tree import Tree
from hf_daod.data.formats import bdd100k, cityscapes, coco, cvat, folder, imagefolder, kitti, labelme, voc
from hf_daod.data.formats.yolo import labels as yolo
from hf_daod.data.images.decoding import IMAGE_SUFFIXES
from hf_daod.data.listings.listing import Readers
from hf_daod.data.options import DataOptions
from hf_daod.data.splits import ALL_SPLITS

BARE, IMAGE_FOLDER = "images", "imagefolder"
_DATASETS = {
    "cityscapes": cityscapes.find,
    "bdd100k": bdd100k.find,
    "coco": coco.find,
    "voc": voc.find,
    "kitti": kitti.find,
    "yolo": yolo.find,
}
# These are often left beside their conversion to one of the above, which then goes first.
_WORKING_FILES = {"labelme": labelme.find, "cvat": cvat.find, IMAGE_FOLDER: imagefolder.find}
FORMATS = {**_DATASETS, **_WORKING_FILES, BARE: folder.find}


def recognise(tree: Tree, options: DataOptions, labels: bool) -> tuple[str, Readers]:
    """The format, and a reader for each split. Without `labels`, a format gives only splits and attributes."""
    if options.format:
        if options.format not in FORMATS:
            raise UserError(f"--format {options.format} is unknown. The formats on disk are {', '.join(FORMATS)}.")
        if readers := FORMATS[options.format](tree, options):
            return options.format, readers
        raise UserError(f"{tree.location} has no files in the format '{options.format}'. Check the path and --format.")
    needs_working_files = labels or tree.is_file or options.filter or options.split not in (None, ALL_SPLITS)
    for finders in (_DATASETS, _WORKING_FILES if needs_working_files else {}, {BARE: folder.find}):
        found = {format: readers for format, find in finders.items() if (readers := find(tree, options))}
        if len(found) > 1 and labels:
            raise UserError(f"{tree.location} fits several formats: {', '.join(found)}. Choose one with --format.")
        if found:
            return max(found.items(), key=lambda item: len(item[1]))
    if tree.is_file and tree.ending(".json"):
        read_json(tree.location, msgspec.Raw, "JSON")  # names the line, if damage hides the format
    media = "".join(
        f" It holds {describe_problem(problem, len(files), [tree.name_of(files[0])])}."
        for problem, files in (unread_media(tree.files) | {OTHER_FILES: other_files(tree.files, False)}).items()
        if files
    )
    raise UserError(
        f"Found no data in {tree.location}.{media} Looked for images ({', '.join(IMAGE_SUFFIXES)}), for videos "
        f"and for labels in the formats {', '.join([*_DATASETS, *_WORKING_FILES])}."
    )

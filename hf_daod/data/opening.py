"""Open a dataset: recognise its layout, choose its splits and images, and check them."""

import logging
import os
from dataclasses import replace
from itertools import islice
from pathlib import Path

import msgspec

from hf_daod.core.errors import UserError
from hf_daod.core.records import Dataset
from hf_daod.data.assembly import assemble
from hf_daod.data.cleaning import log_problems
from hf_daod.data.filters import NothingKept, filter_mask, parse_filter
from hf_daod.data.fog import fog_mask
from hf_daod.data.formats import bdd100k, cityscapes, coco, folder, kitti, voc, yolo
from hf_daod.data.images import IMAGE_SUFFIXES, OversizedImage, UnreadableImage, decode
from hf_daod.data.label_files import read_json
from hf_daod.data.listing import NO_SPLIT, Listing, Readers
from hf_daod.data.options import DataOptions
from hf_daod.data.splits import ALL_SPLITS, Purpose, choose_splits
from hf_daod.data.tree import Tree

logger = logging.getLogger(__name__)

_LABELLED_FORMATS = {
    "cityscapes": cityscapes.find,
    "bdd100k": bdd100k.find,
    "coco": coco.find,
    "voc": voc.find,
    "kitti": kitti.find,
    "yolo": yolo.find,
}
_BARE = "images"
_FORMATS = {**_LABELLED_FORMATS, _BARE: folder.find}
_TRIED_IMAGES = 8


def open_dataset(
    location: str | Path,
    options: DataOptions = DataOptions(),
    *,
    purpose: Purpose = "train",
    labels: bool = True,
    partly_labelled: bool = False,
) -> Dataset:
    """A file, a folder or a Hub dataset. `purpose` picks the split unless the options name one.

    With `labels=False` no record has annotations. Joining splits with and without labels is an error unless
    `partly_labelled` allows it, since the images without would pass for empty scenes.
    """
    from hf_daod.data.streams import opening as streams

    if not str(location):
        raise UserError("The data's path is empty. Give a file, a folder or hf://datasets/ORG/NAME.")
    if options.format not in _FORMATS and streams.handles(location):
        return streams.open_stream(location, options, purpose=purpose, labels=labels)
    if not os.path.exists(os.path.expanduser(location)):
        raise UserError(f"{location} doesn't exist. Give a file, a folder or hf://datasets/ORG/NAME.")

    tree = Tree(location, options.images)
    format, readers = _recognise(tree, options)
    splits = choose_splits([split for split in readers if split != NO_SPLIT], options.split, purpose, str(location))
    listings = _read_splits({split: readers[split] for split in splits or [NO_SPLIT]}, tree, options, labels)
    unlabelled = [split for split, listing in listings.items() if listing.objects is None]
    if 0 < len(unlabelled) < len(listings) and not partly_labelled:
        raise UserError(f"{location} has no labels for the split {', '.join(unlabelled)}. Leave it out of --split.")
    dataset = assemble(listings, format, tree)
    log_problems(dataset.name, dataset.problems)
    return dataset


def check_images(dataset: Dataset) -> None:
    """Raise if listed files are missing, or if none of the first images decodes. One damaged image may pass."""
    if missing := dataset.missing_images():
        raise UserError(
            f"{dataset.name} lists {len(missing):,} image files that don't exist, such as {missing[0]}. "
            "Restore them, take them out of the labels, or name their folder with --images."
        )
    failures = []
    for record in islice(dataset, _TRIED_IMAGES):
        try:
            decode(record)
        except OversizedImage:
            raise
        except UnreadableImage as error:
            failures.append(error)
        else:
            return
    if not failures:
        raise UserError(f"{dataset.name} yields no images. Check --split and --filter.")
    raise UnreadableImage(f"{dataset.name} starts with no image that can be read. {failures[0]}")


def _recognise(tree: Tree, options: DataOptions) -> tuple[str, Readers]:
    if options.format and options.format not in _FORMATS:
        raise UserError(f"--format {options.format} is unknown. The formats on disk are {', '.join(_FORMATS)}.")
    finders = {options.format: _FORMATS[options.format]} if options.format else _LABELLED_FORMATS
    found = {format: readers for format, find in finders.items() if (readers := find(tree, options))}
    if len(found) > 1:
        raise UserError(f"{tree.location} fits several formats: {', '.join(found)}. Choose one with --format.")
    if found:
        return found.popitem()
    if options.format:
        raise UserError(f"{tree.location} has no files in the format '{options.format}'. Check the path and --format.")
    if readers := folder.find(tree, options):
        return _BARE, readers
    if tree.is_file and tree.ending(".json"):
        read_json(tree.location, msgspec.Raw, "JSON")  # names the line, if damage hides the format
    raise UserError(
        f"Found no data in {tree.location}. Looked for images ({', '.join(IMAGE_SUFFIXES)}) "
        f"and for labels in the formats {', '.join(_LABELLED_FORMATS)}."
    )


def _read_splits(readers: Readers, tree: Tree, options: DataOptions, labels: bool) -> dict[str, Listing]:
    conditions = parse_filter(options.filter)
    listings, emptied = {}, {}
    for split, read in readers.items():
        try:
            listing = read(labels)
            if not listing.paths:
                raise NothingKept(f"{listing.label_file or tree.location} lists no images. Give other data or --split.")
            listing = listing.keep(fog_mask(listing.paths, options.fog, labels, tree.location))
            listing = listing.keep(filter_mask(listing, conditions, tree))
            listings[split] = listing if labels else replace(listing, objects=None)
        except NothingKept as error:
            emptied[split] = error
    if emptied and (not listings or options.split != ALL_SPLITS):
        raise next(iter(emptied.values()))
    for split, reason in emptied.items():
        logger.warning("Leaving out the split %s. %s", split, reason)
    return listings

"""Open a dataset: recognise its layout, choose its splits and images, and check them."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from hf_daod.core.errors import UserError, require
from hf_daod.core.records import Dataset
from hf_daod.data.cleaning import log_problems
from hf_daod.data.files.accounting import Account
from hf_daod.data.files.kinds import SEVERAL_PAGES, UNLISTED, is_video_name
from hf_daod.data.files.label_files import within_memory
from hf_daod.data.files.tree import Tree
from hf_daod.data.filters import NothingKept, filter_mask, parse_filter
from hf_daod.data.formats.recognition import BARE, FORMATS, IMAGE_FOLDER, recognise
from hf_daod.data.formats.yolo.paths import WrongPath
from hf_daod.data.images.decoding import OversizedImage, UnreadableImage, decode, may_be_oversized
from hf_daod.data.images.pages import with_several_pages
from hf_daod.data.indexed import FileDataset
from hf_daod.data.joining import parts_of
from hf_daod.data.listings.assembly import assemble
from hf_daod.data.listings.fog import fog_mask
from hf_daod.data.listings.listing import NO_SPLIT, Listing
from hf_daod.data.listings.unlabelled import images_as_they_lie
from hf_daod.data.listings.upright_boxes import read_headers
from hf_daod.data.options import DataOptions
from hf_daod.data.splits import ALL_SPLITS, Purpose, choose_splits

logger = logging.getLogger(__name__)

LOST_LABELS = "labels that don't reach their images, which stops training and scoring"
_TRIED_IMAGES = 8

T = TypeVar("T")
Data = Any  # a path, or a Dataset, IterableDataset or DatasetDict of `datasets`, which is slow to import


def path_of(data: Data) -> str | None:
    """None for data that is no file, folder or Hub address."""
    return os.fspath(data) if isinstance(data, str | os.PathLike) else None


def open_dataset(
    data: Data,
    options: DataOptions = DataOptions(),
    *,
    purpose: Purpose = "train",
    labels: bool = True,
    partly_labelled: bool = False,
    log: bool = True,
) -> Dataset:
    """A file, a folder, a Hub dataset or a `datasets` object. `purpose` picks the split unless the options name one.

    With `labels=False` no record has annotations, and a folder gives its images whatever its label files list.
    Images that would wrongly pass for empty scenes are an error unless `partly_labelled` allows them: a split without
    labels that is joined to one with, or labels that don't reach their images. `log` tells the dataset's problems.
    """
    from hf_daod.data.streams import opening as streams

    require(options.frame_rate is None or options.frame_rate >= 0, "frame_rate", "positive, or 0 to leave videos out")
    require(options.still_frames in (None, "drop", "keep"), "still_frames", "drop or keep")
    if (location := path_of(data)) is None:
        if not streams.handles(data):
            raise UserError(
                f"The data can't be of the type {type(data).__name__}. Give a path, or a Dataset, IterableDataset or "
                "DatasetDict of the `datasets` library."
            )
        dataset = streams.open_stream(data, options, purpose=purpose, labels=labels)
    elif not location:
        raise UserError("The data's path is empty. Give a file, a folder or hf://datasets/ORG/NAME.")
    elif options.format not in FORMATS.keys() - {IMAGE_FOLDER} and streams.handles(location):
        dataset = streams.open_stream(location, options, purpose=purpose, labels=labels)
    elif not os.path.exists(os.path.expanduser(location)):
        raise UserError(f"{location} doesn't exist. Give a file, a folder or hf://datasets/ORG/NAME.")
    else:
        tree = Tree(location, options.images)
        with within_memory(location):
            dataset = (
                _open(tree, options, purpose, True, partly_labelled) if labels else _open_images(tree, options, purpose)
            )
    if log:
        log_problems(dataset.name, dataset.problems, dataset.problem_files)
    return dataset


def check_images(dataset: Dataset) -> None:
    """Raise if listed files are missing or oversized, or if none of the first decodes. One damaged image may pass."""
    if missing := dataset.missing_images():
        raise UserError(
            f"{dataset.name} lists {len(missing):,} image files that don't exist, such as {missing[0]}. "
            "Restore them, take them out of the labels, or name their folder with --images."
        )
    for part in parts_of(dataset):
        if isinstance(part, FileDataset):
            read_headers(list(filter(may_be_oversized, part.unmeasured_images())))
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


def _open_images(tree: Tree, options: DataOptions, purpose: Purpose) -> Dataset:
    """Label files that can't be read don't keep a folder's images from use, unless the user relies on them."""
    try:
        return _open(tree, options, purpose, labels=False)
    except UserError as error:
        if tree.is_file or options.format or options.filter or isinstance(error, WrongPath):
            raise
        try:
            dataset = _open(tree, replace(options, format=BARE), purpose, labels=False)
        except UserError:
            raise error from None
        logger.warning("Taking the images of %s as they lie, without its label files. %s", tree.location, error)
        return dataset


def _open(tree: Tree, options: DataOptions, purpose: Purpose, labels: bool, partly_labelled: bool = False) -> Dataset:
    conditions = parse_filter(options.filter)
    format, readers = recognise(tree, options, labels)
    named = [split for split in readers if split != NO_SPLIT]
    chosen = choose_splits(named, options.split, purpose, tree.as_given) or [NO_SPLIT]

    def read(split: str) -> Listing:
        listing = readers[split](labels)
        if not listing.paths:
            raise NothingKept(f"{listing.label_file or tree.location} lists no images. Give other data or --split.")
        return listing if labels else replace(listing, objects=None)

    def select(listing: Listing) -> Listing:
        listing = listing.keep(fog_mask(listing.paths, options.fog, labels, tree.location))
        return listing.keep(filter_mask(listing, conditions, tree))

    listings = _each_split(read, {split: split for split in chosen}, options)
    others = {split: reader for split, reader in readers.items() if split not in chosen}
    account = Account(tree, listings, others, labels and options.format != BARE, format == BARE)
    faulty = account.unused
    if (lost := account.lost_labels()) and not partly_labelled:
        raise UserError(
            f"{tree.location}: {lost}. Name and place each label file like its image, as UTF-8 in a format of "
            f"{', '.join(name for name in FORMATS if name != BARE)}. "
            "If the unused files are no labels of these images, move them away."
        )
    if not labels and not tree.is_file and (format != BARE or options.split == ALL_SPLITS):
        listings, left_out = images_as_they_lie(listings, faulty.get(UNLISTED, ()), tree, options, len(named) > 1)
        faulty = {problem: files for problem, files in (faulty | left_out).items() if files}

    listings = _each_split(select, listings, options)
    unlabelled = [split for split, listing in listings.items() if listing.objects is None]
    if 0 < len(unlabelled) < len(listings) and not partly_labelled:
        raise UserError(
            f"{tree.location} has no labels for the split {', '.join(unlabelled)}. Leave it out of --split."
        )
    videos = (
        [path for each in listings.values() for path in each.paths if is_video_name(path)] if format == BARE else []
    )
    if videos:
        listings = {split: each.keep(~np.isin(each.paths, videos)) for split, each in listings.items()}
    if stacks := with_several_pages([path for each in listings.values() for path in each.paths]):
        faulty = faulty | {SEVERAL_PAGES: stacks}
    dataset = assemble(listings, format, tree, faulty)
    if lost:
        dataset.problems = {**dataset.problems, LOST_LABELS: 1}
        dataset.problem_files = {**dataset.problem_files, LOST_LABELS: [lost]}
    if videos:
        from hf_daod.data.video.opening import with_videos  # which loads FFmpeg

        return with_videos(dataset, videos, tree, options)
    return dataset


def _each_split(work: Callable[[T], Listing], splits: Mapping[str, T], options: DataOptions) -> dict[str, Listing]:
    """Where all splits are wanted, one that keeps no image is left out."""
    listings, emptied = {}, {}
    for split, given in splits.items():
        try:
            listings[split] = work(given)
        except NothingKept as error:
            emptied[split] = error
    if emptied and (not listings or options.split != ALL_SPLITS):
        raise next(iter(emptied.values()))
    for split, reason in emptied.items():
        logger.warning("Leaving out the split %s. %s", split, reason)
    return listings

"""A folder that is opened without labels gives its images, whichever of them its label files list."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from hf_daod.core.grouping import grouped
from hf_daod.data.classes import assign_ids
from hf_daod.data.files.kinds import UNLISTED
from hf_daod.data.files.tree import Tree, folder_of
from hf_daod.data.listings.listing import NO_SPLIT, Listing
from hf_daod.data.options import DataOptions
from hf_daod.data.splits import ALL_SPLITS, split_of_folders, split_role

ABSENT = "images that a label file lists and the folder lacks, left out"


def images_as_they_lie(
    listings: Mapping[str, Listing], unlisted: Sequence[str], tree: Tree, options: DataOptions, has_splits: bool
) -> tuple[dict[str, Listing], dict[str, list[str]]]:
    """The listings without absent images, and with the unlisted ones last. Also the files that stay out, by problem.

    `has_splits` says whether the data has several, read or not.
    """
    present = set(tree.images)
    absent = [
        path for each in listings.values() for path in each.paths if not (path in present or os.path.isfile(path))
    ]
    gone = set(absent)
    kept = {
        split: each.keep(np.array([path not in gone for path in each.paths], bool)) if gone else each
        for split, each in listings.items()
    }
    homes = _homes(kept, unlisted, tree, options, has_splits)
    for split, images in homes.items():
        if split is not None:
            kept[split] = _extended(kept[split], images, [id_ for each in kept.values() for id_ in each.ids or ()])
    if not all(each.paths for each in kept.values()):  # whoever needs the images says that they are missing
        kept, absent = {split: each if each.paths else listings[split] for split, each in kept.items()}, []
    return kept, {UNLISTED: homes.get(None, []), ABSENT: absent}


def _homes(
    listings: Mapping[str, Listing], unlisted: Sequence[str], tree: Tree, options: DataOptions, has_splits: bool
) -> dict[str | None, list[str]]:
    """The unlisted images by the split that takes them, or under None."""
    if not unlisted:
        return {}
    folders = {split: set(map(folder_of, each.paths)) for split, each in listings.items()}
    takers = [split for split, each in listings.items() if not _is_a_selection(each, folders[split], tree, options)]

    def takes(split: str, folder: str) -> bool:
        names = tree.folders_of(f"{folder}/")
        role, own_role = split_role(split_of_folders(names)), split_role(split)
        if split == NO_SPLIT or not has_splits:
            return None in (role, own_role) or role == own_role
        if split in names or (role and role == own_role):
            return any(tree.folders_of(f"{own}/")[:1] == names[:1] for own in folders[split] or [folder])
        return folder in folders[split] and own_role == "train"  # a folder that the splits share

    @cache
    def home(folder: str) -> str | None:
        fitting = [split for split in takers if takes(split, folder)]
        return next(iter(fitting or (takers[-1:] if options.split == ALL_SPLITS else [])), None)

    return grouped((home(folder_of(image)), image) for image in unlisted)


def _is_a_selection(listing: Listing, folders: set[str], tree: Tree, options: DataOptions) -> bool:
    """Whether the listing leaves images out on purpose: for a filter, as a benchmark's, or as data that lies apart."""
    lies_apart = bool(folders) and not any(map((tree.images_apart or tree).holds, folders))
    return lies_apart or listing.label_file.endswith("_cocostyle.json") or bool(options.filter and listing.label_file)


def _extended(listing: Listing, images: list[str], taken_ids: Sequence[int | str]) -> Listing:
    ids = None if listing.ids is None else [*listing.ids, *assign_ids([None] * len(images), taken_ids)]
    attributes = {name: np.append(values, [""] * len(images)) for name, values in listing.attributes.items()}
    return replace(listing, paths=[*listing.paths, *images], ids=ids, stated_sizes=None, attributes=attributes)

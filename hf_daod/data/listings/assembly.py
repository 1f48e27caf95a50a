"""Join the listings of a dataset's chosen splits into one dataset."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from hf_daod.core.records import Annotations
from hf_daod.data.classes import assign_ids, distinct_names, new_labels
from hf_daod.data.cleaning import FILES_NAMED
from hf_daod.data.files.tree import Tree
from hf_daod.data.indexed import FileDataset, PackedAnnotations
from hf_daod.data.listings.listing import NO_SPLIT, Listing, Objects
from hf_daod.data.listings.upright_boxes import place_objects


def assemble(
    listings: Mapping[str, Listing], format: str, tree: Tree, faulty: Mapping[str, Sequence[str]]
) -> FileDataset:
    """An image in two splits, as with `train` and `trainval`, comes once. `faulty` has the files of more problems."""
    parts = _without_repeats(listings)
    problems: Counter[str] = sum((listing.problems for listing in parts.values()), Counter())
    paths: list[str] = []
    placed, sizes = [], np.zeros((sum(len(listing.paths) for listing in parts.values()), 2), np.int32)
    for listing in parts.values():
        if listing.objects is not None:
            objects, own_sizes = place_objects(listing, listing.objects, problems)
            sizes[len(paths) : len(paths) + len(own_sizes)] = own_sizes
            placed.append(replace(objects, owners=objects.owners + len(paths)))
        paths += listing.paths
    classes = distinct_names(name for objects in placed for name in objects.classes)
    folder = _common_folder(paths, tree)
    start = len(os.path.join(folder, ""))
    return FileDataset(
        name="home" if str(tree.root) == os.path.expanduser("~") else tree.root.name,  # never the user's own name
        format=format,
        folder=folder,
        names=[path[start:] for path in paths],
        ids=_image_ids(parts),
        sizes=sizes,
        annotations=_pack(placed, classes, len(paths)) if placed else None,
        classes=classes,
        category_ids=_category_ids(placed, classes),
        splits={split: len(listing.paths) for split, listing in listings.items() if split != NO_SPLIT},
        problems={**problems, **{problem: len(files) for problem, files in faulty.items()}},
        problem_files={problem: tuple(map(tree.name_of, files[:FILES_NAMED])) for problem, files in faulty.items()},
    )


def _without_repeats(listings: Mapping[str, Listing]) -> dict[str, Listing]:
    seen: set[str] = set()
    parts = {}
    for split, listing in listings.items():
        # Two splits may use one name for images that are absent, and those are no repeats.
        repeats = np.array([path in seen and os.path.exists(path) for path in listing.paths], bool)
        parts[split] = listing.keep(~repeats)
        seen.update(listing.paths)
    return parts


def _common_folder(paths: Sequence[str], tree: Tree) -> Path:
    """The folder that records' names are relative to."""
    if not paths:  # where all files are videos
        return tree.root
    common = Path(os.path.commonpath(list({path.rpartition("/")[0] or "/" for path in paths})))
    roots = [place.root for place in (tree, tree.images_apart) if place]
    return next((root for root in roots if common.is_relative_to(root)), common)


def _image_ids(parts: Mapping[str, Listing]) -> Sequence[int | str]:
    """The files' own. If two splits share one, each id is prefixed with its split."""
    if any(listing.ids is None for listing in parts.values()):
        return range(1, sum(len(listing.paths) for listing in parts.values()) + 1)
    own = [(split, id_) for split, listing in parts.items() for id_ in listing.ids or ()]
    if len({str(id_) for _, id_ in own}) == len(own):
        return [id_ for _, id_ in own]
    return [f"{split}/{id_}" for split, id_ in own]


def _category_ids(placed: Sequence[Objects], classes: Sequence[str]) -> tuple[int | str, ...]:
    own: dict[int, int | str] = {}
    for objects in placed:
        for label, id_ in zip(new_labels(objects.classes, classes).tolist(), objects.category_ids or (), strict=False):
            own.setdefault(label, id_)
    return assign_ids([own.get(label) for label in range(len(classes))])


def _pack(placed: Sequence[Objects], classes: Sequence[str], images: int) -> PackedAnnotations:
    parts = [
        vars(replace(objects.values, labels=new_labels(objects.classes, classes)[objects.values.labels]))
        for objects in placed
    ]
    joined = Annotations(**{name: np.concatenate([part[name] for part in parts]) for name in parts[0]})
    return PackedAnnotations(joined, np.concatenate([objects.owners for objects in placed]), images)

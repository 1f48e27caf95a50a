"""Pair images with their label files, in formats that have one for each image."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from hf_daod.data.formats.folder import group_by_split
from hf_daod.data.listing import NO_SPLIT, Listing, Readers
from hf_daod.data.splits import split_of_folders, split_role
from hf_daod.data.tree import Tree, stem_of

Pairs = dict[str, str | None]  # each image's label file
ReadPairs = Callable[[dict[str, str]], Listing]

ORPHANS = "label files without an image, left out"
UNLABELLED = "images without a label file, left out"
_ROLE_FOLDERS = {
    *("images", "jpegimages", "image_2", "data_object_image_2"),
    *("labels", "annotations", "label_2", "data_object_label_2"),
}


def pair_files(images: Sequence[str], label_files: Sequence[str], tree: Tree) -> Pairs:
    """By stem: in the corresponding folder (`a/images/b`, `a/labels/b`), or else the only one in the split.

    Where there are no images at all, each label file gets a path for its absent image.
    """
    if not images:
        return {f"{file.rpartition('.')[0]}.jpg": file for file in label_files}

    def keys(path: str) -> tuple[tuple[str, ...], tuple[str | None, str]]:
        folders = [folder for folder in tree.folders_of(path) if folder.lower() not in _ROLE_FOLDERS]
        return (*folders, stem_of(path)), (split_role(split_of_folders(folders)), stem_of(path))

    by_place, by_stem = {}, defaultdict(list)
    for file in label_files:
        place, stem = keys(file)
        by_place[place] = file
        by_stem[stem].append(file)
    image_keys = [keys(image) for image in images]
    namesakes = Counter(stem for _, stem in image_keys)
    return {
        image: by_place.get(place) or (by_stem[stem][0] if namesakes[stem] == len(by_stem[stem]) == 1 else None)
        for image, (place, stem) in zip(images, image_keys, strict=True)
    }


def paired_readers(
    pairs: Pairs, label_files: Sequence[str], tree: Tree, read: ReadPairs, groups: dict[str, list[str]] | None = None
) -> Readers:
    """A reader for each group of images; by default the folders name them. A group with no label file is unlabelled."""
    orphans = Counter(split_of_folders(tree.folders_of(file)) for file in set(label_files) - set(pairs.values()))

    def read_split(split: str, images: list[str], labels: bool) -> Listing:
        labelled = {image: file for image in images if (file := pairs[image]) is not None}
        if not labels or not labelled:
            return Listing(images)
        listing = read(labelled)
        lone = orphans.pop(split, 0) + orphans.pop(NO_SPLIT, 0)  # taken out, so that joined splits count each once
        return replace(
            listing, problems=listing.problems + Counter({UNLABELLED: len(images) - len(labelled), ORPHANS: lone})
        )

    return {
        split: partial(read_split, split, images) for split, images in (groups or group_by_split(pairs, tree)).items()
    }

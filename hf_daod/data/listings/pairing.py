"""Pair images with their label files, in formats that have one for each image."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

from hf_daod.data.files.tree import Tree, folder_of, stem_of
from hf_daod.data.formats.folder import group_by_split
from hf_daod.data.listings.listing import Listing, Readers
from hf_daod.data.splits import split_of_folders, split_role

Pairs = dict[str, str | None]  # each image's label file
ReadPairs = Callable[[dict[str, str]], Listing]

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

    @cache
    def folder_keys(folder: str) -> tuple[tuple[str, ...], str | None]:
        folders = place_of(f"{folder}/", tree)[:-1]
        return folders, split_role(split_of_folders(folders))

    def keys(path: str) -> tuple[tuple[str, ...], tuple[str | None, str]]:
        (folders, role), stem = folder_keys(folder_of(path)), stem_of(path)
        return (*folders, stem), (role, stem)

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


def place_of(path: str, tree: Tree) -> tuple[str, ...]:
    """What an image and its label file have in common: their folders but `images` and `labels`, and their stem."""
    return (*(folder for folder in tree.folders_of(path) if folder.lower() not in _ROLE_FOLDERS), stem_of(path))


def paired_readers(pairs: Pairs, tree: Tree, read: ReadPairs, groups: dict[str, list[str]] | None = None) -> Readers:
    """A reader for each group of images; by default the folders name them. A group with no label file is unlabelled."""

    def read_split(images: list[str], labels: bool) -> Listing:
        labelled = {image: file for image in images if (file := pairs[image]) is not None}
        if not labels or not labelled:
            return Listing(images)
        listing = read(labelled)
        own_files = [*listing.own_files, *filter(None, labelled.values())]
        return replace(listing, own_files=own_files, unmatched=[image for image in images if not pairs[image]])

    return {split: partial(read_split, images) for split, images in (groups or group_by_split(pairs, tree)).items()}

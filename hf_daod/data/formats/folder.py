"""Images and videos without labels: a folder, nested or not, or one file."""

from collections.abc import Iterable
from functools import partial

from hf_daod.core.grouping import grouped
from hf_daod.data.files.kinds import is_video_name
from hf_daod.data.files.tree import Tree, folder_of
from hf_daod.data.images.decoding import is_image_name
from hf_daod.data.listings.listing import NO_SPLIT, Listing, Readers
from hf_daod.data.options import DataOptions
from hf_daod.data.splits import split_of_folders

# Downloads that hold the same scenes again, or masks, each beside the folder of the images proper.
_BESIDE = {
    **dict.fromkeys(("10k", "seg", "labels", "drivable_maps", "videos"), "100k"),
    "leftImg8bit_foggyDBF": "leftImg8bit_foggy",
    "image_3": "image_2",
    "SegmentationClass": "JPEGImages",
    "SegmentationObject": "JPEGImages",
}


def find(tree: Tree, options: DataOptions) -> Readers:
    """Folders named like splits are splits."""
    videos = [] if options.frame_rate == 0 or tree.images_apart else list(filter(is_video_name, tree.files))
    if tree.is_file:
        groups = {NO_SPLIT: tree.files} if videos or is_image_name(tree.location.name) else {}
    else:
        groups = group_by_split(without_by_products([*tree.images, *videos], [], tree), tree)
    return {split: partial(_read, paths) for split, paths in groups.items()}


def _read(paths: list[str], labels: bool) -> Listing:
    return Listing(paths)


def main_images(tree: Tree) -> list[str]:
    """The tree's images without the by-products of well-known datasets."""
    return without_by_products(tree.images, [], tree)


def without_by_products(images: list[str], beside: list[str], tree: Tree) -> list[str]:
    """`beside` are more images of the tree, whose folders tell which dataset this is."""
    names = {folder: set(tree.folders_of(f"{folder}/")) for folder in set(map(folder_of, [*images, *beside]))}
    present = set().union(*names.values())
    unwanted = {extra for extra, main in _BESIDE.items() if main in present}
    return [path for path in images if not names[folder_of(path)] & unwanted]


def group_by_split(paths: Iterable[str], tree: Tree) -> dict[str, list[str]]:
    """Files by the split that their folders name. One such folder among others (`car`, `train`) makes no split."""
    paths = list(paths)
    split_of = {folder: split_of_folders(tree.folders_of(f"{folder}/")) for folder in set(map(folder_of, paths))}
    groups = grouped((split_of[folder_of(path)], path) for path in paths)
    if NO_SPLIT in groups and len(groups) <= 2:
        return {NO_SPLIT: paths}
    groups.pop(NO_SPLIT, None)
    return groups

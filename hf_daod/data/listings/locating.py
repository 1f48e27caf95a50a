"""Find the images that one label file names."""

import os
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from hf_daod.core.errors import UserError
from hf_daod.core.grouping import grouped
from hf_daod.data.files.tree import Tree
from hf_daod.data.formats.folder import main_images
from hf_daod.data.splits import split_of_folders, split_role

_IMAGE_FOLDERS = ("", "images", "JPEGImages", "images/100k", "100k", "leftImg8bit", "leftImg8bit_foggy", "data")
_SAMPLE = 16  # names tried in each likely folder


def locate_images(names: Sequence[str], label_file: str, split: str, tree: Tree) -> list[str]:
    """A path for each name. That of an image that is nowhere lies where the others are, or beside the label file."""
    if not names:
        return []
    names = [name.replace("\\", "/") for name in names]
    sample = names[:: max(1, len(names) // _SAMPLE)]
    hits = {
        folder: sum(os.path.isfile(os.path.join(folder, name)) for name in sample)
        for folder in _likely_folders(Path(label_file), split, tree)
    }
    folder = max(hits, key=hits.__getitem__)
    if not hits[folder]:
        folder = str(tree.images_apart.root) if tree.images_apart else os.path.dirname(label_file)
    paths = [os.path.normpath(f"{folder}/{name}" if name[:1] != "/" else name) for name in names]
    # A lone label file may lie anywhere, say in a home folder, and that isn't searched.
    lone = tree.is_file and tree.root == tree.location.parent and not tree.images_apart
    if lone or hits.get(folder) == len(sample):
        return paths
    images = [path for path in main_images(tree) if not hits.get(folder) or path.startswith(f"{folder}/")]
    return _search(paths, names, _of_split(images, split, tree), label_file)


def _likely_folders(label_file: Path, split: str, tree: Tree) -> list[str]:
    """The folders that exist among the usual ones. A split's own come first, since splits may reuse names."""
    above = [folder for folder in label_file.parents[:3] if folder.is_relative_to(tree.root)]
    bases = [tree.images_apart.root] if tree.images_apart else above
    own = [f"{images}/{split}" for images in _IMAGE_FOLDERS] + [f"{split}/images"] if split else []
    inner = list(product(bases, [*own, *_IMAGE_FOLDERS]))
    return [folder for base, name in inner if os.path.isdir(folder := os.path.normpath(f"{base}/{name}"))]


def _of_split(images: list[str], split: str, tree: Tree) -> list[str]:
    """The images in the split's folders, or else in no split's. Another split's may be others of the same names."""
    role = split_role(split)
    by_role = grouped((split_role(split_of_folders(tree.folders_of(path))), path) for path in images)
    return by_role.get(role) or by_role.get(None, []) if role else images


def _search(paths: list[str], names: list[str], images: list[str], label_file: str) -> list[str]:
    """Replace each path that doesn't exist by the image whose path ends most like the name."""
    depth = min(max(name.count("/") for name in names) + 1, 3)
    by_ending = grouped((ending, image) for image in images for ending in _endings(image, depth))

    def search(path: str, name: str) -> str:
        # If the folder that a name states exists, a namesake in another one is another image.
        if os.path.isfile(path) or ("/" in name and os.path.isdir(os.path.dirname(path))):
            return path
        found = next((by_ending[ending] for ending in _endings(name, depth) if ending in by_ending), [path])
        if len(found) > 1:
            raise UserError(
                f"{label_file} names the image {name}, which may be {found[0]} or {found[1]}. "
                "Name the images' folder with --images."
            )
        return found[0]

    located = list(map(search, paths, names))
    # Of two names that lead to one file, at most one is right.
    names_of = grouped(zip(located, paths, strict=True))
    return [found if len(set(names_of[found])) == 1 else path for found, path in zip(located, paths, strict=True)]


def _endings(path: str, depth: int) -> list[str]:
    """A path's last `depth` parts, then fewer."""
    parts = path.split("/")[-depth:]
    return ["/".join(parts[start:]) for start in range(len(parts))]

"""The files below a dataset's folder, listed once for all readers."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from hf_daod.core.errors import UserError
from hf_daod.core.grouping import grouped
from hf_daod.data.images.decoding import IMAGE_SUFFIXES, is_hidden

MAX_DEPTH = 32
MAX_FILES = 5_000_000
_LABEL_FOLDERS = ("annotations", "labels")


class Tree:
    """A folder or a single file that the user named. Paths are absolute strings, which cost less than `Path`s."""

    def __init__(self, location: str | Path, images: str | None = None) -> None:
        self.location = Path(os.path.abspath(os.path.expanduser(location)))
        self.as_given = str(location)
        self.is_file = self.location.is_file()
        self.root = _root_of_file(self.location) if self.is_file else self.location
        self.images_apart = Tree(images) if images else None
        if self.images_apart and not self.images_apart.location.is_dir():
            raise UserError(f"--images {images}: there is no such folder.")

    @cached_property
    def files(self) -> list[str]:
        """What the user named, in a fixed order."""
        return [str(self.location)] if self.is_file else self._below_root

    @cached_property
    def images(self) -> list[str]:
        """The images that label files may refer to."""
        if self.images_apart:
            return self.images_apart.images
        return [path for path in self._below_root if path.lower().endswith(IMAGE_SUFFIXES)]

    def ending(self, *suffixes: str) -> list[str]:
        """The files whose name ends so, in any letter case. The suffixes are in lower case."""
        return [path for path in self.files if path.lower().endswith(suffixes)]

    def by_folder(self, suffix: str) -> dict[str, list[str]]:
        """The files with this suffix in each folder that has any."""
        return grouped((folder_of(path), path) for path in self.ending(suffix))

    def folders_of(self, path: str) -> list[str]:
        """The names of the folders between the root and a file."""
        for tree in (self.images_apart, self):
            if tree and path.startswith(prefix := f"{tree.root}/"):
                return path[len(prefix) :].split("/")[:-1]
        return []

    def name_of(self, path: str) -> str:
        """A file's path from the root, or its last parts if it lies elsewhere."""
        return path.removeprefix(f"{self.root}/") if self.holds(path) else "/".join(path.split("/")[-3:])

    def holds(self, path: str) -> bool:
        """Whether a file or folder is the root or lies below it."""
        return f"{path}/".startswith(f"{self.root}/")

    @cached_property
    def _below_root(self) -> list[str]:
        files: list[str] = []
        for found in files_by_folder(str(self.root), ()):
            files += found
            if len(files) > MAX_FILES:
                raise UserError(f"{self.root} is past the limit of {MAX_FILES:,} files. Give a folder inside it.")
        return files


def stem_of(path: str) -> str:
    """A file's name without folder and suffix."""
    return path.rpartition("/")[2].rpartition(".")[0]


def folder_of(path: str) -> str:
    """As `os.path.dirname` for a file below the file system's root, in a third of the time."""
    return path.rpartition("/")[0]


def _root_of_file(file: Path) -> Path:
    """The dataset's folder, for `coco/annotations/a.json` and `bdd100k/labels/det_20/a.json` too."""
    return next((folder.parent for folder in file.parents[:2] if folder.name.lower() in _LABEL_FOLDERS), file.parent)


def files_by_folder(folder: str, ancestors: tuple[tuple[int, int], ...]) -> Iterator[list[str]]:
    """The files of each folder. Links are followed, except back to a folder that the walk is in."""
    if len(ancestors) > MAX_DEPTH:
        raise UserError(f"{folder} is past the limit of {MAX_DEPTH} nested folders. Give a folder nearer the images.")
    files, folders = [], []
    try:
        status = os.stat(folder)
        identity = (status.st_dev, status.st_ino)
        if identity in ancestors:
            return
        with os.scandir(folder) as entries:
            for entry in entries:
                if is_hidden(entry.name) or entry.name == "lost+found":
                    continue
                if entry.is_dir():
                    folders.append(entry.path)
                elif entry.is_file() or entry.is_symlink():  # a broken link is reported as a missing file
                    files.append(entry.path)
    except OSError as error:
        raise UserError(f"Can't list {folder}: {error.strerror}. Make it readable or move it away.") from error
    yield sorted(files)
    for inner in sorted(folders):
        yield from files_by_folder(inner, (*ancestors, identity))

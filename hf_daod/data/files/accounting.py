"""Account for a dataset's files: whatever the readers didn't take, and no other split does, is unused."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from itertools import chain

from hf_daod.core.errors import UserError
from hf_daod.data.files.kinds import (
    OTHER_FILES,
    UNLISTED,
    UNUSED_LABELS,
    looks_like_labels,
    other_files,
    suffix_of,
    unread_media,
)
from hf_daod.data.files.tree import Tree, files_by_folder, folder_of, stem_of
from hf_daod.data.formats.folder import without_by_products
from hf_daod.data.images.decoding import IMAGE_SUFFIXES
from hf_daod.data.listings.fog import without_other_fog
from hf_daod.data.listings.listing import Listing, Readers
from hf_daod.data.listings.pairing import place_of
from hf_daod.data.splits import split_of_folders, split_of_stem, split_role

_LEAST_IN_A_FOLDER = 3  # images without labels; fewer may be previews


class Account:
    """`listings` are the chosen splits before any filter, and `others` read the rest. `labels` says if those count."""

    def __init__(
        self, tree: Tree, listings: Mapping[str, Listing], others: Readers, labels: bool, is_bare: bool
    ) -> None:
        self._tree, self._listings, self._others = tree, listings, others
        self._images = [path for listing in listings.values() for path in listing.paths]
        self._own_files = [file for listing in listings.values() for file in listing.own_files]
        label_files = {listing.label_file for listing in listings.values()} - {""}
        # The images of a split without labels found none.
        self._unmatched = [
            image
            for listing in listings.values()
            for image in (listing.unmatched if listing.objects or listing.label_file else listing.paths)
        ]

        used = {*self._images, *self._own_files, *label_files}
        rest = self._of_these_splits([file for file in self._files() if file not in used])
        images = [file for file in rest if file.lower().endswith(IMAGE_SUFFIXES)]
        images = without_other_fog(without_by_products(images, self._images, tree), self._images) if images else []
        if tree.images_apart:
            images = list(filter(tree.images_apart.holds, images))
        # Whoever names one label file has chosen among those beside it.
        unused_labels = list(filter(looks_like_labels, rest)) if labels and not (tree.is_file and label_files) else []
        if images or (unused_labels and self._own_files):
            theirs = self._images_of_others()
            images, unused_labels = [path for path in images if path not in theirs], self._apart(unused_labels, theirs)
        found = {UNLISTED: images, UNUSED_LABELS: unused_labels, **unread_media(rest)}
        unread = [] if tree.is_file else other_files(rest, may_be_labels=not is_bare)
        found[OTHER_FILES] = sorted(set(unread).difference(unused_labels))
        self.unused = {problem: files for problem, files in found.items() if files}

    def lost_labels(self) -> str | None:
        """What to tell if most images found no label, in all or in one folder, while label files lie unused."""
        if not self._unmatched or UNUSED_LABELS not in self.unused:
            return None
        suffixes = set(map(suffix_of, self._own_files))
        strays = [file for file in self.unused[UNUSED_LABELS] if not suffixes or suffix_of(file) in suffixes]
        strays = self._apart(strays, set(self.unused.get(UNLISTED, ())) - set(self._unmatched))
        everything = {*self._images, *self._unmatched}
        totals = Counter(map(folder_of, everything))
        # One stray file doesn't explain a folder of empty scenes, or a test split.
        suspect = {
            folder
            for folder, count in Counter(map(folder_of, self._unmatched)).items()
            if 2 * count > totals[folder] and _LEAST_IN_A_FOLDER <= count <= 2 * len(strays)
        }
        lost = self._unmatched
        if 2 * len(lost) <= len(everything) or len({not each.objects for each in self._listings.values()}) > 1:
            lost = [image for image in lost if folder_of(image) in suspect]
        if not strays or not lost:
            return None
        rule = (each.looked_for for each in self._listings.values() if each.looked_for and each.unmatched[0] == lost[0])
        sought = "".join(f" (looked for {self._tree.name_of(file)})" for file in list(rule)[:1])
        return (
            f"{len(lost):,} of {len(everything):,} images found no label, such as {self._tree.name_of(lost[0])}"
            f"{sought}, while {len(strays):,} label files lie unused, "
            f"such as {', '.join(map(self._tree.name_of, strays[:3]))}"
        )

    def _files(self) -> Iterable[str]:
        """Those in the given folders, and in any others that the readers took files from."""
        tree = self._tree
        given = [place for place in (tree, tree.images_apart) if place and not place.is_file]
        if tree.is_file and str(tree.location) in self._images:
            return []

        def elsewhere(folders: Iterable[str]) -> list[str]:
            outside = (each for each in set(folders) if not any(place.holds(each) for place in given))
            return sorted(filter(os.path.isdir, outside))

        given += map(Tree, elsewhere(folder for listing in self._listings.values() for folder in listing.searched))
        beside = elsewhere(map(folder_of, chain(self._images, self._own_files)))
        lists = [*(place.files for place in given), *(next(files_by_folder(folder, ())) for folder in beside)]
        return lists[0] if len(lists) == 1 else dict.fromkeys(chain(*lists))

    def _of_these_splits(self, files: list[str]) -> list[str]:
        """Without those whose folder or name is another split's, which spares reading that split."""
        if not self._others:
            return files
        roles = {None, *map(split_role, self._listings)}
        role_of = cache(lambda folder: split_role(split_of_folders(self._tree.folders_of(f"{folder}/"))))

        def is_named_for_another(file: str) -> bool:
            stem = stem_of(file)
            return stem in self._others or split_role(split_of_stem(stem)) not in roles

        return [
            file
            for file in files
            if role_of(folder_of(file)) in roles
            and not (file.endswith((".json", ".xml")) and is_named_for_another(file))
        ]

    def _images_of_others(self) -> set[str]:
        images: set[str] = set()
        for read in self._others.values():
            with suppress(UserError):  # a fault in a split is told to whoever opens that one
                images.update(read(False).paths)
        return images

    def _apart(self, label_files: list[str], images: set[str]) -> list[str]:
        """The label files that belong to none of these images."""
        if not label_files:
            return []
        places = {place_of(image, self._tree) for image in images}
        stems = set(map(stem_of, images)) - set(map(stem_of, self._unmatched))
        return [file for file in label_files if stem_of(file) not in stems and place_of(file, self._tree) not in places]

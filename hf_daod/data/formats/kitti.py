"""KITTI's object labels: a text file for each image, with 15 values for each object."""

import re

from hf_daod.core.errors import UserError
from hf_daod.data.files.label_files import parse_numbers, read_head, read_lines
from hf_daod.data.files.tree import Tree
from hf_daod.data.formats.folder import main_images
from hf_daod.data.listings.listing import Listing, ObjectCollector, Readers
from hf_daod.data.listings.pairing import pair_files, paired_readers
from hf_daod.data.options import DataOptions

DONT_CARE = "DontCare"
_ROW = re.compile(rb"[^\s\d#][^\r\n]{0,200}?([ \t]+[-+.\deE]+){14,15}\s*([\r\n]|$)")
_NUMBER = re.compile(r"[-+.\d]+([eE][-+]?\d+)?")
_VALUES = (15, 16)  # the sixteenth is a score
_SNIFFED_FILES = 32


def find(tree: Tree, options: DataOptions) -> Readers:
    """Labels lie in `label_2`, or in `labels` where their rows are KITTI's."""
    texts = [] if tree.is_file else tree.ending(".txt")
    label_files = [file for file in texts if "label_2" in tree.folders_of(file)]
    if not label_files:
        label_files = [file for file in texts if "labels" in tree.folders_of(file)]
        if not has_kitti_rows(label_files):
            return {}
    return paired_readers(pair_files(main_images(tree), label_files, tree), tree, _read)


def has_kitti_rows(files: list[str]) -> bool:
    """Whether some of these text files start with a row in KITTI's form."""
    return any(_ROW.match(read_head(file)) for file in files[:_SNIFFED_FILES])


def _name_and_values(words: list[str]) -> tuple[str, list[str]]:
    """A name may have spaces, and may end in a number, as `limit 30` does."""
    start = next((place for place in range(1, len(words)) if _NUMBER.fullmatch(words[place])), 1)
    # The values start with a decimal and a whole number, so a whole number before those is the name's and no score.
    if len(words) - start == 15 and ["." in word for word in words[start : start + 3]] == [False, True, False]:
        start += 1
    return " ".join(words[:start]), words[start:]


def _read(pairs: dict[str, str]) -> Listing:
    collector = ObjectCollector()
    for image, file in enumerate(pairs.values()):
        for number, line in read_lines(file):
            name, values = _name_and_values(line.split())
            where = f"{file}, line {number}"
            if len(values) + 1 not in _VALUES:
                raise UserError(f"{where}: found {len(values) + 1} values, and a KITTI row has 15. Correct the row.")
            ignored = name.lower() == DONT_CARE.lower()
            collector.add(image, None if ignored else name, parse_numbers(values, where)[3:7], crowd=ignored)
    return Listing(list(pairs), collector.finish())

"""`hf-daod convert`."""

import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from hf_daod.commands.flags import call_with_flags
from hf_daod.core.errors import UserError
from hf_daod.core.files import atomic
from hf_daod.data.classes import distinct_names
from hf_daod.data.files.label_files import read_json
from hf_daod.data.formats.coco_schema import Category


class _Categories(msgspec.Struct):
    categories: list[Category]


def _names_by_id(coco: Path, count: int) -> list[str]:
    categories = read_json(coco, _Categories, "COCO's format").categories
    categories.sort(key=lambda category: (len(str(category.id)), str(category.id)))  # by number, also if it is text
    ids = [category.id for category in categories]
    if list(map(str, ids)) != list(map(str, range(1, count + 1))):
        raise UserError(
            f"--coco {coco} has the category ids {ids}, and the checkpoint has classes for 1 to {count}. "
            "Give the file that it was trained on, or name those classes in order with --classes."
        )
    return [str(category.name) for category in categories]


def convert(
    checkpoint: str | os.PathLike,
    output: str | os.PathLike,
    coco: str | os.PathLike | None = None,
    classes: list[str] | None = None,
) -> Path:
    """Turn a checkpoint of MRT's or DRU's released code into a stock transformers folder.

    Args:
        checkpoint: The .pth file.
        output: The folder to write. It must be new or empty.
        coco: The COCO file that the checkpoint was trained on, for the names of its classes.
        classes: In place of that file, the names of category ids 1, 2 and so on, as in "[car, person]".
    """
    if (coco is None) == (classes is None):
        raise UserError("A checkpoint doesn't name its classes. Give either --coco or --classes.")
    path, folder = Path(checkpoint).expanduser(), Path(output).expanduser().resolve()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"--output {output} exists. Give a new or empty folder.")

    # torch takes seconds to import, and the help or a mistake above doesn't need it.
    from hf_daod.models.conversion import released
    from hf_daod.models.preprocessing import Preprocessing
    from hf_daod.models.storage import save_model

    weights = released.read_checkpoint(path)
    count = released.class_count(weights)
    names = list(classes or ()) if coco is None else _names_by_id(Path(coco).expanduser(), count)
    if len(names) != count or len(distinct_names(filter(str.strip, names))) != count:
        raise UserError(
            f"{path} has {count} classes besides its unused slot 0, and {'--coco' if coco else '--classes'} gives "
            f"{names}. Give {count} different names in --classes, in the order of their category ids."
        )
    stock = released.stock_model(weights, names, path)
    with atomic(folder) as draft:
        save_model(stock, Preprocessing(), draft)
    return folder


def main(argv: Sequence[str]) -> None:
    print(f"Model: {call_with_flags(convert, argv, positional=['checkpoint'])[0]}")

"""`hf-daod inspect`."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import get_console

from hf_daod.commands.flags import call_with_flags, data_options
from hf_daod.data import inspection


def inspect(
    data: str | os.PathLike,
    sheet: str | os.PathLike | None = None,
    class_map: dict[str, str | None] | None = None,
    **options: Any,
) -> inspection.Inspection:
    """Show a dataset's format, splits, classes, sizes and problems.

    Args:
        data: A file, a folder, a video or hf://datasets/ORG/NAME, and in Python also a `datasets` object. All its
            splits are taken, unless --split names some.
        sheet: An image file in which to draw some of the images with their boxes.
        class_map: Renames, merges or drops (null) the data's classes, as training would.
    """
    return inspection.inspect(data, data_options(options), None if sheet is None else Path(sheet), class_map or {})


def main(argv: Sequence[str]) -> None:
    found, wants_json = call_with_flags(inspect, argv, positional=["data"], json=True)
    if wants_json:
        print(json.dumps(found.as_json()))
    else:
        found.show(get_console())

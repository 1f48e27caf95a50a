"""`hf-daod inspect`."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import get_console

from hf_daod.commands.flags import call_with_flags, data_options
from hf_daod.data import inspection


def inspect(data: str | os.PathLike, sheet: str | os.PathLike | None = None, **options: Any) -> inspection.Inspection:
    """Show a dataset's format, splits, classes, sizes and problems.

    Args:
        data: A file, a folder or hf://datasets/ORG/NAME. All its splits are taken, unless --split names some.
        sheet: An image file in which to draw some of the images with their boxes.
    """
    return inspection.inspect(os.fspath(data), data_options(options), None if sheet is None else Path(sheet))


def main(argv: Sequence[str]) -> None:
    found, wants_json = call_with_flags(inspect, argv, positional=["data"], json=True)
    if wants_json:
        print(json.dumps(found.as_json()))
    else:
        found.show(get_console())

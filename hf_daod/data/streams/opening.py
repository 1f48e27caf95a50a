"""Recognise and open the data that is streamed: Hub datasets, parquet, archives and FiftyOne's layout."""

import os
from pathlib import Path
from typing import Literal

from hf_daod.data.options import DataOptions
from hf_daod.data.records import Dataset

CONTAINERS = (".parquet", ".tar", ".zip")


def handles(location: str | Path) -> bool:
    """Whether `open_stream` is the reader of this file, folder or Hub address."""
    if str(location).startswith("hf:/"):
        return True
    path = Path(location)
    if not path.is_dir():
        return path.is_file() and path.suffix.lower() in CONTAINERS
    if (path / "samples.json").is_file() and (path / "data").is_dir():
        return True
    suffixes = {Path(name).suffix.lower() for _, _, names in os.walk(path) for name in names}
    return bool(suffixes & set(CONTAINERS)) and not suffixes & {".jpg", ".jpeg", ".png", ".webp"}


def open_stream(
    location: str | Path, options: DataOptions, *, purpose: Literal["train", "val"], labels: bool
) -> Dataset:
    """Open one split without downloading it."""
    raise NotImplementedError

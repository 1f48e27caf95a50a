"""The entries of COCO's JSON, and how their ids and boxes are read. Fields that aren't named here are skipped."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from hf_daod.core.errors import UserError


class Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None


class Category(msgspec.Struct):
    id: int | str
    name: str | int
    supercategory: Any = None


class Box(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, float, float, float]  # left, top, width, height, in pixels


class Annotation(Box):
    area: float | None = None
    iscrowd: bool | float | None = None


class Result(Box):
    score: float


def rows_by_id(ids: Sequence[int | str], section: str, file: str) -> dict[str, int]:
    """Keyed by text, since converters write 7 in one section and "7" in another."""
    rows: dict[str, int] = {}
    for row, id_ in enumerate(ids):
        if rows.setdefault(str(id_), row) != row:
            raise UserError(f"{file}: two {section} have the id {id_}. Give each its own.")
    return rows


def look_up(ids: Sequence[int | str], rows: dict[str, int], field: str, file: str) -> np.ndarray:
    found = np.array([rows.get(str(id_), -1) for id_ in ids], np.int64)
    if (found < 0).any():
        first = int(found.argmin())
        raise UserError(
            f"{file}: annotations[{first}] has the {field} {ids[first]}, which the file doesn't define. "
            "Add it, or remove the annotation."
        )
    return found


def pixel_corners(bboxes: Sequence[Sequence[float]], file: str) -> np.ndarray:
    """(n, 4) corners of all of a file's `bbox` values."""
    boxes = np.array(bboxes, np.float64).reshape(-1, 4)
    if 0 < boxes.max(initial=0) < 2:  # a fraction passes 1 where its box passes the edge
        raise UserError(
            f"{file}: no bbox has a number of 2 or more, so they seem to be fractions of the image. "
            "Write them in pixels: left, top, width, height."
        )
    boxes[:, 2:] += boxes[:, :2]
    return boxes

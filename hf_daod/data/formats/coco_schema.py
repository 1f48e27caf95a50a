"""The entries of COCO's JSON, and how their ids and boxes are read. Fields that aren't named here are skipped."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from hf_daod.core.errors import UserError
from hf_daod.data.formats.shapes import Corners, around_points, around_turned

_OVERHANG = 0.05  # of the image's side: how far a sound box may pass the edge
_ALL_BUT_FLAWS = 0.97  # a share of the boxes
_MANY = 1 / 3  # of boxes spread evenly, three in four pass the edge when their corners are taken for sizes


class Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None


class Category(msgspec.Struct):
    id: int | str
    name: str | int
    supercategory: Any = None


class _Turn(msgspec.Struct, gc=False):
    rotation: Any = 0  # CVAT's, in degrees about the box's centre


class Box(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, ...] | None = None  # left, top, width, height, in pixels
    segmentation: msgspec.Raw = msgspec.Raw(b"null")  # parsed only where there is no bbox
    attributes: _Turn | list[Any] | str | float | None = None


class Annotation(Box):
    area: float | None = None
    iscrowd: bool | float | None = None


class Result(Box, kw_only=True):
    score: float
    file_name: str | None = None  # these two are written by `predict`, and go before the ids
    category_name: str | None = None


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


def pixel_corners(entries: Sequence[Box], file: str, are_corners: bool = False) -> np.ndarray:
    """(n, 4) corners of all of a file's objects. `are_corners` says that its `bbox` values are corners already."""
    boxes = np.array([each.bbox if each.bbox and len(each.bbox) == 4 else (0,) * 4 for each in entries], np.float64)
    boxes = boxes.reshape(-1, 4)
    if not are_corners:
        boxes[:, 2:] += boxes[:, :2]
    for row, entry in enumerate(entries):
        if isinstance(entry.attributes, _Turn) and entry.attributes.rotation:
            with suppress(ValueError, TypeError):  # an attribute of that name may be the user's own, such as "left"
                boxes[row] = around_turned(boxes[row].tolist(), float(entry.attributes.rotation))
    for row in np.flatnonzero(~boxes.any(1)).tolist():
        boxes[row] = _around_polygons(entries[row], f"{file}: annotations[{row}].bbox")
    if 0 < np.maximum(boxes[:, :2], boxes[:, 2:] - boxes[:, :2]).max(initial=0) < 2:  # 1 is passed past the edge
        raise UserError(
            f"{file}: no bbox has a number of 2 or more, so they seem to be fractions of the image. "
            "Write them in pixels: left, top, width, height."
        )
    return boxes


def _around_polygons(entry: Box, where: str) -> Corners:
    with suppress(msgspec.DecodeError):
        parts = msgspec.json.decode(entry.segmentation, type=list[list[float] | float], strict=False)
        numbers = [number for part in parts for number in (part if isinstance(part, list) else [part])]
        if numbers and len(numbers) % 2 == 0 and all(map(math.isfinite, numbers)) and not any(entry.bbox or ()):
            return around_points(numbers)
    if len(entry.bbox or ()) == 4:
        return 0, 0, 0, 0
    raise UserError(f"{where} should be left, top, width and height, or empty beside a polygon. Fill it in.")


def refuse_corners(boxes: np.ndarray, sizes: np.ndarray, file: str, remedy: str = "") -> None:
    """Raise if what `pixel_corners` took for widths and heights are right and bottom edges.

    `sizes` (n, 2) are the width and height of each box's image, or 0 where unknown.
    """
    known = sizes.min(1) > 0
    starts, ends, limits = boxes[known, :2], boxes[known, 2:], sizes[known] * (1 + _OVERHANG)
    fit_as_corners = ((ends - starts > starts) & (ends - starts <= limits)).all(1)
    past_edge = int((ends > limits).any(1).sum())
    if past_edge >= max(2, _MANY * len(ends)) and fit_as_corners.mean() >= _ALL_BUT_FLAWS:
        raise UserError(
            f"{file}: {past_edge:,} of {len(ends):,} boxes pass the image's edge, and they fit if a bbox holds corners "
            f"(x1, y1, x2, y2). Write each as left, top, width, height{remedy}."
        )

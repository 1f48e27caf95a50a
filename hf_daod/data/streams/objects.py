"""Read a row's `objects`, and turn their boxes into corners in pixels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_daod.core.errors import UserError
from hf_daod.data.options import DataOptions

CROWD, AREA = "iscrowd", "area"

IMAGES_JUDGED = 64  # the first with boxes, by which their convention is told

_ABSOLUTE = ("xywh", "xyxy")
_RELATIVE = ("relative_xywh", "relative_xyxy", "relative_cxcywh")
_LARGEST_FRACTION = 1.5  # no box in pixels has all four numbers below it
_MARGIN = 0.01  # of the image's side: how far a box may overhang and still fit
_FEW_MISFITS, _MANY_MISFITS = 0.03, 0.10  # shares of the boxes
_LEAST_MISFITS = 3  # fewer may be flaws of the labels


@dataclass(frozen=True, slots=True)
class Objects:
    """One image's objects, with boxes in the file's own convention."""

    boxes: np.ndarray  # (n, 4) float64
    classes: list[str]
    crowd: np.ndarray  # (n,) bool
    areas: np.ndarray  # (n,) float64, NaN where the file states none


def read_objects(value: Any, options: DataOptions, names: Sequence[str] | None, where: str) -> Objects:
    """From a dict of lists or a list of dicts. `names` gives the class of each number, unless the options do."""
    box, category = options.box_column, options.category_column
    try:
        fields = _as_fields(value)
        if fields and not {box, category} <= fields.keys():
            raise UserError(
                f"The objects of {where} have {', '.join(fields)}, not {box} and {category}. "
                "Set `box_column` and `category_column`."
            )
        classes = [class_name(label, options.class_names or names, where) for label in fields.get(category) or ()]
        count = len(classes)
        return Objects(
            boxes=np.array([(a, b, c, d) for a, b, c, d in fields.get(box) or ()], np.float64).reshape(count, 4),
            classes=classes,
            crowd=np.array([bool(flag) for flag in fields.get(CROWD) or [False] * count], bool).reshape(count),
            areas=np.array(fields.get(AREA) or [np.nan] * count, np.float64).reshape(count),
        )
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(
            f"The objects of {where} are malformed: each needs four numbers in '{box}' and one '{category}'. "
            "Mend them, or set `objects_column`, `box_column` and `category_column`."
        ) from error


def _as_fields(value: Any) -> Mapping[str, Any]:
    if isinstance(value, Mapping):
        return value
    names = dict.fromkeys(name for item in value or () for name in item)
    return {name: [item.get(name) for item in value] for name in names}


def class_name(label: Any, names: Sequence[str] | None, where: str) -> str:
    if isinstance(label, str):
        return label
    if not isinstance(label, int | float) or label not in range(len(names or ())) or not names:
        raise UserError(
            f"The class {label} of {where} has no name. "
            "Set `class_names` to all names, in the order of their numbers from 0."
        )
    return names[int(label)]


def to_corners(boxes: np.ndarray, box_format: str, size: tuple[int, int]) -> np.ndarray:
    """(n, 4) x1, y1, x2, y2 in pixels. Only the relative formats use `size`, the image's width and height."""
    first, second = boxes[:, :2], boxes[:, 2:]
    if box_format.endswith("cxcywh"):
        boxes = np.hstack([first - second / 2, first + second / 2])
    elif box_format.endswith("xywh"):
        boxes = np.hstack([first, first + second])
    return boxes * [*size, *size] if box_format in _RELATIVE else boxes


def infer_box_format(samples: Iterable[tuple[np.ndarray, tuple[int, int]]], location: str) -> str:
    """The one convention that puts these images' boxes inside them while each other one clearly doesn't."""
    samples = list(samples)
    numbers = np.concatenate([np.empty((0, 4)), *(boxes for boxes, _ in samples)])
    formats = _RELATIVE if (numbers < _LARGEST_FRACTION).all() else _ABSOLUTE
    misfits = {name: sum(_misfits(boxes, name, size) for boxes, size in samples) for name in formats}
    possible = [name for name in formats if misfits[name] < max(_LEAST_MISFITS, _MANY_MISFITS * len(numbers))]
    if len(possible) == 1 and misfits[possible[0]] <= _FEW_MISFITS * len(numbers):
        return possible[0]
    example = f", such as {numbers[0].round(3).tolist()}," if len(numbers) else ""
    raise UserError(
        f"The first boxes of {location}{example} don't tell their convention. "
        f"Set --box_format (in a recipe, --source_options.box_format or --val_options.box_format) "
        f"to one of: {', '.join(possible if len(possible) > 1 and len(numbers) else _ABSOLUTE + _RELATIVE)}."
    )


def _misfits(boxes: np.ndarray, box_format: str, size: tuple[int, int]) -> int:
    corners = to_corners(boxes, box_format, size) / np.tile(size, 2)
    inside = ((corners >= -_MARGIN) & (corners <= 1 + _MARGIN)).all(1)
    return int((~inside | (corners[:, 2:] < corners[:, :2]).any(1)).sum())

"""The upright box around a shape, as corners."""

import math
from collections.abc import Sequence

Corners = tuple[float, float, float, float]
NOT_BOXES = "points, lines and other shapes without an area, left out"


def around_points(numbers: Sequence[float]) -> Corners:
    """Of x1, y1, x2, y2 and so on."""
    xs, ys = numbers[0::2], numbers[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def around_turned(box: Sequence[float], degrees: float, ellipse: bool = False) -> Corners:
    """Of a box, or the ellipse in it, that is turned about its centre."""
    left, top, right, bottom = box
    if not degrees:
        return left, top, right, bottom
    x, y, half_width, half_height = (left + right) / 2, (top + bottom) / 2, (right - left) / 2, (bottom - top) / 2
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    across, down = (
        math.hypot(*reach) if ellipse else sum(reach)
        for reach in ((half_width * cos, half_height * sin), (half_width * sin, half_height * cos))
    )
    return x - across, y - down, x + across, y + down

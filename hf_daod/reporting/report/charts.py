"""Charts as numbers that the template turns into SVG. Positions are fractions of the plot, from its lower left."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hf_daod.core.drawing import class_colour
from hf_daod.reporting.report.curves import Curve

_COLOURS = (  # of lines that are no classes
    *("#2f6fd0", "#e8833a", "#2c9c5b", "#cf3f4f", "#8a5cc9", "#8c6239"),
    *("#e070b8", "#6c7686", "#a9a818", "#1fb0c4", "#14306b", "#8fc0f0"),
)
_MOST_LINES = len(_COLOURS)
_SHADE = 0.78  # the boxes' colours are light, and a thin line on white needs a darker one

Tick = tuple[float, str]  # position and label


@dataclass(frozen=True)
class Line:
    name: str
    colour: str
    points: list[list[float]]  # x and y


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    lines: list[Line]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    marks: list[Tick]  # steps that get a labelled upright line


def colour(label: int) -> str:
    """The hue that a class's boxes have."""
    return "#" + "".join(f"{round(channel * _SHADE):02x}" for channel in class_colour(label))


def _round_step(span: float) -> float:
    """1, 2 or 5 times a power of ten, so that `span` holds at most five of it."""
    power = 10.0 ** math.floor(math.log10(span / 5))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / 5)


def _ticks(low: float, high: float, step: float) -> list[Tick]:
    multiples = range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
    return [((count * step - low) / (high - low), f"{count * step:,.8g}") for count in multiples]


def line_chart(
    title: str,
    note: str,
    curves: Mapping[str, Curve],
    classes: Sequence[str] = (),
    marks: Mapping[str, int] | None = None,
    from_zero: bool = True,
) -> Chart:
    """Curves named after `classes` take their colours. Of too many curves, the highest are drawn."""
    if len(curves) > _MOST_LINES:
        note += f" The {_MOST_LINES} highest of {len(curves)} are drawn."
        highest = sorted(curves, key=lambda name: curves[name].values.mean())[-_MOST_LINES:]
        curves = {name: curve for name, curve in curves.items() if name in highest}
    marks = marks or {}
    steps = np.concatenate([*(curve.steps for curve in curves.values()), list(marks.values())])
    values = np.concatenate([*(curve.values for curve in curves.values()), [0] * from_zero])
    first, last = (steps.min(), steps.max()) if np.ptp(steps) else (0, max(1, steps.max()))
    x_step, margin = max(1, _round_step(last - first)), (last - first) / 50
    first, last = first - margin, last + margin  # takes in the round numbers that averaging stops short of
    y_step = _round_step(np.ptp(values) or 1)
    low = math.floor(values.min() / y_step) * y_step
    high = max(math.ceil(values.max() / y_step) * y_step, low + y_step)
    lines = [
        Line(
            name,
            colour(classes.index(name)) if name in classes else _COLOURS[place],
            np.stack([(curve.steps - first) / (last - first), (curve.values - low) / (high - low)], 1).tolist(),
        )
        for place, (name, curve) in enumerate(curves.items())
    ]
    placed = [((step - first) / (last - first), label) for label, step in marks.items()]
    return Chart(title, note, lines, _ticks(first, last, x_step), _ticks(low, high, y_step), placed)

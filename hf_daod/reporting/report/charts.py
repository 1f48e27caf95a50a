"""Charts, drawn by matplotlib. It is given no names: they stay text in the page, in any script and with any sign."""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from hf_daod.core.drawing import class_colour
from hf_daod.reporting.report.curves import Curve

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLOURS = (  # of what is no class
    *("#2f6fd0", "#e8833a", "#2c9c5b", "#cf3f4f", "#8a5cc9", "#8c6239"),
    *("#e070b8", "#6c7686", "#a9a818", "#1fb0c4", "#14306b", "#8fc0f0"),
)
_MARK_COLOUR = "#1c2330"
_SHADE = 0.78  # the boxes' colours are light, and a thin line on white needs a darker one
_MOST_DOTTED_POINTS = 20
_STYLE = {
    "svg.fonttype": "none",  # numbers as text, not as outlines
    "svg.hashsalt": "hf_daod",  # the same chart gives the same bytes
    "axes.edgecolor": "#b4bbc7",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
}


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    keys: list[tuple[str, str]]  # the legend's names and colours
    svg: bytes


def colour(label: int) -> str:
    """The hue that a class's boxes have."""
    return "#" + "".join(f"{round(channel * _SHADE):02x}" for channel in class_colour(label))


def _svg(plot: "Callable[[Axes], None]") -> bytes:
    # matplotlib is slow to import, and only a run's end needs it.
    from matplotlib import style
    from matplotlib.figure import Figure

    content = io.BytesIO()
    with style.context(["default", _STYLE]):  # a user's own settings neither apply nor change
        figure = Figure(figsize=(6, 2.9))
        plot(figure.add_axes((0.11, 0.16, 0.86, 0.77)))  # fitting the margins would draw it twice
        figure.savefig(content, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return content.getvalue()


def line_chart(
    title: str,
    note: str,
    curves: Mapping[str, Curve],
    classes: Sequence[str] = (),
    marks: Mapping[str, int] | None = None,
    from_zero: bool = True,
) -> Chart:
    """Curves named after `classes` take their colours. Of too many, the highest are drawn. `marks` are steps."""
    curves = {name: curve.averaged() for name, curve in curves.items()}
    if len(curves) > len(COLOURS):
        note += f" The {len(COLOURS)} highest of {len(curves)} are drawn."
        highest = sorted(curves, key=lambda name: curves[name].values.mean())[-len(COLOURS) :]
        curves = {name: curve for name, curve in curves.items() if name in highest}
    colours = {name: colour(classes.index(name)) if name in classes else COLOURS[i] for i, name in enumerate(curves)}
    marked = (marks or {}).items()

    def plot(axes: "Axes") -> None:
        for name, curve in curves.items():
            line = ".-" if len(curve.steps) <= _MOST_DOTTED_POINTS else "-"
            axes.plot(curve.steps, curve.values, line, color=colours[name])
        for _, step in marked:
            axes.axvline(step, color=_MARK_COLOUR, linestyle="--", linewidth=1)
        if from_zero:
            axes.update_datalim([(0, 0)], updatex=False)
        axes.locator_params("x", nbins=5, integer=True, min_n_ticks=1)
        axes.locator_params("y", nbins=5)
        axes.grid(axis="y", color="#e1e4ea")
        axes.set_xlabel("step")

    keys = [*colours.items(), *((f"{name}, step {step:,}", _MARK_COLOUR) for name, step in marked)]
    return Chart(title, note, keys, _svg(plot))


def scatter_chart(title: str, places: np.ndarray, names: Sequence[str], colours: Mapping[str, str]) -> Chart:
    """A dot at each of the (n, 2) places, in the colour of its name."""

    def plot(axes: "Axes") -> None:
        axes.scatter(places[:, 0], places[:, 1], color=[colours[name] for name in names], alpha=0.75, linewidths=0)
        axes.set_position((0, 0, 1, 1))
        axes.set_axis_off()

    return Chart(title, "", [key for key in colours.items() if key[0] in names], _svg(plot))

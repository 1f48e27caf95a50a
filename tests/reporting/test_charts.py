import re
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest

from hf_daod.reporting.report.charts import colour, line_chart, scatter_chart
from hf_daod.reporting.report.curves import Curve

NAMES = ("$\\frac$", "<b>", "_hidden", "自行车", "سيارة")


def curve(*values):
    return Curve(np.arange(len(values)) * 40.0 + 10, np.array(values, float))


def ticks(chart, axis):
    groups = (each for each in ElementTree.fromstring(chart.svg).iter() if each.get("id", "").startswith(f"{axis}tick"))
    return [float("".join(group.itertext()).strip().replace("\N{MINUS SIGN}", "-")) for group in groups]


@pytest.mark.filterwarnings("error")
def test_names_go_to_the_legend_as_they_are_and_never_into_the_drawing():
    lines = line_chart(NAMES[0], "", dict.fromkeys(NAMES, curve(1, 2)), NAMES)
    assert lines.keys == [(name, colour(label)) for label, name in enumerate(NAMES)]
    plain = list("abcde")
    assert lines.svg == line_chart("", "", dict.fromkeys(plain, curve(1, 2)), plain).svg
    dots = scatter_chart("", np.eye(2), NAMES[:2], dict(lines.keys))
    assert dots.keys == lines.keys[:2]
    assert all(fill.encode() in chart.svg for chart in (lines, dots) for _, fill in chart.keys)


def test_the_axes_take_in_zero_and_the_marked_step():
    curves = {"a": curve(30, 31, 32)}
    wide, tight = line_chart("", "", curves, marks={"chosen": 0}), line_chart("", "", curves, from_zero=False)
    assert min(ticks(wide, "x")) == min(ticks(wide, "y")) == 0
    assert min(ticks(tight, "x")) > 0 and min(ticks(tight, "y")) >= 30


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("values", [[0], [0.3, 0.3], [-2, 7], [1e-9, 3e-9], [5e7, 1]], ids=str)
def test_any_range_of_values_gets_a_scale_and_whole_steps(values):
    chart = line_chart("", "", {"a": curve(*values)})
    assert len(ticks(chart, "y")) >= 2 and {step % 1 for step in ticks(chart, "x")} == {0}


def test_of_many_curves_the_highest_are_drawn():
    chart = line_chart("", "", {str(height): curve(height) for height in range(14)})
    assert [name for name, _ in chart.keys] == list(map(str, range(2, 14))) and "12 highest of 14" in chart.note


def test_a_users_settings_neither_apply_nor_change():
    usual = line_chart("", "", {"a": curve(1, 2)}).svg
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        settings = matplotlib.rcParams.copy()
        assert line_chart("", "", {"a": curve(1, 2)}).svg == usual
        assert repr(matplotlib.rcParams.copy()) == repr(settings)
    assert not re.search(rb'href="[^#]', usual)


def test_matplotlib_is_imported_for_the_first_chart_and_pyplot_never():
    program = """
import sys, numpy
from hf_daod.reporting.report.history import Curve, line_chart
assert "matplotlib" not in sys.modules
line_chart("", "", {"a": Curve(numpy.ones(1), numpy.ones(1))})
assert "matplotlib.pyplot" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

"""What a step asks of a GPU must not grow."""

from dataclasses import replace

import pytest

from benchmarks.operations import count, papers_depth
from benchmarks.steps import SETTINGS


@pytest.mark.parametrize(("recipe", "waits"), [("dru", 3), ("mrt", 4)])
def test_a_shallow_detector(recipe, waits):
    tally = count(recipe, replace(SETTINGS["demo"], image=(32, 64), batch_size=2))
    assert 500 < tally.launches.total() <= 1030
    assert tally.waits.total() == waits


@pytest.mark.slow
def test_the_papers_detector():
    assert count("dru", papers_depth(8)).launches.total() <= 2400

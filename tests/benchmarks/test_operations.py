"""What a step asks of a GPU must not grow."""

from dataclasses import replace

import pytest

from benchmarks.operations import count, papers_depth
from benchmarks.steps import SETTINGS


def test_a_shallow_detector():
    tally = count(replace(SETTINGS["demo"], image=(32, 64), batch_size=2))
    assert 500 < tally.launches.total() <= 1030
    assert tally.waits.total() == 3


@pytest.mark.slow
def test_the_papers_detector():
    assert count(papers_depth(8)).launches.total() <= 2400

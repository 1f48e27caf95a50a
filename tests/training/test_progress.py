"""What a log and a terminal show of long work."""

import io
import itertools

import pytest
from rich.console import Console

from hf_daod.core import progress


@pytest.fixture
def slow_clock(monkeypatch):
    """Each item takes two seconds."""
    now = [0]
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(progress._Log, "written_at", 0)

    def work(title, count):
        for _ in progress.tracked(itertools.repeat(None, count), title, count):
            now[0] += 2

    return work


def test_a_log_hears_of_new_work_within_seconds_and_then_twice_a_minute(slow_clock, caplog):
    slow_clock("Labelling", 40)
    assert [line.split(":")[0] for line in caplog.messages] == ["Labelling 3/40", "Labelling 19/40", "Labelling 35/40"]
    assert caplog.messages[0].endswith("0.5 a second, 0:01:14 left")


def test_a_terminal_gets_bars_also_inside_another(slow_clock, monkeypatch, caplog):
    console = Console(file=io.StringIO(), force_terminal=True, width=100)
    monkeypatch.setattr(progress, "_console", lambda: console)
    with progress.progress("adapt", 5, is_lasting=True) as show:
        show(1, "loss 1.000")
        slow_clock("Judging [cars]", 3)
    assert all(text in console.file.getvalue() for text in ("Judging [cars]", "loss 1.000")) and not caplog.messages

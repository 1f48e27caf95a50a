"""The progress of long work. A terminal gets a bar, and a log file a line now and then."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from hf_daod.core.terminal import is_main_process

logger = logging.getLogger(__name__)

T = TypeVar("T")
_SECONDS_TO_A_BAR, _SECONDS_TO_NEW_WORK, _SECONDS_BETWEEN_LINES = 1, 5, 30


@cache
def _console() -> Console:
    """Beside the log, so that a command's results stay alone on standard output."""
    return Console(stderr=True)


class _Log:
    """All work shares it, since many short passes can make a long phase."""

    title, written_at = "", time.monotonic()

    @classmethod
    def is_due(cls, title: str) -> bool:
        wait = _SECONDS_BETWEEN_LINES if title == cls.title else _SECONDS_TO_NEW_WORK
        return time.monotonic() - cls.written_at > wait

    @classmethod
    def write(cls, title: str, text: str) -> None:
        logger.info("%s %s", title, text)
        cls.title, cls.written_at = title, time.monotonic()


@contextmanager
def progress(title: str, total: int | None, done: int = 0, is_lasting: bool = False) -> Iterator[Callable[..., None]]:
    """Yield `show(done, note)`. Work that `is_lasting` keeps its bar, and logs its first and last steps too."""
    console, first, started = _console(), done, time.monotonic()
    is_live = (console.is_terminal or console.is_jupyter) and is_main_process() and logger.isEnabledFor(logging.INFO)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    bar = Progress(*columns, TextColumn("{task.fields[status]}"), console=console, transient=not is_lasting)
    task = bar.add_task(title, total=total, completed=done, status="")

    def show(done: int, note: str = "") -> None:
        elapsed = time.monotonic() - started
        rate = max(1, done - first) / max(elapsed, 1e-6)
        left = f", {timedelta(seconds=round(max(0, total - done) / rate))} left" if total else ""
        status = f"{note}{', ' * bool(note)}{rate:.3g} a second{left}"
        if is_live:
            bar.update(task, completed=done, status=status)
            if not bar.live.is_started and (is_lasting or elapsed > _SECONDS_TO_A_BAR):
                bar.start()
                bar.refresh()  # of the bar that it lies in, if any
        elif (elapsed > _SECONDS_TO_A_BAR and _Log.is_due(title)) or (is_lasting and done in (first + 1, total)):
            _Log.write(title, f"{done}{f'/{total}' if total else ''}: {status}")

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()


def tracked(items: Iterable[T], title: str, total: int | None) -> Iterator[T]:
    with progress(title, total) as show:
        for done, item in enumerate(items, 1):
            yield item
            show(done)

"""SIGTERM and Ctrl-C. The trainer honours them between two steps. Other work saves as it goes, and stops at once."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

# SIGKILL ends a launcher but not its processes, which would train on unseen and hold the output folder. It is noted
# on import, since by the time that a stage begins, the parent may already be whatever adopts orphans.
_LAUNCHER = os.getppid() if {"ACCELERATE_MIXED_PRECISION", "TORCHELASTIC_RUN_ID"} & os.environ.keys() else None


class Interrupted(KeyboardInterrupt):
    """The run was asked to stop, and has saved itself."""


def is_orphaned() -> bool:
    return _LAUNCHER not in (None, os.getppid())


def stop_now(*_: object) -> NoReturn:
    raise Interrupted("Stopped. The work so far is saved, and the same command goes on with it.")


@contextmanager
def on_signals(handle: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    handled = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in handled}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yield a function that tells whether a signal has come. A second Ctrl-C stops at once."""
    received: set[int] = set()

    def handle(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.add(number)

    with on_signals(handle):
        yield lambda: bool(received) or is_orphaned()

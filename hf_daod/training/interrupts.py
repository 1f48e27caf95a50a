"""SIGTERM and Ctrl-C become a request to stop, which the trainer honours between two steps."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

# SIGKILL ends a launcher but not its processes, which would train on unseen and hold the output folder. It is noted
# on import, since by the time that a stage begins, the parent may already be whatever adopts orphans.
_LAUNCHER = os.getppid() if {"ACCELERATE_MIXED_PRECISION", "TORCHELASTIC_RUN_ID"} & os.environ.keys() else None


class Interrupted(KeyboardInterrupt):
    """The run was asked to stop, and has saved itself."""


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yield a function that tells whether a signal has come. A second Ctrl-C stops at once."""
    received: set[int] = set()

    def handle(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.add(number)

    handled = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in handled}
    try:
        yield lambda: bool(received) or _LAUNCHER not in (None, os.getppid())
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)

"""SIGTERM and Ctrl-C become a request to stop, which the trainer honours between two steps."""

import os
import signal
import threading
from types import FrameType
from typing import Any

# SIGKILL ends a launcher but not its processes, which would train on unseen and hold the output folder. It is noted
# on import, since by the time that a stage begins, the parent may already be whatever adopts orphans.
_LAUNCHER = os.getppid() if {"ACCELERATE_MIXED_PRECISION", "TORCHELASTIC_RUN_ID"} & os.environ.keys() else None


class Interrupted(KeyboardInterrupt):
    """The run was asked to stop, and has saved itself."""


class StopRequests:
    """A context in which the first signal only sets `requested`. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self._signals: set[int] = set()
        self._previous: dict[int, Any] = {}

    @property
    def requested(self) -> bool:
        return bool(self._signals) or _LAUNCHER not in (None, os.getppid())

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self._signals:
            raise KeyboardInterrupt
        self._signals.add(number)

    def __enter__(self) -> "StopRequests":
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

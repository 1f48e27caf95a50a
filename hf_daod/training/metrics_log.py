"""A run's values over time: to metrics.jsonl, to Accelerate's trackers and to the progress bar."""

import json
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich import get_console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from hf_daod import distributed
from hf_daod.core.errors import UserError

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30


class MetricsLog:
    """Only the main process writes. `length` is the file's size at the checkpoint that the run resumes from."""

    def __init__(self, path: Path, accelerator: Any, length: int = 0) -> None:
        self._path, self._accelerator = path, accelerator
        if distributed.is_main():
            with path.open("ab") as file:
                file.truncate(min(length, file.tell()))

    @property
    def length(self) -> int:
        return self._path.stat().st_size

    def record(self, stage: str, step: int, values: dict[str, float]) -> None:
        """`step` counts from the start of the first stage."""
        if not values or not distributed.is_main():
            return
        finite = {name: float(value) for name, value in values.items() if math.isfinite(value)}
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"stage": stage, "step": step, **finite}) + "\n")
            self._accelerator.log(finite, step=step)
        except OSError as error:
            raise UserError(
                f"Could not write {self._path}: {error}. The last checkpoint is whole. "
                "Free some space, then run the same command again."
            ) from error


@contextmanager
def progress_bar(stage: str, done: int, steps: int) -> Iterator[Any]:
    """Yield `show(done, loss)`. A terminal gets a bar, and a log file a line every half minute."""
    console, first, started = get_console(), done, time.monotonic()
    live = console.is_terminal or console.is_jupyter
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TextColumn("{task.fields[status]}"))
    last_line = started

    with Progress(*columns, console=console, disable=not (live and distributed.is_main())) as bar:
        task = bar.add_task(stage, total=steps, completed=done, status="")

        def show(done: int, loss: float) -> None:
            nonlocal last_line
            now = time.monotonic()
            rate = (done - first) / (now - started)
            status = f"loss {loss:.3f}, {rate:.3g} steps/s, {timedelta(seconds=round((steps - done) / rate))} left"
            bar.update(task, completed=done, status=status)
            if not live and (now - last_line > _SECONDS_BETWEEN_LINES or done in (first + 1, steps)):
                logger.info("%s %d/%d: %s", stage, done, steps, status)
                last_line = now

        yield show

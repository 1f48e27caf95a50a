"""A run's values over time: to metrics.jsonl and to Accelerate's trackers."""

import json
import math
from pathlib import Path
from typing import Any

from hf_daod import distributed
from hf_daod.core.errors import UserError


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

"""What the accuracy benchmark runs: methods, changes of domain, and seeds."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Row:
    recipe: str
    options: dict[str, Any] = field(default_factory=dict)
    times_the_steps: int = 1

    @property
    def selects(self) -> bool:
        """Whether its export is chosen without labels."""
        return self.recipe != "source_only" and "config" not in self.options


_TEACHING = {"stages": "teaching", "mae": {"until": 0.4}}
# So short a run doesn't recover from a retraining, which would make the paper's MRT too easy to beat.
_SHORT_MRT = {"retraining": {"enabled": False}, "thresholds": {"every": 60}}
_HIGH_RATE = {"schedule": {"learning_rate": 2e-3}}

METHODS = {
    "paper MT": Row("mean_teacher", {"config": "paper"}),
    "paper DRU": Row("dru", {"config": "paper"}),
    "paper MRT": Row("mrt", {"config": "paper"} | _TEACHING | _SHORT_MRT),
    "our DRU": Row("dru"),
    "our MRT": Row("mrt", _TEACHING),
    # This one alone trains on the target's labels.
    "labels": Row("source_only", {"schedule": {"drop_at": 0.8, "dropout": 0}, "source_view": {"crops": False}}),
}
ABLATIONS = {
    "no calibration": Row("dru", {"teacher": {"calibrate": False}}),
    "one look": Row("dru", {"teacher": {"looks": "whole"}}),
    "paper's step": Row("dru", {"dru": {"masked_view": True, "teacher_interval": None}, "teacher": {"threshold": 0.3}}),
}
ABUSES = {
    "10x steps": Row("dru", times_the_steps=10),
    "10x rate": Row("dru", _HIGH_RATE),
    "MRT at 10x rate": Row("mrt", _HIGH_RATE | _TEACHING),
}
ROWS = METHODS | ABLATIONS | ABUSES


@dataclass(frozen=True)
class Case:
    family: str  # "scenes" or "blood"
    shift: str
    tuned: bool  # whether the defaults were chosen with it in view
    steps: int
    seeds: dict[str, int]  # by row

    @property
    def name(self) -> str:
        return f"{self.family} {self.shift}"


def _seeds(count: int, *more_rows: str) -> dict[str, int]:
    return dict.fromkeys(METHODS, count) | dict.fromkeys(more_rows, 1)


PAIR = Case("blood", "pair", True, 300, _seeds(1, "one look") | {"our DRU": 3})
CASES = [
    PAIR,
    Case("blood", "none", True, 60, dict.fromkeys(["paper DRU", "our DRU", "10x steps", "10x rate"], 1)),
    Case("scenes", "fog", True, 200, _seeds(1, *ABLATIONS, *ABUSES)),
    Case("scenes", "none", True, 200, _seeds(1, *ABUSES)),
    Case("scenes", "noise", True, 200, _seeds(1, *ABLATIONS)),
    Case("scenes", "negative", True, 200, _seeds(1)),  # the source detector finds almost nothing
    *(Case("scenes", shift, False, 200, _seeds(2)) for shift in ("night", "rain", "compression", "glare")),
    *(Case("blood", shift, False, 60, _seeds(1)) for shift in ("blur", "darkness", "cast", "noise")),
]


@dataclass(frozen=True)
class Cell:
    case: Case
    row: str
    seed: int

    def folder(self, output: Path) -> Path:
        case, row = (re.sub(r"\W+", "-", name) for name in (self.case.name, self.row))
        return output / case / f"{row}-{self.seed}"


def cells(case: Case, rows: Sequence[str], more_seeds: int = 0) -> Iterator[Cell]:
    for row in (row for row in rows if row in case.seeds):
        yield from (Cell(case, row, seed) for seed in range(case.seeds[row] + more_seeds))

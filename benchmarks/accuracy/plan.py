"""What the accuracy benchmark runs: real pairs of domains, and generated cases in which a run could do harm."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hf_daod.methods.adapt import AdaptRecipe


@dataclass(frozen=True)
class Row:
    recipe: str
    options: dict[str, Any] = field(default_factory=dict)
    times_the_steps: int = 1
    reads_source: bool = False
    labels: str = ""  # how twenty target images are chosen to be labelled, if any are


METHODS = {
    "adapt": Row("adapt"),
    "adapt with source": Row("adapt", reads_source=True),
    "dru": Row("dru", {"select": "last"}),
    "mrt": Row("mrt", {"select": "last"}, reads_source=True),
    # This one trains on all of the target's labels.
    "labels": Row("source_only", {"schedule": {"drop_at": 0.8, "dropout": 0}, "source_view": {"crops": False}}),
}
VARIANTS = {
    "no second opinion": Row("adapt", {"teacher": {"second_opinion": "none"}}),
    "no AdaBN": Row("adapt", {"teacher": {"calibrate": False}}),
    "10x rate": Row("adapt", {"schedule": {"rate_factor": 10 * AdaptRecipe().schedule.rate_factor}}),
    "4x steps": Row("adapt", times_the_steps=4),
    "10x steps": Row("adapt", times_the_steps=10),
}
FEW_LABELS = {
    "20 random labels": Row("adapt", labels="random"),
    "20 suggested labels": Row("adapt", labels="suggested"),
    "fine-tune on 20": replace(METHODS["labels"], labels="random"),
}
ROWS = METHODS | VARIANTS | FEW_LABELS


@dataclass(frozen=True)
class Case:
    name: str
    section: str
    steps: int
    rows: Sequence[str]


TUNED, APART, SAFETY = "Real data that the defaults were tuned on", "Real data that they were not", "Safety"
PHOTOGRAPHS = ("fog", "bdd", "thermal", "thermal at 512", "drone")  # for COCO's DETR, without its source
_WITHOUT_SOURCE = [name for name, row in METHODS.items() if not row.reads_source]
CASES = [
    *(Case(name, APART, 300, [*METHODS, *FEW_LABELS]) for name in ("sky", "nuclei")),
    *(Case(name, TUNED, 300, [*METHODS, *FEW_LABELS, "4x steps"]) for name in ("blood", "apples")),
    *(Case(name, APART, 150, _WITHOUT_SOURCE) for name in ("fog", "bdd")),
    Case("drone", APART, 300, [*FEW_LABELS, "labels"]),
    Case("thermal", TUNED, 150, _WITHOUT_SOURCE),
    Case("thermal at 512", TUNED, 150, ["adapt"]),
    Case("no shift", SAFETY, 200, ["adapt", "no second opinion", "10x rate", "10x steps"]),
    Case("sparse", SAFETY, 200, ["adapt"]),
    Case("empty", SAFETY, 200, ["adapt"]),
    Case("foggy scenes", SAFETY, 200, ["adapt", "no AdaBN", "10x rate"]),
]


@dataclass(frozen=True)
class Cell:
    case: Case
    row: str
    seed: int

    def folder(self, output: Path) -> Path:
        case, row = (re.sub(r"\W+", "-", name) for name in (self.case.name, self.row))
        return output / case / f"{row}-{self.seed}"


def cells(cases: Sequence[Case], rows: Sequence[str], seeds: Sequence[int]) -> Iterator[Cell]:
    return (Cell(case, row, seed) for seed in seeds for case in cases for row in rows if row in case.rows)

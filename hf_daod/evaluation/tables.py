"""Scores as JSON, and side by side in a terminal."""

from collections.abc import Mapping
from typing import Any

from rich.table import Table
from rich.text import Text

from hf_daod.core.terminal import printable
from hf_daod.evaluation.comparison import as_range
from hf_daod.evaluation.scoring import Scores


def as_json(scores: Scores) -> dict[str, Any]:
    return {name: value for name, value in vars(scores).items() if name != "coco" and value is not None}


def score_table(columns: Mapping[str, Mapping[str, Any]], gain: Mapping[str, Any] | None = None) -> Table:
    """One column for each model's scores, as `as_json` gives them. `gain` is what `comparison.compare` gives."""
    table = Table("")
    for title in [*columns, *["difference", "95% interval"] * bool(gain)]:
        table.add_column(Text(title), justify="right")

    def gained(own: Mapping[str, Any] | None) -> list[str]:
        return [f"{own['AP50']:+.1f}", as_range(own)] if own else []

    for name in next(iter(columns.values()))["per_class_AP50"]:
        values = (f"{scores['per_class_AP50'][name]:.1f}" for scores in columns.values())
        table.add_row(Text(printable(name)), *values, *gained(gain and gain["per_class"][name]))
    table.add_section()
    table.add_row("AP50", *(f"{scores['AP50']:.1f}" for scores in columns.values()), *gained(gain), style="bold")
    table.add_row("AP", *(f"{scores['AP']:.1f}" for scores in columns.values()))
    if all("F1" in scores for scores in columns.values()):
        table.add_section()
        for name, digits in {"threshold": 2, "precision": 1, "recall": 1, "F1": 1}.items():
            table.add_row(name, *(f"{scores[name]:.{digits}f}" for scores in columns.values()))
    return table

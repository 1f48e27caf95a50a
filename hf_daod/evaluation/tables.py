"""Scores as JSON, and side by side in a terminal."""

from collections.abc import Mapping
from typing import Any

from rich.table import Table
from rich.text import Text

from hf_daod.evaluation.scoring import Scores


def as_json(scores: Scores) -> dict[str, Any]:
    return {"AP": scores.AP, "AP50": scores.AP50, "per_class_AP50": scores.per_class_AP50}


def score_table(columns: Mapping[str, Mapping[str, Any]]) -> Table:
    """One column for each model's scores, as `as_json` gives them."""
    table = Table("")
    for title in columns:
        table.add_column(Text(title), justify="right")
    for name in next(iter(columns.values()))["per_class_AP50"]:
        table.add_row(Text(name), *(f"{scores['per_class_AP50'][name]:.1f}" for scores in columns.values()))
    table.add_section()
    for mean in ("AP50", "AP"):
        style = "bold" if mean == "AP50" else ""
        table.add_row(mean, *(f"{scores[mean]:.1f}" for scores in columns.values()), style=style)
    return table

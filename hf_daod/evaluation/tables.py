"""Scores as JSON, and side by side in a terminal."""

from collections.abc import Mapping
from typing import Any

from rich.table import Table
from rich.text import Text

from hf_daod.evaluation.scoring import Scores


def as_json(scores: Scores) -> dict[str, Any]:
    return {name: value for name, value in vars(scores).items() if name != "coco" and value is not None}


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
    if all("F1" in scores for scores in columns.values()):
        table.add_section()
        for name, digits in {"threshold": 2, "precision": 1, "recall": 1, "F1": 1}.items():
            table.add_row(name, *(f"{scores[name]:.{digits}f}" for scores in columns.values()))
    return table

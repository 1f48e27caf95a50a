"""What the terminal, the card and the report call the method that ran, and whom they cite for it."""

import json
from dataclasses import asdict
from typing import Any

from hf_daod.recipe.config import Recipe
from hf_daod.reporting.facts import by_flag
from hf_daod.runs.summary import public_settings

_ADABN = "Li et al. Revisiting Batch Normalization for Practical Domain Adaptation. arXiv 1603.04779, 2016."
_DINOV2 = "Oquab et al. DINOv2: Learning Robust Visual Features without Supervision. arXiv 2304.07193, 2023."


def method_changes(recipe: Recipe) -> list[str]:
    """The flags, with their values, by which this run differs from the method that the recipe is named after."""
    given, usual = by_flag(public_settings(recipe)), by_flag(asdict(type(recipe)()))
    changed = {flag: given[flag] for flag in recipe.method_flags() if given.get(flag) != usual[flag]}
    return [f"--{flag} {value if isinstance(value, str) else json.dumps(value)}" for flag, value in changed.items()]


def describe_method(recipe: Recipe, chosen: dict[str, Any]) -> dict[str, Any]:
    """For the summary. `chosen` is the last stage's survey's."""
    changes, settings = method_changes(recipe), by_flag(public_settings(recipe))
    backbone = chosen.get("backbone_type", settings.get("teacher.second_opinion", ""))
    used = {
        recipe.citation: bool(recipe.citation),
        _DINOV2: chosen.get("second_opinion") == "used" and "dinov2" in backbone,
        _ADABN: chosen.get("norms", "source") != "source",
    }
    return {
        "title": "a variant of " * bool(changes) + (recipe.title or recipe.name),
        "changes": changes,
        "citations": [citation for citation, is_used in used.items() if is_used],
    }

"""summary.json. It names data and models but holds no path outside the data, so the model card can be made from it."""

import os
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from hf_daod.core.records import Dataset
from hf_daod.core.run_folder import START
from hf_daod.data.cleaning import FILES_NAMED
from hf_daod.data.video.facts import expected_images
from hf_daod.models.creation import PAPER_BACKBONE
from hf_daod.models.detector import Detector
from hf_daod.runs.options import LOCATIONS, RunOptions
from hf_daod.runs.record import FREE_OPTIONS, RunRecord, settings_of

_PACKAGES = ("hf_daod", "torch", "transformers", "accelerate", "timm")
_LAST = {"mode": "last", "is_source": False, "reason": "The export is that of the last step."}


def stage_before(recipe: RunOptions, record: RunRecord) -> str | None:
    """The stage whose result the run's is compared with: the given model, or else the run's own source detector."""
    names = list(record.steps)
    return START if recipe.model is not None else names[0] if len(names) > 1 else None


def _named(model: str) -> dict[str, Any]:
    folder = Path(os.path.abspath(os.path.expanduser(model)))
    if folder.exists() or os.path.isabs(model) or model.count("/") != 1:  # it may be gone by now
        return {"name": folder.parent.name if folder.name == "model" else folder.name, "kind": "folder"}
    return {"name": model, "kind": "hub"}


def _base_model(recipe: RunOptions) -> dict[str, Any]:
    return _named(recipe.model) if recipe.model else {"name": recipe.backbone or PAPER_BACKBONE, "kind": "backbone"}


def _described(dataset: Dataset) -> dict[str, Any]:
    return {
        "name": dataset.name,
        "format": dataset.format,
        "images": expected_images(dataset),
        "problems": dict(dataset.problems),
        "problem_files": {problem: list(names) for problem, names in dataset.problem_files.items()},
    }


def public_settings(recipe: RunOptions) -> dict[str, Any]:
    """The options that shape the result, without any path."""
    settings = {name: value for name, value in settings_of(recipe).items() if name not in {*LOCATIONS, *FREE_OPTIONS}}
    for role in ("source", "target", "target_labels", "val"):
        settings[f"{role}_options"].pop("images")
    if recipe.val_share is None:
        del settings["val_seed"]
    if recipe.pseudo_labels is not None:
        settings["pseudo_labels"] = Path(recipe.pseudo_labels).name
    if recipe.labeller is not None:
        settings["labeller"] = _named(recipe.labeller)["name"]
    backbone = settings.get("teacher", {}).get("second_opinion", "")
    if backbone.count("/") > 1 or backbone.startswith((".", "/", "~")) or os.path.exists(backbone):  # no Hub id
        settings["teacher"]["second_opinion"] = Path(backbone).name
    if recipe.model is not None:
        del settings["backbone"], settings["detector"]
    return settings


def summarise(
    recipe: RunOptions,
    record: RunRecord,
    datasets: Mapping[str, Dataset],
    method: dict[str, Any],
    setup: dict[str, Any],
    export: Detector,
    leaked: dict[str, list[str]],
) -> dict[str, Any]:
    """`leaked` names the images of each --val that --source has too, and those that --target_labels has."""
    last, before = record.results[list(record.steps)[-1]], stage_before(recipe, record)
    stages = [
        {"name": name, "scores": own.get("scores")} | {key: own[key] for key in ("steps", "trained_on", "chosen")}
        for name, own in ((name, record.results[name]) for name in record.steps)
    ]
    return {
        "format_version": record.format_version,
        "recipe": recipe.name,
        "method": method,
        "detector": {
            "title": export.title,
            "citation": export.citation,
            "model_type": export.stock.config.model_type,
            "architecture": type(export.stock).__name__,
        },
        "threshold": export.threshold,
        "nms": export.nms,
        "padding": export.padding if export.pad_size else "excluded",
        "steps": sum(stage["steps"] for stage in stages),
        "scores": {"before": record.results[before].get("scores") if before else None, "after": last.get("scores")},
        "gain": last.get("gain"),
        "further_scores": {
            role: {
                "before": record.results[before]["further_scores"][role] if before else None,
                "after": own,
                "images_in_source": len(leaked[role]),
            }
            for role, own in last["further_scores"].items()
        },
        "keeps_source": last["keeps_source"],
        "stages": stages,
        "selection": last["selection"] or _LAST | {"step": sum(record.steps.values())},
        "base_model": _base_model(recipe),
        "classes": record.classes,
        "data": {role: _described(dataset) for role, dataset in datasets.items()},
        "changed_inputs": record.changed_inputs,
        "val_images_in_source": {"count": len(leaked["val"]), "files": leaked["val"][:FILES_NAMED]},
        "val_images_in_target_labels": len(leaked["target_labels"]),
        "skipped_steps": last["incidents"]["skipped_steps"],
        "unreadable_images": len(last["incidents"]["unreadable"]),
        "settings": public_settings(recipe),
        "setup": setup,
        "versions": {package: version(package) for package in _PACKAGES},
    }

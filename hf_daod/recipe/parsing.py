"""Presets, YAML files and flags to a recipe. Later ones override earlier ones."""

import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from hf_daod.core.errors import UserError, suggestion
from hf_daod.core.flags import explaining_flags, new_parser, with_switch_values
from hf_daod.recipe.config import Recipe
from hf_daod.recipe.migrations import migrated_settings

BENCHMARKS = ("city2foggy", "city2bdd", "sim2city")
PRESETS = ("paper", *BENCHMARKS)


def preset_flags(preset: str, recipe: str) -> list[str]:
    """A packaged file's settings for all recipes, and then those for this one."""
    sections = yaml.safe_load((files("hf_daod.recipe") / "presets" / f"{preset}.yaml").read_text(encoding="utf-8"))
    return [f"--config={json.dumps(sections[name])}" for name in ("all", recipe) if sections.get(name)]


def _config_flags(value: str, recipe: str) -> list[str]:
    if value in PRESETS:
        return preset_flags("paper", recipe) + (preset_flags(value, recipe) if value in BENCHMARKS else [])
    if value.startswith("{"):
        return [f"--config={value}"]
    if not Path(value).is_file():
        raise UserError(
            f"--config {value} is neither a file nor one of {', '.join(PRESETS)}.{suggestion(value, PRESETS)}"
        )
    try:
        settings = yaml.safe_load(Path(value).read_bytes()) or {}
    except yaml.YAMLError as error:
        raise UserError(f"--config {value} is not valid YAML: {error}") from error
    if not isinstance(settings, dict):
        raise UserError(f"--config {value} must hold options by name, as in `batch_size: 4`.")
    return [f"--config={json.dumps(migrated_settings(settings), default=str)}"]


def option_flags(options: Mapping[str, Any]) -> list[str]:
    """Python keywords as flags. A group is a dict, as in `teacher={"alpha": 0.99}`."""
    return [f"--config={json.dumps(options, default=str)}"]


def parse(recipe: type[Recipe], argv: Sequence[str]) -> Recipe:
    parser = new_parser(recipe.name, recipe.__doc__)
    parser.add_argument("--config", action="config", help=f"A YAML file, or one of {', '.join(PRESETS)}. Repeatable.")
    parser.add_class_arguments(recipe, as_group=False)
    # Files come first wherever they stand, so that a preset never overrides a flag.
    configs, flags, remaining = [], [], iter(argv)
    for word in remaining:
        if word == "--config" or word.startswith("--config="):
            configs += _config_flags(word.partition("=")[2] or next(remaining, ""), recipe.name)
        else:
            flags.append(word)
    with explaining_flags(parser):
        values = parser.parse_args(configs + with_switch_values(parser, flags))
    values.pop("config", None)
    try:
        return recipe(**vars(parser.instantiate(values)))
    except ValueError as error:  # the parser wraps what a group's own checks raise
        if isinstance(error.__cause__, UserError):
            raise error.__cause__ from None
        raise

"""Presets, YAML files and flags to a recipe. Later ones override earlier ones."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from hf_daod.core.errors import UserError, suggestion
from hf_daod.core.flags import explaining_flags, new_parser, put_first, with_switch_values
from hf_daod.core.run_folder import RunFolder
from hf_daod.recipe.config import Recipe
from hf_daod.recipe.config_files import option_type, read_settings, without_blanks
from hf_daod.reporting.facts import by_flag
from hf_daod.runs.inputs.datasets import REPEATABLE
from hf_daod.runs.migrations import migrated_settings
from hf_daod.runs.options import LOCATIONS

BENCHMARKS = ("city2foggy", "city2bdd", "sim2city")
PRESETS = ("paper", *BENCHMARKS)
_USUAL = (
    *("model", "target", "source", "val", "output", "classes", "image_size", "steps", "batch_size", "seed"),
    *("config", "push_to_hub"),
)
_LISTS = ("classes", "score_classes", "class_map")


def preset_flags(preset: str, recipe: type[Recipe], without: Collection[str] = ()) -> list[str]:
    """A packaged file's settings for the options that this recipe has, then those for it and its base recipes."""
    settings = yaml.safe_load((files("hf_daod.recipe") / "presets" / f"{preset}.yaml").read_text(encoding="utf-8"))
    by_recipe = settings.pop("by_recipe")
    sections = [settings, *(by_recipe.get(vars(base).get("name"), {}) for base in reversed(recipe.__mro__))]
    flags = {flag: value for section in sections for flag, value in by_flag(section).items()}
    known = {flag: value for flag, value in flags.items() if option_type(recipe, flag) is not None}
    return option_flags({flag: value for flag, value in known.items() if flag.partition(".")[0] not in without})


def _inline_settings(text: str) -> dict[str, Any]:
    try:
        return json.loads(text)  # YAML would take JSON's 1e-05 for text
    except ValueError:
        try:
            return yaml.safe_load(text)
        except yaml.YAMLError as error:
            raise UserError(f"--config {text} is not valid YAML: {error}") from error


def _config_flags(value: str, recipe: type[Recipe]) -> list[str]:
    if value in PRESETS:
        if value == "paper" and recipe.own_options:
            raise UserError(f"--config paper is for published methods, and {recipe.name} is none. Use dru or mrt.")
        return [
            flag for each in dict.fromkeys(("paper", value)) for flag in preset_flags(each, recipe, recipe.own_options)
        ]
    if value.startswith("{"):
        settings = _inline_settings(value)
    elif Path(value).is_file():
        settings = migrated_settings(read_settings(Path(value)))
    else:
        raise UserError(
            f"--config {value} is neither a file nor one of {', '.join(PRESETS)}.{suggestion(value, PRESETS)}"
        )
    # Or the parser would take a folder named `[a]` for a list.
    settings |= {role: [settings[role]] for role in REPEATABLE if isinstance(settings.get(role), str)}
    return option_flags(without_blanks(settings, recipe))


def option_flags(options: Mapping[str, Any]) -> list[str]:
    """Python keywords as flags. A group is a dict, as in `teacher={"alpha": 0.99}`."""
    return [f"--config={json.dumps(options, default=str)}"]


def _values_and_rest(flag: str, argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """The values of a repeatable flag, and the other words."""
    values, rest, remaining = [], [], iter(argv)
    for word in remaining:
        name, joined, value = word.partition("=")
        if name == flag:
            values.append(value if joined else next(remaining, ""))
        else:
            rest.append(word)
    return values, rest


def _refuse_repeats(flags: Sequence[str]) -> None:
    """Whoever repeats one of these means both values, and the parser would keep the last."""
    names = [word.partition("=")[0] for word in flags]
    for name in (*LOCATIONS, *_LISTS):
        if names.count(f"--{name}") > 1 and name not in REPEATABLE:
            remedy = "with all values, as in [a, b] or {a: b, c: d}" if name in _LISTS else "for a run takes only one"
            raise UserError(f"--{name} is given more than once, and only the last would count. Give it once, {remedy}.")


def parse(recipe: type[Recipe], argv: Sequence[str]) -> Recipe:
    parser = new_parser(recipe.name, recipe.__doc__)
    parser.add_argument("--config", action="config", help=f"A YAML file, or one of {', '.join(PRESETS)}. Repeatable.")
    parser.add_class_arguments(recipe, as_group=False)
    unread = {"source", "target"} - {stream for stage in recipe(source="DATA").plan() for stream in stage.streams}
    put_first(parser, "Most runs need only these", [name for name in _USUAL if name not in unread])
    configs, flags = _values_and_rest("--config", argv)
    _refuse_repeats(flags)
    # Files come first wherever they stand, so that a preset never overrides a flag.
    from_files = [flag for config in configs for flag in _config_flags(config, recipe)]
    with explaining_flags(parser):
        values = parser.parse_args(from_files + with_switch_values(parser, flags))
    values.pop("config", None)
    # The parser keeps the last of several. A path that exists is no list, whatever it looks like.
    for role in REPEATABLE:
        if len(given := _values_and_rest(f"--{role}", flags)[0]) > 1 or any(map(os.path.exists, given)):
            values[role] = given
    try:
        return recipe(**vars(parser.instantiate(values)))
    except ValueError as error:  # the parser wraps what a group's own checks raise
        if isinstance(error.__cause__, UserError):
            raise error.__cause__ from None
        raise


def _is_preset(config: str) -> bool:
    """A run's own config.yaml counts as one: it spells out every option, and nobody chose most of them."""
    folder = RunFolder(Path(config).parent)
    return config in PRESETS or (Path(config) == folder.config and folder.record.exists())


def parse_presets(recipe: type[Recipe], argv: Sequence[str]) -> Recipe:
    """The options that the command's presets give by themselves."""
    presets = [f"--config={config}" for config in _values_and_rest("--config", argv)[0] if _is_preset(config)]
    return parse(recipe, presets) if presets else recipe()

"""The two ways into a recipe: the command line and Python."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed

from hf_daod.core.terminal import as_command, show_log
from hf_daod.recipe.catalog import load_recipe
from hf_daod.recipe.config import Recipe
from hf_daod.recipe.config_files import read_settings
from hf_daod.recipe.demo.demo_run import run_demo
from hf_daod.recipe.idle_options import warn_of_idle_options
from hf_daod.recipe.parsing import option_flags, parse, parse_presets
from hf_daod.recipe.whole_run import run
from hf_daod.runs.inputs.data_objects import with_stand_ins
from hf_daod.runs.inputs.datasets import NO_OBJECTS
from hf_daod.runs.migrations import unnamed_recipe


def _start(recipe: str | type[Recipe], argv: Sequence[str], objects: Mapping[str, Any] = NO_OBJECTS) -> dict[str, Any]:
    recipe = load_recipe(recipe) if isinstance(recipe, str) else recipe
    config = parse(recipe, argv)
    if all(value is None for value in (config.model, config.source, config.target, config.val)):
        return run_demo(config, argv)
    warn_of_idle_options(config, parse_presets(recipe, argv))
    return run(config, objects)


def main(recipe: str | type[Recipe], argv: Sequence[str] | None = None) -> None:
    """Run a recipe, given by name or as a class of one's own, with the command line's flags."""
    with as_command():
        _start(recipe, sys.argv[1:] if argv is None else argv)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def adapt(
    recipe: str | type[Recipe] | None = None,
    config: str | os.PathLike | Sequence[str | os.PathLike] = (),
    **options: Any,
) -> dict[str, Any]:
    """Run `adapt` or another recipe, and give its summary.

    The keywords are its flags; a group is a dict, as in `teacher={"alpha": 0.99}`. `source`, `target` and `val` also
    take a Dataset, IterableDataset or DatasetDict, and `target` and `val` a list.
    """
    show_log()
    options, objects = with_stand_ins(options)
    configs = [config] if isinstance(config, str | os.PathLike) else config
    argv = [*(f"--config={os.fspath(each)}" for each in configs), *option_flags(options)]
    if recipe is None:
        given = [*(read_settings(Path(each)) for each in configs if os.path.isfile(each)), options]
        recipe = unnamed_recipe(next((own["output"] for own in reversed(given) if own.get("output")), None))
    return _start(recipe, argv, objects)

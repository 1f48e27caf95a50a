"""What a recipe does when it is given no data: clear and foggy street scenes, made on the spot."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_daod import distributed
from hf_daod.core.errors import UserError
from hf_daod.core.files import atomic
from hf_daod.core.run_folder import RunFolder
from hf_daod.recipe.catalog import load_recipe
from hf_daod.recipe.config import Recipe
from hf_daod.recipe.demo.scenes import write_scenes
from hf_daod.recipe.parsing import BENCHMARKS, option_flags, parse, preset_flags
from hf_daod.recipe.whole_run import run
from hf_daod.runs.accelerator import new_accelerator
from hf_daod.runs.record import RunRecord, locked

logger = logging.getLogger(__name__)

_SHARED_WITH_SOURCE_RUN = ("seed", "precision", "attention", "workers", "log_with")


def _write_missing_scenes(folder: Path) -> None:
    if not folder.exists():
        with atomic(folder) as draft:
            write_scenes(draft / "clear", foggy=False)
            write_scenes(draft / "foggy", foggy=True)


def _configure(recipe: type[Recipe], settings: dict[str, Any], argv: Sequence[str] = ()) -> Recipe:
    return parse(recipe, [*preset_flags("demo", recipe), *option_flags(settings), *argv])


def run_demo(given: Recipe, argv: Sequence[str]) -> dict[str, Any]:
    """`given` is what `argv` says by itself. Its flags apply over the demo's own settings."""
    if any(word.removeprefix("--config=") in BENCHMARKS for word in argv):
        raise UserError("A preset needs its data. Give --source or --model, and --target.")
    output = Path(given.output or f"runs/demo/{given.name}").expanduser()
    clear, foggy = (str(output / "scenes" / weather) for weather in ("clear", "foggy"))
    new_accelerator()  # joins the processes
    logger.info("No data was given, so this is the demo: generated street scenes, clear and foggy.")
    distributed.on_main(lambda: RunRecord.read(RunFolder(output)))  # a folder with others' files is refused now
    with locked(output):
        distributed.on_main(lambda: _write_missing_scenes(output / "scenes"))

    stages = given.plan()
    streams = {stream for stage in stages for stream in stage.streams}
    settings: dict[str, Any] = {"output": str(output), "val": foggy if "target" in streams else clear}
    settings |= {stream: clear if stream == "source" else foggy for stream in streams}
    source = _configure(load_recipe("source_only"), {name: getattr(given, name) for name in _SHARED_WITH_SOURCE_RUN})
    if stages[0].streams == ("source",):
        settings |= {"backbone": source.backbone, "detector": vars(source.detector), "image_size": source.image_size}
    else:
        logger.info("First, a source detector learns the clear scenes.")
        run(replace(source, source=clear, val=clear, output=str(output / "source")))
        logger.info("Now it adapts to the foggy scenes, without their labels.")
        settings["model"] = str(output / "source" / "model")
        if "source" in replace(given, model="MODEL", source="DATA").plan()[-1].streams:  # it can keep the clear scenes
            settings |= {"source": clear, "val": [foggy, clear]}
    return run(_configure(type(given), settings, argv))

"""`hf-daod`. A command's module is imported only when it runs, so that the help comes at once."""

import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from hf_daod.core.errors import UserError, suggestion
from hf_daod.core.interrupts import on_signals
from hf_daod.core.terminal import as_command
from hf_daod.recipe.catalog import RECIPES

COMMANDS = {
    "inspect": "show what a dataset holds",
    "evaluate": "score a model or a file of detections",
    "predict": "detect objects in images",
    "suggest": "pick images to label, with the detector's boxes",
    "convert": "turn a released MRT or DRU checkpoint into a transformers folder",
    "export": "write a model as ONNX",
    "push": "upload a model to the Hugging Face Hub",
}


def main(argv: Sequence[str] | None = None) -> None:
    name, *flags = (sys.argv[1:] if argv is None else argv) or ["--help"]
    purposes = {recipe: listing.purpose for recipe, listing in RECIPES.items()} | COMMANDS
    with as_command():
        if name in ("-h", "--help"):
            lines = "\n".join(f"  {command:<14}{purpose}" for command, purpose in purposes.items())
            print(f"usage: hf-daod COMMAND [flags]\n\n{lines}\n\n`hf-daod COMMAND --help` lists a command's flags.")
        elif name in RECIPES:
            import_module("hf_daod.recipe.entry").main(name, flags)
        elif name in COMMANDS:
            with on_signals(signal.default_int_handler):  # so that SIGTERM too clears the drafts
                import_module(f"hf_daod.commands.{name}").main(flags)
        else:
            raise UserError(f"There is no command {name}.{suggestion(name, purposes)} See hf-daod --help.")

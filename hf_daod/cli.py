"""`hf-daod`. A command's module is imported only when it runs, so that the help comes at once."""

import sys
from collections.abc import Sequence
from importlib import import_module

from hf_daod.errors import UserError, suggestion
from hf_daod.terminal import as_command

RECIPES = {
    "source_only": "train a detector on labelled images",
    "mean_teacher": "adapt a detector to unlabelled images with a mean teacher",
    "dru": "adapt a detector to unlabelled images with DRU",
    "mrt": "adapt with MRT, from labelled source images and unlabelled target images",
}
COMMANDS = {
    "inspect": "show what a dataset holds",
    "evaluate": "score a model or a file of detections",
    "predict": "detect objects in images",
    "convert": "turn a released MRT or DRU checkpoint into a transformers folder",
    "export": "write a model as ONNX",
    "push": "upload a model to the Hugging Face Hub",
}


def main(argv: Sequence[str] | None = None) -> None:
    name, *flags = (sys.argv[1:] if argv is None else argv) or ["--help"]
    with as_command():
        if name in ("-h", "--help"):
            lines = "\n".join(f"  {command:<14}{purpose}" for command, purpose in (RECIPES | COMMANDS).items())
            print(f"usage: hf-daod COMMAND [flags]\n\n{lines}\n\n`hf-daod COMMAND --help` lists a command's flags.")
        elif name in RECIPES:
            import_module("hf_daod.recipe.entry").main(name, flags)
        elif name in COMMANDS:
            import_module(f"hf_daod.commands.{name}").main(flags)
        else:
            raise UserError(f"There is no command {name}.{suggestion(name, RECIPES | COMMANDS)} See hf-daod --help.")

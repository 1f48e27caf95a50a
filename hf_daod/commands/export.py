"""`hf-daod export`."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from hf_daod.commands.flags import call_with_flags
from hf_daod.core.errors import UserError, require
from hf_daod.core.files import atomic


def export(model: str | os.PathLike, output: str | os.PathLike, height: int, width: int) -> Path:
    """Write a model as ONNX, for one image of a fixed size.

    Args:
        model: A model folder, a run's output folder or a Hub id.
        output: The .onnx file to write.
        height: The input's height in pixels. Take the size that the model's processor gives your images.
        width: The input's width in pixels.
    """
    path = Path(output).expanduser()
    require(path.suffix == ".onnx" and not path.is_dir(), "output", "a file whose name ends in .onnx")
    require(height > 0, "height", "positive")
    require(width > 0, "width", "positive")
    if not all(map(find_spec, ("onnx", "onnxscript"))):
        raise UserError("Exporting needs onnx and onnxscript. Install them with: pip install onnx onnxscript")

    # torch takes seconds to import, and the help or a mistake above doesn't need it.
    from hf_daod.models.onnx_export import write_onnx
    from hf_daod.models.storage import load_model

    stock, preprocessing = load_model(str(model))
    with atomic(path) as draft:
        write_onnx(stock, preprocessing, (height, width), draft)
    return path


def main(argv: Sequence[str]) -> None:
    print(f"ONNX: {call_with_flags(export, argv)[0]}")

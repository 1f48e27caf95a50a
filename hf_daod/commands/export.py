"""`hf-daod export`."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from hf_daod.commands.flags import call_with_flags
from hf_daod.core.errors import UserError, require
from hf_daod.core.files import atomic

_PACKAGES = ("onnx", "onnxscript", "onnxruntime")


def export(
    model: str | os.PathLike, output: str | os.PathLike, height: int | None = None, width: int | None = None
) -> Path:
    """Write a model as ONNX, for any number of images of one size, and check it in ONNX Runtime.

    Args:
        model: A model folder, a run's output folder or a Hub id.
        output: The .onnx file to write.
        height: The input's height in pixels. By default the processor's, if it has a fixed size. Otherwise take the
            size that it gives your images.
        width: The input's width in pixels.
    """
    path = Path(output).expanduser()
    require(path.suffix == ".onnx" and not path.is_dir(), "output", "a file whose name ends in .onnx")
    require(height is None or height > 0, "height", "positive")
    require(width is None or width > 0, "width", "positive")
    if (height is None) != (width is None):
        raise UserError("Give both --height and --width, or neither for the processor's size.")
    if not all(map(find_spec, _PACKAGES)):
        raise UserError(f"Exporting needs more packages. Install them with: pip install {' '.join(_PACKAGES)}")

    # torch takes seconds to import, and the help or a mistake above doesn't need it.
    from hf_daod.models.conversion.onnx_export import write_onnx
    from hf_daod.models.storage import load_model

    stock, preprocessing = load_model(str(model))
    with atomic(path) as draft:
        write_onnx(stock, preprocessing, (height, width) if height and width else None, draft)
    return path


def main(argv: Sequence[str]) -> None:
    print(f"ONNX: {call_with_flags(export, argv)[0]}")

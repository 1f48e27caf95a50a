"""What the user has given as a model: where its files lie, or what to do if it is no transformers model."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import httpx
from safetensors import SafetensorError
from transformers.utils import cached_file

from hf_daod.core.errors import UserError

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")
_PARTS_OF_A_MODEL = re.compile(r"(adapter_|pytorch_)?(config\.json|model(-\d+-of-\d+)?\.(safetensors|bin))")
_CHECKPOINT = re.compile(r"checkpoint[-_]?(\d+)")
_HEAD_BYTES = 1 << 20  # of a checkpoint, which begins with the names of what it holds. It is never unpickled.

_SAVE_BOTH = "call save_pretrained(FOLDER) on the transformers model and on its processor, and give that folder"
_CONVERT = "For a checkpoint of the papers' released code, run `hf-daod convert` first."
_ULTRALYTICS = (
    "An Ultralytics model can't be loaded, but it can teach: let it write its predictions on the target images with "
    "`yolo predict save_txt=True save_conf=True`, and give that folder as --pseudo_labels."
)
_REMEDIES = {  # by what a file's name or first bytes have
    rb"ultralytics": _ULTRALYTICS,
    rb"\.ckpt\n|pytorch-lightning": f"Load it with your LightningModule's load_from_checkpoint, {_SAVE_BOTH}.",
    rb"checkpoint_best_|rf-?detr": (
        "A checkpoint of the rfdetr package must be converted by the RF-DETR conversion script in transformers' "
        "repository. Or let it teach: write its detections on the target as a COCO file, and give that as "
        "--pseudo_labels."
    ),
    rb"\.pt\n": f"{_ULTRALYTICS} {_CONVERT} For a model of transformers, load the weights into it, {_SAVE_BOTH}.",
    rb"": f"Load the weights into their model, {_SAVE_BOTH}. {_CONVERT}",
}


def is_location(model: Any) -> bool:
    return isinstance(model, str | os.PathLike)


def model_folder(location: str | Path) -> str:
    """A run's output folder stands for its model, and so does a file of a model's folder."""
    path = Path(location := os.path.expanduser(location))
    if _PARTS_OF_A_MODEL.fullmatch(path.name) and path.is_file() and _holds_a_model(path.parent):
        return str(path.parent.absolute())
    return str(path / "model") if (path / "model" / CONFIG).is_file() else location


def _holds_a_model(folder: Path) -> bool:
    return (folder / CONFIG).is_file() or (folder / ADAPTER_CONFIG).is_file()


def file_in(location: str, name: str) -> str | None:
    """In a folder or on the Hub."""
    return cached_file(location, name, _raise_exceptions_for_missing_entries=False)


def processor_folder(location: str) -> str | None:
    """Trainer's checkpoints have a processor only if it was given one. Its guide saves that above them."""
    path = Path(os.path.abspath(location))
    places = [location] + [str(path.parent)] * bool(path.is_dir() and _CHECKPOINT.fullmatch(path.name))
    return next((place for place in places if any(file_in(place, name) for name in _PROCESSOR_CONFIGS)), None)


def require_model(location: str, flag: str) -> None:
    """Whatever looks like a Hub id passes."""
    path = Path(location)
    if path.is_file() or (path.suffix.lower() in (".pt", ".pth", ".ckpt") and not path.is_dir()):
        told = os.fsencode(path.name.lower()) + b"\n"
        with suppress(OSError), path.open("rb") as file:
            told += file.read(_HEAD_BYTES)
        remedy = next(remedy for sign, remedy in _REMEDIES.items() if re.search(sign, told))
        kind = "a single file" if path.suffix.lower() not in (".pt", ".pth", ".ckpt") else "a PyTorch checkpoint"
        raise UserError(f"{flag} {location} is {kind}, not a transformers model with its {CONFIG}. {remedy}")
    if _holds_a_model(path) or not (path.exists() or location.count("/") != 1 or location.startswith((".", "/"))):
        return
    inner = [file.parent for name in (CONFIG, ADAPTER_CONFIG) for file in path.glob(f"*/{name}")]
    latest = max(inner, key=lambda own: (len(own.name), own.name), default=None)
    remedy = f"Give a folder inside it, such as {latest}." if latest else _CONVERT
    raise UserError(
        f"{flag} {location} is neither a folder with a {CONFIG} nor a Hub id of the form ORG/NAME. {remedy}"
    )


@contextmanager
def explaining_failure(location: str, flag: str = "--model") -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError, SafetensorError, HFValidationError, httpx.HTTPError) as error:
        raise UserError(
            f"Could not load {flag} {location}: {error}\n"
            "Check the path or id. For a private or gated repository, run `hf auth login`."
        ) from error

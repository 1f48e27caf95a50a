"""Images that a caller in Python hands over: paths, PIL images, arrays and tensors, alone or in a list."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from hf_daod.core.errors import UserError
from hf_daod.core.records import Record
from hf_daod.data.files.kinds import is_video_name
from hf_daod.data.images.decoding import as_held
from hf_daod.data.images.pixels import from_values
from hf_daod.data.indexed import IndexedDataset

_CHANNELS = (1, 3, 4)  # grey, RGB and RGBA
_OVERSHOOT = 0.5 / 255  # by which floats may leave 0 to 1, as interpolation's rounding makes them


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")  # whoever holds a tensor has imported it
    return torch is not None and isinstance(value, torch.Tensor)


def are_given_images(data: Any) -> bool:
    """Whether this is an image in memory or a list. A lone path may be any dataset."""
    return isinstance(data, list | tuple | Image.Image | np.ndarray) or _is_tensor(data)


class GivenImages(IndexedDataset):
    """Each is named by its path, or else by its index. It is converted when it is reached, and never changed."""

    name, format, classes, category_ids = "the list", "images", (), ()

    def __init__(self, images: Any) -> None:
        self._images: Sequence[Any] = images if isinstance(images, list | tuple) else [images]
        self.size = len(self._images)

    def paths(self) -> list[str]:
        return [os.fspath(image) for image in self._images if isinstance(image, str | os.PathLike)]

    def __getitem__(self, index: int) -> Record:
        image, name = self._images[index], str(index)
        if isinstance(image, str | os.PathLike):
            return Record(Path(image).as_posix(), index + 1, _image_file(os.fspath(image)), None)
        if isinstance(image, np.ndarray) or _is_tensor(image):
            image = from_values(_as_integers(_channels_last(_as_array(image), name), name))
        elif not isinstance(image, Image.Image):
            raise UserError(
                f"The image {name} is of the type {type(image).__name__}. Give a path, a PIL image, an array or a "
                "tensor, or a list of them. hf_daod.predict also takes a `datasets` object."
            )
        return Record(name, index + 1, as_held(image, name), None)


def _image_file(location: str) -> Path:
    if "://" in location and not location.startswith("hf://"):
        raise UserError(f"{location} is an address. Download the image, and give its path or the PIL image.")
    path = Path(location).expanduser()
    if path.is_dir() or is_video_name(location) or location.startswith("hf://"):
        raise UserError(f"{location} is no image. For a folder, video or dataset, call hf_daod.predict(model, path).")
    return path


def _as_array(image: Any) -> np.ndarray:
    if not _is_tensor(image):
        return np.asarray(image)
    return (image.float() if image.is_floating_point() else image).numpy(force=True)  # NumPy has no bfloat16


def _channels_last(values: np.ndarray, name: str) -> np.ndarray:
    """(height, width) for grey, and otherwise (height, width, 3 or 4)."""
    shape = values.shape
    if values.ndim == 2 and values.size:
        return values
    if values.ndim != 3 or not values.size or not (shape[0] in _CHANNELS or shape[2] in _CHANNELS):
        raise UserError(
            f"The image {name} has the shape {shape}. Give (height, width), or three axes with 1, 3 or 4 channels "
            "first or last." + " For a batch, give list(batch)." * (values.ndim == 4)
        )
    if shape[0] in _CHANNELS and shape[2] in _CHANNELS:
        raise UserError(
            f"The image {name} has the shape {shape}, so its channels may be first or last. Give a PIL image."
        )
    values = values if shape[2] in _CHANNELS else values.transpose(1, 2, 0)
    return values[..., 0] if values.shape[2] == 1 else values


def _as_integers(values: np.ndarray, name: str) -> np.ndarray:
    """Unsigned, of 8 or 16 bits."""
    if values.dtype.kind == "u" and values.dtype.itemsize <= 2:
        return values
    if values.dtype.kind not in "fb":
        raise UserError(
            f"The image {name} has the type {values.dtype}, which doesn't tell what white is. "
            "Give uint8, uint16, or floats from 0 to 1."
        )
    low, high = float(values.min()), float(values.max())
    if not (low > -_OVERSHOOT and high < 1 + _OVERSHOOT):
        raise UserError(
            f"The image {name} has floats from {low:g} to {high:g}. Give floats from 0 to 1, or uint8. "
            "Don't normalise them: the predictor does that."
        )
    return (values * np.float32(255)).round().astype(np.uint8)

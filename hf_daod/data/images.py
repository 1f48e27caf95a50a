"""Turn a record's image into pixels, as a viewer shows them."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from hf_daod.core.errors import UserError
from hf_daod.core.records import Record

MAX_PIXELS = 80_000_000  # below the size at which Pillow starts to warn
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif", ".ppm", ".pgm")

# What Pillow's decoders raise on damaged files.
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, struct.error)
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImage(UserError):
    """An image that is missing, damaged or too large."""


class OversizedImage(UnreadableImage):
    """An image past `MAX_PIXELS`."""


class Header(NamedTuple):
    """What an image file says before its pixels."""

    width: int  # as displayed
    height: int
    orientation: int  # EXIF's, 1 to 8; from 5 on, the stored width and height are exchanged


def is_image_name(name: str) -> bool:
    """Whether a path with forward slashes names an image, and not a file that an operating system left beside one."""
    return name.lower().endswith(IMAGE_SUFFIXES) and is_visible(name)


def is_visible(path: str) -> bool:
    return not any(map(is_hidden, path.split("/")))


def is_hidden(part: str) -> bool:
    """Whether a file's or folder's own name marks it as a by-product: `._a.jpg`, `.cache`, `__MACOSX`."""
    return (part.startswith(".") and part not in (".", "..")) or part in ("__MACOSX", "@eaDir")


def decode(record: Record) -> Image.Image:
    """The image in 8-bit RGB, upright. What is transparent shows white."""
    with _opened(_content(record), record.name) as image:
        orientation = _orientation(image)
        image.load()
        rgb = _to_rgb(image)
    # Pillow turns a TIFF itself, while loading it.
    turned = orientation == 1 or image.format == "TIFF"
    return rgb if turned else rgb.transpose(_TRANSPOSES[orientation])


def image_size(record: Record) -> tuple[int, int]:
    """(width, height) as displayed, without decoding."""
    return read_header(_content(record), record.name)[:2]


def read_header(source: str | Path | bytes, name: str) -> Header:
    """The header of a file or of its content. `name` is for the error."""
    with _opened(source, name) as image:
        orientation = _orientation(image)
        # Pillow gives a TIFF's size as displayed, and any other's as stored.
        width, height = image.size[::-1] if orientation >= 5 and image.format != "TIFF" else image.size
    return Header(width, height, orientation)


def read_values(path: str) -> np.ndarray:
    """(height, width): the numbers that a mask stores."""
    with _opened(path, path) as image:
        if len(image.getbands()) > 1:
            raise ValueError("a mask has one channel, and this is in colour")
        return np.asarray(image)


def _content(record: Record) -> Path | bytes:
    return record.image() if callable(record.image) else record.image


@contextmanager
def _opened(source: str | Path | bytes, name: str) -> Iterator[Image.Image]:
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            image = Image.open(file)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise OversizedImage(
            f"The image {name} is past the limit of {MAX_PIXELS:,} pixels. Shrink it or cut it into tiles."
        ) from None
    except _DAMAGE as error:
        reason = getattr(error, "strerror", None) or error
        if isinstance(error, UnidentifiedImageError):
            reason = "its content is in no known image format"
        raise UnreadableImage(f"Can't read the image {name}: {reason}. Replace or remove it.") from error


def _orientation(image: Image.Image) -> int:
    # The base method reads the header alone. PNG's own would decode the file to look behind the pixels.
    try:
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except _DAMAGE:  # viewers show an image whose EXIF block is damaged
        return 1
    return int(orientation) if orientation in _TRANSPOSES else 1


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would saturate
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F":  # by convention from 0 to 1, or else to 255
        values = np.nan_to_num(np.asarray(image))
        image = Image.fromarray((values * (255 if values.max() <= 1 else 1)).clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")

"""Turn a record's image into pixels, as a viewer shows them."""

import io
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin, UnidentifiedImageError

from hf_daod.core.errors import UserError
from hf_daod.core.records import Frame, Record
from hf_daod.data.images.pixels import deep_colour_layout, to_rgb

MAX_PIXELS = 500_000_000  # which take 2 GB, and twice that while they are turned or converted
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif", ".ppm", ".pgm")
OTHER_IMAGE_SUFFIXES = (
    *(".heic", ".heif", ".hif", ".jxl", ".jp2", ".j2k", ".jpe", ".mpo", ".tga", ".pnm", ".pbm", ".pfm", ".psd"),
    *(".exr", ".hdr", ".dcm", ".dicom", ".nii", ".nii.gz", ".fits"),
    *(".dng", ".raw", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),
)

# What Pillow's decoders raise on damaged files.
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, struct.error)
_PLAIN_NOTES = {"jfif", "jfif_version", "jfif_unit", "jfif_density", "dpi", "icc_profile", "gamma", "srgb"}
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


class UnsupportedImage(UnreadableImage):
    """An image of a kind that Pillow doesn't decode."""


def is_image_name(name: str) -> bool:
    """Whether a path with forward slashes names an image, and not a file that an operating system left beside one."""
    return name.lower().endswith(IMAGE_SUFFIXES) and is_visible(name)


def may_be_oversized(path: str) -> bool:
    """False for a PNG or JPEG file that is too short to hold `MAX_PIXELS`, which spares reading its header."""
    # At best, deflate packs 1,032 bytes of 8 pixels into one. JPEG takes a bit or more for each block of 64 pixels.
    return not path.lower().endswith((".png", ".jpg", ".jpeg")) or os.path.getsize(path) * 8 * 1032 > MAX_PIXELS


def is_visible(path: str) -> bool:
    return not any(map(is_hidden, path.split("/")))


def is_hidden(part: str) -> bool:
    """Whether a file's or folder's own name marks it as a by-product: `._a.jpg`, `.cache`, `__MACOSX`."""
    return (part.startswith(".") and part not in (".", "..")) or part in ("__MACOSX", "@eaDir")


def decode(record: Record, least_side: int | None = None) -> Image.Image:
    """The image in 8-bit RGB, upright. What is transparent shows white.

    With `least_side`, a JPEG may come smaller, which is several times as fast.
    """
    if isinstance(record.image, Frame):
        return record.image.pixels()
    if isinstance(record.image, Image.Image):
        return record.image
    with _opened(image_content(record), record.name) as (image, file):
        if least_side:
            image.draft(None, (least_side, least_side))
        return _upright_rgb(image, file)


def as_held(image: Image.Image, name: str) -> Image.Image | bytes:
    """A caller's image as `Record.image` takes it, so that it decodes as its file would."""
    with large_images, _explaining_damage(name):
        _check_size(image)
        if not image.width * image.height:
            raise ValueError("it has no pixels")
        if isinstance(image, ImageFile.ImageFile) and image.tile:  # not yet loaded
            if image.fp is None:
                raise ValueError("its file was closed before it was loaded")
            if deep_colour_layout(image) and image.tell() == 0:
                image.fp.seek(0)
                return image.fp.read()
        return _upright_rgb(image)


def _upright_rgb(image: Image.Image, file: IO[bytes] | None = None) -> Image.Image:
    orientation = _orientation(image)
    rgb = to_rgb(image, file)
    # Pillow turns a TIFF itself, while loading it.
    turned = orientation == 1 or image.format == "TIFF"
    return rgb if turned else rgb.transpose(_TRANSPOSES[orientation])


def thumbnail(record: Record, side: int) -> Image.Image:
    """Grey and square."""
    return decode(record, least_side=8 * side).convert("L").resize((side, side), Image.Resampling.BILINEAR)


def image_size(record: Record) -> tuple[int, int]:
    """(width, height) as displayed, without decoding."""
    if isinstance(record.image, Frame) and record.size:
        return record.size
    if isinstance(record.image, Image.Image):
        return record.image.size
    return read_header(image_content(record), record.name)[:2]


def read_header(source: str | Path | bytes, name: str) -> tuple[int, int, int]:
    """The width and height as displayed, and EXIF's orientation, of a file or its content. `name` is for the error."""
    with _opened(source, name) as (image, _):
        orientation = _orientation(image)
        # Orientations from 5 to 8 exchange the sides. Pillow gives a TIFF's size as displayed, and others' as stored.
        width, height = image.size[::-1] if orientation >= 5 and image.format != "TIFF" else image.size
    return width, height, orientation


def has_several_pages(path: str) -> bool:
    """A TIFF's smaller pages are previews of the first."""
    with _opened(path, path) as (image, _):
        if not getattr(image, "is_animated", False):
            return False
        size = image.size
        image.seek(1)
        return image.size == size


def read_values(path: str) -> np.ndarray:
    """(height, width): the numbers that a mask stores."""
    with _opened(path, path) as (image, _):
        if len(image.getbands()) > 1:
            raise ValueError("a mask has one channel, and this is in colour")
        return np.asarray(image)


def image_content(record: Record) -> Path | bytes:
    """The image's file, or its content, fetched if need be."""
    assert not isinstance(record.image, Frame | Image.Image), "a frame or an image in memory has no file"
    return record.image() if callable(record.image) else record.image


@contextmanager
def _opened(source: str | Path | bytes, name: str) -> Iterator[tuple[ImageFile.ImageFile, IO[bytes]]]:
    with (
        large_images,
        _explaining_damage(name),
        io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file,
    ):
        image = _identify(file, name)
        _check_size(image)
        yield image, file


class _LargeImages:
    """`MAX_PIXELS` stands in for Pillow's lower limit while any thread reads for us. Otherwise the caller's holds."""

    def __init__(self) -> None:
        self._lock, self._readers, self._own = threading.Lock(), 0, Image.MAX_IMAGE_PIXELS

    def __enter__(self) -> None:
        with self._lock:
            if not self._readers:
                self._own, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
            self._readers += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._readers -= 1
            if not self._readers:
                Image.MAX_IMAGE_PIXELS = self._own


large_images = _LargeImages()


def _check_size(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError


@contextmanager
def _explaining_damage(name: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise OversizedImage(
            f"The image {name} is past the limit of {MAX_PIXELS:,} pixels. Shrink it, or cut it into parts."
        ) from None
    except _DAMAGE as error:
        reason = getattr(error, "strerror", None) or error
        if isinstance(error, UnidentifiedImageError):
            reason = "its content is in no known image format"
        raise UnreadableImage(f"Can't read the image {name}: {reason}. Replace or remove it.") from error


def _identify(file: IO[bytes], name: str) -> ImageFile.ImageFile:
    try:
        return Image.open(file)
    except UnidentifiedImageError:
        file.seek(0)
        head = file.read(12)
        if head.startswith(tuple(TiffImagePlugin.PREFIXES)):
            kind = "a TIFF with float colour or extra bands, or a damaged one"
        elif head[4:] in (b"ftypheic", b"ftypheix", b"ftypmif1") or name.lower().endswith(OTHER_IMAGE_SUFFIXES):
            kind = "in a format that isn't read, such as HEIC"
        else:
            raise
    raise UnsupportedImage(f"Can't read the image {name}: it is {kind}. Convert it to an RGB or grey PNG.")


def _orientation(image: Image.Image) -> int:
    if image.format in ("JPEG", "PNG") and image.info.keys() <= _PLAIN_NOTES:
        return 1  # looking for absent EXIF would take a fifth of a header's time
    # The base method reads the header alone. PNG's own would decode the file to look behind the pixels.
    try:
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except _DAMAGE:  # viewers show an image whose EXIF block is damaged
        return 1
    return int(orientation) if orientation in _TRANSPOSES else 1

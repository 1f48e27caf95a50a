"""Bring any image to 8-bit RGB with its contrast. `reporting/read_image.py.jinja` says the same for the card."""

import re
from typing import IO

import numpy as np
from PIL import Image

_OUTLIERS = 0.02  # of the distinct values, at each end. So a border or a no-data value counts once, whatever its area.
_ENOUGH_CONTRAST = 0.25  # of the range from black to white
_ROWS_AT_A_TIME = 256
_DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")  # Pillow's names for 16 bits a band, by byte order


def deep_colour_layout(image: Image.Image) -> str | None:
    """Of a file with 16-bit colour that is not yet loaded. Loading drops half of the bits."""
    found = _DEEP_COLOUR.search(str(getattr(image, "tile", [])[:1]))
    return found[0] if found else None


def from_values(values: np.ndarray) -> Image.Image:
    """As a PNG file of them is read. They are uint8 or uint16, and (height, width) or (height, width, 3 or 4)."""
    if values.dtype.itemsize == 1:
        return Image.fromarray(values)
    image = _eight_bits(values if values.ndim == 2 else values[..., :3])
    if values.shape[2:] == (4,):
        image.putalpha(Image.fromarray((values[..., 3] >> 8).astype(np.uint8)))
    return image


def to_rgb(image: Image.Image, file: IO[bytes] | None = None) -> Image.Image:
    """`file` is what the image has been opened from, if it is not yet loaded. The result may be `image` itself."""
    deep_colour = deep_colour_layout(image)
    image.load()
    shown: Image.Image = image
    if image.mode.startswith(("I", "F")):
        shown = _eight_bits(np.asarray(image))
    elif deep_colour and file is not None:
        shown = _eight_bits((np.asarray(image, np.uint16) << 8 | _low_bytes(file, deep_colour))[..., :3])
    if image.mode == "RGBA" and not _fourth_band_is_alpha(image):
        return shown.convert("RGB")
    if image.mode == "RGBA" and shown is not image:
        shown.putalpha(image.getchannel("A"))
    if shown.has_transparency_data:
        layer = shown if shown.mode == "RGBA" else shown.convert("RGBA")
        shown = Image.new("RGB", layer.size, "white")
        shown.paste(layer, mask=layer)
    return shown if shown.mode == "RGB" else shown.convert("RGB")


def shared_pixels(image: Image.Image) -> np.ndarray:
    """An RGB image's own memory, read-only: (height, width, 4), with a filler last. ValueError if it lies in pieces."""
    import pyarrow as pa  # which reading files needn't pay for

    return pa.array(image).values.to_numpy().reshape(image.height, image.width, 4)


def stretch_of(values: np.ndarray) -> tuple[float, float]:
    """The values that become black and white: those of their type, if that scale shows them well."""
    levels = np.unique(values[np.isfinite(values)] if values.dtype.kind == "f" else values)
    low, high = np.quantile(levels if len(levels) else [0], (_OUTLIERS, 1 - _OUTLIERS), method="nearest").tolist()
    white = 65535 if values.dtype.kind != "f" else 1 if high <= 1 else 255
    shows_well = low >= 0 and high <= white and high - low > _ENOUGH_CONTRAST * white
    return (0, white) if low == high or shows_well else (low, high)


def stretched(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """As uint8. A few rows at a time, since floats of a large image would fill the memory."""
    result = np.empty(values.shape, np.uint8)
    for rows in (slice(top, top + _ROWS_AT_A_TIME) for top in range(0, len(values), _ROWS_AT_A_TIME)):
        fractions = (np.nan_to_num(values[rows].astype(np.float64), nan=low).clip(low, high) - low) / (high - low)
        result[rows] = (255 * fractions).round()
    return result


def _eight_bits(values: np.ndarray) -> Image.Image:
    return Image.fromarray(stretched(values, *stretch_of(values)))


def _low_bytes(file: IO[bytes], layout: str) -> np.ndarray:
    """Pillow keeps only the high byte of 16-bit colour. Told the opposite byte order, it keeps the low one."""
    opposite = layout[:-1] + ("L" if layout.endswith("B") else "B")
    image = Image.open(file)
    image.tile = [
        tile._replace(args=(opposite, *tile.args[1:]) if isinstance(tile.args, tuple) else opposite)
        for tile in image.tile
    ]
    return np.asarray(image)


def _fourth_band_is_alpha(image: Image.Image) -> bool:
    """Programs tag a TIFF's near-infrared band as alpha. Real transparency is mostly all or nothing."""
    if image.format != "TIFF":
        return True
    counts = image.getchannel("A").histogram()
    return counts[255] > 0 and counts[0] + counts[255] > sum(counts) / 2

"""Generated changes of domain. Each takes and gives (height, width, 3) floats from 0 to 1."""

import io
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter

from hf_daod.core.files import atomic

Shift = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def _picture(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray((pixels.clip(0, 1) * 255).round().astype(np.uint8))


def _rain(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    picture = _picture(0.15 + 0.6 * pixels)
    draw = ImageDraw.Draw(picture, "RGBA")
    for x, y in rng.uniform(-0.1, 1, (110, 2)) * picture.size:
        draw.line((x, y, x + 3, y + 12), (230, 235, 245, 130))
    return np.asarray(picture) / 255


def _compression(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    file = io.BytesIO()
    _picture(pixels).save(file, "JPEG", quality=4)
    return np.asarray(Image.open(file)) / 255


def _glare(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    rows, columns = np.indices(pixels.shape[:2]) / np.reshape(pixels.shape[:2], (2, 1, 1))
    veil = 0.85 * np.exp(-((columns - rng.random()) ** 2 + (rows - 0.3) ** 2) / 0.5)[..., None]
    return pixels * (1 - veil) + veil * (1, 0.95, 0.8)


SHIFTS: dict[str, Shift] = {
    "blur": lambda pixels, rng: gaussian_filter(pixels, (len(pixels) / 80,) * 2 + (0,)),
    "darkness": lambda pixels, rng: 0.3 * pixels + rng.normal(0, 0.015, pixels.shape),
    "cast": lambda pixels, rng: pixels * (0.65, 1, 0.8),
    "noise": lambda pixels, rng: pixels + rng.normal(0, 0.15, pixels.shape),
    "night": lambda pixels, rng: pixels**2 * (0.35, 0.4, 0.6) + rng.normal(0, 0.025, pixels.shape),
    "rain": _rain,
    "compression": _compression,
    "glare": _glare,
    "negative": lambda pixels, rng: 1 - pixels,
}


def write_shifted(original: Path, shift: str, folder: Path) -> None:
    """Copy a YOLO dataset with its images changed."""
    with atomic(folder) as draft:
        for path in filter(Path.is_file, original.rglob("*")):
            copy = draft / path.relative_to(original)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix in (".jpg", ".png"):
                rng = np.random.default_rng(zlib.crc32(path.relative_to(original).as_posix().encode()))
                pixels = np.asarray(Image.open(path).convert("RGB")) / 255
                _picture(SHIFTS[shift](pixels, rng)).save(copy, quality=95, compress_level=1)
            else:
                copy.write_bytes(path.read_bytes())

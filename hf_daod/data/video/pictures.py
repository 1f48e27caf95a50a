"""A decoded frame as a player shows it."""

import threading
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from PIL import Image

_HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
_TO_SDR = {"dst_color_trc": ColorTrc.BT709, "dst_color_primaries": ColorPrimaries.BT709}
_LEAST_CELL, _MOST_CELLS = 4, 240  # pixels a side; along the longer side
# By the signs of the display matrix's a, b, c and d.
_TRANSPOSES = {
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


@lru_cache(maxsize=64)
def _reformatter(*purpose: object) -> VideoReformatter:
    """One serves one thread, and keeps its tables while frames stay alike. Those for HDR take seconds to make."""
    return VideoReformatter()


def _converted(frame: av.VideoFrame, size: tuple[int, int], format: str, **settings: Any) -> np.ndarray:
    reformatter = _reformatter(threading.get_ident(), frame.width, frame.height, frame.color_trc, size, format)
    return reformatter.reformat(frame, *size, format, threads=1, **settings).to_ndarray()


@dataclass(frozen=True)
class Display:
    """How a video's frames are shown. Frames of another size than the first are scaled to it."""

    unturned: tuple[int, int]  # width and height, with square pixels
    transpose: Image.Transpose | None
    exchanges_sides: bool

    @classmethod
    def of(cls, first: av.VideoFrame, pixel_aspect: av.AVRational) -> "Display":
        aspect = pixel_aspect if pixel_aspect and 1 / 4 <= pixel_aspect <= 4 else 1
        signs: tuple[int, ...] = (1, 0, 0, 1)
        if (matrix := first.side_data.get("DISPLAYMATRIX")) is not None:
            linear = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].astype(float)
            signs = tuple(np.round(linear / max(1, np.abs(linear).max())).astype(int).tolist())
        transpose = _TRANSPOSES.get(signs)  # type: ignore[arg-type]
        return cls((round(first.width * aspect), first.height), transpose, transpose is not None and not signs[0])

    @property
    def size(self) -> tuple[int, int]:
        return self.unturned[::-1] if self.exchanges_sides else self.unturned

    def show(self, frame: av.VideoFrame) -> Image.Image:
        colours = _TO_SDR if frame.color_trc in _HDR else {}
        # (height, width, 4), as Pillow stores RGB
        pixels = _converted(frame, (frame.width, frame.height), "rgba", interpolation="BICUBIC", **colours)
        # The two fields of an interlaced frame show two moments, and together a comb. One is stretched.
        pixels = np.ascontiguousarray(pixels[::2] if frame.interlaced_frame else pixels)
        image = Image.frombytes("RGB", (frame.width, len(pixels)), pixels.data, "raw", "RGBX")
        image = image if image.size == self.unturned else image.resize(self.unturned)
        return image if self.transpose is None else image.transpose(self.transpose)

    def cells(self, frame: av.VideoFrame) -> np.ndarray:
        """(3, rows, columns) uint8: means of Y, U and V, which average noise out and keep a small object."""
        side = max(_LEAST_CELL, max(self.unturned) / _MOST_CELLS)
        width, height = (max(2, round(length / side / 2) * 2) for length in self.unturned)
        return _converted(frame, (width, height), "yuv444p", interpolation="AREA")

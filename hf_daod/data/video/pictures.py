"""A decoded frame as a player shows it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import av
import numpy as np
from PIL import Image

from hf_daod.data.video.colours import Stretch, as_rgbx, converted, deep_pixels, is_deep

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


@dataclass(frozen=True)
class Display:
    """How a video's frames are shown. Frames of another size than the first are scaled to it."""

    unturned: tuple[int, int]  # width and height, with square pixels
    transpose: Image.Transpose | None
    exchanges_sides: bool
    stretch: Callable[[], Stretch | None]  # one for all frames of a deep video, found when first needed

    @classmethod
    def of(cls, first: av.VideoFrame, pixel_aspect: av.AVRational, stretch: Callable[[], Stretch | None]) -> "Display":
        aspect = pixel_aspect if pixel_aspect and 1 / 4 <= pixel_aspect <= 4 else 1
        signs: tuple[int, ...] = (1, 0, 0, 1)
        if (matrix := first.side_data.get("DISPLAYMATRIX")) is not None:
            linear = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].astype(float)
            signs = tuple(np.round(linear / max(1, np.abs(linear).max())).astype(int).tolist())
        transpose = _TRANSPOSES.get(signs)  # type: ignore[arg-type]
        unturned, exchanges_sides = (round(first.width * aspect), first.height), transpose is not None and not signs[0]
        return cls(unturned, transpose, exchanges_sides, cache(stretch) if is_deep(first) else lambda: None)

    @property
    def size(self) -> tuple[int, int]:
        return self.unturned[::-1] if self.exchanges_sides else self.unturned

    def show(self, frame: av.VideoFrame) -> Image.Image:
        pixels = as_rgbx(frame, self.stretch())
        # The two fields of an interlaced frame show two moments, and together a comb. One is stretched.
        pixels = np.ascontiguousarray(pixels[::2] if frame.interlaced_frame else pixels)
        image = Image.frombytes("RGB", (frame.width, len(pixels)), pixels.data, "raw", "RGBX")
        image = image if image.size == self.unturned else image.resize(self.unturned)
        return image if self.transpose is None else image.transpose(self.transpose)

    def cells(self, frame: av.VideoFrame) -> np.ndarray:
        """uint8: the means of each channel in small cells, which average noise out and keep a small object."""
        side = max(_LEAST_CELL, max(self.unturned) / _MOST_CELLS)
        width, height = (max(2, round(length / side / 2) * 2) for length in self.unturned)
        if (stretch := self.stretch()) is not None:
            return deep_pixels(frame, (width, height), stretch, "AREA")
        return converted(frame, (width, height), "yuv444p", interpolation="AREA")

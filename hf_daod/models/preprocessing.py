"""How a model wants its images: the settings of its processor."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from PIL.Image import Resampling
from transformers.image_transforms import get_size_with_aspect_ratio

from hf_daod.core.structures import Size

PAPER_SIZE = {"shortest_edge": 800, "longest_edge": 1333}


def size_rule(short_side: int, long_side: int | None = None) -> dict[str, int]:
    """The processor's `size` for a short side. The long side's limit defaults to the papers' proportion."""
    scaled = short_side * PAPER_SIZE["longest_edge"] // PAPER_SIZE["shortest_edge"]
    return {"shortest_edge": short_side, "longest_edge": long_side or scaled}


@dataclass(frozen=True)
class Preprocessing:
    size: Mapping[str, int] = field(default_factory=PAPER_SIZE.copy)  # a processor's `size`, in any of its three forms
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # of pixels from 0 to 1
    deviation: tuple[float, ...] = (0.229, 0.224, 0.225)
    resample: Resampling = Resampling.BILINEAR
    antialias: bool = True
    pad_size: Size | None = None  # of the canvas, where the processor always pads to one
    resizes: bool = True  # otherwise images keep their size, and `size` only says what to expect
    tile: int | None = None  # pixels a side. A larger image is seen in tiles, and the rest holds for each of those.

    def with_size(self, size: Mapping[str, int]) -> "Preprocessing":
        return replace(self, size=size, pad_size=None, resizes=True)

    def canvas_at(self, short_side: int, long_side: int | None) -> Size:
        """In the proportions of its own canvas or fixed size, if it has one."""
        height, width = self.pad_size or self.fixed_size or (1, 1)
        sides = short_side, long_side or round(short_side * max(height, width) / min(height, width))
        return sides if height <= width else sides[::-1]

    def on_canvas(self, canvas: Size) -> "Preprocessing":
        return replace(self.with_size({"max_height": canvas[0], "max_width": canvas[1]}), pad_size=canvas)

    @property
    def fixed_size(self) -> Size | None:
        """The size that every image is stretched to, if there is one."""
        return (self.size["height"], self.size["width"]) if self.resizes and "height" in self.size else None

    @property
    def short_side(self) -> int:
        return min(self.size.values())

    @property
    def long_side(self) -> int:
        return max(self.size.values())

    def resized(self, size: Size) -> Size:
        """The size that the stock processor gives an image, to the pixel."""
        rule = self.size
        if self.fixed_size or not self.resizes:
            return self.fixed_size or size
        if "max_height" in rule:
            scale = min(rule["max_height"] / size[0], rule["max_width"] / size[1])
            height, width = int(size[0] * scale), int(size[1] * scale)
        else:
            height, width = get_size_with_aspect_ratio(size, rule["shortest_edge"], rule["longest_edge"])
        return max(height, 1), max(width, 1)

"""Boxes on images, and images side by side."""

import colorsys
from collections.abc import Sequence
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

from hf_daod.core.records import EVERY_CLASS

SMALLEST_SIDE = 320  # pixels along the longer side; a smaller image is enlarged so that its labels fit
_GAP = 6  # pixels around each image of a grid
_GOLDEN_RATIO = 0.618033988749895  # as a step of hue, it keeps neighbouring labels far apart
_NO_CHARACTER = "\U0010ffff"  # no font has it, so it shows the square
_IGNORED = ("ignored", (170, 170, 170))


def class_colour(label: int) -> tuple[int, int, int]:
    """A light colour that black text is legible on."""
    red, green, blue = colorsys.hsv_to_rgb((0.12 + label * _GOLDEN_RATIO) % 1, 0.55, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def drawn_name(label: int, classes: Sequence[str]) -> str:
    """A class's name, or its position from 1 where the font would show squares, as for Chinese."""
    return classes[label] if all(map(_has_glyph, classes[label])) else f"#{label + 1}"


def draw(
    image: Image.Image, boxes: ArrayLike, labels: ArrayLike, classes: Sequence[str], scores: ArrayLike | None = None
) -> Image.Image:
    """A copy with (n, 4) corners drawn and named. A tiny image comes back enlarged by a whole factor."""
    zoom = -(-SMALLEST_SIDE // max(image.size))
    canvas = image.convert("RGB").resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)
    pen, font = ImageDraw.Draw(canvas), _font(max(11, max(canvas.size) // 70))
    thickness = max(2, max(canvas.size) // 500)
    corners = np.asarray(boxes, np.float64).reshape(-1, 4) * zoom
    confidences = None if scores is None else np.asarray(scores)
    tags = []
    for row in range(len(corners)) if confidences is None else np.argsort(confidences):  # the surest on top
        if not np.isfinite(corners[row]).all():
            continue
        label = int(np.asarray(labels)[row])
        name, colour = _IGNORED if label == EVERY_CLASS else (drawn_name(label, classes), class_colour(label))
        (left, top), (right, bottom) = np.sort(corners[row].reshape(2, 2).clip(0, np.subtract(canvas.size, 1)), axis=0)
        pen.rectangle((left, top, right, bottom), outline=colour, width=thickness)
        tags.append((left, top, name if confidences is None else f"{name} {confidences[row]:.2f}", colour))
    for left, top, text, colour in tags:  # after the boxes, so that no line crosses a name
        _, _, width, height = pen.textbbox((2, 1), text, font)
        x, y = max(0, min(left, canvas.width - width - 2)), max(0, top - height - 1)
        pen.rectangle((x, y, x + width + 1, y + height + 1), fill=colour)
        pen.text((x + 2, y + 1), text, "black", font)
    return canvas


def grid(images: Sequence[Image.Image], columns: int, captions: Sequence[str] | None = None) -> Image.Image:
    """Images in rows, each centred in a cell that fits the largest, with its caption above."""
    columns = min(columns, len(images))
    width, height = (max(sides) for sides in zip(*(image.size for image in images), strict=True))
    text_size = max(12, width // 40)
    header = text_size * 3 // 2 if captions else 0
    step_x, step_y = width + _GAP, header + height + _GAP
    sheet = Image.new("RGB", (columns * step_x + _GAP, -(-len(images) // columns) * step_y + _GAP), "white")
    pen, font = ImageDraw.Draw(sheet), _font(text_size)
    for place, image in enumerate(images):
        x, y = _GAP + place % columns * step_x, _GAP + place // columns * step_y
        sheet.paste(image, (x + (width - image.width) // 2, y + header + (height - image.height) // 2))
        if captions:
            pen.text((x, y), _shortened(captions[place], font, width), "black", font)
    return sheet


def _shortened(text: str, font: ImageFont.FreeTypeFont, width: int) -> str:
    """One line that fits. The end is kept, since file names differ there."""
    line = "".join(each if _has_glyph(each) else f"<{ord(each):X}>" for each in " ".join(text.split()))
    candidates = [line, *(f"...{line[start:]}" for start in range(max(1, len(line) - width), len(line)))]
    return next((candidate for candidate in candidates if font.getlength(candidate) <= width), "")


@lru_cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """matplotlib's DejaVu Sans, which has Greek and Cyrillic letters. Importing matplotlib would take a second."""
    package = find_spec("matplotlib")
    assert package and package.origin
    return ImageFont.truetype(Path(package.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size)


@lru_cache(maxsize=4096)
def _has_glyph(character: str) -> bool:
    def shape(text: str) -> list[int]:
        return list(_font(12).getmask(text))

    return character.isascii() or (character.isprintable() and shape(character) != shape(_NO_CHARACTER))

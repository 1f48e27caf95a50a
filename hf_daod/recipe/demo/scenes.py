"""The demo's street scenes, clear or foggy. Scores are measured on them, so they must not change."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

CLASSES = ("car", "person", "sign")
WIDTH, HEIGHT = 128, 96
_OVERSAMPLING = 3  # drawn larger and scaled down, for smooth edges
_FOG_DENSITY = (0.8, 1.4)  # optical depth at the horizon

Colour = tuple[int, int, int]


@dataclass(frozen=True)
class Scene:
    image: Image.Image
    objects: list[tuple[int, float, float, float, float]]  # class, then centre and size relative to the image


class _Canvas:
    """Paints colour and distance together. Distance runs from 0 at the camera to 1 at the horizon."""

    def __init__(self) -> None:
        size = (WIDTH * _OVERSAMPLING, HEIGHT * _OVERSAMPLING)
        self.colours, self.distances = Image.new("RGB", size), Image.new("F", size, 1.0)
        self.frame, self.distance = (0.0, 0.0, float(WIDTH), float(HEIGHT)), 1.0

    def paint(self, shape: str, colour: Colour, *points: float) -> None:
        """`points` are x, y pairs relative to the current frame."""
        left, top, width, height = self.frame
        placed = ((np.reshape(points, (-1, 2)) * (width, height) + (left, top)) * _OVERSAMPLING).ravel().tolist()
        getattr(ImageDraw.Draw(self.colours), shape)(placed, fill=colour)
        getattr(ImageDraw.Draw(self.distances), shape)(placed, fill=self.distance)


def _colour(rng: np.random.Generator, low: int = 20, high: int = 235) -> Colour:
    red, green, blue = rng.integers(low, high, 3).tolist()
    return red, green, blue


def _near(rng: np.random.Generator, colour: Colour, spread: int = 20) -> Colour:
    red, green, blue = (np.array(colour) + rng.integers(-spread, spread) + rng.integers(-6, 7, 3)).clip(0, 255).tolist()
    return red, green, blue


def _distance(row: float, horizon: float) -> float:
    return 1 - 0.75 * (row - horizon) / (HEIGHT - horizon)


def _street(canvas: _Canvas, rng: np.random.Generator, horizon: float) -> None:
    skyline = horizon / HEIGHT
    canvas.paint("rectangle", _near(rng, (150, 190, 230)), 0, 0, 1, 1)
    left = -rng.uniform(0, 0.1)
    while left < 1:
        width, top = rng.uniform(0.1, 0.22), rng.uniform(0, 0.7 * skyline)
        canvas.paint("rectangle", _near(rng, (150, 135, 120), 50), left, top, left + width, skyline)
        glass = _near(rng, (80, 95, 115))
        for x in np.arange(left + 0.02, left + width - 0.03, 0.045):
            for y in np.arange(top + 0.03, skyline - 0.05, 0.07):
                canvas.paint("rectangle", glass, x, y, x + 0.02, y + 0.035)
        left += width + rng.uniform(0, 0.04)
    verge, road, middle = _near(rng, (105, 135, 85)), _near(rng, (105, 105, 110)), rng.uniform(0.35, 0.65)
    for row in range(int(horizon), HEIGHT):
        nearness = max(0.0, (row - horizon) / (HEIGHT - horizon))
        canvas.distance, top, bottom = _distance(row, horizon), row / HEIGHT, (row + 1) / HEIGHT
        canvas.paint("rectangle", verge, 0, top, 1, bottom)
        canvas.paint("rectangle", road, middle - 0.15 - 0.7 * nearness, top, middle + 0.15 + 0.7 * nearness, bottom)
        if int(8 * nearness**0.6) % 2:
            canvas.paint(
                "rectangle", (225, 225, 215), middle - 0.012 * nearness, top, middle + 0.012 * nearness, bottom
            )


def _car(canvas: _Canvas, rng: np.random.Generator) -> None:
    body, front = _colour(rng), rng.uniform(-0.08, 0.08)
    canvas.paint("polygon", body, 0.14 + front, 0.42, 0.3 + front, 0, 0.7 + front, 0, 0.86 + front, 0.42)
    canvas.paint("polygon", (185, 215, 235), 0.25 + front, 0.4, 0.35 + front, 0.1, 0.65 + front, 0.1, 0.75 + front, 0.4)
    canvas.paint("rectangle", body, 0, 0.4, 1, 0.82)
    for wheel in (0.12, 0.68):
        canvas.paint("ellipse", (20, 20, 22), wheel, 0.62, wheel + 0.2, 1)


def _person(canvas: _Canvas, rng: np.random.Generator) -> None:
    trousers = _colour(rng, 15, 110)
    canvas.paint("polygon", trousers, 0.2, 0.55, 0.55, 0.55, 0.38, 1, 0.08, 1)
    canvas.paint("polygon", trousers, 0.45, 0.55, 0.8, 0.55, 0.92, 1, 0.62, 1)
    canvas.paint("polygon", _colour(rng), 0.15, 0.22, 0.85, 0.22, 1, 0.6, 0, 0.6)
    canvas.paint("ellipse", _near(rng, (185, 140, 110), 50), 0.24, 0, 0.76, 0.24)


def _sign(canvas: _Canvas, rng: np.random.Generator) -> None:
    rim = _near(rng, (205, 40, 35) if rng.random() < 0.5 else (35, 75, 200))
    canvas.paint("rectangle", (55, 55, 60), 0.42, 0.4, 0.58, 1)
    canvas.paint("ellipse", rim, 0, 0, 1, 0.52)
    canvas.paint("ellipse", (240, 240, 235), 0.27, 0.14, 0.73, 0.38)


# By class: the painter, the height in pixels at the bottom of the image, and the width over the height.
_KINDS = ((_car, 27, 1.9), (_person, 42, 0.42), (_sign, 38, 0.52))


def _place(rng: np.random.Generator, horizon: float) -> list[tuple[int, float, float, float, float]]:
    """Class, left, top, width and height in pixels, farthest first. Objects barely overlap."""
    placed: list[tuple[int, float, float, float, float]] = []
    for _ in range(rng.integers(3, 8)):
        kind, nearness = int(rng.choice(3, p=(0.42, 0.33, 0.25))), rng.uniform(0.12, 0.98)
        height = _KINDS[kind][1] * (0.42 + 0.58 * nearness) * rng.uniform(0.9, 1.1)
        width = height * _KINDS[kind][2]
        left, top = rng.uniform(0, WIDTH - width), horizon + nearness * (HEIGHT - horizon) - height
        if not any(
            min(left + width, x + w) - max(left, x) > 2 and min(top + height, y + h) - max(top, y) > 4
            for _, x, y, w, h in placed
        ):
            placed.append((kind, left, top, width, height))
    return sorted(placed, key=lambda each: each[2] + each[4])


def make_scene(rng: np.random.Generator, foggy: bool, empty: bool = False) -> Scene:
    canvas, horizon = _Canvas(), rng.uniform(0.3, 0.42) * HEIGHT
    _street(canvas, rng, horizon)
    objects = []
    for kind, left, top, width, height in [] if empty else _place(rng, horizon):
        canvas.frame, canvas.distance = (left, top, width, height), _distance(top + height, horizon)
        _KINDS[kind][0](canvas, rng)
        objects.append((kind, (left + width / 2) / WIDTH, (top + height / 2) / HEIGHT, width / WIDTH, height / HEIGHT))
    pixels: np.ndarray = np.asarray(canvas.colours.reduce(_OVERSAMPLING), np.float32)
    if foggy:
        # Koschmieder's law: with distance, an object's own light gives way to the air's.
        through = np.exp(-rng.uniform(*_FOG_DENSITY) * np.asarray(canvas.distances.reduce(_OVERSAMPLING)))[..., None]
        pixels = pixels * through + np.array(_near(rng, (205, 208, 212), 12)) * (1 - through)
    pixels = pixels + rng.normal(0, 2, pixels.shape)
    return Scene(Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8)), objects)


def write_scenes(folder: Path, foggy: bool, train: int = 800, val: int = 200, first: int = 0) -> None:
    """A YOLO dataset, each split numbered from `first`. No scene stands in two splits, or in both kinds of weather."""
    for number, (split, count) in enumerate({"train": train, "val": val}.items()):
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for index in range(first, first + count):
            scene = make_scene(np.random.default_rng([foggy, number, index]), foggy)
            scene.image.save(folder / "images" / split / f"{index:04d}.png", compress_level=1)
            rows = (f"{kind} {x:.5f} {y:.5f} {w:.5f} {h:.5f}\n" for kind, x, y, w, h in scene.objects)
            (folder / "labels" / split / f"{index:04d}.txt").write_text("".join(rows))
    (folder / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: [{', '.join(CLASSES)}]\n")

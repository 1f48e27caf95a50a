"""A dataset of large images, seen as their tiles."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count, islice
from statistics import mean

import numpy as np
from PIL import Image, ImageChops, ImageFilter

from hf_daod.core.records import CONFIDENT, Annotations, Cursor, Dataset, Detections, Record
from hf_daod.core.tiling import OVERLAP, Grid
from hf_daod.data.cleaning import box_areas
from hf_daod.data.images.decoding import UnreadableImage, decode, image_size
from hf_daod.data.indexed import listed
from hf_daod.data.video.facts import expected_images

_LEAST_VISIBLE = 0.3  # of an object's area, or a tile doesn't count it
_WHOLE_SIDE = 1000  # pixels that the short side of a whole view keeps, at least
_LEAST_IN_WHOLE = 0.01  # of its short side. Smaller objects are left to the tiles.
_EMPTY_PER_BUSY = 0.25  # tiles of an image, at most
_STANDS_OUT, _NOISE = 1.5, 4  # times the contrast of an image's plainest tiles, plus so many grey levels
_TEXTURE, _LEAST_CHANCE = 12, 0.2  # with such contrast even the plainest tiles may have objects
_CELLS, _SURROUND = 64, 4  # along a tile's side; and the radius in cells within which contrast is measured
# Cursors count in these, so a change breaks resuming.
_LEAST_DRAWN, _PIXELS_PER_DRAWN = 16, 400_000  # tiles of a decoded image, which so costs about as much for each
_MOST_MIXED, _MOST_HELD_PIXELS = 8, 32_000_000  # images whose tiles are shuffled together, and of those tiles
_IMAGES_COUNTED = 9


def _shown(record: Record, size: tuple[int, int], tile: np.ndarray) -> Record:
    """With the record's labels as they lie in a tile of its image."""

    def clipped(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inside = (boxes - np.tile(tile[:2], 2)).clip(0, np.tile(tile[2:] - tile[:2], 2))
        return inside, box_areas(inside) / box_areas(boxes).clip(min=1e-9)

    if (objects := record.annotations) is not None:
        boxes, seen = clipped(objects.boxes)
        kept = seen > np.where(objects.crowd, 0, _LEAST_VISIBLE)
        record = replace(record, annotations=_only(replace(objects, boxes=boxes, areas=objects.areas * seen), kept))
    if (external := record.external) is not None:
        boxes, seen = clipped(external.boxes * (size * 2))
        moved = replace(external, boxes=boxes / np.tile(tile[2:] - tile[:2], 2))
        record = replace(record, external=moved.only(seen > _LEAST_VISIBLE))
    return record


def _only(objects: Annotations, kept: np.ndarray) -> Annotations:
    return Annotations(**{field: values[kept] for field, values in vars(objects).items()})


def as_tile(record: Record, image: Image.Image, tile: np.ndarray) -> Record:
    """Without labels. `image` is the record's, decoded."""
    left, top, right, bottom = tile.tolist()
    name = f"{record.key}#xywh={left},{top},{right - left},{bottom - top}"
    return Record(name, record.id, image.crop((left, top, right, bottom)), None, size=(right - left, bottom - top))


def whole_view(record: Record, image: Image.Image, side: int) -> Record:
    """Shrunk to what a detector may use of it, with the labels that can still be seen."""
    small = image.reduce(max(1, min(image.size) // max(side, _WHOLE_SIDE)))
    if (objects := record.annotations) is not None:
        scale = np.divide(small.size, image.size)
        objects = replace(objects, boxes=objects.boxes * np.tile(scale, 2), areas=objects.areas * scale.prod())
        objects = _only(objects, _longest_sides(objects.boxes) > _LEAST_IN_WHOLE * min(small.size))
    return Record(f"{record.key}#whole", record.id, small, objects, record.external, small.size)


def _longest_sides(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).max(1)


def _has_large_objects(record: Record, grid: Grid) -> bool:
    if (objects := record.annotations) is not None:
        return bool((_longest_sides(objects.boxes[~objects.crowd]) > grid.side).any())
    external = (record.external or Detections.from_rows([])).above(CONFIDENT)
    return bool((_longest_sides(external.boxes * (grid.size * 2)) > grid.side).any())


def _chances_by_contrast(image: Image.Image, grid: Grid) -> np.ndarray:
    """A tile is busy if something differs from its surroundings more than in the plainest tiles."""
    grey = image.reduce(cell := max(2, grid.side // _CELLS)).convert("L")
    contrast = np.asarray(ImageChops.difference(grey, grey.filter(ImageFilter.BoxBlur(_SURROUND))))
    # Half of what two tiles share belongs to each.
    cores = grid.boxes + round(OVERLAP / 2 * grid.side) * np.array([1, 1, -1, -1]) * (grid.boxes != (0, 0, *grid.size))
    peaks = np.array([contrast[top:bottom, left:right].max(initial=0) for left, top, right, bottom in cores // cell])
    is_busy = peaks > _STANDS_OUT * np.quantile(peaks, 0.05) + _NOISE
    return np.maximum(_chances(is_busy), _LEAST_CHANCE * (peaks > _TEXTURE))


def _chances(is_busy: np.ndarray) -> np.ndarray:
    """(tiles,) up to 1: how often each is taken. They sum to 1 or more."""
    busy, empty = int(is_busy.sum()), max(1, int((~is_busy).sum()))
    return np.where(is_busy, 1, min(1, (_EMPTY_PER_BUSY * busy or 1) / empty))


def _with_objects(objects: Annotations, grid: Grid) -> np.ndarray:
    return np.bincount(grid.nearest(objects.boxes[~objects.crowd]), minlength=len(grid)) > 0


def _drawn(chances: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """Places, each by its chance. All chances shrink alike to give no more than `most`."""
    order = rng.permutation(len(chances))
    reached = np.floor(rng.random() + chances[order].cumsum() * min(1, most / chances.sum()))
    return order[np.diff(reached, prepend=0) > 0]


def some_tiles(
    record: Record, side: int | None, rng: np.random.Generator | None = None, also_whole: bool = False
) -> list[Record]:
    """Few of them are empty. An image no larger than a tile stays as it is."""
    rng = rng or np.random.default_rng(0)
    try:
        if side is None or max(record.size or image_size(record)) <= side:
            return [record]
        image = decode(record)
    except UnreadableImage:
        return [record]  # whoever reads it names and counts it
    grid, objects = Grid(size := image.size, side), record.annotations
    chances = _chances_by_contrast(image, grid) if objects is None else _chances(_with_objects(objects, grid))
    views = [whole_view(record, image, side)] if also_whole or _has_large_objects(record, grid) else []
    for tile in grid.boxes[_drawn(chances, max(_LEAST_DRAWN, size[0] * size[1] // _PIXELS_PER_DRAWN), rng)]:
        unplaced = replace(as_tile(record, image, tile), annotations=objects, external=record.external)
        views.append(_shown(unplaced, size, tile))
    return views


class Tiled(Dataset):
    """Each visit to an image decodes it once, and draws `some_tiles`."""

    def __init__(self, images: Dataset, side: int, also_whole: bool = False) -> None:
        """Otherwise an image is seen whole only if its labels have an object that is larger than a tile."""
        self.images, self.side, self.also_whole, self.size = images, side, also_whole, None
        self.name, self.format, self.revision = images.name, images.format, images.revision
        self.classes, self.category_ids = images.classes, images.category_ids

    def expected_tiles(self) -> int | None:
        """In an epoch, judging by the first images. Without labels, the empty ones count too."""
        if (images := expected_images(self.images)) is None:
            return None
        counts = []
        for record in islice(listed(self.images), _IMAGES_COUNTED):
            with suppress(UnreadableImage):
                grid, objects = Grid(record.size or image_size(record), self.side), record.annotations
                counts.append(len(grid) if objects is None else float(_chances(_with_objects(objects, grid)).sum()))
        return round(images * mean(counts or [1]))

    def targets(self) -> Sequence[Dataset]:
        return [Tiled(target, self.side, self.also_whole) for target in self.images.targets()]

    def __iter__(self) -> Iterator[Record]:
        """One visit to each image."""
        rng = np.random.default_rng(0)
        return (view for record in self.images for view in some_tiles(record, self.side, rng, self.also_whole))

    def endless(
        self, seed: int, cursor: Cursor = None, shard: tuple[int, int] = (0, 1)
    ) -> Iterator[tuple[Record, Cursor]]:
        """The cursor has the images' own before a group of them, the group's number, and the tiles taken of it."""
        before, first, taken = cursor or (None, 0, 0)
        records = self.images.endless(seed, before, shard)
        for number in count(first):
            rng, views = np.random.default_rng([seed % 2**64, shard[0], number]), list[Record]()
            for record, after in islice(records, _MOST_MIXED):  # noqa: B007
                views += some_tiles(record, self.side, rng, self.also_whole)
                if len(views) * self.side**2 >= _MOST_HELD_PIXELS:
                    break
            for place, index in enumerate(rng.permutation(len(views))[taken:], taken + 1):
                yield views[index], [before, number, place]
            before, taken = after, 0


def with_tiles(dataset: Dataset, side: int | None, also_whole: bool = False) -> Dataset:
    return dataset if side is None else Tiled(dataset, side, also_whole)

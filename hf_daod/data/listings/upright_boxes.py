"""Bring a listing's boxes into the pixels of each image as a viewer shows it."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hf_daod.data.cleaning import CROWDED, CROWDED_FROM, clean_boxes, fill_areas
from hf_daod.data.files.cache import Arrays, cached_arrays
from hf_daod.data.formats.coco_schema import refuse_corners
from hf_daod.data.images.decoding import OversizedImage, UnreadableImage, read_header
from hf_daod.data.listings.listing import Listing, Objects

UNSIZED = "images whose relative boxes can't be scaled, since the file is missing or unreadable"
RESIZED = "images resized since labelling, boxes scaled with them"
MISSTATED = "images of another shape than their labels state, boxes taken as they are"
_CACHE_FROM = 1000  # images; fewer headers are read in a moment


def place_objects(listing: Listing, objects: Objects, problems: Counter[str]) -> tuple[Objects, np.ndarray]:
    """The objects scaled, turned and cleaned, ordered by image. Adds to `problems`.

    Also gives (images, 2) widths and heights: as shown, as stated where the file is missing, or else 0.
    """
    headers = read_headers(listing.paths)
    shown, orientations = headers[:, :2], headers[:, 2]  # a size of 0 is unknown
    stated = np.zeros_like(shown) if listing.stated_sizes is None else listing.stated_sizes
    has_shown, has_stated = shown.min(1) > 0, stated.min(1) > 0
    owners, boxes, areas = objects.owners, objects.values.boxes, objects.values.areas
    if objects.may_be_corners:
        frames = np.where(has_stated[:, None], stated, shown)[owners]
        refuse_corners(boxes, frames, listing.label_file, ", or say what they are with --box_format xyxy or xywh")

    if objects.relative:
        boxes = boxes * np.tile(np.where(shown > 0, shown, 1), 2)[owners]
        problems += Counter({UNSIZED: len(np.unique(owners[~has_shown[owners]]))})
    elif (differs := has_shown & has_stated & (stated != shown).any(1)).any():
        # The stated size is that of the stored pixels, so the labelling tool ignored EXIF.
        turned = differs & (orientations >= 5) & (stated[:, ::-1] == shown).all(1)
        scales = shown / np.maximum(stated, 1)
        resized = differs & ~turned & (np.abs(stated[:, 1] * scales[:, 0] - shown[:, 1]) <= 1 + scales[:, 1])
        scales[~resized] = 1
        boxes, areas = boxes * np.tile(scales, 2)[owners], areas * scales.prod(1)[owners]
        rows = turned[owners]
        boxes[rows] = _turn(boxes[rows], shown[owners[rows]], orientations[owners[rows]])
        problems += Counter({RESIZED: int(resized.sum()), MISSTATED: int((differs & ~turned & ~resized).sum())})

    boxes, keep = clean_boxes(boxes, np.where(has_shown[:, None], shown, stated)[owners], problems)
    placed = replace(objects, values=replace(objects.values, boxes=boxes, areas=fill_areas(areas, boxes)))
    kept = np.flatnonzero(keep)
    problems += Counter({CROWDED: int((np.bincount(owners[kept]) >= CROWDED_FROM).sum())})
    unread = np.flatnonzero(~has_shown & has_stated).tolist()
    missing = [row for row in unread if not os.path.exists(listing.paths[row])]
    shown[missing] = stated[missing]
    return placed.take(kept[np.argsort(owners[kept], kind="stable")]), shown


def _turn(boxes: np.ndarray, shown: np.ndarray, orientations: np.ndarray) -> np.ndarray:
    """Corners in stored pixels as displayed. EXIF's orientations 5 to 8 exchange the axes and mirror some."""
    corners = boxes[:, [1, 0, 3, 2]]
    mirrored = np.stack([np.isin(orientations, (6, 7)), np.isin(orientations, (7, 8))], axis=1)
    return np.where(np.tile(mirrored, 2), np.tile(shown, 2) - corners[:, [2, 3, 0, 1]], corners)


def read_headers(paths: Sequence[str]) -> np.ndarray:
    """(images, 3): displayed width, height and orientation, or zeros if unreadable. An oversized image raises."""

    def derive() -> Arrays:
        return {"headers": np.array([_header_or_zeros(path) for path in paths], np.int64).reshape(-1, 3)}

    return (cached_arrays("sizes", paths, derive) if len(paths) >= _CACHE_FROM else derive())["headers"]


def _header_or_zeros(path: str) -> tuple[int, int, int]:
    try:
        return read_header(path, path)
    except OversizedImage:
        raise
    except UnreadableImage:  # whoever decodes it reports it
        return 0, 0, 0

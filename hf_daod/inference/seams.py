"""Joins the detections of an image's tiles, so that each object comes out once. Boxes are in the image's pixels."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from hf_daod.core.records import Detections
from hf_daod.core.tiling import Grid
from hf_daod.data.cleaning import box_areas

_SAME_OBJECT = 0.5  # IoU, of the parts that lie in both tiles
_MARGIN = 0.03  # of a tile's side. A box that ends so near a seam may go on beyond it.
_CUT_VOTE = 0.5  # of a tile that sees an object cut, against 1 for one that sees it whole
_PIECE = 0.7  # the share of a cut box that lies in a large object, of which it is then a piece
_LEAST_PIECE = 0.6  # of a tile's side
_COINCIDENT, _RIVALS = 0.8, 8  # an IoU, and the nearest boxes that are tried for it
_AROUND = np.array([-1, 0, 1])


def _shared_areas(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(first, second)."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    return sides.clip(0).prod(-1)


def _neighbours(grid: Grid) -> Iterator[tuple[int, int, np.ndarray]]:
    """Each pair of tiles that overlap, with the corners of what they share."""
    for tile, own in enumerate(grid.boxes):
        later = tile + np.add.outer(np.arange(3) * grid.columns, np.arange(-2, 3)).ravel()
        for other in np.unique(later[(later > tile) & (later < len(grid))]).tolist():
            low, high = np.maximum(own[:2], grid.boxes[other, :2]), np.minimum(own[2:], grid.boxes[other, 2:])
            if (high > low).all():
                yield tile, other, np.concatenate([low, high])


def _objects(found: Detections, starts: np.ndarray, grid: Grid) -> np.ndarray:
    """(boxes,): a number that the boxes of one object share. Those of tile i begin at `starts[i]`."""

    def within(tile: int, region: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        parts = found.boxes[starts[tile] : starts[tile + 1]].clip(region[[0, 1, 0, 1]], region[[2, 3, 2, 3]])
        rows = np.flatnonzero(box_areas(parts) > 0)
        return rows + starts[tile], parts[rows]

    links = [np.empty((2, 0), int)]
    for first, second, region in _neighbours(grid):
        (rows, ours), (columns, theirs) = within(first, region), within(second, region)
        if not (len(rows) and len(columns)):
            continue
        shared = _shared_areas(ours, theirs)
        ious = shared / (box_areas(ours)[:, None] + box_areas(theirs) - shared)
        is_same = (ious > _SAME_OBJECT) & (found.labels[rows, None] == found.labels[columns])
        fits = is_same * ious * found.scores[rows, None] * found.scores[columns]
        best = fits.argmax(1)
        mutual = (fits.argmax(0)[best] == np.arange(len(rows))) & fits.any(1)
        links.append(np.stack([rows[mutual], columns[best[mutual]]]))
    pairs = np.hstack(links)
    return connected_components(coo_array((np.ones(pairs.shape[1]), tuple(pairs)), (len(found),) * 2))[1]


def _are_cut(ends: np.ndarray, spans: np.ndarray, length: int, side: int) -> np.ndarray:
    """(..., 2): whether each end of a box reaches a seam of its tile. Both are along one axis of this `length`."""
    return ((ends - spans) * (1, -1) < _MARGIN * side) & (spans != (0, length))


def _votes(boxes: np.ndarray, tiles: np.ndarray, grid: Grid) -> np.ndarray:
    """(boxes, 3, 3): how well each tile around the box's own one sees it."""
    along = []
    for axis, places in enumerate((tiles % grid.columns, tiles // grid.columns)):
        around = places[:, None] + _AROUND
        spans, ends = grid.spans[axis].take(around, 0, mode="clip"), boxes[:, None, axis::2]
        seen = np.diff(ends.clip(spans[..., :1], spans[..., 1:]))[..., 0] / np.diff(ends)[..., 0]
        is_cut = _are_cut(ends, spans, grid.size[axis], grid.side).any(-1)
        along.append(seen**2 * np.where(is_cut, _CUT_VOTE, 1) * ((around >= 0) & (around < len(grid.spans[axis]))))
    return along[1][:, :, None] * along[0][:, None]


def joined(by_tile: Sequence[Detections], whole: Detections, grid: Grid) -> Detections:
    """Best first. A score is the mean of the tiles that see the object, in which one that misses it counts as 0.

    `by_tile` has no duplicates, and boxes with area inside their tile. `whole` has objects larger than a tile.
    """
    counts = list(map(len, by_tile))
    found, tiles = Detections.joined(by_tile), np.repeat(np.arange(len(grid)), counts)
    if not len(found):
        return whole
    objects = _objects(found, np.cumsum([0, *counts]), grid)
    order = np.lexsort((-found.scores, objects))
    found, tiles, objects = found.only(order), tiles[order], objects[order]
    firsts = np.flatnonzero(np.diff(objects, prepend=-1))

    # An edge is the mean of those that no seam made, or else the outermost.
    ends = [(found.boxes[:, axis::2], grid.boxes[tiles, axis::2], grid.size[axis], grid.side) for axis in (0, 1)]
    is_cut = np.stack([_are_cut(*own) for own in ends], -1).reshape(-1, 4)
    weights = found.scores[:, None].astype(np.float64) ** 2 * ~is_cut
    totals, sums = (np.add.reduceat(own, firsts) for own in (weights, weights * found.boxes))
    outermost = np.maximum.reduceat(found.boxes * (-1, -1, 1, 1), firsts) * (-1, -1, 1, 1)
    boxes = np.divide(sums, totals, out=outermost.astype(np.float64), where=totals > 0)
    boxes = np.where((boxes[:, 2:] > boxes[:, :2]).all(1, keepdims=True), boxes, found.boxes[firsts])

    scores, votes = np.zeros((len(firsts), 3, 3)), _votes(boxes, tiles[firsts], grid)
    down, across = np.subtract(np.divmod(tiles, grid.columns), np.divmod(tiles[firsts][objects], grid.columns))
    near = np.maximum(abs(down), abs(across)) <= 1
    np.maximum.at(scores, (objects[near], down[near] + 1, across[near] + 1), found.scores[near])
    means = (scores * votes).sum((1, 2)) / votes.sum((1, 2)).clip(min=1e-9)
    result = Detections(boxes.astype(np.float32), found.labels[firsts], means.astype(np.float32))

    # A small object that a seam happens to cut is no piece, or one false large box would take hundreds.
    long = np.flatnonzero((boxes[:, 2:] - boxes[:, :2]).max(1) > _LEAST_PIECE * grid.side)
    is_piece, areas = np.logical_and.reduceat(is_cut.any(1), firsts)[long], box_areas(boxes[long])
    is_kept = np.ones(len(result), bool)
    for box, label, area in zip(whole.boxes, whole.labels, box_areas(whole.boxes), strict=True):
        # An uncut box gives way only to one that is nearly the same.
        least = _PIECE * np.where(is_piece, areas, np.maximum(areas, area))
        is_kept[long[(_shared_areas(boxes[long], box[None])[:, 0] > least) & (result.labels[long] == label)]] = False
    result = Detections.joined([result.only(is_kept), whole])
    return result.only(np.argsort(-result.scores, kind="stable"))


def unrivalled(found: Detections) -> np.ndarray:
    """The places of the boxes that no better one nearly coincides with, whatever its class. They come best first."""
    boxes, places = found.boxes, np.arange(len(found))
    if len(found) < 2:
        return places
    nearest = KDTree(boxes).query(boxes, min(_RIVALS, len(found)))[1]  # (boxes, rivals)
    sides = np.minimum(boxes[:, None, 2:], boxes[nearest, 2:]) - np.maximum(boxes[:, None, :2], boxes[nearest, :2])
    shared, areas = sides.clip(0).prod(-1), box_areas(boxes)
    coincide = shared > _COINCIDENT * (areas[:, None] + areas[nearest] - shared)
    return places[~(coincide & (nearest < places[:, None])).any(1)]

"""Endless shuffled passes over a layout, in bounded memory, that resume from a few numbers.

A pass deals the parts, shuffled, to `LANES` lanes. A lane holds one block, shuffled too, and the lanes give a row in
turn. Each shuffle is seeded by where it happens, so resuming reads only the blocks that the lanes stood in.
"""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from hf_daod.data.streams.rows import LANES, Layout, Place, Row


class Lane(NamedTuple):
    """Where a lane stands."""

    rank: int = 0  # of the part among the lane's
    place: Place | None = None  # of the block in that part
    offset: int = 0  # rows taken from the block
    dealt: int = 0  # rows taken from the part


def endless_rows(
    layout: Layout, seed: int, shard: tuple[int, int], position: dict[str, Any] | None
) -> Iterator[tuple[Row, dict[str, Any]]]:
    """Each row with the position after it: {"pass", "turn", "lanes"}, where a finished lane is None."""
    empty_passes = 0
    for number in count(position["pass"] if position else 0):
        turn = position["turn"] if position else 0
        states = list(position["lanes"]) if position else [list(Lane()) for _ in range(LANES)]
        position = None
        this_pass = _Pass(layout, seed, number, shard)
        lanes = [this_pass.lane(index, Lane(*state or ())) for index, state in enumerate(states)]
        empty_passes += 1
        while any(states):
            index, turn = turn, (turn + 1) % LANES
            if states[index] is None:
                continue
            row, states[index] = next(lanes[index], (None, None))
            if row is not None:
                empty_passes = 0
                yield row, {"pass": number, "turn": turn, "lanes": list(states)}
        if empty_passes > shard[1]:  # By now this shard has had every other's share.
            raise layout.filter.nothing_kept(layout.store.location)


class _Pass:
    """One shard's share of one pass: whole parts, or where there are too few of them, rows of every part.

    Shares move on by one shard with each pass, so a shard that a filter leaves short or empty isn't so for long.
    """

    def __init__(self, layout: Layout, seed: int, number: int, shard: tuple[int, int]) -> None:
        self._layout, self._key = layout, [seed % 2**64, number]
        index, shards = shard
        share = (index + number) % shards
        by_part = layout.parts >= shards
        parts = np.arange(share, layout.parts, shards) if by_part else np.arange(layout.parts)
        self._parts: Sequence[int] = np.random.default_rng([*self._key, 0]).permutation(parts).tolist()
        self._row_share, self._row_shares = (0, 1) if by_part else (share, shards)

    def lane(self, index: int, start: Lane) -> Iterator[tuple[Row, list[Any]]]:
        first, place, offset, dealt = start
        for rank, part in list(enumerate(self._parts[index::LANES]))[first:]:
            for block, rows in self._layout.blocks(part, [*self._key, 1, part], place):
                order = np.random.default_rng([*self._key, 2, part, *block]).permutation(len(rows))
                for taken in range(offset, len(rows)):
                    dealt += 1
                    if (part + dealt) % self._row_shares == self._row_share:
                        yield rows[order[taken]], list(Lane(rank, block, taken + 1, dealt))
                offset = 0
            place, dealt = None, 0

"""Endless shuffled passes over a layout, in bounded memory, that resume from a few numbers.

A pass deals the parts, shuffled, to `LANES` lanes. A lane holds one block, shuffled too, and the lanes give a row in
turn. Each shuffle is seeded by where it happens, so resuming reads only the parts that the lanes stood in.
"""

from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from hf_daod.data.streams.rows import Layout, Row

LANES = 4  # blocks that a stream draws from in turn


class Lane(NamedTuple):
    """Where a lane stands."""

    rank: int = 0  # of the part among the lane's
    block: int = 0  # its number in that part
    offset: int = 0  # rows taken from the block
    dealt: int = 0  # rows taken from the part


def endless_rows(
    layout: Layout, seed: int, shard: tuple[int, int], position: dict[str, Any] | None
) -> Iterator[tuple[Row, dict[str, Any]]]:
    """Each row with the position after it: {"pass", "turn", "lanes"}, where a finished lane is None."""
    empty_passes = 0
    for number in count(position["pass"] if position else 0):
        turn = position["turn"] if position else 0
        states = list(position["lanes"]) if position else [list(Lane())] * LANES
        position = None
        lanes = [
            _lane(layout, [seed % 2**64, number], shard, index, Lane(*own or ())) for index, own in enumerate(states)
        ]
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


def _lane(
    layout: Layout, key: list[int], shard: tuple[int, int], index: int, start: Lane
) -> Iterator[tuple[Row, list[int]]]:
    """A shard's share of the pass `key`, seed and number, is whole parts, or where there are too few, rows of each.

    Shares move on by one shard with each pass, so a shard that a filter leaves short or empty isn't so for long.
    """
    shards, share = shard[1], (shard[0] + key[1]) % shard[1]
    by_part = layout.parts >= shards
    parts = np.arange(share, layout.parts, shards) if by_part else np.arange(layout.parts)
    first, begun, offset, dealt = start
    own = np.random.default_rng([*key, 0]).permutation(parts)[index::LANES]
    for rank, part in enumerate(own[first:].tolist(), first):
        for block, rows in enumerate(layout.blocks(part, begun), begun):
            order = np.random.default_rng([*key, 2, part, block]).permutation(len(rows))
            for taken in range(offset, len(rows)):
                dealt += 1
                if by_part or (part + dealt) % shards == share:
                    yield rows[order[taken]], list(Lane(rank, block, taken + 1, dealt))
            offset = 0
        begun, dealt = 0, 0

"""The forward kernel."""

from hf_daod_kernels.cpu.job import Job
from hf_daod_kernels.cpu.memory import load, load_lane, stack, store
from hf_daod_kernels.cpu.sampling import (
    BLOCK,
    BLOCK_CORNERS,
    LOOKAHEAD,
    Lanes,
    inlined,
    locate,
    prefetch_row,
    store_addresses,
    store_shares,
    store_weights,
    value_plane,
)
from hf_daod_kernels.cpu.vectors import lane_count, multiply_add


@inlined
def forward_task(job: Job, lanes: Lanes, thread: int, image: int, head: int, part: int) -> None:
    """Write one head's output for one part of an image's queries."""
    values = value_plane(job, lanes, image, head, thread, stack(lanes.channels, 1))
    addresses, shares = stack(lanes.addresses, BLOCK_CORNERS), stack(lanes.samples, BLOCK_CORNERS)
    weights = stack(lanes.samples, BLOCK)
    corners = 4 * lane_count(lanes.samples)
    begin = image * job.queries + job.queries * part // job.parts
    end = image * job.queries + job.queries * (part + 1) // job.parts
    for first in range(begin, end, BLOCK):
        count = min(BLOCK, end - first)
        store_weights(job, lanes, first * job.heads + head, count, weights)
        for slot in range(count):
            query = first + slot
            samples = locate(job, lanes, query, query * job.heads + head, load(lanes.samples, weights, slot))
            store_addresses(job, lanes, samples, values, addresses, slot)
            store_shares(samples, shares, slot)
        for slot in range(count):
            row = (first + slot) * job.heads + head
            prefetch_row(job, lanes, row + LOOKAHEAD * job.heads)
            # Four sums take turns, so that no addition waits for the one before it.
            a = b = c = d = lanes.channels
            for corner in range(corners):
                index = slot * corners + corner
                token = load(lanes.channels, load_lane(lanes.addresses, addresses, index), 0)
                a, b, c, d = b, c, d, multiply_add(token, load_lane(lanes.samples, shares, index), a)
            store((a + b) + (c + d), job.output, row)

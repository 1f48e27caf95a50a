"""Where a query samples: the steps that the forward and backward kernels share.

A vector here has one lane for each of a head's L * P samples. A `row` numbers (image, query, head) in memory order.
"""

from typing import Any, NamedTuple

from numba import njit

from hf_daod_kernels.cpu.job import Job
from hf_daod_kernels.cpu.memory import load, prefetch, size_of, store
from hf_daod_kernels.cpu.vectors import (
    exp_nonpositive,
    floor,
    lane_count,
    largest,
    multiply_add,
    spread,
    times,
    to_int64,
    total,
    where,
)

inlined = njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")

# Queries are located this many at a time before any is sampled, so that their long chains of arithmetic overlap.
BLOCK = 8
BLOCK_CORNERS = 4 * BLOCK
# One head's rows lie too far apart for the CPU to foresee. They are fetched this many rows ahead.
LOOKAHEAD = 2 * BLOCK


class Lanes(NamedTuple):
    """Zero vectors, whose types carry the compile-time sizes."""

    channels: Any  # D reals
    levels: Any  # L reals
    samples: Any  # L * P reals
    addresses: Any  # L * P integers


class Plane(NamedTuple):
    """One head of one image: S tokens of D channels."""

    start: int
    stride: int  # bytes from one token to the next
    outside: int  # the address of a token that stands for every pixel beyond a level's border


class Samples(NamedTuple):
    """A row's samples."""

    left: Any  # the pixel up and left of the sample, as finite whole numbers
    top: Any
    across: Any  # how far past that pixel's centre the sample is, 0 to 1
    down: Any
    weight: Any


@inlined
def split_pixel(location: Any, size: Any) -> tuple[Any, Any]:
    """The pixel before a location along one axis, and the distance past it. NaN goes into the distance alone."""
    # Rounded step by step as grid_sample does: a new model samples on pixel centres, where the last bit decides
    # which side's slope is the gradient.
    position = multiply_add((location * 2 - 1) + 1, size * 0.5, -0.5)
    position = where(position < -2, -2, where(size < position, size, position))
    pixel = floor(position)
    return where(pixel >= -2, pixel, -2), position - pixel


@inlined
def load_offsets(job: Job, lanes: Lanes, row: int) -> tuple[Any, Any]:
    pairs = load(times(lanes.samples, 2), job.points, row)
    return spread(pairs, lanes.samples, 0, 2), spread(pairs, lanes.samples, 1, 2)


@inlined
def load_box(job: Job, lanes: Lanes, query: int) -> tuple[Any, Any, Any, Any]:
    boxes, like = load(times(lanes.levels, 4), job.references, query), lanes.samples
    return spread(boxes, like, 0, 4), spread(boxes, like, 1, 4), spread(boxes, like, 2, 4), spread(boxes, like, 3, 4)


@inlined
def store_weights(job: Job, lanes: Lanes, first_row: int, count: int, table: int) -> None:
    """Write the weights of a block's rows. In a short loop of their own, several softmaxes run at once."""
    for slot in range(count):
        weight = load(lanes.samples, job.scores, first_row + slot * job.heads)
        if job.coordinates:
            weight = exp_nonpositive(weight - largest(weight))
        store(weight, table, slot)
    if job.coordinates:
        for slot in range(count):
            weight = load(lanes.samples, table, slot)
            store(weight / total(weight), table, slot)


@inlined
def locate(job: Job, lanes: Lanes, query: int, row: int, weight: Any) -> Samples:
    """Place a row's samples. `query` counts through the whole batch."""
    width, height = load(lanes.samples, job.level_sizes, 0), load(lanes.samples, job.level_sizes, 1)
    x, y = load_offsets(job, lanes, row)
    if job.coordinates == 2:
        centres = load(times(lanes.levels, 2), job.references, query)
        x = spread(centres, x, 0, 2) + x / width
        y = spread(centres, y, 1, 2) + y / height
    elif job.coordinates == 4:
        centre_x, centre_y, box_width, box_height = load_box(job, lanes, query)
        points = lane_count(lanes.samples) // lane_count(lanes.levels)
        x = centre_x + x / points * box_width * 0.5
        y = centre_y + y / points * box_height * 0.5
    left, across = split_pixel(x, width)
    top, down = split_pixel(y, height)
    return Samples(left, top, across, down, weight)


@inlined
def store_addresses(job: Job, lanes: Lanes, samples: Samples, plane: Plane, table: int, slot: int) -> None:
    """Write where the samples' corners are in `plane`: upper left, upper right, lower left, lower right."""
    width, height = load(lanes.samples, job.level_sizes, 0), load(lanes.samples, job.level_sizes, 1)
    left, top = samples.left, samples.top
    has_left, has_right = (left >= 0) & (left < width), (left >= -1) & (left < width - 1)
    has_upper, has_lower = (top >= 0) & (top < height), (top >= -1) & (top < height - 1)
    pitch, first = load(lanes.addresses, job.level_table, 0), load(lanes.addresses, job.level_table, 1)
    upper = (first + to_int64(top) * pitch + to_int64(left)) * plane.stride + plane.start
    lower = upper + pitch * plane.stride
    store(where(has_upper & has_left, upper, plane.outside), table, 4 * slot)
    store(where(has_upper & has_right, upper + plane.stride, plane.outside), table, 4 * slot + 1)
    store(where(has_lower & has_left, lower, plane.outside), table, 4 * slot + 2)
    store(where(has_lower & has_right, lower + plane.stride, plane.outside), table, 4 * slot + 3)


@inlined
def store_shares(samples: Samples, table: int, slot: int) -> None:
    """Write each corner's factor in the output, in the order of `store_addresses`."""
    upper, lower = samples.weight * (1 - samples.down), samples.weight * samples.down
    store(upper * (1 - samples.across), table, 4 * slot)
    store(upper * samples.across, table, 4 * slot + 1)
    store(lower * (1 - samples.across), table, 4 * slot + 2)
    store(lower * samples.across, table, 4 * slot + 3)


@inlined
def prefetch_row(job: Job, lanes: Lanes, row: int) -> None:
    prefetch(times(lanes.samples, 2), job.points, row)
    prefetch(lanes.samples, job.scores, row)
    prefetch(lanes.channels, job.output, row)


@inlined
def head_plane(job: Job, lanes: Lanes, tensor: int, image: int, head: int, outside: int) -> Plane:
    """One head of a (B, S, H, D) tensor, where it lies."""
    size = size_of(lanes.channels)
    return Plane(tensor + (image * job.tokens * job.heads + head) * size, job.heads * size, outside)


@inlined
def dense_plane(job: Job, lanes: Lanes, index: int, outside: int) -> Plane:
    """A plane of the workspace. Its tokens are neighbours, so H times as many of one head fit the cache."""
    size = size_of(lanes.channels)
    return Plane(job.workspace + index * job.tokens * size, size, outside)


@inlined
def copy_plane(job: Job, lanes: Lanes, source: Plane, target: Plane) -> None:
    for token in range(job.tokens):
        prefetch(lanes.channels, source.start + (token + LOOKAHEAD) * source.stride, 0)
        prefetch(lanes.channels, target.start + (token + LOOKAHEAD) * target.stride, 0)
        store(load(lanes.channels, source.start + token * source.stride, 0), target.start + token * target.stride, 0)


@inlined
def value_plane(job: Job, lanes: Lanes, image: int, head: int, index: int, outside: int) -> Plane:
    """The values to sample, copied to plane `index` if there is a workspace. `outside` is room for one token."""
    store(lanes.channels, outside, 0)
    plane = head_plane(job, lanes, job.value, image, head, outside)
    if not job.workspace:
        return plane
    dense = dense_plane(job, lanes, index, outside)
    copy_plane(job, lanes, plane, dense)
    return dense

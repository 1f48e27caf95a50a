"""The backward kernel. It locates the samples again, so the forward pass saves nothing but its inputs."""

from typing import Any

from hf_daod_kernels.cpu.job import Job
from hf_daod_kernels.cpu.memory import load, load_lane, prefetch, size_of, stack, store
from hf_daod_kernels.cpu.sampling import (
    BLOCK,
    BLOCK_CORNERS,
    LOOKAHEAD,
    Lanes,
    Samples,
    copy_plane,
    dense_plane,
    head_plane,
    inlined,
    load_box,
    load_offsets,
    locate,
    prefetch_row,
    store_addresses,
    store_shares,
    store_weights,
    value_plane,
)
from hf_daod_kernels.cpu.vectors import fold, group_totals, interleave, lane_count, multiply_add, times, total

# A corner's dot product with the output's gradient stays spread over this many lanes, until those of all the
# samples can be finished together.
DOT_LANES = 16


@inlined
def store_gradients(job: Job, lanes: Lanes, samples: Samples, dots: int, query: int, row: int) -> None:
    """Write a row's gradients for its points, scores and references. `dots` holds four vectors, one a corner."""
    upper_left, upper_right = load(lanes.samples, dots, 0), load(lanes.samples, dots, 1)
    lower_left, lower_right = load(lanes.samples, dots, 2), load(lanes.samples, dots, 3)
    upper_slope, lower_slope = upper_right - upper_left, lower_right - lower_left
    upper = multiply_add(upper_slope, samples.across, upper_left)
    lower = multiply_add(lower_slope, samples.across, lower_left)
    score_grad = multiply_add(lower - upper, samples.down, upper)
    x_grad = samples.weight * multiply_add(lower_slope - upper_slope, samples.down, upper_slope)  # per pixel
    y_grad = samples.weight * (lower - upper)
    u_grad = x_grad * load(lanes.samples, job.level_sizes, 0)  # per unit of location
    v_grad = y_grad * load(lanes.samples, job.level_sizes, 1)

    if job.references_grad:
        store(group_totals(u_grad, lanes.levels), job.references_grad, row * job.coordinates)
        store(group_totals(v_grad, lanes.levels), job.references_grad, row * job.coordinates + 1)
    if job.coordinates == 0:
        x_grad, y_grad = u_grad, v_grad
    elif job.coordinates == 4:
        reach = 0.5 * lane_count(lanes.levels) / lane_count(lanes.samples)  # box sizes per unit of offset
        _, _, box_width, box_height = load_box(job, lanes, query)
        x_grad, y_grad = u_grad * reach * box_width, v_grad * reach * box_height
        if job.references_grad:
            x, y = load_offsets(job, lanes, row)
            store(group_totals(u_grad * reach * x, lanes.levels), job.references_grad, row * 4 + 2)
            store(group_totals(v_grad * reach * y, lanes.levels), job.references_grad, row * 4 + 3)
    if job.coordinates:
        score_grad = samples.weight * (score_grad - total(samples.weight * score_grad))  # through the softmax
    store(interleave(x_grad, y_grad), job.points_grad, row)
    store(score_grad, job.scores_grad, row)


@inlined
def backward_task(job: Job, lanes: Lanes, thread: int, image: int, head: int) -> None:
    """Write all gradients of one head of one image. Its one owner adds up the value's gradient in query order."""
    values = value_plane(job, lanes, image, head, 2 * thread, stack(lanes.channels, 1))
    discarded = stack(lanes.channels, 1)
    store(lanes.channels, discarded, 0)
    grads = final_grads = head_plane(job, lanes, job.value_grad, image, head, discarded)
    if job.workspace:
        grads = dense_plane(job, lanes, 2 * thread + 1, discarded)
        for token in range(job.tokens):
            store(lanes.channels, grads.start, token)

    like: Any = lanes.samples
    blank, unfinished_dots = Samples(like, like, like, like, like), times(like, DOT_LANES)
    weights, located, shares = stack(like, BLOCK), stack(blank, BLOCK), stack(like, BLOCK_CORNERS)
    sources, targets = stack(lanes.addresses, BLOCK_CORNERS), stack(lanes.addresses, BLOCK_CORNERS)
    products, dots = stack(unfinished_dots, 1), stack(like, BLOCK_CORNERS)
    end = (image + 1) * job.queries
    for first in range(image * job.queries, end, BLOCK):
        count = min(BLOCK, end - first)
        store_weights(job, lanes, first * job.heads + head, count, weights)
        for slot in range(count):
            query = first + slot
            samples = locate(job, lanes, query, query * job.heads + head, load(lanes.samples, weights, slot))
            store(samples, located, slot)
            store_addresses(job, lanes, samples, values, sources, slot)
            store_addresses(job, lanes, samples, grads, targets, slot)
            store_shares(samples, shares, slot)
        for slot in range(count):
            row = (first + slot) * job.heads + head
            prefetch_row(job, lanes, row + LOOKAHEAD * job.heads)
            prefetch(times(like, 2), job.points_grad, row + LOOKAHEAD * job.heads)
            prefetch(like, job.scores_grad, row + LOOKAHEAD * job.heads)
            output_grad = load(lanes.channels, job.output, row)
            for corner in range(4 * slot, 4 * slot + 4):
                for sample in range(lane_count(like)):
                    index = corner * lane_count(like) + sample
                    token = load(lanes.channels, load_lane(lanes.addresses, sources, index), 0)
                    store(fold(token * output_grad, DOT_LANES), products, sample)
                    target, share = load_lane(lanes.addresses, targets, index), load_lane(like, shares, index)
                    store(multiply_add(output_grad, share, load(lanes.channels, target, 0)), target, 0)
                store(group_totals(load(unfinished_dots, products, 0), like), dots, corner)
        for slot in range(count):
            query = first + slot
            row_dots = dots + 4 * slot * size_of(like)
            store_gradients(job, lanes, load(blank, located, slot), row_dots, query, query * job.heads + head)
    if job.workspace:
        copy_plane(job, lanes, grads, final_grads)

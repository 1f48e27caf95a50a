"""The Triton kernels. A program takes one head of BLOCK_Q queries, and visits their L * P samples in turn.

Quantities of a query are (BLOCK_Q,) until they meet its channels: as columns, Triton would load each many times.
All arithmetic is float32, and every offset into a tensor is 64 bits wide.

`heights` and `widths` are tuples of kernel arguments, so no table is copied to the device. They hold 2 * size + 1:
Triton would compile anew for each size that is 1 or a multiple of 16.
"""

import triton
import triton.language as tl


@triton.jit
def take_rows(
    rows: tl.tensor, queries: tl.tensor, tokens: tl.tensor, H: tl.constexpr, BLOCK_Q: tl.constexpr
) -> tl.tuple:
    """This program's queries (counted through the batch), which of them exist, their rows in (B, Q, H) order, and
    the row of their image's first token in (B, S, H) order."""
    program = tl.program_id(0).to(tl.int64)
    head = program % H
    query = program // H * BLOCK_Q + tl.arange(0, BLOCK_Q)
    return query, query < rows, query * H + head, query // queries * tokens * H + head


@triton.jit
def softmax_terms(
    scores: tl.tensor, row: tl.tensor, live: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tuple:
    """The rows' largest logits, the inverse of their softmax's denominators, and all weights (BLOCK_Q, BLOCK_K)."""
    sample = tl.arange(0, BLOCK_K)[None, :]
    logits = tl.load(scores + row[:, None] * K + sample, mask=live[:, None] & (sample < K), other=0.0).to(tl.float32)
    logits = tl.where(sample < K, logits, float("-inf"))
    largest = tl.max(logits, 1)
    powers = tl.exp(logits - largest[:, None])
    inverse = 1.0 / tl.sum(powers, 1)
    return largest, inverse, powers * inverse[:, None]


@triton.jit
def load_frame(
    references: tl.tensor, index: tl.tensor, live: tl.tensor, size: tl.tensor, P: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    """Along one axis of a level, a point's location is `origin + point * scale`."""
    origin = tl.zeros(index.shape, tl.float32)
    scale = origin + 1.0
    if C != 0:
        origin = tl.load(references + index, mask=live, other=0.0).to(tl.float32)
    if C == 2:
        scale = scale / size
    if C == 4:
        scale = tl.load(references + index + 2, mask=live, other=0.0).to(tl.float32) * (0.5 / P)
    return origin, scale


@triton.jit
def split_pixel(location: tl.tensor, size: tl.tensor) -> tl.tuple:
    """The pixel before a location along one axis, and the distance past it. NaN goes into the distance alone."""
    position = location * size - 0.5
    position = tl.where(position < -2.0, -2.0, tl.where(position > size, size.to(tl.float32), position))
    pixel = tl.floor(position)
    return tl.where(pixel >= -2.0, pixel, -2.0).to(tl.int32), position - pixel


@triton.jit
def corner_masks(left: tl.tensor, top: tl.tensor, width: tl.tensor, height: tl.tensor, used: tl.tensor) -> tl.tuple:
    """Which of the upper left, upper right, lower left and lower right pixels exist."""
    has_left, has_right = (left >= 0) & (left < width), (left >= -1) & (left < width - 1)
    has_upper, has_lower = (top >= 0) & (top < height), (top >= -1) & (top < height - 1)
    upper, lower = used & has_upper[:, None], used & has_lower[:, None]
    return upper & has_left[:, None], upper & has_right[:, None], lower & has_left[:, None], lower & has_right[:, None]


@triton.jit
def load_corners(upper_left: tl.tensor, right: tl.constexpr, below: tl.tensor, masks: tl.tuple) -> tl.tuple:
    return (
        tl.load(upper_left, mask=masks[0], other=0.0).to(tl.float32),
        tl.load(upper_left + right, mask=masks[1], other=0.0).to(tl.float32),
        tl.load(upper_left + below, mask=masks[2], other=0.0).to(tl.float32),
        tl.load(upper_left + below + right, mask=masks[3], other=0.0).to(tl.float32),
    )


@triton.jit
def corner_shares(weight: tl.tensor, across: tl.tensor, down: tl.tensor) -> tl.tuple:
    upper, lower = weight * (1.0 - down), weight * down
    return upper * (1.0 - across), upper * across, lower * (1.0 - across), lower * across


@triton.jit
def load_sample(points: tl.tensor, scores: tl.tensor, index: tl.tensor, live: tl.tensor) -> tl.tuple:
    return (
        tl.load(points + 2 * index, mask=live, other=0.0).to(tl.float32),
        tl.load(points + 2 * index + 1, mask=live, other=0.0).to(tl.float32),
        tl.load(scores + index, mask=live, other=0.0).to(tl.float32),
    )


@triton.jit(do_not_specialize=["rows", "queries", "tokens"])
def attention_kernel(
    value: tl.tensor,
    references: tl.tensor,
    points: tl.tensor,
    scores: tl.tensor,
    output: tl.tensor,  # written going forward; its gradient, read going backward
    value_grad: tl.tensor,  # float32 zeros. The gradients are None going forward
    references_grad: tl.tensor,  # (B, Q, H, C, L), or None
    points_grad: tl.tensor,
    scores_grad: tl.tensor,
    rows: tl.tensor,  # B * Q
    queries: tl.tensor,
    tokens: tl.tensor,
    heights: tl.tuple,
    widths: tl.tuple,
    H: tl.constexpr,
    D: tl.constexpr,
    L: tl.constexpr,
    P: tl.constexpr,
    C: tl.constexpr,  # coordinates of a reference; 0 when points and scores are final locations and weights
    BLOCK_Q: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Both directions walk the samples in the same way. Each is compiled apart, without the other's branches."""
    query, live, row, level_row = take_rows(rows, queries, tokens, H, BLOCK_Q)
    channel, lane = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_K)[None, :]
    used = live[:, None] & (channel < D)
    if C != 0:
        largest, inverse, weights = softmax_terms(scores, row, live, L * P, BLOCK_K)
    if value_grad is None:
        result = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
    else:
        output_grad = tl.load(output + row[:, None] * D + channel, mask=used, other=0.0).to(tl.float32)
        weight_grads = tl.zeros((BLOCK_Q, BLOCK_K), tl.float32)

    for level in tl.static_range(L):
        height, width = heights[level] // 2, widths[level] // 2
        origin_x, scale_x = load_frame(references, (query * L + level) * C, live, width, P, C)
        origin_y, scale_y = load_frame(references, (query * L + level) * C + 1, live, height, P, C)
        below = width.to(tl.int64) * (H * D)
        origin_x_grad, origin_y_grad = tl.zeros((BLOCK_Q,), tl.float32), tl.zeros((BLOCK_Q,), tl.float32)
        scale_x_grad, scale_y_grad = tl.zeros((BLOCK_Q,), tl.float32), tl.zeros((BLOCK_Q,), tl.float32)
        for sample in range(level * P, (level + 1) * P):
            index = row * (L * P) + sample
            x, y, weight = load_sample(points, scores, index, live)
            if C != 0:
                weight = tl.exp(weight - largest) * inverse
            left, across = split_pixel(origin_x + x * scale_x, width)
            top, down = split_pixel(origin_y + y * scale_y, height)
            offset = (level_row + (top.to(tl.int64) * width + left) * H)[:, None] * D + channel
            masks = corner_masks(left, top, width, height, used)
            corners = load_corners(value + offset, H * D, below, masks)
            shares = corner_shares(weight, across, down)
            if value_grad is None:
                for corner in tl.static_range(4):
                    result += corners[corner] * shares[corner][:, None]
            else:
                for corner in tl.static_range(4):
                    target = value_grad + offset + corner // 2 * below + corner % 2 * (H * D)
                    tl.atomic_add(target, output_grad * shares[corner][:, None], mask=masks[corner], sem="relaxed")
                upper_slope, lower_slope = corners[1] - corners[0], corners[3] - corners[2]
                upper = corners[0] + upper_slope * across[:, None]
                y_slope = corners[2] + lower_slope * across[:, None] - upper
                x_slope = upper_slope + (lower_slope - upper_slope) * down[:, None]
                weight_grad = tl.sum(output_grad * (upper + y_slope * down[:, None]), 1)
                weight_grads = tl.where(lane == sample, weight_grad[:, None], weight_grads)
                x_grad = tl.sum(output_grad * x_slope, 1) * weight * width  # per unit of location
                y_grad = tl.sum(output_grad * y_slope, 1) * weight * height
                tl.store(points_grad + 2 * index, x_grad * scale_x, mask=live)
                tl.store(points_grad + 2 * index + 1, y_grad * scale_y, mask=live)
                origin_x_grad, origin_y_grad = origin_x_grad + x_grad, origin_y_grad + y_grad
                scale_x_grad, scale_y_grad = scale_x_grad + x_grad * x, scale_y_grad + y_grad * y
        if references_grad is not None:
            level_grad = references_grad + row * (C * L) + level
            tl.store(level_grad, origin_x_grad, mask=live)
            tl.store(level_grad + L, origin_y_grad, mask=live)
            if C == 4:
                tl.store(level_grad + 2 * L, scale_x_grad * (0.5 / P), mask=live)
                tl.store(level_grad + 3 * L, scale_y_grad * (0.5 / P), mask=live)
        level_row += height.to(tl.int64) * width * H

    if value_grad is None:
        tl.store(output + row[:, None] * D + channel, result, mask=used)
    else:
        if C != 0:  # through the softmax
            weight_grads = weights * (weight_grads - tl.sum(weights * weight_grads, 1)[:, None])
        tl.store(scores_grad + row[:, None] * (L * P) + lane, weight_grads, mask=live[:, None] & (lane < L * P))

"""What Python hands to the compiled kernels."""

from typing import NamedTuple


class Variant(NamedTuple):
    """The sizes and precision that a kernel is compiled for."""

    channels: int  # D, of one head
    levels: int
    points: int
    real: str  # "float32" or "float64"


class Job(NamedTuple):
    """One call, as 64-bit integers. Tensors are the addresses of contiguous data, or 0 where absent."""

    tasks_taken: int  # threads count up these two fields in place
    threads_started: int
    batch: int
    tokens: int
    queries: int
    heads: int
    coordinates: int  # of a reference: 2 or 4, or 0 when `points` and `scores` are final locations and weights
    parts: int  # tasks that share one head of one image
    level_table: int  # (2, L * P) int64: the width and first token of each sample's level
    level_sizes: int  # (2, L * P) reals: its width and height
    workspace: int  # (threads, planes, S, D): room for dense copies of one head
    value: int  # (B, S, H, D)
    references: int  # (B, Q, L, coordinates)
    points: int  # (B, Q, H, L, P, 2)
    scores: int  # (B, Q, H, L * P)
    output: int  # (B, Q, H, D): the result going forward, its gradient going backward
    value_grad: int = 0  # zeroed by the caller unless there is a workspace
    references_grad: int = 0  # (B, Q, H, coordinates, L): each head's share
    points_grad: int = 0
    scores_grad: int = 0


TASK_COUNTER = Job._fields.index("tasks_taken")
THREAD_COUNTER = Job._fields.index("threads_started")

"""Agreement between processes. With one process, each function does the obvious thing and sends nothing."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch.distributed as dist
from torch import Tensor

from hf_daod.core.errors import UserError

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main() -> bool:
    return rank() == 0


def _reduced(values: Tensor, operation: Any) -> Tensor:
    if world_size() == 1:
        return values
    # NCCL sends only what lies on the GPU.
    sent = values.to("cuda" if dist.get_backend() == "nccl" else values.device, copy=True)
    dist.all_reduce(sent, operation)
    return sent.to(values.device)


def total(values: Tensor) -> Tensor:
    """The sum over all processes."""
    return _reduced(values, dist.ReduceOp.SUM)


def largest(values: Tensor) -> Tensor:
    """The maximum over all processes."""
    return _reduced(values, dist.ReduceOp.MAX)


def gather(value: T) -> list[T]:
    """Every process's value, by rank."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def on_each(work: Callable[[], T]) -> list[T]:
    """Every process's result, by rank. All share the first UserError."""
    outcome: Any
    try:
        outcome = work()
    except UserError as error:
        outcome = error
    outcomes = gather(outcome)
    for each in outcomes:
        if isinstance(each, UserError):
            raise each
    return outcomes


def on_main(work: Callable[[], T]) -> T:
    """Run `work` on the main process alone. The others wait, and share its result or its UserError."""
    return on_each(work if is_main() else cast(Callable[[], T], lambda: None))[0]

"""Forms of a weight that passes share until it changes: cast, with a norm folded in, packed or transformed.

A tensor's version tells most changes. A write through `.data` doesn't raise it, so whoever may have made one
calls `weights_changed`.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hf_daod.models.weights import copy_tensors

T = TypeVar("T")


@dataclass
class _Entry:
    state: tuple[Any, ...]
    value: Any
    held: list[Tensor]  # so that no other tensor takes a source's address


_entries = WeakIdKeyDictionary()  # by tensor, then by form
_changes = 0
_is_shared = True


def weights_changed() -> None:
    global _changes
    _changes += 1


@contextmanager
def unshared() -> Iterator[None]:
    """For a pass that is recorded: its replays must prepare the weights as they are then."""
    global _is_shared
    _is_shared = False
    try:
        yield
    finally:
        _is_shared = True


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or not _is_shared


def _state(sources: list[Tensor]) -> tuple[Any, ...]:
    return _changes, *((source.data_ptr(), source._version) for source in sources)


def tracks_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def prepared(form: Hashable, compute: Callable[[], T], owner: Tensor, *others: Tensor | None) -> T:
    """What `compute` gives without gradients, from these tensors alone. It is kept while `owner` lives."""
    sources = [owner, *(other for other in others if other is not None)]
    if _is_traced() or any(source.is_inference() for source in sources):
        with torch.no_grad():
            return compute()
    forms, state = _entries.setdefault(owner, {}), _state(sources)
    if (entry := forms.get(form)) is None or entry.state != state:
        with torch.inference_mode(False), torch.no_grad():
            entry = forms[form] = _Entry(state, compute(), [source.detach() for source in sources])
    return entry.value


def shared_unless_trained(form: Hashable, compute: Callable[[], T], *sources: Any) -> T:
    """`compute` with gradients if a source wants them, and otherwise `prepared`."""
    return compute() if tracks_gradients(*sources) else prepared(form, compute, *sources)


def _recast_all(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """After an update all weights are stale, and one operation on lists casts them."""
    if (own := _entries[weight].get(dtype)) is None or (own.value.shape, own.value.device) != (
        weight.shape,
        weight.device,
    ):
        return weight.to(dtype)
    known = [(owner, forms[dtype]) for owner, forms in list(_entries.items()) if dtype in forms]
    stale = [
        (owner, entry)
        for owner, entry in known
        if entry.state != _state([owner]) and owner.device == entry.value.device == weight.device
        if owner.shape == entry.value.shape
    ]
    for owner, entry in stale:
        entry.state, entry.value, entry.held = _state([owner]), torch.empty_like(entry.value), [owner.detach()]
    copy_tensors([entry.value for _, entry in stale], [owner for owner, _ in stale])
    return own.value


class _StandIn(torch.autograd.Function):
    """Gives a prepared weight, and sends its gradient to the real one."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, value: Tensor, scale: Tensor | None) -> Tensor:
        ctx.scale = scale
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad if ctx.scale is None else grad * ctx.scale, None, None


def cast_weight(weight: Tensor, dtype: torch.dtype, scale: Tensor | None = None) -> Tensor:
    """`(weight * scale).to(dtype)`, for a `scale` that needs no gradient."""
    if scale is None and weight.dtype == dtype:
        return weight
    if _is_traced() or weight.is_inference() or weight.grad_fn is not None:
        return (weight if scale is None else weight * scale).to(dtype)
    if scale is None:
        value = prepared(dtype, lambda: _recast_all(weight, dtype), weight)
    else:
        value = prepared(
            ("scaled", dtype),
            lambda: torch.mul(weight, scale, out=torch.empty_like(weight, dtype=dtype)),
            weight,
            scale,
        )
    return _StandIn.apply(weight, value, scale) if tracks_gradients(weight) else value

"""Passes that recur on a GPU, recorded once and then replayed as CUDA graphs.

Python takes longer to launch a pass's thousands of small kernels than a fast GPU takes to run them.
"""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from hf_daod.models.fast.recordable import Constants, refusing_waits
from hf_daod.models.prepared import unshared
from hf_daod.models.weights import copy_tensors

logger = logging.getLogger(__name__)

T = TypeVar("T")

_CALLS_BEFORE_RECORDING = 3
_MOST_RECORDINGS, _MOST_COUNTED = 12, 1000  # images of many sizes would otherwise fill the memory


class _Pass(nn.Module):
    def __init__(self, model: nn.Module, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.model, self.forward = model, function


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    copy_tensors(copies := list(map(torch.empty_like, tensors)), tensors)
    return copies


@dataclass
class _Pool:
    """Memory that graphs share. Each replay overwrites it, so results are copied out."""

    stream: torch.cuda.Stream = field(default_factory=torch.cuda.Stream)
    handle: Any = field(default_factory=torch.cuda.graph_pool_handle)
    activations_of: object = None  # the call whose backward pass can still read them

    @contextmanager
    def capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        # The loader's threads go on locking pages.
        with torch.cuda.graph(graph, self.handle, self.stream, capture_error_mode="thread_local"), refusing_waits():
            yield


class _Recording:
    """A forward graph, and a backward one if the pass trains weights."""

    def __init__(self, whole: _Pass, example: Tensor, pool: _Pool) -> None:
        trained = {name: p for name, p in whole.named_parameters() if p.requires_grad and torch.is_grad_enabled()}
        # New leaves on the same memory, since DDP ties the real ones to another stream.
        leaves = {name: p.detach().requires_grad_() for name, p in trained.items()}
        self.pool, self.input, self._constants = pool, example.clone(), Constants(example.device)
        self._forward, self._backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()

        def forward() -> list[Tensor]:
            with unshared(), self._constants.watching():
                self.results, self.layout = tree_flatten(torch.func.functional_call(whole, leaves, self.input))
            return [t for t in self.results if isinstance(t, Tensor)]

        def backward(outputs: list[Tensor]) -> tuple[Tensor | None, ...]:
            with torch.autocast("cuda", enabled=False):
                live = [t for t in outputs if t.requires_grad]
                return torch.autograd.grad(live, list(leaves.values()), self._output_grads, allow_unused=True)

        # A first pass on the recording's stream fills the caches, and gives cuBLAS its workspace.
        pool.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(pool.stream):
            outputs = forward()
            self.are_live = [t.requires_grad for t in outputs]
            self._output_grads = [torch.zeros_like(t) for t in outputs if t.requires_grad]
            if leaves:
                backward(outputs)
        with pool.capturing(self._forward):
            outputs = forward()
        gradients: tuple[Tensor | None, ...] = ()
        if leaves:
            with pool.capturing(self._backward):
                gradients = backward(outputs)
        self.trained = [p for p, grad in zip(trained.values(), gradients, strict=True) if grad is not None]
        self._outputs, self._gradients = [t.detach() for t in outputs], [g for g in gradients if g is not None]
        self.results = [Tensor if isinstance(t, Tensor) else t for t in self.results]

    def forward(self, x: Tensor, caller: object = None) -> list[Tensor]:
        self.input.copy_(x)
        self._forward.replay()
        self.pool.activations_of = caller
        return _copies(self._outputs)

    def backward(self, x: Tensor, caller: object, grads: list[Tensor]) -> list[Tensor]:
        if self.pool.activations_of is not caller:
            self.forward(x)
        copy_tensors(self._output_grads, grads)
        self._backward.replay()
        self.pool.activations_of = None
        return _copies(self._gradients)

    def __call__(self, x: Tensor) -> Any:
        outputs = iter(_Replay.apply(self, x, *self.trained) if self.trained else self.forward(x))
        return tree_unflatten([next(outputs) if own is Tensor else own for own in self.results], self.layout)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: _Recording, x: Tensor, *trained: Tensor) -> tuple[Tensor, ...]:
        ctx.recording, ctx.caller = recording, object()
        ctx.save_for_backward(x)
        outputs = recording.forward(x, ctx.caller)
        ctx.mark_non_differentiable(*(t for t, is_live in zip(outputs, recording.are_live, strict=True) if not is_live))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        live = [grad for grad, is_live in zip(grads, ctx.recording.are_live, strict=True) if is_live]
        return None, None, *ctx.recording.backward(*ctx.saved_tensors, ctx.caller, live)


@dataclass
class CudaGraphs:
    """For models whose weights change only in place."""

    pool: _Pool = field(default_factory=_Pool)
    recordings: dict[Hashable, _Recording | None] = field(default_factory=dict)  # None for a pass that can't be
    calls: Counter[Hashable] = field(default_factory=Counter)
    largest: dict[Hashable, int] = field(default_factory=dict)  # values in an input, for each kind of pass

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def _record(self, whole: _Pass, example: Tensor) -> _Recording | None:
        # Passes of other sizes can't use the graphs' memory, and need as much beside it.
        if torch.cuda.mem_get_info()[0] < torch.cuda.max_memory_allocated():
            return None
        try:
            return _Recording(whole, example, self.pool)
        except RuntimeError as error:
            logger.debug("A pass can't be recorded as a CUDA graph: %s", error, exc_info=True)
            self.pool.handle = torch.cuda.graph_pool_handle()  # torch refuses a pool whose last graph is gone
            return None
        finally:
            torch.cuda.current_stream().wait_stream(self.pool.stream)

    def _make_room(self, kind: Hashable, x: Tensor) -> None:
        """A larger input than any before may need the memory that the graphs hold."""
        if x.numel() > self.largest.setdefault(kind, x.numel()):
            self.largest[kind], self.pool.handle = x.numel(), torch.cuda.graph_pool_handle()
            self.recordings.clear()
            self.calls.clear()

    def run(self, model: nn.Module, function: Callable[[Tensor], T], x: Tensor, about: Hashable) -> T:
        modes = model.training, torch.is_grad_enabled(), torch.is_autocast_enabled("cuda")
        self._make_room((modes, x.shape[1]), x)
        key = model, about, x.shape, x.stride(), x.dtype, modes
        if key not in self.recordings and len(self.recordings) < _MOST_RECORDINGS:
            if len(self.calls) > _MOST_COUNTED:
                self.calls.clear()
            self.calls[key] += 1
            if self.calls[key] > _CALLS_BEFORE_RECORDING:
                self.recordings[key] = self._record(_Pass(model, function), x)
        return (self.recordings.get(key) or function)(x)


_current: ContextVar[CudaGraphs | None] = ContextVar("cuda_graphs", default=None)


def replayed(model: nn.Module, function: Callable[[Tensor], T], x: Tensor, about: Hashable) -> T:
    """`function(x)`, which may depend only on `x`, the model and `about`, and must change nothing."""
    graphs = _current.get()
    return function(x) if graphs is None or x.requires_grad else graphs.run(model, function, x, about)

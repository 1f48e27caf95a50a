"""What a pass needs for a CUDA graph to record it: no copy from the host, no wait for the GPU, and inputs that stay."""

import os
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

_aten = torch.ops.aten
_UPLOADING = (_aten._to_copy, _aten.copy_, _aten.fill_, _aten.index, _aten.index_put_)


def _tensors(values: Any) -> list[Tensor]:
    return [t for t in tree_leaves(values) if isinstance(t, Tensor)]


class _PlainUploads(TorchFunctionMode):
    """These two functions upload where a dispatch mode doesn't see it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") is not None and not _tensors(args):
            return func(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        return func(*args, **kwargs)


class Constants(TorchDispatchMode):
    """Holds what a pass reads and doesn't make, since a graph has only its address.

    That is each cached tensor, such as a position embedding, and a copy of each value that the host sends.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self._uploaded, self._held = device, dict[Hashable, Tensor](), set[torch.UntypedStorage]()
        self._made = WeakIdKeyDictionary()

    def _on_device(self, value: Tensor) -> Tensor:
        if value.is_cuda:
            return value
        if (key := (value.dtype, value.shape, tuple(value.flatten().tolist()))) not in self._uploaded:
            self._uploaded[key] = value.to(self.device)
        return self._uploaded[key]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket in _UPLOADING and (kwargs.get("device") or args[0].device).type == "cuda":
            args = tree_map_only(Tensor, self._on_device, args)
        self._held |= {t.untyped_storage() for t in _tensors((args, kwargs)) if t.untyped_storage() not in self._made}
        result = func(*args, **kwargs)
        self._made.update({t.untyped_storage(): True for t in _tensors(result)})
        return result

    @contextmanager
    def watching(self) -> Iterator[None]:
        """One pass. The first uploads, and the second can be recorded."""
        self._made.clear()
        with _PlainUploads(), self:
            yield


@contextmanager
def refusing_waits() -> Iterator[None]:
    """torch's error leaves CUDA in order, as CUDA's own would not. transformers has checked the shapes before."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"), mock.patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)

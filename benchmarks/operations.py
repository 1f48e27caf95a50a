"""Count what a step would ask of a GPU, without one: python -m benchmarks.operations

The step runs on the CPU under bf16 autocast, on the code paths of an accelerator. A tensor counts as being
on the device if it is a weight, was sent or made there, or was computed from one that is. The counts depend on a
detector's depth and on the batch's size, but not on its width or the images' size, so both are small here.
"""

import argparse
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from benchmarks.steps import SETTINGS, Setting, adapt_step
from hf_daod.models.creation import DetectorConfig
from hf_daod.models.fast import cpu_operators

TENSORS_PER_LAUNCH = 32  # of an operation on lists; CUDA's take 36 to 110
_ALLOCATIONS = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view")
# Their result, or its size, is read on the host.
_WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique2", "repeat_interleave")


def _storages(values: Any) -> list[torch.UntypedStorage]:
    return [t.untyped_storage() for t in tree_leaves(values) if isinstance(t, Tensor) and not t.is_mkldnn]


@dataclass
class Tally:
    launches: Counter[str] = field(default_factory=Counter)
    waits: Counter[str] = field(default_factory=Counter)
    on_device: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)

    def place(self, values: Any) -> None:
        self.on_device.update(dict.fromkeys(_storages(values), True))

    def holds_any(self, values: Any) -> bool:
        return any(storage in self.on_device for storage in _storages(values))


class _Launches(TorchDispatchMode):
    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self.tally = tally

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if self.tally.holds_any((args, kwargs)):
            self.tally.place(result)
            by_mask = name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1])
            if name in _WAITING or by_mask:
                self.tally.waits[name] += 1
            elif name.startswith(("_foreach", "_fused")):
                self.tally.launches[name] += math.ceil(len(args[0]) / TENSORS_PER_LAUNCH)
            elif not func.is_view and name not in _ALLOCATIONS:
                self.tally.launches[name] += 1
        return result


class _Transfers(TorchFunctionMode):
    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self.tally = tally

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tally, kwargs = self.tally, kwargs or {}
        result, was_on_device = func(*args, **kwargs), tally.holds_any(args)
        if func in (Tensor.cpu, Tensor.tolist) and was_on_device:
            tally.waits[func.__name__] += 1
            return torch.from_numpy(result.numpy().copy()) if func is Tensor.cpu else result
        sent = func is Tensor.to and isinstance(args[1], torch.device)
        if isinstance(result, Tensor) and not was_on_device and (sent or kwargs.get("device") is not None):
            tally.launches["upload" if sent else "create"] += 1
            if (sent or func is torch.tensor) and not kwargs.get("non_blocking"):
                tally.waits["blocking upload"] += 1
            tally.place(result := result.clone())
        return result


def count(setting: Setting) -> Tally:
    """Of a step of `adapt` from collation on, after a step that fills the caches."""
    tally, (learner, step) = Tally(), adapt_step(setting, "bf16")
    weights: Iterable[Tensor] = (*learner.method.parameters(), *learner.method.buffers())
    tally.place(list(weights))
    with _Transfers(tally), _Launches(tally), mock.patch.object(cpu_operators, "has_bf16", lambda: False):
        for _ in range(2):
            tally.launches.clear(), tally.waits.clear()
            step()
    return tally


def papers_depth(batch_size: int) -> Setting:
    narrow = DetectorConfig(False, width=32, feedforward=32, heads=4, queries=20)
    return replace(SETTINGS["paper"], detector=narrow, image=(32, 64), batch_size=batch_size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch_size", type=int, default=2)
    options = parser.parse_args()
    tally = count(papers_depth(options.batch_size))
    print(f"{tally.launches.total():,} launches, {tally.waits.total()} waits {dict(tally.waits)}")
    print(", ".join(f"{name} {number}" for name, number in tally.launches.most_common(25)))


if __name__ == "__main__":
    main()

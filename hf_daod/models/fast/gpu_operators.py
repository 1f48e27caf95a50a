"""Where Triton's epilogues take the place of several of torch's passes over a tensor."""

import importlib
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from hf_daod_kernels import KernelError, resolve_backend

_LEAST_VALUES = 2**21  # in a tensor. With fewer, Triton's launch takes longer than the passes that it saves.


@cache
def _epilogues(device: torch.device) -> ModuleType | None:
    try:
        resolve_backend("triton", device)
    except KernelError:
        return None
    return importlib.import_module("hf_daod_kernels.gpu.epilogues")


def epilogues_for(x: Tensor) -> ModuleType | None:
    """None unless they can run and would pay, on a result about as large as `x`."""
    return (
        _epilogues(x.device) if x.is_cuda and not torch.compiler.is_compiling() and x.numel() >= _LEAST_VALUES else None
    )

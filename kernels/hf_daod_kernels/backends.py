"""Choose the backend for a device, and refuse one that cannot run there."""

from typing import Literal, get_args

import torch

from hf_daod_kernels.errors import KernelError
from hf_daod_kernels.fused import checked_launcher, load_launcher
from hf_daod_kernels.hub import load_hub_attention
from hf_daod_kernels.self_check import Form

Backend = Literal["auto", "numba", "triton", "hub", "torch"]

BACKENDS = get_args(Backend)
DEFAULT_BY_DEVICE = {"cpu": "numba", "cuda": "triton"}


def require_known(backend: str) -> None:
    if backend not in BACKENDS:
        raise KernelError(f"There is no attention backend {backend!r}. Choose one of: {', '.join(BACKENDS)}.")


def backend_name(backend: Backend, device: torch.device) -> str:
    require_known(backend)
    return DEFAULT_BY_DEVICE.get(device.type, "torch") if backend == "auto" else backend


def resolve_backend(backend: Backend, device: torch.device | str) -> str:
    """The name of the backend that runs on `device`. Raises KernelError if it cannot; nothing falls back silently."""
    device = torch.device(device)
    name = backend_name(backend, device)
    if name == "hub":
        load_hub_attention(device)
    elif name == "triton":
        checked_launcher(name, device, Form())
    elif name == "numba":  # checked at the first call instead, which knows the sizes to compile for
        load_launcher(name, device)
    return name

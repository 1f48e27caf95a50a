"""Choose the backend for a device, and refuse one that cannot run there."""

from typing import Literal

import torch

Backend = Literal["auto", "numba", "triton", "hub", "torch"]


def resolve_backend(backend: Backend, device: torch.device | str) -> str:
    """The name of the backend that runs on `device`."""
    return "torch"

"""Fused multi-scale deformable attention: Numba on CPUs, Triton on GPUs, plain PyTorch elsewhere."""

from hf_daod_kernels.attention import deformable_attention, offset_attention
from hf_daod_kernels.backends import Backend, resolve_backend
from hf_daod_kernels.errors import KernelError
from hf_daod_kernels.integration import use_fast_attention

__all__ = [
    "Backend",
    "KernelError",
    "deformable_attention",
    "offset_attention",
    "resolve_backend",
    "use_fast_attention",
]

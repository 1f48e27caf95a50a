"""Load our own kernels, Numba's and Triton's, on first use."""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

from hf_daod_kernels.errors import KernelError
from hf_daod_kernels.operands import Operands, input_gradients
from hf_daod_kernels.self_check import Form, self_check

# Each has `forward(operands)` and `backward(operands, output_grad, to_references)`.
LAUNCHERS = {"numba": "hf_daod_kernels.cpu.launch", "triton": "hf_daod_kernels.gpu.launch"}


@functools.cache
def load_launcher(backend: str, device: torch.device) -> ModuleType:
    if backend == "numba" and device.type != "cpu":
        raise KernelError(f'The numba attention kernel runs on the CPU, not on {device}. Choose the backend "auto".')
    try:
        launcher = importlib.import_module(LAUNCHERS[backend])
    except ImportError as error:
        raise KernelError(
            f"The {backend} attention kernel cannot be loaded: {error}. "
            f'Run `pip install {backend}`, or choose the attention backend "torch".'
        ) from error
    if backend == "triton" and device.type != "cuda" and not launcher.INTERPRETED:
        raise KernelError(f'The triton attention kernel needs a CUDA device, not {device}. Choose the backend "auto".')
    return launcher


@functools.cache
def checked_launcher(backend: str, device: torch.device, form: Form) -> ModuleType:
    """The launcher, once its kernels for `form` have passed the self-check on `device`."""
    launcher = load_launcher(backend, device)

    def forward_and_backward(operands: Operands, output_grad: Tensor) -> list[Tensor | None]:
        gradients = launcher.backward(operands, output_grad, operands.references is not None)
        return [launcher.forward(operands), *input_gradients(operands, gradients)]

    self_check(backend, forward_and_backward, form, device)
    return launcher

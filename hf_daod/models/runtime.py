"""Settings of the process that detectors run in."""

import ctypes
import logging
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers.utils import logging as transformers_logging

from hf_daod.core.errors import UserError
from hf_daod_kernels import Backend, KernelError, resolve_backend

logger = logging.getLogger(__name__)

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """glibc maps each large tensor afresh and unmaps it when it is freed, so every pass would fault in every page."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)


def default_device() -> torch.device:
    """The accelerator, unless it is a Mac's: results on MPS have not been shown to equal the CPU's."""
    device = torch.accelerator.current_accelerator(check_available=True)
    return torch.device("cpu") if device is None or device.type == "mps" else device


def choose_device(name: str = "auto") -> torch.device:
    """The device that `--device` names, if this machine has it."""
    if name == "auto":
        return default_device()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    known = ["cpu"]
    if accelerator is not None:
        known += [accelerator.type, *(f"{accelerator.type}:{n}" for n in range(torch.accelerator.device_count()))]
    if name not in known:
        raise UserError(f"--device {name} is not available here. Choose one of auto, {', '.join(known)}.")
    if name.startswith("mps"):
        logger.warning("Results on MPS are untested. Compare some with those of --device cpu.")
    return torch.device(name)


def prepare(device: torch.device, attention: Backend = "auto") -> str:
    """Ready the process, and give the name of the attention backend, which has passed its check."""
    transformers_logging.disable_progress_bar()
    if device.type == "cpu":
        keep_freed_memory()
    try:
        backend = resolve_backend(attention, device)
    except KernelError as error:
        raise UserError(f"--attention {attention}: {error}") from error
    threads = f" with {torch.get_num_threads()} threads" if device.type == "cpu" else ""
    logger.info("Running on %s%s. Attention backend: %s.", device.type, threads, backend)
    return backend

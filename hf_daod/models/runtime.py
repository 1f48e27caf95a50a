"""Settings of the process that detectors run in."""

import ctypes
import logging
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import cast

import torch
from transformers.utils import logging as transformers_logging

from hf_daod.core.errors import UserError
from hf_daod_kernels import Backend, KernelError, resolve_backend
from hf_daod_kernels.backends import require_known

logger = logging.getLogger(__name__)

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def keep_freed_memory() -> None:
    """glibc maps each large tensor afresh and unmaps it when it is freed, so every pass would fault in every page."""
    if has_glibc():
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    verbosity = logging.getLogger("transformers").level
    transformers_logging.set_verbosity_error()
    # The switch for progress bars would also reset those of huggingface_hub.
    hook = transformers_logging.set_tqdm_hook(lambda bar, given, named: bar(*given, **named | {"disable": True}))
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(hook)
        transformers_logging.set_verbosity(verbosity)


@contextmanager
def plain_inference(device: torch.device) -> Iterator[None]:
    """In float32 and without gradients, whatever modes the caller is in.

    Not in torch's inference mode: its tensors would get into caches that training reads, also transformers' own.
    """
    with (
        nullcontext() if device.type == "cpu" else torch.accelerator.device_index(device.index),  # kernels launch there
        torch.autocast(device.type, enabled=False),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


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


def prepare(device: torch.device) -> None:
    """Ready a process that is ours, for good."""
    transformers_logging.disable_progress_bar()
    if device.type == "cpu":
        keep_freed_memory()


def checked_backend(device: torch.device, attention: Backend, is_needed: bool = True) -> Backend:
    """The backend of deformable attention, which has passed its check. A model without any needs no kernel."""
    try:
        require_known(attention)
        backend = cast(Backend, resolve_backend(attention, device)) if is_needed else attention
    except KernelError as error:
        if attention != "auto":
            raise UserError(f"--attention {attention}: {error}") from error
        logger.warning("Taking torch's attention, which is slower. %s", error)
        backend = "torch"
    threads = f" with {torch.get_num_threads()} threads" if device.type == "cpu" else ""
    logger.info("Running on %s%s.%s", device.type, threads, f" Attention backend: {backend}." * is_needed)
    return backend

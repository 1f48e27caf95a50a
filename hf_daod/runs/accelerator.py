"""The Accelerator, and checks that the launch and the options fit each other."""

import logging
import os
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from hf_daod.core.errors import UserError, require, suggestion
from hf_daod.models.detector import Detector
from hf_daod.models.fast.cpu_operators import has_bf16
from hf_daod.models.runtime import default_device
from hf_daod_kernels import Backend

logger = logging.getLogger(__name__)

# Longer than a stream's back-off, and than the main process needs for a report.
_PROCESS_TIMEOUT = timedelta(minutes=60)
_PARAMETERS_FOR_BF16 = 5_000_000


@dataclass(frozen=True, kw_only=True)
class ExecutionOptions:
    accumulation: int = 1
    """Parts that each process splits its share of a batch into, to save memory."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    precision: Literal["auto", "float32", "bf16"] = "auto"
    """By default bf16 where the processor has it, or if the launcher says so. Weights and boxes stay float32."""
    attention: Backend = "auto"
    """The attention backend. By default numba on CPU, triton on CUDA and torch elsewhere."""
    compile: bool = False
    """Run the detector's layers through torch.compile."""
    cuda_graphs: bool = True
    """On a GPU with memory to spare, record the passes that recur, and replay them."""
    workers: int | None = None
    """Threads that load images, for each dataset and process. By default 1 on CPU and 8 on a GPU."""
    separate_shards: bool = False
    """Let each process read its own part of the data. The run then resumes only on as many processes."""
    log_with: str = "tensorboard"
    """Accelerate's trackers, joined by +, or none."""

    def __post_init__(self) -> None:
        require(self.accumulation > 0, "accumulation", "positive")
        require(self.workers is None or self.workers >= 0, "workers", "0 or more")


def _declines_accelerator() -> bool:
    """Accelerate would take a Mac's MPS by itself. ACCELERATE_TORCH_DEVICE=mps still asks for it."""
    present = torch.accelerator.current_accelerator(check_available=True) is not None
    return present and default_device().type == "cpu" and "ACCELERATE_TORCH_DEVICE" not in os.environ


def _launch_precision() -> str:
    """`accelerate launch --mixed_precision`. It says "no" also when it was not told."""
    return os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()


def check_launch_options(options: ExecutionOptions) -> None:
    """What `accelerate launch` was told, by flag or by its config file, must not be lost."""
    precision = _launch_precision()
    if precision not in ("no", "bf16") and options.precision == "auto":
        raise UserError(
            f"accelerate launch --mixed_precision {precision} is not supported. Give --precision bf16 or float32."
        )
    if precision not in ("no", options.precision) and options.precision != "auto":
        logger.warning("--precision %s overrides accelerate launch --mixed_precision %s.", options.precision, precision)
    if (parts := os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1")) not in ("1", str(options.accumulation)):
        logger.warning("accelerate launch --gradient_accumulation_steps has no effect. Give --accumulation %s.", parts)


def new_accelerator(trackers: list[str] | None = None, folder: Path | None = None) -> Any:
    return Accelerator(
        cpu=_declines_accelerator(),
        mixed_precision="no",  # the learner sets autocast itself, since Accelerate's choice can't change in a process
        log_with=trackers or None,  # an empty list draws a warning
        project_dir=folder,
        kwargs_handlers=[
            InitProcessGroupKwargs(timeout=_PROCESS_TIMEOUT),
            # Which heads a step uses varies. Buffers change only by what all processes agree on.
            DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False),
        ],
    )


def checked_accelerator(options: ExecutionOptions, batch_size: int, folder: Path) -> Any:
    check_launch_options(options)
    trackers = [name for name in options.log_with.split("+") if name != "none"]
    for name in trackers:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise UserError(
                f"--log_with {name} is not one of Accelerate's trackers.{suggestion(name, LOGGER_TYPE_TO_CLASS)}"
            )
        if name not in map(str, get_available_trackers()):
            raise UserError(f"--log_with {name} needs its package. Install it with pip.")
    accelerator = new_accelerator(trackers, folder)
    processes = accelerator.num_processes
    if processes != int(os.environ.get("WORLD_SIZE", 1)):
        raise UserError(
            f"{os.environ['WORLD_SIZE']} processes were launched, and Accelerate joined {processes}. "
            "For several processes without GPUs, set ACCELERATE_USE_CPU=1."
        )
    if accelerator.distributed_type.value != "NO" and not accelerator.distributed_type.value.startswith("MULTI_"):
        raise UserError(
            f"Accelerate is set to {accelerator.distributed_type.value}. Launch with plain --multi_gpu (DDP)."
        )
    if batch_size % (processes * options.accumulation):
        raise UserError(
            f"--batch_size {batch_size} can't be split among {processes} processes with --accumulation "
            f"{options.accumulation}. It must be a multiple of {processes * options.accumulation}."
        )
    return accelerator


def gains_from_bf16(detector: Detector) -> bool:
    """On a CPU. A tiny detector's time goes elsewhere than to its products."""
    return sum(each.numel() for each in detector.parameters()) >= _PARAMETERS_FOR_BF16


def uses_bf16(options: ExecutionOptions, device: torch.device, gains_on_cpu: bool = False) -> bool:
    if options.precision != "auto":
        return options.precision == "bf16"
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return True
    return _launch_precision() == "bf16" or (device.type == "cpu" and gains_on_cpu and has_bf16())

"""The Accelerator, and checks that the launch and the options fit each other."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from hf_daod.core.errors import UserError, suggestion
from hf_daod.recipe.config import Recipe

# Longer than a stream's back-off, and than the main process needs for a report.
_PROCESS_TIMEOUT = timedelta(minutes=60)


def new_accelerator(trackers: list[str] | None = None, folder: Path | None = None) -> Any:
    return Accelerator(
        mixed_precision="no",  # the learner sets autocast itself, since Accelerate's choice can't change in a process
        log_with=trackers or None,  # an empty list draws a warning
        project_dir=folder,
        kwargs_handlers=[
            InitProcessGroupKwargs(timeout=_PROCESS_TIMEOUT),
            # Which heads a step uses varies. Buffers change only by what all processes agree on.
            DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False),
        ],
    )


def checked_accelerator(recipe: Recipe, folder: Path) -> Any:
    trackers = [name for name in recipe.log_with.split("+") if name != "none"]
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
    if recipe.batch_size % (processes * recipe.accumulation):
        raise UserError(
            f"--batch_size {recipe.batch_size} can't be split among {processes} processes with --accumulation "
            f"{recipe.accumulation}. It must be a multiple of {processes * recipe.accumulation}."
        )
    return accelerator


def uses_bf16(recipe: Recipe, device: torch.device) -> bool:
    if recipe.precision == "auto":
        return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return recipe.precision == "bf16"

"""Time our training steps beside the papers' loops and the floor: python -m benchmarks.step [--device cuda]

Each contestant has a process of its own, for its peak memory. They take turns step by step, so that a machine whose
speed drifts treats them alike.
"""

import argparse
import itertools
import math
import multiprocessing
import resource
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.attention import available_kernels, best_times
from benchmarks.machine import describe
from benchmarks.steps import SETTINGS, Setting, our_step, plain_step, random_batch, trains_in_bf16
from hf_daod.core.structures import Size
from hf_daod.models.fast.cuda_graphs import CudaGraphs

# The verdicts of a round's steps, in the groups that the spread is taken over. DRU's are windows of 1, 2 and 5 steps.
TASKS = {"forward": [[False]], "dru": [[True], [False, True], [False] * 5], "mrt": [[False]], "adapt": [[False]]}
_SETTLING = 0.05  # seconds, in which the last contestant's threads stop spinning

_own: dict[str, Any] = {}  # of a contestant's process


def _enter(task: str, setting: Setting, kernel: str, options: argparse.Namespace) -> None:
    device, compile = options.device, options.compile
    batch = random_batch(setting, device)
    ours = kernel == "ours"
    step = (
        our_step(task, setting, batch, device, compile, options.precision)
        if ours
        else plain_step(task, setting, batch, kernel, device)
    )
    _own.update(step=step, device=device)
    for _ in range(options.warm_up):
        step(True)  # which leaves DRU at the start of a window
    if ours and device == "cuda":  # until each kind of pass is recorded
        for verdict in itertools.chain(*TASKS[task]):
            step(verdict)


def _seconds(verdict: bool) -> float:
    time.sleep(_SETTLING)
    start = time.perf_counter()
    _own["step"](verdict)
    torch.get_device_module(_own["device"]).synchronize()
    return time.perf_counter() - start


def _peak_gigabytes() -> float:
    if _own["device"] == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return torch.cuda.max_memory_allocated() / 1e9


def _gigaflop(verdicts: list[bool]) -> float:
    """Of a step's matrix products and convolutions."""

    def product(x: Size, weight: Size, *others: Any, out_shape: Size, **__: object) -> int:
        if isinstance(others[0], Sequence) and len(others[0]) == 4:  # a residual came first
            weight = others[0]
        return 2 * math.prod(out_shape) * math.prod(weight[1:])

    onednn = (torch.ops.mkldnn._linear_pointwise, torch.ops.mkldnn._convolution_pointwise)
    unrecorded = mock.patch.object(CudaGraphs, "in_use", nullcontext)  # the counter would not see a replay
    with unrecorded, FlopCounterMode(display=False, custom_mapping=dict.fromkeys(onednn, product)) as counter:
        for verdict in verdicts:
            _own["step"](verdict)
    return counter.get_total_flops() / len(verdicts) / 1e9


def convolution_rate(device: str, bf16: bool) -> float:
    """GFLOP/s of a large 3x3 convolution, in the precision that we train in."""
    images, dtype = 1 if device == "cpu" else 32, torch.bfloat16 if bf16 else torch.float32
    x, weight = (
        torch.randn(shape, device=device, dtype=dtype).contiguous(memory_format=torch.channels_last)
        for shape in ((images, 256, 42, 84), (256, 256, 3, 3))
    )
    milliseconds = best_times({"": lambda: torch.conv2d(x, weight, padding=1)}, device, 20)[""]
    return 2 * x.numel() * weight[0].numel() / milliseconds / 1e6


def compare(task: str, setting: Setting, kernel: str | None, options: argparse.Namespace) -> None:
    """Ours beside the plain loop on one kernel, or alone."""
    names, groups = ["ours", *filter(None, [kernel])], TASKS[task] * options.rounds
    steps = sum(map(len, groups))
    bf16 = task != "forward" and trains_in_bf16(setting, options.precision, torch.device(options.device))
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in names]
        pairs = zip(processes, names, strict=True)
        for entering in [process.submit(_enter, task, setting, name, options) for process, name in pairs]:
            entering.result()
        times, rates = np.zeros((len(groups), len(names))), []
        for row, verdicts in zip(times, groups, strict=True):
            for verdict in verdicts:
                row += [process.submit(_seconds, verdict).result() for process in processes]
            rates += [convolution_rate(options.device, bf16)] if options.floor else []
        peaks, seconds = [process.submit(_peak_gigabytes).result() for process in processes], times.sum(0) / steps
        print(f"  ours, in {'bf16' if bf16 else 'float32'}: {seconds[0]:.3f} s, peak {peaks[0]:.1f} GB")
        if kernel:
            ratios = times[:, 1] / times[:, 0]
            speed_up = f"{seconds[1] / seconds[0]:.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"
            print(f"  plain loop, {kernel}: {seconds[1]:.3f} s, peak {peaks[1]:.1f} GB; {speed_up}", flush=True)
        if options.floor:
            flop = processes[0].submit(_gigaflop, [each for group in TASKS[task] for each in group]).result()
            rate = np.median(rates)
            floor = f"{flop:.0f} GFLOP at {rate:.0f} GFLOP/s, {flop / rate:.4f} s"
            print(f"  floor: {floor}; ours takes {seconds[0] * rate / flop:.2f}x as long", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--sizes", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--kernels", nargs="*", help="the baselines' attention; by default all that are installed")
    parser.add_argument("--batch_size", type=int, help="in place of each size's own")
    parser.add_argument("--compile", action="store_true", help="ours with torch.compile")
    parser.add_argument("--precision", default="auto", choices=["auto", "float32", "bf16"], help="of our training")
    parser.add_argument("--no_floor", dest="floor", action="store_false", help="saves a pass that counts products")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warm_up", type=int, default=4, help="steps; the heap grows during the first few")
    options = parser.parse_args()
    kernels = available_kernels(options.device) if options.kernels is None else options.kernels

    print(describe(options.device))
    if options.kernels is None and "torch-ms-deform-attn" not in kernels:
        print("torch-ms-deform-attn is not installed, so the best baseline is missing. See docs/speed.md.")
    for size in options.sizes:
        setting = replace(SETTINGS[size], batch_size=options.batch_size or SETTINGS[size].batch_size)
        for task in options.tasks:
            print(f"{task}, {size} size, batch {setting.batch_size}")
            for kernel in [name for name in kernels if name != "ours" and task != "adapt"] or [None]:
                try:
                    compare(task, setting, kernel, options)
                except torch.OutOfMemoryError:
                    print(f"  {kernel or 'ours'}: out of memory")


if __name__ == "__main__":
    main()

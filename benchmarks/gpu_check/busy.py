"""How busy a run of `adapt` keeps the GPU, and its peak memory: python -m benchmarks.gpu_check.busy

The recipe itself runs, from PNG files of Cityscapes' size. The detector and the second opinion have random weights.
"""

import argparse
import contextlib
import gc
import math
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import (
    BitImageProcessor,
    DeformableDetrImageProcessor,
    Dinov2Config,
    Dinov2Model,
)
from transformers.utils import logging

import hf_daod
from benchmarks.loading import write_frames
from benchmarks.steps import SETTINGS, random_model

Interval = tuple[float, float]


class Measured(BaseException):
    """Ends the run, past its own handlers: what would follow is not measured."""


class Stopwatch:
    """An optimizer hook. After a warm-up it times some steps, then profiles as many: the profiler slows the host."""

    def __init__(self, device: str, steps: int) -> None:
        self.device, self.steps, self.done = device, steps, 0
        self.profile = torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, device.upper())])
        self.starts: list[float] = []  # of the plain and of the profiled steps, in seconds
        self.seconds: list[float] = []  # that each of the two took

    def __call__(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if len(optimizer.param_groups) == 1:  # the second opinion's head; a detector has several learning rates
            return
        self.done += 1
        phase, within = divmod(self.done, self.steps)
        if within:
            return
        torch.get_device_module(self.device).synchronize()
        if self.starts:
            self.seconds.append(time.perf_counter() - self.starts[-1])
        if phase == 2:
            self.profile.start()
        if phase == 3:
            self.profile.stop()
            raise Measured
        self.starts.append(time.perf_counter())

    def busy_seconds(self) -> float:
        """Of the profiled steps: the time in which some kernel or copy ran, on any stream."""
        kind = getattr(torch.autograd.DeviceType, self.device.upper())
        # An annotation spans its kernels and the gaps between them.
        events = [e for e in self.profile.events() if e.device_type == kind and not e.is_user_annotation]
        return covered((event.time_range.start, event.time_range.end) for event in events) / 1e6


def covered(intervals: Iterable[Interval]) -> float:
    """The length of their union."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(intervals):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def write_inputs(folder: Path, tiny: bool) -> dict[str, Any]:
    """The papers' detector, a DINOv2-small and images. Returns the options that name them."""
    torch.manual_seed(0)
    logging.disable_progress_bar()
    detector, backbone, images = (folder / name for name in ("detector", "backbone", "images"))
    random_model(SETTINGS["demo" if tiny else "paper"]).save_pretrained(detector)
    size = {"shortest_edge": 80, "longest_edge": 133} if tiny else {"shortest_edge": 800, "longest_edge": 1333}
    DeformableDetrImageProcessor(size=size).save_pretrained(detector)
    width = {"hidden_size": 12, "num_hidden_layers": 4} if tiny else {"hidden_size": 384, "image_size": 518}
    Dinov2Model(Dinov2Config(num_attention_heads=6, **width)).save_pretrained(backbone)
    BitImageProcessor().save_pretrained(backbone)
    images.mkdir()
    write_frames(images, "png", 8 if tiny else 64)
    return {"model": detector, "target": images, "teacher": {"second_opinion": str(backbone)}}


def measure(inputs: dict[str, Any], output: Path, batch_size: int, device: str, steps: int) -> str:
    stopwatch = Stopwatch(device, steps)
    with register_optimizer_step_post_hook(stopwatch), contextlib.suppress(Measured):
        hf_daod.adapt(output=output, batch_size=batch_size, steps=10_000, **inputs)
    if len(stopwatch.seconds) < 2:
        raise SystemExit(f"The run ended after {stopwatch.done} steps, before it was measured.")
    plain, profiled, busy = (1e3 * total / steps for total in (*stopwatch.seconds, stopwatch.busy_seconds()))
    report = (
        f"Batch {batch_size}: busy for {busy:.0f} ms a step. That is {busy / plain:.0%} of a plain step's "
        f"{plain:.0f} ms, and {busy / profiled:.0%} of a profiled one's {profiled:.0f} ms."
    )
    if device == "cuda":
        tensors, reserved = torch.cuda.max_memory_allocated() / 1e9, torch.cuda.max_memory_reserved() / 1e9
        report += f" Peak memory: {tensors:.1f} GB of tensors, {reserved:.1f} GB reserved."
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch_sizes", nargs="+", type=int, default=[2, 8])
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at a tiny size")
    options = parser.parse_args()
    device, steps = ("cpu", 1) if options.rehearse else ("cuda", 20)
    with tempfile.TemporaryDirectory() as folder:
        inputs = write_inputs(Path(folder), options.rehearse)
        for batch_size in options.batch_sizes:
            if device == "cuda":  # forget the run before
                gc.collect()
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
            print(measure(inputs, Path(folder, f"run-{batch_size}"), batch_size, device, steps), flush=True)


if __name__ == "__main__":
    main()

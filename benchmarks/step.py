"""Time our training steps beside the papers' loops and the floor: python -m benchmarks.step [--device cuda]

Each measurement has a process of its own, for its peak memory. Weights and images are random, and nothing is fetched.
"""

import argparse
import math
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.attention import available_kernels, best_times, install_kernel
from benchmarks.baseline import PlainDru, PlainMrt, stock_pass
from benchmarks.machine import describe
from hf_daod.core.structures import Batch, Images, Size, SourceBatch, TargetBatch, Targets
from hf_daod.method import Step
from hf_daod.methods.dru import Dru, DruConfig
from hf_daod.methods.mean_teacher import RetrainingConfig, TeacherConfig
from hf_daod.methods.mrt.discriminators import DiscriminatorConfig, Discriminators
from hf_daod.methods.mrt.mae_decoder import MaeDecoder
from hf_daod.methods.mrt.stages import MaeConfig, Mrt
from hf_daod.methods.mrt.thresholds import ThresholdConfig
from hf_daod.models import runtime
from hf_daod.models.creation import DetectorConfig, new_model
from hf_daod.models.detector import Execution
from hf_daod.models.families.catalog import as_detector
from hf_daod.recipe.config import Scale
from hf_daod.recipe.processes import new_accelerator
from hf_daod.training.learner import Learner
from hf_daod.training.optimization import OptimizerConfig


@dataclass(frozen=True)
class Setting:
    backbone: str
    detector: DetectorConfig
    image: Size
    batch_size: int
    rounds: int  # of each task's steps; the fastest counts


SETTINGS = {
    "paper": Setting("resnet50", DetectorConfig(False), (666, 1333), 1, 1),
    "blood": Setting("resnet18", DetectorConfig(False, 128, 256, 4, 2, 3, 60), (160, 213), 4, 1),
    "demo": Setting("test_resnet", DetectorConfig(False, 64, 128, 4, 1, 3, 20), (96, 128), 8, 3),
}
# Each step's verdict. DRU's make three windows, of 1, 2 and 5 steps.
TASKS = {"forward": [False], "dru": [True, False, True, False, False, False, False, False], "mrt": [False]}
OBJECTS = 10  # in a source image, and about as many pseudo-labels in a target image


class ScriptedDru(Dru):
    """Votes as it is told. A fall comes on the window's oldest batch, so an early count gains it nothing."""

    verdict = False

    def _student_improved(self, step: Step) -> bool:
        befores = [math.inf if self.verdict and age == 0 else -math.inf for age in range(len(self.window))]
        self.window = [replace(seen, uncertainty=before) for seen, before in zip(self.window, befores, strict=True)]
        return super()._student_improved(step)


def random_model(setting: Setting) -> Any:
    torch.manual_seed(0)
    stock = new_model(setting.backbone, setting.detector, [f"class {i}" for i in range(8)]).eval()
    stock.config.dropout = 0.0
    with torch.no_grad():
        # As in a trained model: activations of moderate size, scattered samples, and some confident queries.
        for name, tensor in stock.state_dict().items():
            if name.endswith("running_var"):
                tensor.fill_(2)
            elif name.endswith("sampling_offsets.weight"):
                tensor.normal_(std=0.05)
        best = stock(torch.randn(1, 3, 96, 128)).logits[0].amax(-1)
        stock.class_embed[0].bias += math.log(0.3 / 0.7) - best.topk(OBJECTS).values[-1]
    return stock


def random_batch(setting: Setting, device: str) -> Batch:
    count = setting.batch_size
    views = [Images(torch.randn(count, 3, *setting.image, device=device), (setting.image,) * count) for _ in range(4)]
    targets = Targets.stack(list(0.2 + 0.3 * torch.rand(count, OBJECTS, 4)), list(torch.randint(8, (count, OBJECTS))))
    return Batch(SourceBatch(views[0], targets.to(torch.device(device))), TargetBatch(*views[1:], tuple(range(count))))


def mae_config(setting: Setting) -> MaeConfig:
    return MaeConfig(until=1).resolved(Scale(10**6, None, setting.image))


def our_step(task: str, setting: Setting, batch: Batch, options: argparse.Namespace) -> Callable[[bool], object]:
    runtime.prepare(torch.device(options.device))
    detector, gpu = (
        as_detector(random_model(setting), execution=Execution(compile=options.compile)),
        options.device != "cpu",
    )
    if task == "forward":
        detector.to(options.device).eval()
        return torch.no_grad()(lambda _: detector.predict(batch.source.images))
    teacher = TeacherConfig(alpha=0.999)
    if task == "dru":
        method: Any = ScriptedDru(detector, teacher, DruConfig(mask_block=64))
    else:
        heads = (ThresholdConfig(every=10**6), DiscriminatorConfig(), mae_config(setting))
        method = Mrt(detector, replace(teacher, nms=0.7, class_only=True), RetrainingConfig(), *heads)
    accelerator = new_accelerator()
    assert accelerator.device.type == options.device, "set ACCELERATE_USE_CPU=1 to time the CPU beside a GPU"
    learner = Learner(accelerator, method, OptimizerConfig(), bf16=gpu)

    def step(verdict: bool) -> None:
        method.verdict = verdict
        assert learner.learn([batch], Step(0, setting.batch_size), 2e-4), "the step was not finite"

    return step


def plain_step(task: str, setting: Setting, batch: Batch, kernel: str, device: str) -> Callable[[bool], object]:
    stock = install_kernel(random_model(setting), kernel).to(device)
    if task == "forward":
        return torch.no_grad()(lambda _: stock_pass(stock, batch.source.images))
    if task == "dru":
        loop: Any = PlainDru(stock)
    else:
        sizes = as_detector(random_model(setting))
        mae = install_kernel(MaeDecoder(sizes, mae_config(setting).grid).eval(), kernel)
        loop = PlainMrt(stock, Discriminators(sizes, DiscriminatorConfig()).to(device), mae.to(device))
    return lambda verdict: loop.step(batch, verdict)


def flop_counter() -> FlopCounterMode:
    def product(x: Size, weight: Size, *_: object, out_shape: Size, **__: object) -> int:
        return 2 * math.prod(out_shape) * math.prod(weight[1:])

    onednn = (torch.ops.mkldnn._linear_pointwise, torch.ops.mkldnn._convolution_pointwise)
    return FlopCounterMode(display=False, custom_mapping=dict.fromkeys(onednn, product))


def measure(task: str, setting: Setting, kernel: str, options: argparse.Namespace) -> tuple[float, float, float]:
    """Seconds a step, peak GB, and for ours the GFLOP of a step's matrix products and convolutions."""
    device, verdicts, batch = options.device, TASKS[task], random_batch(setting, options.device)
    step = (
        our_step(task, setting, batch, options)
        if kernel == "ours"
        else plain_step(task, setting, batch, kernel, device)
    )
    step(True)  # warms up, and leaves DRU at the start of a window
    best, synchronize = math.inf, torch.get_device_module(device).synchronize
    for _ in range(setting.rounds if device == "cpu" else 3):
        synchronize()
        start = time.perf_counter()
        for verdict in verdicts:
            step(verdict)
        synchronize()
        best = min(best, (time.perf_counter() - start) / len(verdicts))
    peak = (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if device == "cpu"
        else torch.cuda.max_memory_allocated()
    )
    with flop_counter() as counter:
        for verdict in verdicts if kernel == "ours" and options.floor else ():
            step(verdict)
    return best, peak / 1e9, counter.get_total_flops() / len(verdicts) / 1e9


def convolution_rate(device: str) -> float:
    """GFLOP/s of a large 3x3 convolution, in the precision that we train in."""
    images, dtype = (1, torch.float32) if device == "cpu" else (32, torch.bfloat16)
    x, weight = (
        torch.randn(shape, device=device, dtype=dtype).contiguous(memory_format=torch.channels_last)
        for shape in ((images, 256, 42, 84), (256, 256, 3, 3))
    )
    milliseconds = best_times({"": lambda: torch.conv2d(x, weight, padding=1)}, device, 20)[""]
    return 2 * x.numel() * weight[0].numel() / milliseconds / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--sizes", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--kernels", nargs="*", help="the baselines' attention; by default all that are installed")
    parser.add_argument("--batch_size", type=int, help="in place of each size's own")
    parser.add_argument("--compile", action="store_true", help="ours with torch.compile")
    parser.add_argument("--no_floor", dest="floor", action="store_false", help="saves a pass that counts products")
    options = parser.parse_args()
    kernels = available_kernels(options.device) if options.kernels is None else ["ours", *options.kernels]

    rate = convolution_rate(options.device)
    print(f"{describe(options.device)}\nThe floor is our step's products at a convolution's {rate:.0f} GFLOP/s.")
    if options.kernels is None and "torch-ms-deform-attn" not in kernels:
        print("torch-ms-deform-attn is not installed, so the best baseline is missing. See docs/speed.md.")
    for size in options.sizes:
        setting = replace(SETTINGS[size], batch_size=options.batch_size or SETTINGS[size].batch_size)
        for task in options.tasks:
            title = f"{task}, {size} size, batch {setting.batch_size}"
            print(f"\n{title:<40}{'seconds':>9}{'/ ours':>9}{'peak GB':>9}")
            ours = math.nan
            for kernel in kernels:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    try:
                        seconds, peak, flops = process.submit(measure, task, setting, kernel, options).result()
                    except torch.OutOfMemoryError:
                        print(f"  {kernel}: out of memory")
                        continue
                if kernel == "ours":
                    ours = seconds
                if flops:
                    print(f"  {f'floor: {flops:.0f} GFLOP':<38}{flops / rate:>9.3f}{flops / rate / ours:>8.2f}x")
                name = kernel if kernel == "ours" else f"plain loop, {kernel}"
                print(f"  {name:<38}{seconds:>9.3f}{seconds / ours:>8.2f}x{peak:>9.1f}", flush=True)


if __name__ == "__main__":
    main()

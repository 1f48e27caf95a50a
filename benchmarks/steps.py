"""The steps that benchmarks time and count. Weights and images are random, and nothing is fetched."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.attention import install_kernel
from benchmarks.baseline import PlainDru, PlainMrt, stock_pass
from hf_daod.batches.augment import Photometry
from hf_daod.batches.collation import target_batch
from hf_daod.batches.views import Sample
from hf_daod.core.records import Detections
from hf_daod.core.structures import Batch, Images, Size, SourceBatch, TargetBatch, Targets
from hf_daod.inference.passes import image_key
from hf_daod.method import Step
from hf_daod.methods.adapt import AdaptRecipe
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
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.pseudo_labels.ensemble import Ensemble
from hf_daod.runs.accelerator import ExecutionOptions, gains_from_bf16, new_accelerator, uses_bf16
from hf_daod.runs.plan import Scale
from hf_daod.training.learner import Learner
from hf_daod.training.optimization import OptimizerConfig


@dataclass(frozen=True)
class Setting:
    backbone: str
    detector: DetectorConfig
    image: Size
    batch_size: int


SETTINGS = {
    "paper": Setting("resnet50", DetectorConfig(False), (666, 1333), 1),
    "blood": Setting("resnet18", DetectorConfig(False, 128, 256, 4, 2, 3, 60), (160, 213), 4),
    "demo": Setting("test_resnet", DetectorConfig(False, 64, 128, 4, 1, 3, 20), (96, 128), 8),
}
OBJECTS = 10  # in a source image, and about as many pseudo-labels in a target image


def vote_as_told(method: Dru, step: Step) -> bool:
    """A fall comes on the window's oldest batch, so an early count gains it nothing."""
    befores = [math.inf if method.verdict and age == 0 else -math.inf for age in range(len(method.window))]
    method.window = [replace(seen, uncertainty=before) for seen, before in zip(method.window, befores, strict=True)]
    return Dru._student_improved(method, step)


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


def trains_in_bf16(setting: Setting, precision: Any, device: torch.device) -> bool:
    return uses_bf16(ExecutionOptions(precision=precision), device, gains_from_bf16(as_detector(random_model(setting))))


def our_step(
    task: str, setting: Setting, batch: Batch, device: str, compile: bool = False, precision: Any = "auto"
) -> Callable[[bool], object]:
    runtime.prepare(torch.device(device))
    if task == "adapt":
        _, adapting = adapt_step(setting, precision)
        return lambda _: adapting()
    detector = as_detector(random_model(setting), execution=Execution(compile=compile))
    if task == "forward":
        detector.to(device).eval()
        return torch.no_grad()(lambda _: detector.predict(batch.source.images))
    teacher = TeacherConfig(alpha=0.999)
    if task == "dru":
        method: Any = Dru(detector, teacher, DruConfig(mask_block=64))
        method._student_improved = partial(vote_as_told, method)
    else:
        heads = (ThresholdConfig(every=10**6), DiscriminatorConfig(), mae_config(setting))
        method = Mrt(detector, replace(teacher, nms=0.7, class_only=True), RetrainingConfig(), *heads)
    accelerator = new_accelerator()
    assert accelerator.device.type == device, "set ACCELERATE_USE_CPU=1 to time the CPU beside a GPU"
    learner = Learner(accelerator, method, OptimizerConfig(), trains_in_bf16(setting, precision, accelerator.device))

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


def adapt_step(setting: Setting, precision: Any) -> tuple[Learner, Callable[[], None]]:
    """The step of `adapt`, from decoded images that the ensemble has labelled before."""
    config, detector, rng = AdaptRecipe(), as_detector(random_model(setting)), np.random.default_rng(0)
    config = replace(config, teacher=config.teacher.resolved(Scale(10**6, None, setting.image)))
    method: Any = config.plan()[-1].method(detector, Preprocessing())
    corners = rng.uniform(0.1, 0.6, (OBJECTS, 2))
    found = Detections.from_rows(
        np.column_stack([corners, corners + 0.2, rng.integers(8, size=OBJECTS), [1] * OBJECTS])
    )
    samples = [
        Sample(torch.randint(256, (*setting.image, 3), dtype=torch.uint8).permute(2, 0, 1), found.above(1), seed=seed)
        for seed in range(setting.batch_size)
    ]
    samples = [replace(sample, photometry=Photometry.draw(rng)) for sample in samples]
    ensemble = Ensemble(detector, Preprocessing(), (), known={image_key(s.pixels): found for s in samples})
    method.pseudo_labels = method.pseudo_labels.with_ensemble(ensemble)
    accelerator = new_accelerator()
    learner = Learner(accelerator, method, config.optimizer, trains_in_bf16(setting, precision, accelerator.device))

    def step() -> None:
        batch = Batch(target=target_batch(samples, Preprocessing(), setting.image, detector.device, None))
        assert learner.learn([batch], Step(1, setting.batch_size), 2e-4), "the step was not finite"

    return learner, step

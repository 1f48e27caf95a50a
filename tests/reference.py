"""The tiny detector and the values that the papers' released code gave on it."""

import json
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file

from hf_daod.batches.collation import mask_blocks, normalise
from hf_daod.batches.loader import Draw
from hf_daod.core.structures import Batch, SourceBatch, TargetBatch, Targets
from hf_daod.models.detector import Execution
from hf_daod.models.families.catalog import as_detector
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.models.storage import load_model
from hf_daod.runs.accelerator import new_accelerator
from hf_daod.training.checkpoints import Checkpoints
from hf_daod.training.learner import Learner
from hf_daod.training.metrics_log import MetricsLog
from hf_daod.training.optimization import OptimizerConfig, Schedule
from hf_daod.training.trainer import Span, Trainer, TrainerConfig

FOLDER = Path(__file__).parent / "fixtures" / "reference"
DETECTOR = FOLDER / "detector"
PREFIXES = {name: f"model.{name}." for name in ("backbone", "input_proj", "encoder", "decoder")}


@cache
def inputs():
    return load_file(FOLDER / "inputs.safetensors")


def expected(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def detector(dropout=0.0, **execution):
    return as_detector(load_model(DETECTOR)[0], dropout, execution=Execution(**execution)).eval()


def images(key, step, device="cpu"):
    return normalise(list(inputs()[key][step].to(device) / 255), Preprocessing())


def batch(step, device="cpu"):
    """The source images end after six steps."""
    strong = images("target.strong", step, device)
    masked = mask_blocks(strong, list(inputs()["target.keep"][step].bool()), 16)
    target = TargetBatch(images("target.weak", step, device), strong, masked, (2 * step, 2 * step + 1))
    if step >= 6:
        return Batch(target=target)
    boxes, labels = ([inputs()[f"source.{step}.{image}.{key}"] for image in range(2)] for key in ("boxes", "labels"))
    return Batch(SourceBatch(images("source.images", step, device), Targets.stack(boxes, labels).to(device)), target)


class GivenBatches:
    """In place of the loader."""

    batch_size, separate_shards = 2, False

    def __init__(self, make):
        self.make = make

    def draws(self, start):
        step = start.get("step", 0)
        while True:
            yield Draw([self.make(step)], {"step": step + 1})
            step += 1


def trainer(method, steps, folder, make=None, bf16=False, rate=2e-4):
    """The real trainer, on the best device."""
    accelerator = new_accelerator()
    torch.backends.cudnn.allow_tf32 = False
    return Trainer(
        Learner(accelerator, method, OptimizerConfig(), bf16),
        GivenBatches(make or (lambda step: batch(step, accelerator.device))),
        Schedule(learning_rate=rate),
        Span("replay", 0, steps, steps),
        TrainerConfig(),
        MetricsLog(folder / "metrics.jsonl", accelerator),
        Checkpoints(folder / "checkpoints", 2),
    )


def train(method, steps, folder, **options):
    """Gives each step's logs."""
    trainer(method, steps, folder, **options).run()
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def drift(moved):
    squares = dict.fromkeys([*PREFIXES, "other"], 0.0)
    start = dict(detector().stock.named_parameters())
    for name, parameter in moved.stock.named_parameters():
        part = next((part for part, prefix in PREFIXES.items() if name.startswith(prefix)), "other")
        squares[part] += (parameter.detach().cpu() - start[name].detach()).double().square().sum().item()
    return {part: total**0.5 for part, total in squares.items()}

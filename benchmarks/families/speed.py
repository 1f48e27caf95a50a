"""Each family at its usual size, beside stock transformers: python -m benchmarks.families.speed

Prediction is one 1280 x 720 image in memory, beside the stock pipeline. Training is the forward pass, the loss and
the backward pass, beside the stock model's own in training mode. The contestants take turns. On a GPU both
train in bf16, and ours replays its passes as a run does.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import pipeline

import hf_daod
from benchmarks.families.models import USUAL, write_model
from benchmarks.machine import describe
from hf_daod.core.structures import Images, Targets
from hf_daod.models import runtime
from hf_daod.models.fast.cuda_graphs import CudaGraphs
from hf_daod.models.losses.detection import detection_loss
from hf_daod.models.prepared import weights_changed
from hf_daod.models.storage import load_detector, load_model

CLASSES, OBJECTS = [f"class {number}" for number in range(80)], 10


def compare(ours: Callable[[], object], stock: Callable[[], object], rounds: int, device: str) -> str:
    warm_up = 1 if device == "cpu" else 5
    seconds = np.zeros((warm_up + rounds, 2))
    for row in seconds:
        for column, work in enumerate((ours, stock)):
            start = time.perf_counter()
            work()
            torch.get_device_module(device).synchronize()
            row[column] = time.perf_counter() - start
    mine, theirs = seconds[warm_up:].T
    ratios = theirs / mine
    return f"{np.median(mine):.3f} s, {np.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"


def prediction(folder: Path, rounds: int, device: str) -> str:
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(720, 1280, 3), dtype=np.uint8))
    ours, stock = hf_daod.Predictor(folder, device=device), pipeline("object-detection", str(folder), device=device)
    return compare(lambda: ours(image), lambda: stock(image), rounds, device)


def training(folder: Path, images: int, rounds: int, device: str) -> str:
    (detector, preprocessing), (stock, _) = load_detector(folder), load_model(folder)
    size = preprocessing.resized((720, 1280))
    batch = Images(torch.randn(images, 3, *size, device=device), (size,) * images)
    boxes, labels = 0.2 + 0.3 * torch.rand(images, OBJECTS, 4), torch.randint(len(CLASSES), (images, OBJECTS))
    targets = Targets.stack(list(boxes), list(labels)).to(torch.device(device))
    truth = [{"boxes": own, "class_labels": ids} for own, ids in zip(targets.boxes, targets.labels, strict=True)]
    detector.to(device).train(), stock.to(device).train()
    for name, parameter in stock.named_parameters():  # the same stem is frozen
        parameter.requires_grad_(detector.stock.get_parameter(name).requires_grad)
    precision = partial(torch.autocast, device, torch.bfloat16, device == "cuda", cache_enabled=False)
    replaying = CudaGraphs().in_use if device == "cuda" else nullcontext

    def ours() -> None:
        detector.zero_grad(), weights_changed()  # as after an update
        with replaying(), precision():
            loss = detection_loss(detector.predict(batch), targets, targets.total).total
        loss.backward()

    def theirs() -> None:
        stock.zero_grad()
        with precision():
            loss = stock(batch.pixels, labels=truth).loss
        loss.backward()

    return compare(ours, theirs, rounds, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=USUAL, default=list(USUAL))
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--batch_size", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(describe(options.device))
    with tempfile.TemporaryDirectory() as scratch:
        folders = {family: write_model(family, USUAL, CLASSES, Path(scratch, family)) for family in options.families}
        for family, folder in folders.items():
            print(f"{family}, predict: {prediction(folder, options.rounds, options.device)}", flush=True)
        runtime.keep_freed_memory()  # as our training does. Stock's gains from it here too.
        for family, folder in folders.items():
            print(
                f"{family}, train: {training(folder, options.batch_size, options.rounds, options.device)}", flush=True
            )


if __name__ == "__main__":
    main()

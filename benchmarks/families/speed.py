"""Each family at its usual size, beside stock transformers: python -m benchmarks.families.speed

Prediction is one 1280 x 720 image in memory, beside the stock pipeline. Training is the forward pass, the loss and
the backward pass, beside the stock model's own in training mode. The contestants take turns.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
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
from hf_daod.models.losses.detection import detection_loss
from hf_daod.models.prepared import weights_changed
from hf_daod.models.storage import load_detector, load_model

CLASSES, OBJECTS = [f"class {number}" for number in range(80)], 10


def compare(ours: Callable[[], object], stock: Callable[[], object], rounds: int) -> str:
    seconds = np.zeros((rounds + 1, 2))  # the first round warms up
    for row in seconds:
        for column, work in enumerate((ours, stock)):
            start = time.perf_counter()
            work()
            row[column] = time.perf_counter() - start
    mine, theirs = seconds[1:].T
    ratios = theirs / mine
    return f"{np.median(mine):.2f} s, {np.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"


def prediction(folder: Path, rounds: int) -> str:
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(720, 1280, 3), dtype=np.uint8))
    ours, stock = hf_daod.Predictor(folder, device="cpu"), pipeline("object-detection", str(folder), device="cpu")
    return compare(lambda: ours(image), lambda: stock(image), rounds)


def training(folder: Path, images: int, rounds: int) -> str:
    (detector, preprocessing), (stock, _) = load_detector(folder), load_model(folder)
    size = preprocessing.resized((720, 1280))
    batch = Images(torch.randn(images, 3, *size), (size,) * images)
    boxes, labels = 0.2 + 0.3 * torch.rand(images, OBJECTS, 4), torch.randint(len(CLASSES), (images, OBJECTS))
    targets = Targets.stack(list(boxes), list(labels))
    detector.train(), stock.train()
    for name, parameter in stock.named_parameters():  # the same stem is frozen
        parameter.requires_grad_(detector.stock.get_parameter(name).requires_grad)

    def ours() -> None:
        detector.zero_grad(), weights_changed()  # as after an update
        detection_loss(detector.predict(batch), targets, targets.total).total.backward()

    def theirs() -> None:
        stock.zero_grad()
        truth = [{"boxes": own, "class_labels": classes} for own, classes in zip(boxes, labels, strict=True)]
        stock(batch.pixels, labels=truth).loss.backward()

    return compare(ours, theirs, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=USUAL, default=list(USUAL))
    parser.add_argument("--batch_size", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(describe("cpu"))
    with tempfile.TemporaryDirectory() as scratch:
        folders = {family: write_model(family, USUAL, CLASSES, Path(scratch, family)) for family in options.families}
        for family, folder in folders.items():
            print(f"{family}, predict: {prediction(folder, options.rounds)}", flush=True)
        runtime.keep_freed_memory()  # as our training does. Stock's gains from it here too.
        for family, folder in folders.items():
            print(f"{family}, train: {training(folder, options.batch_size, options.rounds)}", flush=True)


if __name__ == "__main__":
    main()

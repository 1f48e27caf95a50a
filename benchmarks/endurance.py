"""Resident memory and CPU time per step over a long DRU run, by tenth of the run.

    OMP_NUM_THREADS=1 python -m benchmarks.endurance [--steps 2000]

The detector and its images are very small, so that whatever grows with the steps stands out. Checkpoints, scoring,
loader threads and TensorBoard are all on. Times are the whole process's, and don't count waiting for a core.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil
import torch

import hf_daod
from benchmarks.machine import describe
from hf_daod.models.creation import DetectorConfig, new_model
from hf_daod.models.preprocessing import Preprocessing, size_rule
from hf_daod.models.storage import save_model
from hf_daod.recipe.demo.scenes import CLASSES, write_scenes
from hf_daod.training.metrics_log import MetricsLog

DETECTOR = DetectorConfig(False, width=64, feedforward=32, heads=2, encoder_layers=1, decoder_layers=2, queries=5)
IMAGE_SIZE, BATCH = 48, 1


@dataclass(frozen=True)
class Reading:
    seconds: float
    resident_bytes: int
    pseudo_labels: float


@contextmanager
def reading_each_step() -> Iterator[list[Reading]]:
    readings: list[Reading] = []
    record, process = MetricsLog.record, psutil.Process()

    def read(journal: MetricsLog, stage: str, step: int, values: dict[str, float]) -> None:
        record(journal, stage, step, values)
        if "loss/total" in values:
            readings.append(Reading(time.process_time(), process.memory_info().rss, values["pseudo_labels/per_image"]))

    with mock.patch.object(MetricsLog, "record", read):
        yield readings


def train(folder: Path, steps: int) -> None:
    write_scenes(folder / "scenes", foggy=True, train=100, val=4)
    torch.manual_seed(0)
    save_model(new_model("test_resnet", DETECTOR, CLASSES), Preprocessing(size_rule(IMAGE_SIZE)), folder / "detector")
    hf_daod.adapt(
        "dru",  # its kept batches are what could leak
        model=folder / "detector",
        target=folder / "scenes",
        val=folder / "scenes",
        output=folder / "run",
        steps=steps,
        batch_size=BATCH,
        checkpoint_every=steps // 20,
        evaluate_every=steps // 20,
        select="last",  # the label-free choice would stop a run that learns nothing
        # An untrained detector is sure of nothing. This keeps matching and the box losses at work.
        teacher={"threshold": 0.005},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps
    if steps < 20:
        parser.error("--steps must be at least 20")
    with tempfile.TemporaryDirectory() as folder, reading_each_step() as readings:
        train(Path(folder), steps)
    print(describe("cpu"))
    print("| steps | resident MiB at the end | CPU ms a step | pseudo-labels an image |\n|---|---|---|---|")
    for tenth in range(10):
        first, last = len(readings) * tenth // 10, len(readings) * (tenth + 1) // 10
        span = readings[max(0, first - 1) : last]  # a step's time runs from the reading before it
        milliseconds = 1000 * (span[-1].seconds - span[0].seconds) / (len(span) - 1)
        labels = sum(reading.pseudo_labels for reading in readings[first:last]) / (last - first)
        print(f"| {first + 1}-{last} | {span[-1].resident_bytes / 2**20:.1f} | {milliseconds:.1f} | {labels:.1f} |")


if __name__ == "__main__":
    main()

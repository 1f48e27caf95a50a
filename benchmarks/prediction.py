"""Time prediction beside the stock pipeline: python -m benchmarks.prediction [--calls N]

By default `hf-daod predict` on a folder, start-up included. With --calls, a Predictor on one image in memory.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import transformers
from PIL import Image

import hf_daod
from benchmarks.loading import write_frames
from benchmarks.machine import describe
from benchmarks.steps import SETTINGS, random_model
from hf_daod.models.preprocessing import Preprocessing, size_rule
from hf_daod.models.runtime import default_device
from hf_daod.models.storage import save_model

WARM_UP = 2  # calls
PIPELINE = """
import json, sys
from transformers import pipeline
detect = pipeline("object-detection", sys.argv[1])
print(json.dumps([detect(path, threshold=0)[:10] for path in sys.argv[2:]]))
"""


def timed(*arguments: object) -> tuple[float, str]:
    start = time.perf_counter()
    output = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=True).stdout
    return time.perf_counter() - start, output


def usage() -> np.ndarray:
    """Wall seconds, CPU seconds and page faults so far."""
    return np.array([time.perf_counter(), time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt])


def compare_calls(model: Path, frame: Path, calls: int) -> None:
    """The contestants alternate, so that a busy machine slows both."""
    image = Image.open(frame).copy()
    predictor = hf_daod.Predictor(model)
    pipeline = transformers.pipeline("object-detection", str(model), device=predictor.detector.device)
    contestants = {"Predictor": predictor, "stock pipeline": partial(pipeline, threshold=predictor.threshold)}
    costs = {name: [] for name in contestants}
    for _ in range(WARM_UP + calls):
        for name, call in contestants.items():
            before = usage()
            call(image)
            costs[name].append(usage() - before)
    ours, stock = medians = [np.median(each[WARM_UP:], axis=0) for each in costs.values()]
    print(f"Medians of {calls} calls on an input of {predictor.preprocessing.resized(image.size[::-1])}:")
    for name, (wall, cpu, faults) in zip(contestants, medians, strict=True):
        print(f"{name:<15}{1000 * wall:9.1f} ms{1000 * cpu:9.1f} ms of CPU{faults:12,.0f} page faults")
    print(f"The pipeline takes {stock[0] / ours[0]:.2f}x as long, and {stock[1] / ours[1]:.2f}x the CPU time")
    mine = hf_daod.Predictor(predictor, threshold=0)(image).scores[0]
    theirs = pipeline(image, threshold=0)[0]["score"]
    print(f"The best scores differ by {abs(mine - theirs):.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=16, help="of 1280 x 720")
    parser.add_argument("--size", choices=SETTINGS, default="paper")
    parser.add_argument("--calls", type=int, help="time this many calls on one frame in memory")
    options = parser.parse_args()
    print(describe(default_device()))
    with tempfile.TemporaryDirectory() as scratch:
        model, frames, output = (Path(scratch, name) for name in ("model", "frames", "output"))
        frames.mkdir()
        setting = SETTINGS[options.size]
        # A small model takes its own small input, where the costs around the pass weigh most.
        preprocessing = Preprocessing() if options.size == "paper" else Preprocessing(size_rule(setting.image[0]))
        save_model(random_model(setting), preprocessing, model)
        paths = sorted(write_frames(frames, "jpg", 1 if options.calls else options.frames))
        if options.calls:
            return compare_calls(model, paths[0], options.calls)
        help_seconds, _ = timed("-m", "hf_daod", "--help")
        ours, _ = timed("-m", "hf_daod", "predict", "--model", model, "--data", frames, "--output", output)
        stock, printed = timed("-c", PIPELINE, model, *paths)
        detections = json.loads((output / "detections.json").read_bytes())
    by_image = {}
    for detection in detections:
        by_image.setdefault(detection["image_id"], []).append(detection["score"])
    mine = np.sort([sorted(scores)[-10:] for scores in by_image.values()], axis=None)
    theirs = np.sort([[each["score"] for each in image] for image in json.loads(printed)], axis=None)
    print(f"hf-daod predict {ours:.1f} s; stock pipeline {stock:.1f} s, or {stock / ours:.2f}x as long")
    print(f"The ten best scores of each frame differ by at most {np.abs(mine - theirs).max():.1e}")
    print(f"hf-daod --help {help_seconds:.2f} s")


if __name__ == "__main__":
    main()

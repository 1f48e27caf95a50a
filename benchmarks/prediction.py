"""Time `hf-daod predict` beside the stock pipeline, start-up included: python -m benchmarks.prediction"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.loading import write_frames
from benchmarks.machine import describe
from benchmarks.steps import SETTINGS, random_model
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.models.runtime import default_device
from hf_daod.models.storage import save_model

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=16, help="of 1280 x 720")
    parser.add_argument("--size", choices=SETTINGS, default="paper")
    options = parser.parse_args()
    print(describe(default_device()))
    with tempfile.TemporaryDirectory() as scratch:
        model, frames, output = (Path(scratch, name) for name in ("model", "frames", "output"))
        frames.mkdir()
        save_model(random_model(SETTINGS[options.size]), Preprocessing(), model)
        paths = sorted(write_frames(frames, "jpg", options.frames))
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

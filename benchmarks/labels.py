"""Time and memory to open a label file of BDD100k's size, the first time and from the cache.

python benchmarks/labels.py [--frames 70000]
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

from PIL import Image

from hf_daod.core.records import Dataset
from hf_daod.data.opening import check_images, open_dataset
from hf_daod.data.options import DataOptions

CATEGORIES = ("car", "car", "car", "traffic sign", "traffic light", "person", "truck", "bus", "bike", "rider", "motor")
DISTINCT_FRAMES = 500  # the file repeats their labels under other names
LINKS_TO_ONE_FILE = 10_000  # below what file systems allow


def make_labels(rng: random.Random) -> list[dict[str, object]]:
    """As in the 2018 release: 18.6 boxes on average, and lanes without a box."""
    labels: list[dict[str, object]] = []
    for number in range(rng.choice((10, 15, 19, 22, 27))):
        x, y = rng.uniform(0, 1100), rng.uniform(0, 600)
        corners = {"x1": x, "y1": y, "x2": x + rng.uniform(5, 170), "y2": y + rng.uniform(5, 110)}
        labels.append(
            {
                "category": rng.choice(CATEGORIES),
                "attributes": {"occluded": False, "truncated": False, "trafficLightColor": "none"},
                "manualShape": True,
                "manualAttributes": True,
                "box2d": {name: round(value, 6) for name, value in corners.items()},
                "id": number,
            }
        )
    for number in range(8):
        vertices = [[round(rng.uniform(0, 720), 6) for _ in "xy"] for _ in range(3)]
        line = {"vertices": vertices, "types": "LLL", "closed": False}
        labels.append({"category": "lane", "attributes": {"laneStyle": "solid"}, "poly2d": [line], "id": number})
    return labels


def write_dataset(root: Path, frames: int) -> Path:
    """The label file, and hard links to a few blank images."""
    rng = random.Random(0)
    bodies = []
    for _ in range(DISTINCT_FRAMES):
        attributes = {"weather": "clear", "scene": "highway", "timeofday": rng.choice(("daytime", "night"))}
        bodies.append(json.dumps({"attributes": attributes, "labels": make_labels(rng)}, indent=4)[1:])
    images, labels = root / "images/100k/train", root / "labels/bdd100k_labels_images_train.json"
    images.mkdir(parents=True)
    labels.parent.mkdir()
    with labels.open("w") as file:
        for frame in range(frames):
            image = images / f"{frame:017d}.jpg"
            if frame % LINKS_TO_ONE_FILE:
                image.hardlink_to(images / f"{frame - frame % LINKS_TO_ONE_FILE:017d}.jpg")
            else:
                Image.new("RGB", (1280, 720)).save(image)
            file.write(f'{"," if frame else "["}{{"name": "{image.name}",{bodies[frame % DISTINCT_FRAMES]}')
        file.write("]")
    return labels


def private_megabytes() -> float:
    """The memory that this process has written to and shares with no other (Linux)."""
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty")) / 1000


def report_forked_worker(dataset: Dataset) -> None:
    """How much of the parent's memory a worker copies by going through every record."""
    if os.fork() == 0:
        for _ in islice(dataset.endless(seed=0), dataset.size):
            pass
        print(f"; a forked worker adds {private_megabytes():.0f} MB", end="", flush=True)
        os._exit(0)
    os.wait()


def measure(root: Path, filter: str | None) -> None:
    start = time.perf_counter()
    dataset = open_dataset(root, DataOptions(filter=filter), labels=not filter)
    opened = time.perf_counter()
    check_images(dataset)
    checked, peak = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{opened - start:.1f} s, checked in {checked - opened:.1f} s, peak {peak:.2f} GB", end="", flush=True)
    report_forked_worker(dataset)
    boxes = sum(len(record.annotations.labels) for record in dataset if record.annotations)
    print(f" ({dataset.size:,} images, {boxes:,} boxes)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=70_000)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--filter", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(arguments.measure, arguments.filter)
        return
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "bdd100k")
        print(f"label file: {write_dataset(root, arguments.frames).stat().st_size / 1e9:.2f} GB")
        runs = {"first": [], "cached": [], "cached, as a daytime target": ["--filter", "timeofday=daytime"]}
        for name, flags in runs.items():  # each in a process of its own, for its peak memory
            print(f"{name}: ", end="", flush=True)
            environment = os.environ | {"HF_DAOD_CACHE": str(Path(scratch, "cache"))}
            subprocess.run([sys.executable, __file__, "--measure", str(root), *flags], env=environment, check=True)


if __name__ == "__main__":
    main()

"""CPU time and peak memory of a stream from a loopback Hub.

    python -m benchmarks.streaming [--rows 2000] [--layouts parquet zip] [--against OTHER_CHECKOUT]

Each figure is the median of new processes that read two passes of the daytime images, undecoded, from an empty cache.
The server's time isn't counted. Needs Linux.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path

FILES = 4
GROUP_ROWS = 100  # as `push_to_hub` writes image datasets
IMAGE_SIZE = (640, 400)  # about 70 kB, like a frame of BDD100k
LAYOUTS = ("parquet", "webdataset", "zip", "imagefolder", "fiftyone")


def read_passes(count: int) -> None:
    from hf_daod.data.options import DataOptions
    from hf_daod.data.streams.opening import open_stream

    options = DataOptions(filter="timeofday=daytime", class_names=("bus", "car", "person"))
    stream = open_stream("hf://datasets/org/bdd100k", options, purpose="train", labels=True).endless(seed=0)
    times = []
    for record, _ in islice(stream, 2 * count):
        if callable(record.image):
            record.image()
        times.append(time.process_time())
    # getrusage would report the parent's peak, which a child inherits.
    peak_kb = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    print(json.dumps([times[0], times[count - 1], times[-1] - times[count - 1], peak_kb / 1024]))


def dataset_files(layout: str, rows: int) -> dict[str, bytes]:
    from tests.data.streams import miniatures

    distinct = miniatures.frames(GROUP_ROWS, size=IMAGE_SIZE)
    frames = [replace(distinct[number % GROUP_ROWS], name=f"{number:06}.jpg") for number in range(rows)]
    if loose := {"fiftyone": miniatures.fiftyone, "imagefolder": miniatures.image_folder}.get(layout):
        return loose(frames)
    suffix, write = {
        "parquet": ("parquet", lambda part: miniatures.parquet(part, group_rows=GROUP_ROWS)),
        "webdataset": ("tar", miniatures.webdataset),
        "zip": ("zip", lambda part: miniatures.zip_of(miniatures.image_folder(part), compression=0)),
    }[layout]
    return {
        f"{index}.{suffix}": write(frames[rows * index // FILES : rows * (index + 1) // FILES])
        for index in range(FILES)
    }


def measure(layout: str, rows: int, checkouts: list[Path], repeats: int) -> None:
    from tests.loopback_hub import LoopbackHub

    found: dict[Path, list[list[float]]] = {checkout: [] for checkout in checkouts}
    with LoopbackHub() as hub:
        hub.publish("org/bdd100k", dataset_files(layout, rows))
        script = f"import runpy; runpy.run_path({str(Path(__file__).resolve())!r})['read_passes']({rows // 2})"
        for checkout in checkouts * repeats:
            hub.requests.clear()
            with tempfile.TemporaryDirectory() as cache:
                env = hub.env | {"HF_DAOD_CACHE": cache}
                printed = subprocess.check_output([sys.executable, "-c", script], env=env, cwd=checkout)
            found[checkout].append([*json.loads(printed), len(hub.requests), hub.bytes_sent() / 2**20])
    for checkout, runs in found.items():
        *seconds, peak, requests, sent = map(statistics.median, zip(*runs, strict=True))
        name = layout if checkout == checkouts[0] else f"{layout}, {checkout.name}"
        cells = [name, *(f"{each:.2f}" for each in seconds), *(f"{each:,.0f}" for each in (requests, sent, peak))]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--against", type=Path, nargs="*", default=[], help="other checkouts, measured in turn")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print("| layout | first record, s | first pass, s | second pass, s | requests | sent, MiB | peak memory, MiB |")
    print("|---" * 7 + "|")
    for layout in arguments.layouts:
        measure(layout, arguments.rows, [Path(__file__).parents[1], *arguments.against], arguments.repeats)


if __name__ == "__main__":
    main()

"""Time to the first batch, and peak memory, of a stream from a loopback Hub at 1x and 10x the rows.

    python -m benchmarks.streaming [--rows 1000] [--layouts parquet zip]

Each figure comes from a new process that reads one whole pass of the daytime images, undecoded. Needs Linux.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path

BATCH = 8
FILES = 4
GROUP_ROWS = 100  # as `push_to_hub` writes image datasets
IMAGE_SIZE = (640, 400)  # about 70 kB, like a frame of BDD100k
LAYOUTS = ("parquet", "webdataset", "zip", "fiftyone")


def read_pass(address: str, count: int) -> None:
    started = time.perf_counter()
    from hf_daod.data.options import DataOptions
    from hf_daod.data.streams.opening import open_stream

    options = DataOptions(filter="timeofday=daytime", class_names=("bus", "car", "person"))
    stream = open_stream(address, options, purpose="train", labels=True).endless(seed=0)
    times = []
    for record, _ in islice(stream, count):
        if callable(record.image):
            record.image()
        times.append(time.perf_counter() - started)
    # getrusage would report the parent's peak, which a child inherits.
    peak_kb = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    rate = (count - BATCH) / (times[-1] - times[BATCH - 1])
    print(json.dumps({"record": times[0], "batch": times[BATCH - 1], "rate": rate, "peak": peak_kb / 1024}))


def dataset_files(layout: str, rows: int) -> dict[str, bytes]:
    from tests.data.streams import miniatures

    distinct = miniatures.frames(GROUP_ROWS, size=IMAGE_SIZE)
    frames = [replace(distinct[number % GROUP_ROWS], name=f"{number:06}.jpg") for number in range(rows)]
    if layout == "fiftyone":
        return miniatures.fiftyone(frames)
    suffix, write = {
        "parquet": ("parquet", lambda part: miniatures.parquet(part, group_rows=GROUP_ROWS)),
        "webdataset": ("tar", miniatures.webdataset),
        "zip": ("zip", lambda part: miniatures.zip_of(miniatures.image_folder(part), compression=0)),
    }[layout]
    return {
        f"{index}.{suffix}": write(frames[rows * index // FILES : rows * (index + 1) // FILES])
        for index in range(FILES)
    }


def measure(layout: str, rows: int) -> str:
    from tests.loopback_hub import LoopbackHub

    with LoopbackHub() as hub:
        files = dataset_files(layout, rows)
        hub.publish("org/bdd100k", files)
        script = f"from benchmarks.streaming import read_pass; read_pass('hf://datasets/org/bdd100k', {rows // 2})"
        child = subprocess.run(
            [sys.executable, "-c", script],
            env=hub.env,
            cwd=Path(__file__).parents[1],
            stdout=subprocess.PIPE,
            check=True,
        )
    found = json.loads(child.stdout)
    return (
        f"| {layout} | {rows:,} | {sum(map(len, files.values())) / 2**20:.0f} | {found['record']:.1f} "
        f"| {found['batch']:.1f} | {found['rate']:,.0f} | {found['peak']:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    arguments = parser.parse_args()
    print(f"| layout | rows | set, MiB | first record, s | first {BATCH}, s | records/s | peak memory, MiB |")
    print("|---" * 7 + "|")
    for layout in arguments.layouts:
        for rows in (arguments.rows, 10 * arguments.rows):
            print(measure(layout, rows), flush=True)


if __name__ == "__main__":
    main()

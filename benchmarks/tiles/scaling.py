"""Time and memory by the size of an image: python -m benchmarks.tiles.scaling --model M --data D"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.machine import describe


def write_sheet(data: str, folder: Path, megapixels: int) -> None:
    """In a process of its own, since a child begins with its parent's peak of memory."""
    script = """
import sys
from pathlib import Path
from benchmarks.tiles.sheets import write_sheets
from hf_daod.data.opening import open_dataset
images, width = open_dataset(sys.argv[1]), round((float(sys.argv[3]) * 4e6 / 3) ** 0.5)
records = list(images)
copies = int(float(sys.argv[3]) * 1e6 / (records[0].size[0] * records[0].size[1]))
write_sheets((records * copies)[: int(0.9 * copies)], images.classes, Path(sys.argv[2]), size=(width, width * 3 // 4))
"""
    subprocess.run([sys.executable, "-c", script, data, folder, str(megapixels)], check=True)


def measured(*flags: object) -> str:
    command = [sys.executable, "-m", "hf_daod", *map(str, flags)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert not status, command
    return f"{usage.ru_utime + usage.ru_stime:.0f} CPU s, {usage.ru_maxrss / 2**20:.2f} GiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", required=True, help="labelled images of one size")
    parser.add_argument("--tile", type=int, default=128)
    parser.add_argument("--megapixels", type=int, nargs="+", default=[1, 12, 120])
    options = parser.parse_args()
    print(describe("cpu"))
    for megapixels in options.megapixels:
        with tempfile.TemporaryDirectory() as folder:
            write_sheet(options.data, sheet := Path(folder, "sheet"), megapixels)
            given = "--model", options.model, "--tile", options.tile
            scoring = measured("evaluate", *given, "--data", sheet)
            steps = "--steps", 40, "--report", "false", "--output", Path(folder, "run")
            training = measured("source_only", *given, "--source", sheet, *steps)
        print(f"{megapixels} megapixels: evaluate {scoring}; 40 steps of source_only {training}", flush=True)


if __name__ == "__main__":
    main()

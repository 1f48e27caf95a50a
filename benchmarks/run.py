"""Time a whole run of `adapt` beside DRU's, from the command to the report: python -m benchmarks.run

Both adapt the same detector to the same images for as many steps. `adapt` also fits a second opinion and
judges its teachers. Each is a new process, and they take turns.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.machine import describe
from hf_daod.models.runtime import default_device

CONTESTANTS = {"adapt": [], "dru": ["--config", "paper"]}
# The first line of the log that begins with its words ends a part.
PARTS = {
    "start-up": "Running on",
    "survey": "{recipe} 1/",
    "steps and checks": "{recipe} {steps}/",
    "export and report": "Model:",
}


def timed_parts(recipe: str, flags: list[str], steps: int) -> list[float]:
    """Seconds for each of `PARTS`."""
    command, ends = [sys.executable, "-u", "-m", "hf_daod", recipe, "--steps", str(steps), *flags], {}
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        lines = []
        for line in process.stdout or ():
            lines.append(line)
            for part, words in PARTS.items():
                if line.startswith(words.format(recipe=recipe, steps=steps)):
                    ends.setdefault(part, time.perf_counter() - start)
    if process.returncode or len(ends) < len(PARTS):
        raise SystemExit(f"The run failed, or stopped early:\n{''.join(lines)}")
    return np.diff([0, *(ends[part] for part in PARTS)]).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--target", required=True)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch_size", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    shared = ["--model", options.model, "--target", options.target, "--batch_size", str(options.batch_size)]
    print(describe(default_device()))
    for _ in range(options.rounds):
        for name, flags in CONTESTANTS.items():
            with tempfile.TemporaryDirectory() as scratch:
                seconds = timed_parts(name, [*shared, *flags, "--output", str(Path(scratch, "run"))], options.steps)
            parts = ", ".join(f"{part} {own:.0f}" for part, own in zip(PARTS, seconds, strict=True))
            print(f"{name}: {sum(seconds):.0f} s ({parts})", flush=True)


if __name__ == "__main__":
    main()

"""Time a whole run of `adapt` beside DRU's, from the command to the report: python -m benchmarks.run

Both adapt the same detector to the same images for as many steps. `adapt` also fits a second opinion and
judges its teachers. Each is a new process, and they take turns. Without --model, weights and images are random.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.gpu_check.busy import write_inputs
from benchmarks.machine import describe
from hf_daod.models.runtime import default_device

CONTESTANTS = {
    "adapt": ["adapt"],
    "adapt in float32": ["adapt", "--precision", "float32"],
    "dru": ["dru", "--config", "paper"],
}
# The first line of the log that begins with its words ends a part.
PARTS = {
    "start-up": ("Running on",),
    "survey": ("{recipe} 1/",),
    "steps and checks": ("{recipe} {steps}/", "Stopping early"),
    "export and report": ("Model:",),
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
                if line.startswith(tuple(each.format(recipe=recipe, steps=steps) for each in words)):
                    ends.setdefault(part, time.perf_counter() - start)
    if process.returncode or len(ends) < len(PARTS):
        raise SystemExit(f"The run failed:\n{''.join(lines)}")
    return np.diff([0, *(ends[part] for part in PARTS)]).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--target")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch_size", type=int, default=4)
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--tiny", action="store_true", help="the random model and images, for a rehearsal")
    options = parser.parse_args()
    if (options.model is None) != (options.target is None):
        parser.error("give both --model and --target, or neither")
    print(describe(default_device()))
    with tempfile.TemporaryDirectory() as scratch:
        inputs = vars(options) if options.model else write_inputs(Path(scratch), options.tiny)
        shared = [f"--{flag}={inputs[flag]}" for flag in ("model", "target")] + [f"--batch_size={options.batch_size}"]
        for number, name in enumerate(options.contestants * options.rounds):
            recipe, *flags = CONTESTANTS[name]
            if recipe == "adapt" and "teacher" in inputs:
                flags.append(f"--teacher.second_opinion={inputs['teacher']['second_opinion']}")
            seconds = timed_parts(recipe, [*shared, *flags, f"--output={Path(scratch, str(number))}"], options.steps)
            parts = ", ".join(f"{part} {own:.0f}" for part, own in zip(PARTS, seconds, strict=True))
            print(f"{name}: {sum(seconds):.0f} s ({parts})", flush=True)


if __name__ == "__main__":
    main()

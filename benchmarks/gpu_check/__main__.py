"""Everything that only a GPU can tell, in parts: python -m benchmarks.gpu_check [PART ...] [--rehearse]

docs/gpu-check.md describes them. This process imports only the standard library, since it installs the rest.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.gpu_check.folders import ROOT, WORK
from benchmarks.gpu_check.installing import environment, install_wheels
from benchmarks.gpu_check.parts import PARTS
from benchmarks.gpu_check.running import NOTHING, PASSED, run_part

PART_SECONDS = 9 * 60


def describe_machine(rehearsal: bool) -> str:
    script = f"from benchmarks.machine import describe; print(describe({'cpu' if rehearsal else 'cuda'!r}))"
    probe = subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment(), capture_output=True, text=True)
    if probe.returncode:
        reason = probe.stderr.strip().rpartition("\n")[2]
        raise SystemExit(
            f"{reason}\nThe check needs a Python whose torch sees a CUDA device: name it with PYTHON=. "
            "Without a GPU, add REHEARSE=1."
        )
    return ("A rehearsal on the CPU: these figures mean nothing.\n" if rehearsal else "") + probe.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--rehearse", action="store_true", help="run each part on the CPU, at a tiny size")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}. Choose from: {', '.join(PARTS)}")
    if options.rehearse:
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "1"}
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running command is ended too

    start = time.monotonic()  # the set-up counts against the first part
    install_wheels()
    heading, results = describe_machine(options.rehearse), Path(os.environ.get("OUT") or WORK)
    results.mkdir(parents=True, exist_ok=True)
    verdicts = {}
    for name in options.parts or PARTS:
        verdicts[name] = run_part(PARTS[name](options.rehearse), results / f"{name}.txt", heading, start + PART_SECONDS)
        start = time.monotonic()
    print("", *(f"{name:<12}{verdict:<16}{results / name}.txt" for name, verdict in verdicts.items()), sep="\n")
    sys.exit(any(verdict not in (PASSED, NOTHING) for verdict in verdicts.values()))


if __name__ == "__main__":
    main()

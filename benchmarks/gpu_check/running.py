"""Run a part's checks within its time, and write down what they print as they print it."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks.gpu_check.folders import ROOT
from benchmarks.gpu_check.installing import environment
from benchmarks.gpu_check.parts import Check

PASSED, FAILED, OUT_OF_TIME, NOTHING = "passed", "FAILED", "OUT OF TIME", "nothing to run"


def run_check(check: Check, deadline: float, write: Callable[[str], None]) -> str:
    """`deadline` is in seconds of `time.monotonic`."""
    if time.monotonic() >= deadline:
        return OUT_OF_TIME
    command, pipes = [sys.executable, *check.arguments], {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    # A process group of its own, so that a benchmark's workers end with it and free the GPU.
    process = subprocess.Popen(  # type: ignore[call-overload]
        command, cwd=ROOT, env=environment(), text=True, errors="replace", process_group=0, **pipes
    )

    def copy() -> None:
        with process.stdout:
            for line in process.stdout:
                write(line)

    copier = threading.Thread(target=copy)
    copier.start()
    try:
        return FAILED if process.wait(deadline - time.monotonic()) else PASSED
    except subprocess.TimeoutExpired:
        return OUT_OF_TIME
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        copier.join()


def run_part(checks: Iterable[Check], file: Path, heading: str, deadline: float) -> str:
    """The verdict of the first check that did not pass. The later ones run all the same."""
    verdicts = []
    with file.open("w", buffering=1) as log:

        def write(text: str) -> None:
            log.write(text)
            print(text, end="", flush=True)

        write(heading)
        for check in checks:
            write(f"\n## {check.title}\n$ python {shlex.join(check.arguments)}\n")
            start = time.monotonic()
            verdicts.append(run_check(check, deadline, write))
            write(f"## {verdicts[-1]} after {time.monotonic() - start:.0f} s\n")
    return next((verdict for verdict in verdicts if verdict != PASSED), PASSED if verdicts else NOTHING)

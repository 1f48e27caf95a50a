"""A part of the GPU check keeps its figures and its time limit, whatever its commands do."""

import time

from benchmarks.gpu_check.parts import Check
from benchmarks.gpu_check.running import FAILED, OUT_OF_TIME, run_part

# Its child holds the pipe open, as a benchmark's worker would.
HANGS = "import os, time; print(6 * 9); os.fork(); time.sleep(100)"


def test_a_part_goes_on_after_a_failure_and_ends_at_its_deadline(tmp_path):
    scripts = ["raise SystemExit(str(6 * 7))", "print(6 * 8)", HANGS, "print(6 * 10)"]
    start, file = time.monotonic(), tmp_path / "part.txt"
    assert run_part([Check("title", ("-S", "-c", script)) for script in scripts], file, "machine", start + 3) == FAILED
    assert time.monotonic() < start + 50
    lines = file.read_text().splitlines()
    assert [line for line in lines if line.isalnum()] == ["machine", "42", "48", "54"]
    assert sum(OUT_OF_TIME in line for line in lines) == 2

"""How many threads a run gets on a CPU."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest
import torch
from accelerate.commands.launch import launch_command_parser

from hf_daod.models import runtime


def test_the_launchers_number_of_threads_is_kept_and_told(monkeypatch, caplog):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # as `accelerate launch` leaves them
    changes = []
    monkeypatch.setattr(torch, "set_num_threads", changes.append)
    runtime.prepare(torch.device("cpu"))
    runtime.checked_backend(torch.device("cpu"), "torch")
    assert not changes and f"with {torch.get_num_threads()} threads" in caplog.text


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="counts cores as Linux does")
@pytest.mark.parametrize("asked", [None, 3])
def test_the_demo_takes_all_cores_unless_a_number_is_asked_for(asked):
    environment = {"PATH": os.environ["PATH"]} | ({"OMP_NUM_THREADS": str(asked)} if asked else {})
    make = ["make", "--dry-run", "--old-file=.venv/installed", "demo"]
    _, _, *words = shlex.split(subprocess.check_output(make, cwd=Path(__file__).parents[2], env=environment, text=True))
    flags = launch_command_parser().parse_args(words)
    assert flags.training_script == "recipes/adapt.py"
    assert flags.num_cpu_threads_per_process == (asked or len(os.sched_getaffinity(0)))


def test_a_macs_gpu_is_taken_only_when_asked_for(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    assert [runtime.choose_device(name).type for name in ("auto", "mps", "cpu")] == ["cpu", "mps", "cpu"]

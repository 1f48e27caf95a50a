"""Through the real `accelerate launch`."""

import os
import signal
import socket
import subprocess
import sys
import uuid
from contextlib import suppress

import psutil
import pytest

from tests.training.commands import ROOT, command_line, wait_until
from tests.training.results import assert_identical, has_trained, saved_state, steps, summary

ONE = ["--cpu", "--num_processes=1"]
TWO = ["--multi_gpu", "--num_processes=2", "--main_process_port=0"]
slow = pytest.mark.slow


class Launches:
    """A mark in the environment finds the processes that it started, also once their launcher is gone."""

    def __init__(self, env, folder):
        self._mark, self._folder, self._started = uuid.uuid4().hex, folder, []
        self._env = env | {"LAUNCH_MARK": self._mark}

    def start(self, flags, options):
        recipe, *rest = command_line(options)
        command = [sys.executable, "-m", "accelerate.commands.launch", *flags, f"recipes/{recipe}.py", *rest]
        with (self._folder / f"{len(self._started)}.log").open("w") as log:
            launcher = subprocess.Popen(
                command,
                cwd=ROOT,
                env=self._env,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
            )
        self._started.append(launcher)
        return launcher

    def alive(self):
        for launcher in self._started:
            launcher.poll()
        found = psutil.process_iter(["environ"])
        return [process for process in found if (process.info["environ"] or {}).get("LAUNCH_MARK") == self._mark]

    def logs(self):
        """Once all have ended."""
        wait_until(lambda: all(launcher.poll() is not None for launcher in self._started))
        wait_until(lambda: not self.alive())
        return [(self._folder / f"{number}.log").read_text() for number in range(len(self._started))]


@pytest.fixture
def launches(env, tmp_path):
    yield (launches := Launches(env, tmp_path))
    for process in launches.alive():
        with suppress(psutil.NoSuchProcess):
            process.kill()


def assert_no_traceback_of_ours(log):
    assert not any(line.lstrip().startswith("File ") and "/hf_daod/" in line for line in log.splitlines()), log


@pytest.mark.parametrize(
    ("flags", "number"),
    [
        pytest.param(TWO, signal.SIGTERM, id="two-SIGTERM"),
        pytest.param(TWO, signal.SIGINT, id="two-SIGINT", marks=slow),
        pytest.param(TWO, signal.SIGKILL, id="two-SIGKILL", marks=slow),
        pytest.param(ONE, signal.SIGTERM, id="one-SIGTERM", marks=slow),
        pytest.param(ONE, signal.SIGINT, id="one-SIGINT", marks=slow),
        pytest.param(ONE, signal.SIGKILL, id="one-SIGKILL", marks=slow),
    ],
)
def test_a_signal_to_the_launcher_saves_and_ends_all_processes(launches, short, tmp_path, flags, number):
    run = tmp_path / "run"
    launcher = launches.start(flags, short | {"output": run, "steps": 100_000, "checkpoint_every": None, "workers": 2})
    # SIGKILL comes before training has begun, since a launcher that is already gone is harder to notice.
    early = (flags, number) == (ONE, signal.SIGKILL)
    wait_until(lambda: (run.exists() if early else has_trained(run, 1)) or launcher.poll() is not None)
    # A terminal sends Ctrl-C to the whole process group.
    (os.killpg if number == signal.SIGINT else os.kill)(launcher.pid, number)
    (log,) = launches.logs()
    assert saved_state(run)["done"] == len(steps(run)) > 0, log
    assert_no_traceback_of_ours(log)
    if not early:  # a single process prints through its launcher
        assert log.count("Stopped and saved") == 1, log


@slow
def test_a_mistake_is_told_once(launches, short, tmp_path):
    launcher = launches.start(TWO, short | {"output": tmp_path / "run", "batch_size": 3})
    (log,) = launches.logs()
    assert launcher.returncode != 0 and log.count("can't be split among 2 processes") == 1, log
    assert_no_traceback_of_ours(log)


@slow
def test_two_launchers_meet_as_two_machines(launches, unbroken, mrt, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--multi_gpu", "--num_machines=2", "--num_processes=2", "--main_process_ip=127.0.0.1", "--same_network"]
    run = tmp_path / "run"
    launchers = [
        launches.start([*flags, f"--main_process_port={port}", f"--machine_rank={machine}"], mrt | {"output": run})
        for machine in range(2)
    ]
    first, second = launches.logs()
    assert [launcher.returncode for launcher in launchers] == [0, 0], first + second
    assert "Model: " in first and "Model: " not in second
    assert summary(run)["setup"]["processes"] == 2
    assert_identical(run, unbroken(mrt, 2).output)

"""SIGKILL at any moment loses nothing."""

import random
import signal

import pytest

from tests.training.results import assert_identical, json_lines

# Recipe, data, loader workers, processes. All train with dropout.
SETUPS = (
    ("dru", "files", 0, 1),
    ("mrt", "files", 2, 1),
    ("dru", "stream", 2, 1),
    ("mrt", "stream", 0, 1),
    ("dru", "files", 2, 2),
)
KINDS = ("save", "stage", "step")
QUICK = (0, 2)


@pytest.mark.parametrize("seed", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in range(20)])
def test_a_killed_run_resumes_and_ends_identical(nursery, unbroken, stream, tmp_path, request, seed):
    (recipe, data, workers, processes), kind = SETUPS[seed % len(SETUPS)], KINDS[seed % len(KINDS)]
    options = request.getfixturevalue(recipe) | {"batch_size": 2, "schedule.dropout": 0.1}
    options |= {"teacher.calibrate": True, "select": "auto"} if recipe == "mrt" else {}
    options |= stream if data == "stream" else {}
    whole = unbroken(options, processes)

    chance, run = random.Random(seed), tmp_path / "run"
    rank = chance.randrange(processes) if kind == "step" else 0
    moment = chance.randint(1, json_lines(whole.notes / f"moments.{rank}")[0][kind])
    options |= {"output": run, "workers": workers}
    kill = {"notes": tmp_path / "moments", "output": run, "kill": (kind, moment), "rank": rank}
    killed = nursery.run(options, processes, moments=kill)
    print(f"killed at {kind} moment {moment}, leaving", *(path.relative_to(run) for path in run.rglob("*.partial")))
    assert killed.statuses[rank] == -signal.SIGKILL and "Traceback" not in killed.log, killed.log

    nursery.run(options, processes).succeeded()
    assert_identical(run, whole.output)

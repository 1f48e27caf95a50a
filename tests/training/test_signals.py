"""SIGTERM and Ctrl-C save and exit."""

import signal

import pytest

from tests.training.results import assert_identical, json_lines, saved_state, steps


@pytest.mark.parametrize(("number", "processes"), [(signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_a_signal_to_one_process_saves_in_mid_window(nursery, unbroken, dru, tmp_path, number, processes):
    whole, run = unbroken(dru, processes), tmp_path / "run"
    # Just before a retraining, the window holds the most.
    batch = next(row["step"] for row in steps(whole.output) if row["dru/retrain"]) - 1
    options = dru | {"output": run, "checkpoint_every": None}
    stopped = nursery.run(options, processes, send_signal={"number": number, "batch": batch, "rank": processes - 1})
    assert stopped.statuses[0] == 130 and "Traceback" not in stopped.log
    assert stopped.log.count(f"Stopped and saved at step {batch} of dru") == 1
    assert saved_state(run)["done"] == batch

    nursery.run(options, processes, watch_steps={"notes": tmp_path / "steps"}).succeeded()
    assert_identical(run, whole.output)
    for rank in range(processes):
        resumed = json_lines(tmp_path / f"steps.{rank}")
        assert len(resumed[0]["window"]) == 2 and resumed == json_lines(whole.notes / f"steps.{rank}")[batch:]


def test_checkpoints_come_by_time_and_few_are_kept(nursery, short, tmp_path):
    options = {"checkpoint_every": None, "checkpoint_minutes": 1e-9, "keep_checkpoints": 3}
    nursery.run(short | options | {"output": tmp_path}, 2).succeeded()
    kept = sorted(path.name for path in (tmp_path / "checkpoints").iterdir())
    assert kept == [f"step-{step:09}.safetensors" for step in (2, 3, 4)]

"""What a command does with an output folder that already holds a run."""

import json
import os
import shutil
import signal

import pytest
import yaml
from safetensors.torch import load_file, save_file

from hf_daod.training.checkpoints import FORMAT_VERSION
from tests.training.commands import wait_until
from tests.training.results import assert_identical, checkpoints, contents, has_trained, saved_state, steps, summary


@pytest.fixture
def finished(unbroken, short, tmp_path):
    """The options of a finished run that the test may change."""
    return short | {"output": shutil.copytree(unbroken(short).output, tmp_path / "run")}


def test_a_finished_run_says_so_and_stays_as_it_is(nursery, unbroken, short):
    run = unbroken(short).output
    before = contents(run)
    assert "it is finished" in nursery.run(short | {"output": run}).succeeded().log
    assert contents(run) == before


def test_another_run_is_refused_with_the_settings_that_differ(nursery, finished):
    before = contents(finished["output"])
    error = nursery.run(finished | {"seed": 77, "teacher.alpha": 0.8, "steps": 3, "accumulation": 2}).error
    assert f"--seed was {finished['seed']} and is now 77" in error and "--teacher.alpha was 0.7 and is now 0.8" in error
    assert "asks for only 3" in error and "accumulation" not in error
    assert contents(finished["output"]) == before


def test_a_runs_own_config_stands_in_for_options_that_differ_from_the_defaults(nursery, finished):
    options = {name: value for name, value in finished.items() if name != "seed"}
    config = finished["output"] / "config.yaml"
    assert f"--config {config}" in nursery.run(options).error
    assert "it is finished" in nursery.run(options | {"config": config}).succeeded().log


def test_results_are_as_readable_as_any_other_file(finished):
    run = finished["output"]
    modes = {path.stat().st_mode for path in (*checkpoints(run), *(run / "model").iterdir(), run / "metrics.jsonl")}
    assert len(modes) == 1


def test_two_runs_cannot_share_a_folder(nursery, short, tmp_path):
    options, errors = short | {"output": tmp_path, "steps": 10_000}, []

    def intrude(pids):
        wait_until(lambda: has_trained(tmp_path, 1))
        os.kill(pids[0], signal.SIGSTOP)  # it keeps the folder, and leaves the processor to the other
        errors.append(nursery.run(options).error)
        os.kill(pids[0], signal.SIGCONT)
        os.kill(pids[0], signal.SIGTERM)

    assert "Stopped and saved" in nursery.run(options, meanwhile=intrude).log
    assert "in use by a run that is still going" in errors[0]


def test_a_truncated_checkpoint_gives_way_to_the_one_before(nursery, finished):
    run, longer = finished["output"], {"steps": 6}
    intact = shutil.copytree(run, run.with_name("intact"))
    nursery.run(finished | longer | {"output": intact}).succeeded()
    newest = checkpoints(run)[-1]
    os.truncate(newest, newest.stat().st_size - 1)
    (run / "checkpoints/.step-000000005.safetensors.partial").mkdir()  # as from a save by time that was killed
    log = nursery.run(finished | longer).succeeded().log
    assert f"{newest} is damaged" in log and "Falling back" in log and "Resuming adapt at step 2 of 6" in log
    assert_identical(run, intact)


def test_more_steps_without_a_checkpoint_leave_a_finished_run_as_it_is(nursery, finished):
    shutil.rmtree(finished["output"] / "checkpoints")
    before = contents(finished["output"])
    assert "has no checkpoint of adapt" in nursery.run(finished | {"steps": 6}).error
    assert contents(finished["output"]) == before


def test_a_checkpoint_of_a_newer_format_is_refused_and_kept(nursery, finished):
    newest = checkpoints(finished["output"])[-1]
    header = {"format_version": str(FORMAT_VERSION + 1), "state": json.dumps(saved_state(finished["output"]))}
    save_file(load_file(newest), newest, header)
    error = nursery.run(finished | {"steps": 6}).error
    assert str(newest) in error and "Upgrade" in error and newest.exists()


def test_more_steps_continue_the_last_stage_as_it_was_resolved(nursery, mrt, tmp_path):
    left_open = dict.fromkeys(("teacher.alpha", "retraining.every", "mae.steps"))
    options = mrt | left_open | {"batch_size": 2, "schedule.drop_at": 0.5, "retraining.period": 0.5, "mae.until": 0.25}
    run = options["output"] = tmp_path / "run"
    nursery.run(options).succeeded()
    first = yaml.safe_load((run / "config.yaml").read_text())
    assert "Resuming teaching at step 4 of 8" in nursery.run(options | {"steps": 10}).succeeded().log
    assert [stage["steps"] for stage in summary(run)["stages"]] == [2, 8]
    assert yaml.safe_load((run / "config.yaml").read_text()) == first | {"steps": 10}
    assert [row["step"] for row in steps(run) if "retrained" in row] == [4, 6, 8, 10]

    # One sitting, with what the short run resolved spelled out: two steps of ten for MAE, and the drop two steps later.
    spelled = {"teacher.alpha": first["teacher"]["alpha"], "retraining.every": 2, "mae.steps": 1}
    spelled |= {"steps": 10, "schedule.epochs": 7, "schedule.drop_at": 0.25, "output": tmp_path / "whole"}
    nursery.run(options | spelled).succeeded()
    assert_identical(run, tmp_path / "whole")

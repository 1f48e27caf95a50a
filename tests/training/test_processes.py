"""The same command gives the same training on any number of processes and with any accumulation."""

import shutil
import signal

import pytest

from tests.families import write_tiny
from tests.training import shapes
from tests.training.results import assert_equivalent, assert_identical, assert_same_tensors, json_lines, steps, summary


@pytest.fixture(params=["dru", "mrt"])
def recipe(request):
    return request.getfixturevalue(request.param)


def test_the_compared_runs_meet_every_decision(unbroken, recipe):
    run = unbroken(recipe).output
    rows = [row for row in steps(run) if row["stage"] != "mae"]
    assert sum(row["pseudo_labels/per_image"] > 0 for row in rows) >= 3
    assert summary(run)["unreadable_images"] == 1
    if recipe["recipe"] == "dru":
        assert all(any(row[f"dru/{decision}"] for row in rows) for decision in ("update", "wait", "retrain"))
    else:
        assert ["loss/mae" in row for row in rows] == [True, False, False, False]
        assert ["retrained" in row for row in rows] == [False, False, True, False]
        assert len({row["threshold/ellipse"] for row in rows if "threshold/ellipse" in row}) == 3


@pytest.mark.parametrize(
    ("processes", "accumulation"), [(2, 1), (1, 2), pytest.param(2, 2, marks=pytest.mark.slow)], ids=str
)
def test_splitting_a_batch_changes_nothing(unbroken, recipe, start, processes, accumulation):
    whole = unbroken(recipe).output
    split = unbroken(recipe | ({"accumulation": accumulation} if accumulation > 1 else {}), processes).output
    assert summary(split)["setup"]["processes"] == processes
    assert summary(split)["unreadable_images"] == 1
    assert_equivalent(split, whole, start)
    for ours, theirs in zip(steps(split), steps(whole), strict=True):
        assert ours["loss/total"] == pytest.approx(theirs["loss/total"], rel=1e-3)


def test_the_survey_and_the_label_free_choice_are_the_same_on_two_processes(unbroken, short):
    one, two = (summary(unbroken(short, processes).output) for processes in (1, 2))
    assert one["selection"]["mode"] == "auto" and one["selection"] == two["selection"]
    assert one["stages"] == two["stages"]


def test_a_second_opinion_on_a_stream_resumes_exactly_and_on_another_number_of_processes(
    nursery, unbroken, short, stream, backbone, start, tmp_path
):
    """Training meets images that the survey didn't."""
    options = short | stream | {"teacher.second_opinion": backbone, "teacher.threshold": "null", "select": "last"}
    whole = unbroken(options, 2).output
    assert summary(whole)["stages"][0]["chosen"]["second_opinion"] == "used"
    two, one = tmp_path / "two", tmp_path / "one"
    nursery.run(options | {"output": two}, 2, send_signal={"number": signal.SIGTERM, "batch": 1})
    shutil.copytree(two, one)
    assert "Looking at the target" not in nursery.run(options | {"output": two}, 2).succeeded().log
    assert_identical(two, whole)
    nursery.run(options | {"output": one}).succeeded()
    assert_equivalent(one, whole, start)


def test_replicas_are_identical_after_every_step(unbroken, recipe):
    first, second = (json_lines(unbroken(recipe, 2).notes / f"steps.{rank}") for rank in range(2))
    assert [note["digest"] for note in first] == [note["digest"] for note in second]
    assert len({note["digest"] for note in first}) == recipe["steps"]
    shares = [sorted(note["pseudo_labels"] for note in pair) for pair in zip(first, second, strict=True)]
    assert any(fewer == 0 < more for fewer, more in shares), "no step left one process without pseudo-labels"


def test_only_the_main_process_prints_and_writes(unbroken, recipe):
    run = unbroken(recipe, 2)
    assert run.logs[1] == ""
    assert run.logs[0].count("Skipping an unreadable image") == 1
    assert "Warning" not in run.logs[0]
    assert "save" not in json_lines(run.notes / "moments.1")[0]


@pytest.mark.parametrize("images", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_each_validation_image_is_scored_once(nursery, short, tmp_path, images):
    val = shapes.write_labelled(tmp_path / "val", range(50, 50 + images))
    options = short | {"val": val, "steps": 1}
    nursery.run(options | {"output": tmp_path / "two"}, 2, watch_scoring={"notes": tmp_path / "scored"}).succeeded()
    nursery.run(options | {"output": tmp_path / "one"}).succeeded()
    boxes = [[list(box) for _, box in shapes.picture(50 + number)[1].objects] for number in range(images)]
    scorings = json_lines(tmp_path / "scored.0")
    assert len(scorings) >= 3 and all(sorted(scoring) == sorted(boxes) for scoring in scorings)
    one, two = (summary(tmp_path / name)["scores"] for name in ("one", "two"))
    assert one["before"]["AP50"] > 0 and one["before"] == two["before"]


def test_a_batch_that_cannot_be_split_is_refused_once(nursery, dru, tmp_path):
    error = nursery.run(dru | {"batch_size": 6, "accumulation": 2, "output": tmp_path / "run"}, 2).error
    assert "--batch_size 6" in error and "2 processes" in error and "multiple of 4" in error
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("recipe", "before", "after"),
    [("dru", 2, 1), pytest.param("mrt", 1, 2, marks=pytest.mark.slow)],
    indirect=["recipe"],
)
def test_a_run_resumes_on_another_number_of_processes(nursery, unbroken, recipe, start, tmp_path, before, after):
    whole, options = unbroken(recipe).output, recipe | {"output": tmp_path}
    batch = next((row["step"] for row in steps(whole) if row.get("dru/wait")), 3)
    nursery.run(options, before, send_signal={"number": signal.SIGTERM, "batch": batch})
    assert "Resuming" in nursery.run(options, after).succeeded().log
    assert_equivalent(tmp_path, whole, start)


@pytest.mark.slow
def test_uneven_separate_shards_resume_only_on_as_many_processes(nursery, unbroken, short, stream, tmp_path):
    options = short | stream | {"separate_shards": True}
    whole, run = unbroken(options, 2).output, tmp_path / "run"
    options["output"] = run
    hooks = {"send_signal": {"number": signal.SIGTERM, "batch": 2}, "watch_images": {"notes": tmp_path / "read"}}
    nursery.run(options, 2, **hooks)
    first, second = (json_lines(tmp_path / f"read.{rank}")[-1:] for rank in range(2))
    assert not set(first) & set(second)
    assert "--separate_shards on 2 processes" in nursery.run(options).error
    nursery.run(options, 2).succeeded()
    assert_identical(run, whole)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["detr", "d_fine", "rf_detr"])
def test_other_families_train_alike_on_two_processes_and_resume_exactly(nursery, mrt, tmp_path, family):
    options = mrt | {"model": write_tiny(family, tmp_path / "model"), "stages": "teaching", "steps": 3}
    options |= {"teacher.threshold": 0.1, "schedule.learning_rate": 1e-5}
    one, two, resumed = (tmp_path / name for name in ("one", "two", "resumed"))
    for output, processes, length in ((one, 1, 3), (two, 2, 3), (resumed, 2, 2), (resumed, 2, 3)):
        nursery.run(options | {"output": output, "steps": length}, processes).succeeded()
    for ours, theirs in zip(steps(two), steps(one), strict=True):
        assert ours["loss/total"] == pytest.approx(theirs["loss/total"], rel=1e-3)
    assert_same_tensors(resumed / "model/model.safetensors", two / "model/model.safetensors")


def test_tiles_train_the_same_on_two_processes_and_after_a_kill(nursery, unbroken, short, start, tmp_path):
    sheets = shapes.write_sheets(tmp_path / "sheets", side=3)
    options = short | {"target": sheets, "source": sheets, "tile": 96, "select": "last", "workers": 1}
    whole, run = unbroken(options).output, tmp_path / "run"
    assert_equivalent(unbroken(options, 2).output, whole, start)
    kill = {"number": signal.SIGKILL, "batch": 3}
    assert nursery.run(options | {"output": run}, send_signal=kill).statuses == [-signal.SIGKILL]
    assert any((run / "checkpoints").glob("step-*"))
    nursery.run(options | {"output": run}).succeeded()
    assert_identical(run, whole)

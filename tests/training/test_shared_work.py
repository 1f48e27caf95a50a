"""The work before the first step is shared among the processes, done once, and outlives a stop."""

import signal
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

from tests import reference
from tests.training import shapes
from tests.training.results import assert_identical, json_lines

SURVEY = "stages/adapt-survey.safetensors"


@pytest.fixture(scope="module")
def large(short, tmp_path_factory):
    """Training reads 48 of the 80 images. The survey labels about six of them, and the labelling pass the rest."""
    target = shapes.write_labelled(tmp_path_factory.mktemp("large") / "target", range(80))
    return short | {"target": target, "steps": 2, "batch_size": 24, "select": "last"}


def done(notes, ranks=1):
    return [[tuple(row) for row in json_lines(f"{notes}.{rank}")] for rank in range(ranks)]


def test_two_processes_label_half_each_of_what_training_reads(nursery, unbroken, large, tmp_path):
    options = large | {"labeller": reference.DETECTOR}
    nursery.run(options | {"output": tmp_path / "run"}, 2, watch_passes={"notes": tmp_path / "notes"}).succeeded()
    shares = done(tmp_path / "notes", 2)
    for share in shares:  # by the labeller, and by the ensemble
        assert Counter(Counter(key for job, key in share if job == "labels").values()) == {2: 24}
    passes = [row for share in shares for row in share if row[0] != "labels"]
    assert len(passes) == len(set(passes)), "no pass is made twice"
    torch.testing.assert_close(*(load_file(run / SURVEY) for run in (tmp_path / "run", unbroken(options).output)))


@pytest.mark.parametrize(
    ("job", "batch", "number"),
    [
        ("labels", 3, signal.SIGKILL),
        ("view", 9, signal.SIGTERM),
        pytest.param("norms", 1, signal.SIGINT, marks=pytest.mark.slow),
        pytest.param("tokens", 4, signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param("head", 2, signal.SIGKILL, marks=pytest.mark.slow),
    ],
)
def test_a_stop_before_the_first_step_repeats_nothing_that_was_done(
    nursery, unbroken, large, backbone, tmp_path, job, batch, number
):
    options = large | ({"teacher.second_opinion": backbone} if job in ("tokens", "head") else {})
    own, notes = options | {"output": tmp_path / "run"}, tmp_path / "notes"
    stopped = nursery.run(own, watch_passes={"notes": notes, "stop": [job, batch, number]})
    if number == signal.SIGKILL:
        assert stopped.statuses == [-number]
    else:
        assert stopped.statuses == [130] and "The work so far is saved" in stopped.log
    nursery.run(own, watch_passes={"notes": notes}).succeeded()
    (passes,) = done(notes)
    assert len(passes) == len(set(passes))
    assert_identical(tmp_path / "run", unbroken(options).output)


def test_a_stopped_labeller_goes_on_with_another_number_of_processes(nursery, large, tmp_path):
    options = large | {"recipe": "mean_teacher", "labeller": reference.DETECTOR, "output": tmp_path / "run"}
    nursery.run(options, watch_passes={"notes": tmp_path / "first", "stop": ["labels", 3, signal.SIGKILL]})
    nursery.run(options, 2, watch_passes={"notes": tmp_path / "then"}).succeeded()
    shares = [*done(tmp_path / "first"), *done(tmp_path / "then", 2)]
    labelled = [[key for job, key in share if job == "labels"] for share in shares]
    assert list(map(len, labelled)) == [16, 16, 16] and len(set().union(*labelled)) == 48


def test_work_for_other_options_is_not_taken_up(nursery, unbroken, large, tmp_path):
    own = large | {"output": tmp_path / "run"}
    stop = {"notes": tmp_path / "notes", "stop": ["labels", 3, signal.SIGKILL]}
    nursery.run(own | {"teacher.calibrate": False, "image_size": 80}, watch_passes=stop)
    nursery.run(own).succeeded()
    assert_identical(tmp_path / "run", unbroken(large).output)

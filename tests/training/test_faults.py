"""Values that are not finite, a full disk, too little memory and unreadable images."""

import pytest
from safetensors.torch import load_file

from tests.training import shapes
from tests.training.results import assert_identical, checkpoints, json_lines, steps, summary

PROCESSES = [1, pytest.param(2, marks=pytest.mark.slow)]


def test_what_is_not_finite_on_one_process_is_skipped_on_all(nursery, short, tmp_path):
    run = tmp_path / "run"
    hooks = {"poison": {"logits": [2], "gradients": [4], "rank": 1}, "watch_steps": {"notes": tmp_path / "steps"}}
    log = nursery.run(short | {"output": run}, 2, **hooks).succeeded().log
    first, second = ([note["digest"] for note in json_lines(tmp_path / f"steps.{rank}")] for rank in range(2))
    assert first == second
    assert [first.index(digest) for digest in first] == [0, 0, 2, 2, 4, 5]
    assert log.count("Skipping a batch") == summary(run)["skipped_steps"] == 2
    assert "Not finite: loss/" in log and "Not finite: gradient_norm." in log
    assert [row["step"] for row in steps(run)] == [1, 2, 3, 4]


def test_a_skipped_step_leaves_live_batch_norm_as_it_was(nursery, mrt, tmp_path):
    size = {"width": 32, "feedforward": 32, "heads": 2, "encoder_layers": 1, "decoder_layers": 2, "queries": 5}
    options = {f"detector.{name}": value for name, value in (size | {"pretrained": "false"}).items()}
    options |= {"recipe": "source_only", "backbone": "test_resnet", "source": mrt["source"], "log_with": "none"}
    options |= {"image_size": 64, "batch_size": 4, "steps": 2, "output": tmp_path / "run"}
    nursery.run(options, 2, poison={"pixels": [2], "rank": 1}, watch_steps={"notes": tmp_path / "steps"}).succeeded()
    first, second = ([note["digest"] for note in json_lines(tmp_path / f"steps.{rank}")] for rank in range(2))
    assert first == second and first[0] == first[1] != first[2]
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "run/model/model.safetensors").values())


@pytest.mark.parametrize("processes", PROCESSES)
def test_a_streak_stops_the_run_with_its_cause(nursery, short, tmp_path, processes):
    error = nursery.run(short | {"output": tmp_path}, processes, poison={"gradients": list(range(3, 50))}).error
    assert "in a row were not finite, at step 3 of adapt: gradient_norm" in error
    assert all(tensor.isfinite().all() for tensor in load_file(checkpoints(tmp_path)[-1]).values())


@pytest.mark.parametrize("processes", PROCESSES)
@pytest.mark.parametrize(("room", "file"), [(2**20, "step-000000004.safetensors"), (1500, "metrics.jsonl")])
def test_a_full_disk_leaves_the_last_checkpoint_whole(nursery, unbroken, short, tmp_path, room, file, processes):
    options = short | {"output": tmp_path, "keep_checkpoints": 1}
    error = nursery.run(options, processes, fill_disk={"batch": 3, "room": room}).error
    assert file in error and "Free some space" in error
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000000002.safetensors"]
    assert "Resuming adapt at step 2" in nursery.run(options, processes).succeeded().log
    assert_identical(tmp_path, unbroken(short, processes).output)


@pytest.mark.parametrize("processes", [1, 2])
def test_out_of_memory_names_the_flags(nursery, short, tmp_path, processes):
    error = nursery.run(
        short | {"output": tmp_path}, processes, exhaust_memory={"batch": 1, "rank": processes - 1}
    ).error
    assert error.startswith("Out of memory") and "--accumulation" in error and "--activation_checkpointing" in error


def test_a_few_unreadable_images_are_named_once_across_a_resume(nursery, short, tmp_path):
    target, run = shapes.write_unlabelled(tmp_path / "target", shapes=2, unreadable=2), tmp_path / "run"
    logs = [nursery.run(short | {"target": target, "output": run, "steps": n}).succeeded().log for n in (2, 4)]
    assert [("".join(logs)).count(f"torn{number}.png") for number in range(2)] == [1, 1]
    assert summary(run)["unreadable_images"] == 2


@pytest.mark.parametrize("processes", PROCESSES)
def test_many_unreadable_images_stop_the_run(nursery, short, tmp_path, processes):
    target = shapes.write_unlabelled(tmp_path / "target", shapes=4, unreadable=12)
    error = nursery.run(short | {"target": target, "output": tmp_path / "run", "steps": 20}, processes).error
    assert "images are unreadable, such as target: torn" in error

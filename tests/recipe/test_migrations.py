"""Runs that the releases of formats 1 and 2 stored: of each, a half-done `dru` and a finished `mrt`."""

import json
import shutil
import tarfile
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

import hf_daod
from hf_daod.data.files.kinds import VIDEOS
from hf_daod.methods.adapt import AdaptRecipe
from tests.training.results import checkpoints, contents, steps
from tests.videos import counting, write_video


def unpacked(version, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / f"fixtures/format-{version}-runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for file in (*tmp_path.glob("*/run.json"), *tmp_path.glob("*/config.yaml")):
        file.write_text(file.read_text().replace("ROOT", tmp_path.as_posix()))
    return tmp_path


@pytest.fixture
def stored(tmp_path):
    return unpacked(1, tmp_path)


def command(root, run):
    return {
        "model": root / "detector",
        "target": root / "images",
        "output": root / run,
        "batch_size": 2,
        "log_with": "none",
        "report": False,
    }


@pytest.mark.parametrize("by_config", [False, True])
def test_a_half_done_run_resumes_with_its_own_settings(stored, caplog, by_config):
    run = stored / "half-done"
    before, saved = steps(run), load_file(checkpoints(run)[-1])
    hf_daod.adapt(
        "dru", **{"config": run / "config.yaml"} if by_config else command(stored, "half-done") | {"steps": 4}
    )
    assert "Resuming dru at step 2" in caplog.text and "--teacher.looks tiles is now --teacher.tta true" in caplog.text
    assert steps(run)[:2] == before and len(steps(run)) == 4 and "loss/historical_strong" in steps(run)[-1]
    teacher = yaml.safe_load((run / "config.yaml").read_text())["teacher"]
    assert [teacher[name] for name in ("threshold", "tta", "second_opinion", "mosaic")] == [0.35, True, "none", 0]
    after = load_file(checkpoints(run)[-1])
    norms = [name for name in saved if name.startswith("method/teacher") and "running_" in name]
    assert norms and all(torch.equal(saved[name], after[name]) for name in norms)
    assert {t.item() for name, t in after.items() if name.startswith("optimizer/step/")} == {4}


def test_a_run_from_before_video_keeps_leaving_it_out(stored):
    write_video(stored / "images/clip.mp4", counting(6))
    for length in (4, 5):  # the record is written again in between
        summary = hf_daod.adapt("dru", steps=length, **command(stored, "half-done"))
        assert summary["data"]["target"]["problems"] == {VIDEOS: 1} and not summary["changed_inputs"]


def test_a_finished_run_opens_unchanged_and_lengthens_twice(stored):
    run, options = stored / "finished", command(stored, "finished") | {"source": stored / "images"}
    model, summary = contents(run / "model"), json.loads((run / "summary.json").read_text())
    assert hf_daod.adapt("mrt", steps=3, **options) == summary and contents(run / "model") == model
    for length in (4, 5):
        longer = hf_daod.adapt("mrt", steps=length, **options)
        assert [(stage["name"], stage["steps"]) for stage in longer["stages"]] == [("mae", 1), ("teaching", length - 1)]
    assert longer["settings"]["discriminators"]["encoder"] == 0.1 and "loss/source_domain_encoder" in steps(run)[-1]
    assert "label-free score" not in (run / "model/README.md").read_text()
    with pytest.raises(hf_daod.UserError, match=r"--teacher\.threshold was 0\.3 and is now 0\.5"):
        hf_daod.adapt("mrt", steps=6, teacher={"threshold": 0.5}, **options)


@pytest.mark.parametrize(("recipe", "by_config"), [("dru", False), (None, False), (None, True)])
def test_format_2s_default_dru_goes_on_as_what_is_now_adapt(tmp_path, caplog, recipe, by_config):
    """In Python it needed no name."""
    root = unpacked(2, tmp_path)
    run, options = root / "half-done", command(root, "half-done") | {"teacher": {"second_opinion": root / "backbone"}}
    before = steps(run)
    summary = hf_daod.adapt(recipe, **{"config": run / "config.yaml"} if by_config else options | {"steps": 4})
    assert "Resuming dru at step 2" in caplog.text and "Looking at the target" not in caplog.text
    assert steps(run)[:2] == before and steps(run)[-1].keys() == before[-1].keys()
    assert steps(run)[-1]["learning_rate"] == 4e-4 and summary["format_version"] == 3
    ours = json.loads(json.dumps(asdict(AdaptRecipe())))
    assert summary["settings"]["optimizer"] == ours["optimizer"] | {"least_slow_rate": 0}
    assert summary["settings"]["teacher"]["anchor"] == 0 and summary["settings"]["teacher"]["mosaic"] == 0.9
    assert {"--dru.dynamic false", "--teacher.tta true"} < set(summary["method"]["changes"])
    assert hf_daod.adapt(recipe, steps=5, **options)["steps"] == 5


def test_format_2s_finished_mrt_opens_unchanged_and_lengthens_without_mrts_parts(tmp_path):
    root = unpacked(2, tmp_path)
    run, options = root / "finished", command(root, "finished") | {"source": root / "images"}
    options["teacher"] = {"second_opinion": root / "backbone"}
    model, summary = contents(run / "model"), json.loads((run / "summary.json").read_text())
    assert hf_daod.adapt("mrt", steps=3, **options) == summary and contents(run / "model") == model
    longer = hf_daod.adapt("mrt", steps=5, **options)
    assert [(stage["name"], stage["steps"]) for stage in longer["stages"]] == [("teaching", 5)]
    assert steps(run)[-1].keys() == steps(run)[1].keys() and "--mae.enabled false" in longer["method"]["changes"]
    assert not (run / "model/README.new.md").exists()


def test_a_format_2_run_that_never_trained_gives_way_to_adapt(tmp_path):
    root = unpacked(2, tmp_path)
    shutil.rmtree(root / "half-done/checkpoints")
    options = command(root, "half-done") | {"teacher": {"second_opinion": "none"}}
    assert [hf_daod.adapt(steps=length, **options)["recipe"] for length in (1, 2)] == ["adapt", "adapt"]

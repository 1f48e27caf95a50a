"""Runs that the release of format 1 stored: a half-done `dru` with tiles, and a finished `mrt` with its defaults."""

import json
import tarfile
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

import hf_daod
from tests.training.results import checkpoints, contents, steps


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "fixtures/format-1-runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for file in (*tmp_path.glob("*/run.json"), *tmp_path.glob("*/config.yaml")):
        file.write_text(file.read_text().replace("ROOT", tmp_path.as_posix()))
    return tmp_path


def command(root, run):
    return {
        "model": root / "detector",
        "target": root / "images",
        "output": root / run,
        "batch_size": 2,
        "log_with": "none",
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

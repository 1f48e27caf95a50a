"""Runs on several targets, video, a held-out share and `datasets` objects."""

import json
import shutil

import pytest
import yaml
from PIL import Image

import hf_daod
from hf_daod import UserError
from hf_daod.runs.inputs.datasets import InputOptions, open_data
from tests import reference
from tests.runs import CLASSES, adapt
from tests.training.results import contents
from tests.videos import counting, write_video

QUICK = {"select": "last", "mirror": False, "teacher": {"tta": False, "calibrate": False, "mosaic": 0}}


def test_a_run_on_a_video_and_a_folder_holds_a_share_out_and_notices_another_video(shapes, tmp_path):
    clip = write_video(tmp_path / "clip.mp4", counting(6))
    options = QUICK | {"target": [clip, shapes], "val": shapes, "val_share": 0.25, "steps": 1}
    summary = adapt("mean_teacher", tmp_path / "run", **options)
    held_out, all_images = summary["data"]["val"]["images"], len(list((shapes / "images").iterdir()))
    assert held_out == round(all_images / 4) and summary["data"]["target"]["images"] == 6 + all_images - held_out
    assert summary["data"]["target"]["name"] == f"clip.mp4 + {shapes.name}"
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["target"] == [str(clip), str(shapes)]
    assert (
        pytest.approx(summary["scores"]["after"]["AP"]) == hf_daod.evaluate(shapes, tmp_path / "run", val_share=0.25).AP
    )
    assert hf_daod.adapt("mean_teacher", tmp_path / "run/config.yaml") == summary
    with pytest.raises(UserError, match="--target was"):
        adapt("mean_teacher", tmp_path / "run", **options | {"target": clip})
    write_video(clip, counting(7))
    with pytest.raises(UserError, match="--target has changed"):
        adapt("mean_teacher", tmp_path / "run", **options)


def test_the_share_comes_from_the_source_without_val(shapes):
    data = open_data(InputOptions(source=str(shapes), val_share=0.25))
    source, val = ({record.name for record in data[role]} for role in ("source", "val"))
    assert val and not source & val and len(source | val) == len(list((shapes / "images").iterdir()))


def labelled_rows(count):
    import datasets

    pictures = reference.inputs()["source.images"].flatten(0, 1)[:count].permute(0, 2, 3, 1).numpy()
    objects = [{"bbox": [[40.0, 30.0, 20.0, 25.0]], "category": [CLASSES[row % 3]]} for row in range(count)]
    return datasets.Dataset.from_dict({"image": list(map(Image.fromarray, pictures)), "objects": objects})


def test_datasets_objects_are_taken_and_known_again(tmp_path):
    run, options = tmp_path / "run", {"steps": 1, "mirror": False, "val_share": 0.25}
    summary = adapt("source_only", run, source=labelled_rows(4), **options)
    assert [summary["data"][role]["images"] for role in ("source", "val")] == [3, 1]
    assert adapt("source_only", run, source=labelled_rows(4), **options) == summary
    with pytest.raises(UserError, match="--source has changed"):
        adapt("source_only", run, source=labelled_rows(5), **options)
    with pytest.raises(UserError, match="--source: This data was a `datasets` object"):
        hf_daod.adapt("source_only", run / "config.yaml")
    rows = labelled_rows(3)
    assert hf_daod.inspect(rows).images == len(hf_daod.predict(run, rows)) == 3
    detections = hf_daod.predict(run, rows, tmp_path / "found") / "detections.json"
    assert hf_daod.evaluate(rows, detections=detections).AP == hf_daod.evaluate(rows, run).AP


@pytest.mark.slow
def test_training_on_video_resumes_exactly(tmp_path):
    options = QUICK | {"target": write_video(tmp_path / "clip.mp4", counting(40)[::-1].repeat(2, 0)), "steps": 4}
    adapt("dru", tmp_path / "whole", checkpoint_every=2, keep_checkpoints=2, **options)
    resumed = shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    record = json.loads((resumed / "run.json").read_text())
    del record["results"]["dru"]
    (resumed / "run.json").write_text(json.dumps(record))
    for path in (resumed / "summary.json", max((resumed / "checkpoints").glob("step-*"))):
        path.unlink()
    adapt("dru", resumed, workers=2, **options)
    assert contents(resumed / "model") == contents(tmp_path / "whole/model")

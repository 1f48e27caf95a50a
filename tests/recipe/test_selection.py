"""What a run decides without labels."""

import json
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import hf_daod
from hf_daod.data.opening import open_dataset
from hf_daod.modeling.storage import save_model
from hf_daod.preprocessing import Preprocessing, size_rule
from hf_daod.teaching.probe import Probe
from hf_daod.teaching.survey import steadiness
from hf_daod.training.selection import Selector
from tests import reference

PREPROCESSING = Preprocessing(size_rule(96))


def adapt(recipe="mean_teacher", **options):
    common = {"model": reference.DETECTOR, "steps": 2, "batch_size": 2, "image_size": 96, "log_with": "none"}
    return hf_daod.adapt(recipe, **common | options)


def with_class_bias(change):
    detector = reference.detector()
    with torch.no_grad():
        detector.stock.class_embed[0].bias += torch.tensor(change)
    return detector


def exports_the_source(output):
    exported, source = (load_file(output / name / "model.safetensors") for name in ("model", "stages/start"))
    return all(torch.equal(exported[name], source[name]) for name in source)


@pytest.fixture(scope="module")
def probe(shapes, tmp_path_factory):
    """Each image three times, for enough boxes of a class to miss it."""
    folder = tmp_path_factory.mktemp("thrice")
    for copy in "abc":
        shutil.copytree(shapes / "images", folder / copy)
    return Probe(open_dataset(folder, labels=False), PREPROCESSING, 36, 0, torch.device("cpu"), folder / "probe")


def test_finding_nothing_is_not_steady(probe):
    assert steadiness(with_class_bias(-8.0), probe) == 0 < 0.2 < steadiness(reference.detector(), probe)


@pytest.mark.parametrize(
    ("change", "objection"),
    [
        (-8.0, "vanished"),
        ([-8.0, 0, 0], "of rectangle had vanished"),
        (8.0, "multiplied"),
        (0.0, "no more than the source"),
    ],
)
def test_a_collapsed_or_idle_teacher_is_passed_over_and_the_run_stops(probe, change, objection):
    selector, teacher = Selector(probe, reference.detector), with_class_bias(change)
    selector.begin(reference.detector(), {})
    for step in range(1, 5):
        assert not selector.state.stopped
        selector.check(teacher, step, 10)
    outcome = selector.conclude(teacher, 0)
    assert selector.state.stopped and outcome["step"] == 0 and objection in outcome["reason"]
    assert torch.equal(teacher.stock.class_embed[0].bias, reference.detector().stock.class_embed[0].bias)


def test_a_ruinous_rate_hands_back_the_source_detector(shapes, tmp_path):
    options = {"target": shapes, "val": shapes, "output": tmp_path, "evaluate_every": 0}
    summary = adapt(steps=20, schedule={"learning_rate": 0.05}, teacher={"calibrate": False}, **options)
    assert summary["steps"] == 8 and "stopped early" in summary["selection"]["reason"]
    assert exports_the_source(tmp_path) and summary["scores"]["after"] == summary["scores"]["before"]
    assert summary["selection"]["reason"] in (tmp_path / "report.html").read_text().replace("&#39;", "'")


def test_a_source_that_finds_nothing_comes_back_unchanged(shapes, tmp_path):
    save_model(with_class_bias(-12.0).stock, PREPROCESSING, tmp_path / "blind")
    summary = adapt(model=tmp_path / "blind", target=shapes, output=tmp_path / "run")
    assert exports_the_source(tmp_path / "run") and "found nothing" in summary["selection"]["reason"]


def test_norms_are_measured_again_on_dark_images_and_not_on_the_source_domain(shapes, tmp_path):
    dark = shutil.copytree(shapes, tmp_path / "dark")
    for path in (dark / "images").iterdir():
        Image.open(path).point(lambda value: value // 6).save(path)
    options = {"batch_size": 48, "evaluate_every": 0, "teacher": {"looks": "whole"}}
    shifted = adapt(target=dark, val=dark, output=tmp_path / "a", **options)
    assert shifted["stages"][0]["chosen"]["norms"] != "source"
    assert shifted["scores"]["after"]["AP50"] > shifted["scores"]["before"]["AP50"] + 30
    assert adapt(target=shapes, output=tmp_path / "b", **options)["stages"][0]["chosen"]["norms"] == "source"


def test_another_models_detections_become_pseudo_labels(shapes, tmp_path):
    hf_daod.predict(reference.DETECTOR, shapes / "images", tmp_path / "found")
    file = tmp_path / "found/annotations.json"
    save_model(with_class_bias(-12.0).stock, PREPROCESSING, tmp_path / "blind")
    options = {"model": tmp_path / "blind", "target": shapes, "pseudo_labels": file, "batch_size": 12, "steps": 1}
    summary = adapt("dru", output=tmp_path / "run", select="last", **options)
    content, logs = json.loads(file.read_text()), json.loads((tmp_path / "run/metrics.jsonl").read_text())
    sure = sum(annotation["score"] > 0.35 for annotation in content["annotations"])
    assert 0 < sure < len(content["annotations"]) and 12 * logs["pseudo_labels/per_image"] == pytest.approx(sure)
    assert summary["settings"]["pseudo_labels"] == "annotations.json"

    for annotation in content["annotations"]:
        del annotation["score"]
    file.write_text(json.dumps(content))
    with pytest.raises(hf_daod.UserError, match="detections, not labels"):
        adapt(output=tmp_path / "labels", **options)
    file.write_text(
        json.dumps(content | {"annotations": [], "images": [content["images"][0] | {"file_name": "x.png"}]})
    )
    with pytest.raises(hf_daod.UserError, match="names none of the images"):
        adapt(output=tmp_path / "other", **options)


def test_one_file_name_may_not_stand_for_two_images(shapes, tmp_path):
    for camera in "ab":
        shutil.copytree(shapes / "images", tmp_path / "cameras" / camera)
    hf_daod.predict(reference.DETECTOR, tmp_path / "cameras/a", tmp_path / "found")
    with pytest.raises(hf_daod.UserError, match=r"00\.png could be a/00\.png or b/00\.png"):
        adapt(target=tmp_path / "cameras", pseudo_labels=tmp_path / "found/annotations.json", output=tmp_path / "run")


def test_a_longer_run_has_fresh_patience_and_the_same_probe_whatever_became_of_the_data(shapes, tmp_path):
    images = shutil.copytree(shapes / "images", tmp_path / "images")
    options = {"target": images, "output": tmp_path / "run", "teacher": {"alpha": 1, "calibrate": False}}
    assert adapt(steps=3, **options)["steps"] == 3
    for name in ("00", "21", "40"):
        (images / f"{name}.png").unlink()
    assert adapt(steps=10, **options)["steps"] == 7
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    scores = [line["selection/score"] for line in lines if "selection/score" in line]
    assert len(scores) == 8 and len(set(scores)) == 1
    assert (tmp_path / "run/stages/last/model.safetensors").exists()


def test_a_run_that_failed_before_any_checkpoint_can_be_corrected_in_place(shapes, tmp_path):
    with pytest.raises(hf_daod.UserError, match="not finite"):
        adapt(target=shapes, output=tmp_path, select="last", schedule={"learning_rate": 1e38})
    assert adapt(target=shapes, output=tmp_path)["skipped_steps"] == 0

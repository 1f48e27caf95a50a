"""What a run decides without labels."""

import json
import shutil
from dataclasses import asdict

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import hf_daod
from hf_daod.data.opening import open_dataset
from hf_daod.inference.tta import WHOLE, joined
from hf_daod.label_free.adabn import steadiness
from hf_daod.label_free.calibration_set import Probe
from hf_daod.label_free.selection import Selector
from hf_daod.models.preprocessing import Preprocessing, size_rule
from hf_daod.models.storage import save_model
from tests import reference
from tests.training.shapes import write_labelled, write_unlabelled

PREPROCESSING = Preprocessing(size_rule(96))


def adapt(recipe="mean_teacher", **options):
    common = {"model": reference.DETECTOR, "steps": 2, "batch_size": 2, "image_size": 96, "log_with": "none"}
    return hf_daod.adapt(recipe, **common | options)


def with_class_bias(change):
    detector = reference.detector()
    with torch.no_grad():
        detector.stock.class_embed[0].bias += torch.tensor(change)
    return detector


def darkened(original, folder):
    for path in shutil.copytree(original, folder).rglob("*.png"):
        Image.open(path).point(lambda value: value // 6).save(path)
    return folder


def probe_of(folder, count):
    return Probe(open_dataset(folder, labels=False), PREPROCESSING, count, 0, torch.device("cpu"), folder / "probe")


def exports_the_source(output):
    exported, source = (load_file(output / name / "model.safetensors") for name in ("model", "stages/start"))
    return all(torch.equal(exported[name], source[name]) for name in source)


@pytest.fixture(scope="module")
def probe(shapes, tmp_path_factory):
    """Each image three times, for enough boxes of a class to miss it."""
    folder = tmp_path_factory.mktemp("thrice")
    for copy in "abc":
        shutil.copytree(shapes / "images", folder / copy)
    return probe_of(folder, 36)


def test_finding_nothing_is_not_steady(probe):
    assert steadiness(with_class_bias(-8.0), probe) == 0 < 0.2 < steadiness(reference.detector(), probe)


@pytest.mark.parametrize(
    ("change", "objection"),
    [
        (-8.0, "vanished"),
        ([-8.0, 0, 0], "of rectangle had vanished"),
        (8.0, "multiplied"),
        (0.0, "not 2 points more than the source"),
    ],
)
def test_a_collapsed_or_idle_teacher_is_passed_over_and_the_run_stops(probe, change, objection):
    selector, teacher = Selector(probe, reference.detector), with_class_bias(change)
    selector.begin(reference.detector(), {})
    for step in range(1, 5):
        assert not selector.state.stopped
        selector.check(teacher, step, 10)
    outcome = selector.conclude(teacher)
    assert selector.state.stopped and outcome["step"] == 0 and objection in outcome["reason"]
    assert torch.equal(teacher.stock.class_embed[0].bias, reference.detector().stock.class_embed[0].bias)


@pytest.mark.parametrize(("full", "empty"), [(2, 0), (2, 30), (8, 56)])
def test_a_teacher_that_goes_silent_is_caught_on_few_objects_and_among_empty_images(tmp_path, full, empty):
    selector = Selector(probe_of(write_unlabelled(tmp_path / "images", full, empty), 64), reference.detector)
    selector.begin(reference.detector(), {})
    selector.check(with_class_bias(-4.0), 1, 10)
    assert selector.state.objection == "its boxes had vanished"
    assert sum(map(bool, selector.state.anchors)) == full, "an empty image has anchors"


def test_boxes_multiply_long_before_half_of_the_queries_are_sure(tmp_path):
    selector = Selector(probe_of(write_unlabelled(tmp_path / "images", 6, 5), 11), reference.detector)
    selector.begin(reference.detector(), {})
    teacher = with_class_bias(4.0)
    scores = joined(selector.probe.look(teacher, WHOLE, faintest=0)).scores
    selector.check(teacher, 1, 10)
    assert (scores >= 0.3).float().mean() < 0.5 and selector.state.objection == "its boxes had multiplied"


def test_a_state_stored_without_the_count_of_own_boxes_still_tells_collapse(probe):
    selector, resumed = (Selector(probe, reference.detector) for _ in range(2))
    selector.begin(reference.detector(), {})
    resumed.resume({k: v for k, v in asdict(selector.state).items() if k != "own_boxes"}, selector.weights, 10)
    resumed.check(with_class_bias([-8.0, 0, 0]), 1, 10)
    assert resumed.state.objection == "its boxes of rectangle had vanished"


@pytest.mark.parametrize(("score", "step", "name"), [(90, 31, "teacher of step 31"), (80, 20, "source detector")])
def test_steps_count_from_the_start_of_the_run(probe, monkeypatch, score, step, name):
    selector, values = Selector(probe, reference.detector, first=30, source_step=20), iter([80, 80, score])
    monkeypatch.setattr(selector, "_judge", lambda detector: (next(values), ""))
    selector.begin(teacher := reference.detector(), {})
    selector.check(teacher, 1, 10)
    outcome = selector.conclude(teacher)
    assert outcome["step"] == step and outcome["reason"].startswith(f"The export is the {name},")


@pytest.mark.parametrize(
    ("scores", "chosen", "stopped"),
    [
        ([81, 81.9, 81, 81, 81, 81], 0, 6),  # a small lead is no evidence
        ([80.3, 80.6, 80.9, 81.2, 81.5, 82.5], 6, None),  # a slow rise is waited for
        ([90, 96, 94, 93, 93, 93, 93], 3, 7),  # the latest that is near the best
        ([90, 70, 70, 70, 89, 70], 5, None),  # a dip is outlasted
    ],
)
def test_the_choice_among_scores_when_the_source_has_80(probe, monkeypatch, scores, chosen, stopped):
    selector, teacher, values = Selector(probe, reference.detector), reference.detector(), iter([80, 80, *scores])
    monkeypatch.setattr(selector, "_judge", lambda detector: (next(values), ""))
    selector.begin(teacher, {})
    for step in range(1, len(scores) + 1):
        selector.check(teacher, step, 10)
        assert selector.state.stopped == (step == stopped)
    assert selector.conclude(teacher)["step"] == chosen


def test_a_ruinous_rate_hands_back_the_source_detector(shapes, tmp_path):
    options = {"target": shapes, "val": shapes, "output": tmp_path, "evaluate_every": 0}
    summary = adapt(steps=20, schedule={"learning_rate": 0.05}, teacher={"calibrate": False}, **options)
    assert summary["steps"] == 8 and "stopped early" in summary["selection"]["reason"]
    assert exports_the_source(tmp_path) and summary["scores"]["after"] == summary["scores"]["before"]
    assert summary["selection"]["reason"] in (tmp_path / "report.html").read_text().replace("&#39;", "'")
    card = (tmp_path / "model/README.md").read_text()
    assert summary["selection"]["is_source"] and "left unadapted" in card and "learned the target" not in card


def test_a_source_that_finds_nothing_comes_back_unchanged(shapes, tmp_path):
    save_model(with_class_bias(-12.0).stock, PREPROCESSING, tmp_path / "blind")
    summary = adapt(model=tmp_path / "blind", target=shapes, output=tmp_path / "run")
    assert exports_the_source(tmp_path / "run") and "found nothing" in summary["selection"]["reason"]


def test_norms_are_measured_again_on_dark_images_and_not_on_the_source_domain(shapes, tmp_path):
    dark = darkened(shapes, tmp_path / "dark")
    options = {"batch_size": 48, "evaluate_every": 0, "teacher": {"calibrate": True}}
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
    sure = sum(annotation["score"] > 0.3 for annotation in content["annotations"])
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


def test_merged_looks_heed_a_very_low_threshold(shapes, tmp_path):
    save_model(with_class_bias(-6.0).stock, PREPROCESSING, tmp_path / "faint")
    teacher = {"threshold": 0.001, "looks": "mirror", "calibrate": False}
    adapt(model=tmp_path / "faint", target=shapes, output=tmp_path / "run", steps=1, select="last", teacher=teacher)
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text())["pseudo_labels/per_image"] > 0


def test_a_class_that_only_the_other_model_finds_is_no_collapse(tmp_path):
    clear = write_labelled(tmp_path / "clear", range(32)).parent
    hf_daod.predict(reference.DETECTOR, clear, tmp_path / "found")
    dark = darkened(clear, tmp_path / "dark")
    save_model(with_class_bias([-8.0, 0, 0]).stock, PREPROCESSING, tmp_path / "lacking")
    options = {"model": tmp_path / "lacking", "pseudo_labels": tmp_path / "found/annotations.json", "evaluate_every": 0}
    summary = adapt(
        target=dark, val=dark, output=tmp_path / "run", steps=1, batch_size=256, teacher={"calibrate": True}, **options
    )
    assert summary["scores"]["after"]["AP50"] > summary["scores"]["before"]["AP50"] + 30
    assert "adapted to dark" in (tmp_path / "run/model/README.md").read_text()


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

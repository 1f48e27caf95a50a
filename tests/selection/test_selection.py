"""What a run decides without labels."""

import json
import math
import shutil
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import hf_daod
from hf_daod.data.opening import open_dataset
from hf_daod.models.preprocessing import Preprocessing, size_rule
from hf_daod.models.storage import save_model
from hf_daod.pseudo_labels.labelling import Reading
from hf_daod.selection.consistency import flip_consistency
from hf_daod.selection.judge import Judge, Verdict
from hf_daod.selection.selector import Selector
from hf_daod.selection.survey import SurveyOptions
from hf_daod.selection.surveyor import Surveyor
from tests import reference
from tests.runs import WITHOUT_NETWORK
from tests.training.shapes import write_labelled, write_unlabelled

PREPROCESSING = Preprocessing(size_rule(96))


def adapt(**options):
    common = {"model": reference.DETECTOR, "steps": 2, "batch_size": 2, "image_size": 96, "log_with": "none"}
    return hf_daod.adapt(config=WITHOUT_NETWORK, **common | {"report": False} | options)


def with_class_bias(change):
    detector = reference.detector()
    with torch.no_grad():
        detector.stock.class_embed[0].bias += torch.tensor(change)
    return detector


def darkened(original, folder):
    for path in shutil.copytree(original, folder).rglob("*.png"):
        Image.open(path).point(lambda value: value // 6).save(path)
    return folder


def survey_of(folder, detector=None, **options):
    datasets = {"target": open_dataset(folder, labels=False)}
    return Surveyor(
        SurveyOptions(**options), detector or reference.detector(), PREPROCESSING, datasets, Reading(0, 512)
    ).take()


def selector_of(survey):
    return Selector(lambda: Judge(survey, reference.detector()))


def scripted(*agreements, **steps):
    """The source detector agrees to 0.8."""
    verdicts = (Verdict(value, 0.41, ahead=7, groups=8) for value in agreements)
    judge = SimpleNamespace(source=Verdict(0.8, 0.3), examine=lambda _: next(verdicts), has_external=False)
    return Selector(lambda: judge, **steps)


def exports_the_source(output):
    exported, source = (load_file(output / name / "model.safetensors") for name in ("model", "stages/start"))
    return all(torch.equal(exported[name], source[name]) for name in source)


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    """With enough boxes of a class to miss it."""
    return survey_of(write_labelled(tmp_path_factory.mktemp("data") / "shapes", range(0, 108, 3)))


def test_finding_nothing_is_not_consistent(survey):
    images = survey.calibration
    assert flip_consistency(partial(images.detect, with_class_bias(-8.0)), 3) == (0, 0)
    assert min(flip_consistency(partial(images.detect, reference.detector()), 3)) > 0.2


def with_box_sides(factor):
    detector = reference.detector()
    with torch.no_grad():
        detector.stock.bbox_embed[0].layers[-1].bias[2:] += math.log(factor)
    return detector


@pytest.mark.parametrize(
    ("teacher", "change", "objection"),
    [
        (with_class_bias, -8.0, "vanished"),
        (with_class_bias, [-8.0, 0, 0], "of rectangle had vanished"),
        (with_class_bias, 8.0, "multiplied"),
        (with_class_bias, 0.0, "not clearly better than the source"),
        (with_box_sides, 0.7, "shrunk to 7"),
        (with_box_sides, 1.45, "grown to 12"),
    ],
)
def test_a_drifting_or_idle_teacher_is_passed_over_and_the_run_stops(survey, teacher, change, objection):
    selector, teacher, source = selector_of(survey), teacher(change), reference.detector()
    selector.check(source, 0, 10)
    for step in range(1, 4):
        assert not selector.state.stopped
        selector.check(teacher, step, 10)
    export, outcome = selector.conclude(teacher, source)
    assert selector.state.stopped and outcome["step"] == 0 and objection in outcome["reason"] and export is source


@pytest.mark.parametrize(("full", "empty"), [(2, 0), (2, 30), (8, 56)])
def test_a_teacher_that_goes_silent_is_caught_on_few_objects_and_among_empty_images(tmp_path, full, empty):
    judge = Judge(survey_of(write_unlabelled(tmp_path / "images", full, empty)), reference.detector())
    assert judge.examine(with_class_bias(-4.0)).drift == "its boxes had vanished"


def test_the_exports_threshold_follows_its_scores(survey):
    judge = Judge(survey, reference.detector())
    usual, bolder = (judge.examine(with_class_bias(change)).threshold for change in (0.0, 1.0))
    assert bolder == pytest.approx(torch.sigmoid(torch.logit(torch.tensor(usual)) + 1).item(), abs=0.015)


@pytest.mark.parametrize(("value", "step", "name"), [(0.9, 31, "detector after step 31"), (0.8, 20, "source detector")])
def test_steps_count_from_the_start_of_the_run(value, step, name):
    selector, teacher = scripted(value, first=30, source_step=20), reference.detector()
    selector.check(teacher, 1, 10)
    export, outcome = selector.conclude(teacher, reference.detector())
    assert outcome["step"] == step and outcome["reason"].startswith(f"The export is the {name}")
    assert export.threshold == (0.41 if step == 31 else 0.3) and "0.9" not in outcome["reason"]


@pytest.mark.parametrize(
    ("agreements", "chosen", "stopped"),
    [
        ([0.81, 0.819, 0.81, 0.81, 0.81], 0, 5),  # a small lead is no evidence
        ([0.803, 0.806, 0.809, 0.812, 0.815, 0.825], 6, None),  # a slow rise is waited for
        ([0.9, 0.96, 0.94, 0.93, 0.93, 0.93], 3, 6),  # the latest that is near the best
        ([0.9, 0.7, 0.7, 0.895, 0.7], 4, None),  # a dip is outlasted
    ],
)
def test_the_choice_among_verdicts(agreements, chosen, stopped):
    selector, teacher = scripted(0.8, *agreements), reference.detector()
    for step in range(len(agreements) + 1):
        selector.check(teacher, step, 10)
        assert selector.state.stopped == (step == stopped)
    assert selector.conclude(teacher, teacher)[1]["step"] == chosen


@pytest.mark.parametrize("full", [0, 4])
def test_a_mostly_empty_target_keeps_the_sources_norms_and_weights(tmp_path, full):
    """Backgrounds like the source's own, so there is no shift."""
    images = write_unlabelled(tmp_path / "images", full)
    for number in range(40):
        colours = np.random.default_rng(number).integers(70, 190, (4, 5, 3), np.uint8)
        Image.fromarray(colours).resize((128, 96), Image.Resampling.BICUBIC).save(images / f"{number}.png")
    summary = adapt(target=images, output=tmp_path / "run", steps=5, batch_size=8, teacher={"tta": False})
    assert summary["stages"][0]["chosen"]["norms"] == "source" and exports_the_source(tmp_path / "run")


def test_a_ruinous_rate_hands_back_the_source_detector(shapes, tmp_path):
    options = {"target": shapes, "val": shapes, "output": tmp_path, "evaluate_every": 0}
    summary = adapt(steps=20, schedule={"learning_rate": 0.05}, teacher={"calibrate": False}, report=True, **options)
    assert summary["steps"] == 12 and "stopped early" in summary["selection"]["reason"]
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
    options = {"batch_size": 48, "evaluate_every": 0}
    shifted = adapt(target=dark, val=dark, output=tmp_path / "a", **options)
    assert shifted["stages"][0]["chosen"]["norms"] != "source"
    assert shifted["scores"]["after"]["AP50"] > shifted["scores"]["before"]["AP50"] + 30
    assert adapt(target=shapes, output=tmp_path / "b", **options)["stages"][0]["chosen"]["norms"] == "source"


def test_another_models_detections_become_pseudo_labels(shapes, tmp_path):
    hf_daod.predict(reference.DETECTOR, shapes / "images", tmp_path / "found", threshold=0.1)
    file = tmp_path / "found/annotations.json"
    save_model(with_class_bias(-12.0).stock, PREPROCESSING, tmp_path / "blind")
    options = {"model": tmp_path / "blind", "target": shapes, "pseudo_labels": file, "batch_size": 12, "steps": 1}
    summary = adapt(output=tmp_path / "run", select="last", **options)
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


def test_a_detector_that_is_unsure_of_everything_gets_thresholds_that_suit_it(shapes, tmp_path):
    save_model(with_class_bias(-2.5).stock, PREPROCESSING, tmp_path / "faint")
    assert not hf_daod.predict(tmp_path / "faint", shapes)[0].names
    teacher = {"calibrate": False}
    adapt(model=tmp_path / "faint", target=shapes, output=tmp_path / "run", steps=1, select="last", teacher=teacher)
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text())["pseudo_labels/per_image"] > 0


def test_a_class_that_only_the_other_model_finds_is_no_collapse(tmp_path):
    clear = write_labelled(tmp_path / "clear", range(32)).parent
    hf_daod.predict(reference.DETECTOR, clear, tmp_path / "found")
    dark = darkened(clear, tmp_path / "dark")
    save_model(with_class_bias([-8.0, 0, 0]).stock, PREPROCESSING, tmp_path / "lacking")
    options = {"model": tmp_path / "lacking", "pseudo_labels": tmp_path / "found/annotations.json", "evaluate_every": 0}
    summary = adapt(target=dark, val=dark, output=tmp_path / "run", steps=1, batch_size=128, **options)
    assert summary["scores"]["after"]["AP50"] > summary["scores"]["before"]["AP50"] + 30
    assert "adapted to dark" in (tmp_path / "run/model/README.md").read_text()


def test_one_file_name_may_not_stand_for_two_images(shapes, tmp_path):
    for camera in "ab":
        shutil.copytree(shapes / "images", tmp_path / "cameras" / camera)
    hf_daod.predict(reference.DETECTOR, tmp_path / "cameras/a", tmp_path / "found")
    with pytest.raises(hf_daod.UserError, match=r"00\.png could be a/00\.png or b/00\.png"):
        adapt(target=tmp_path / "cameras", pseudo_labels=tmp_path / "found/annotations.json", output=tmp_path / "run")


def test_a_longer_run_has_fresh_patience_and_the_same_calibration_set_whatever_became_of_the_data(shapes, tmp_path):
    images = shutil.copytree(shapes / "images", tmp_path / "images")
    options = {"target": images, "output": tmp_path / "run", "teacher": {"alpha": 1, "calibrate": False}}
    assert adapt(steps=6, **options)["steps"] == 6
    for name in ("00", "21", "40"):
        (images / f"{name}.png").unlink()
    assert adapt(steps=10, **options)["steps"] == 10
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    scores = [line["selection/agreement"] for line in lines if "selection/agreement" in line]
    assert len(scores) == 6 and len(set(scores)) == 1
    assert (tmp_path / "run/stages/last/model.safetensors").exists()


def test_a_run_that_failed_before_any_checkpoint_can_be_corrected_in_place(shapes, tmp_path):
    with pytest.raises(hf_daod.UserError, match="not finite"):
        adapt(target=shapes, output=tmp_path, select="last", schedule={"learning_rate": 1e38})
    assert adapt(target=shapes, output=tmp_path)["skipped_steps"] == 0


def test_self_training_helps_without_adabn(tmp_path):
    """The detector knows one image size, and meets its shapes half as large again."""
    target, val = (write_labelled(tmp_path / str(first), range(first, first + 120, 3)) for first in (0, 300))
    options = {"image_size": 144, "steps": 40, "batch_size": 4, "select": "last", "evaluate_every": 0}
    summary = adapt(target=target, val=val, output=tmp_path / "run", teacher={"calibrate": False}, **options)
    assert summary["scores"]["after"]["AP50"] > summary["scores"]["before"]["AP50"] + 20


@pytest.mark.parametrize("has_external", [False, True])
def test_a_student_that_nears_external_labels_is_not_stopped(has_external):
    verdicts = (Verdict(agreement, 0.3, drift="its boxes had vanished") for agreement in (0.1, 0.2, 0.3, 0.4))
    judge = SimpleNamespace(source=Verdict(0.05, 0.3), examine=lambda _: next(verdicts), has_external=has_external)
    selector = Selector(lambda: judge)
    for step in range(1, 5):
        selector.check(torch.nn.Identity(), step, 10)
    assert selector.state.stopped is not has_external

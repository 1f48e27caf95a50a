"""A few labelled target images."""

import json

import numpy as np
import pytest

import hf_daod
from hf_daod.core.records import Detections
from hf_daod.inference.tta import merge
from hf_daod.pseudo_labels import constants
from hf_daod.pseudo_labels.from_labels import LabelledImages
from hf_daod.pseudo_labels.second_opinion import Fitting
from hf_daod.pseudo_labels.thresholds import as_truth
from hf_daod.pseudo_labels.token_head import TokenHead
from tests.runs import adapt, write_backbone
from tests.training.results import steps
from tests.training.shapes import write_labelled


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    return {"target": write_labelled(root / "all", range(16)), "target_labels": write_labelled(root / "few", range(8))}


def test_labels_weigh_the_detector_and_set_the_threshold_by_class():
    """The detector is right on class 0 and wrong on class 1, and the head the other way round."""
    right = Detections.from_rows([(0, 0, 0.2, 0.2, 0, 0.9), (0.5, 0.5, 0.7, 0.7, 1, 0.3)])
    detector = Detections.from_rows([(0, 0, 0.2, 0.2, 0, 0.3), (0.8, 0.8, 1, 1, 1, 0.95)])
    head = Detections.from_rows([(0.3, 0.3, 0.5, 0.5, 0, 0.6), (0.5, 0.5, 0.7, 0.7, 1, 0.6)])
    images = LabelledImages(3, [right] * 30, [detector] * 30, [as_truth(right, np.zeros(3))] * 30)

    def merged(trust):
        return [merge([detector, head], np.stack([trust, np.ones(3)]))] * 30

    assert images.trust(merged).tolist() == [3, 0.01, 1]
    few = LabelledImages(3, images.truths[:11], images.found[:11], images.annotations[:11])
    assert few.trust(lambda trust: merged(trust)[:11]).tolist() == [1, 1, 1]
    thresholds = images.thresholds(merged(np.array([9, 0.01, 1])), np.full(3, 0.77))
    assert 0.06 < thresholds[0] < 0.27 and thresholds[1] < 0.59 and thresholds[2] == 0.77


def test_a_new_class_is_taught_and_no_head_is_scored_on_its_own_images(data, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HEAD_STEPS", 20)
    fit, detect, on_labelled, learnt, scored = TokenHead.fit, TokenHead.detect, Fitting.on_labelled, {}, []

    def key(tensor):
        return tensor.detach().cpu().numpy().tobytes()

    def fitting(head, tokens, *rest):
        learnt[key(fit(head, tokens, *rest).reduce.bias)] = set(map(key, tokens))
        return head

    def watched(*given):
        with monkeypatch.context() as inside:
            inside.setattr(
                TokenHead,
                "detect",
                lambda head, own: scored.append(key(own) in learnt[key(head.reduce.bias)]) or detect(head, own),
            )
            return on_labelled(*given)

    monkeypatch.setattr(TokenHead, "fit", fitting)
    monkeypatch.setattr(Fitting, "on_labelled", watched)
    options = {
        "class_map": {"triangle": "sail"},
        "classes": ["ellipse", "sail"],
        "select": "last",
        "val": data["target"],
    }
    teacher = {"second_opinion": write_backbone(tmp_path / "backbone")}
    summary = adapt("adapt", tmp_path / "run", **data, **options, teacher=teacher, steps=8, report=True)
    assert scored and not any(scored)
    assert summary["classes"] == ["ellipse", "sail"] and summary["stages"][0]["trained_on"] == [
        "target_labels",
        "target",
    ]
    assert all(row["loss/labelled_giou"] > 0 for row in steps(tmp_path / "run"))
    gain, scores = summary["gain"], summary["scores"]
    assert gain["AP50"] == pytest.approx(scores["after"]["AP50"] - scores["before"]["AP50"])
    for text in ((tmp_path / "run" / name).read_text() for name in ("model/README.md", "report.html")):
        assert "boxes on 8 of them informed" in text and "has 8 of the validation images too" in text
        assert "The difference in AP50 is" in text and str(data["target_labels"].parent) not in text


def test_a_run_with_labels_resumes_and_refuses_other_labels(data, tmp_path):
    labels = write_labelled(tmp_path / "few", range(4))
    for count in (1, 2):
        assert adapt("adapt", tmp_path / "run", **data | {"target_labels": labels}, steps=count)["steps"] == count
    content = json.loads(labels.read_text())
    labels.write_text(json.dumps(content | {"annotations": content["annotations"][1:]}))
    with pytest.raises(hf_daod.UserError, match="--target_labels has changed"):
        adapt("adapt", tmp_path / "run", **data | {"target_labels": labels}, steps=3)


def test_the_papers_recipes_take_no_labels_and_a_run_that_finds_nothing_names_them(data, tmp_path, capsys):
    with pytest.raises(hf_daod.UserError, match="dru takes no --target_labels"):
        adapt("dru", tmp_path / "dru", **data)
    assert adapt("adapt", tmp_path / "run", target=data["target"], steps=1)["selection"]["is_source"]
    assert "hf-daod suggest" in capsys.readouterr().out

"""The papers' released training loops, step for step."""

import pytest
import torch
from safetensors.torch import load_file

from hf_daod.batches.collation import normalise
from hf_daod.methods import dru
from hf_daod.methods.mean_teacher import RetrainingConfig, TeacherConfig
from hf_daod.methods.mrt.discriminators import DiscriminatorConfig
from hf_daod.methods.mrt.stages import MaeConfig, Mrt
from hf_daod.methods.mrt.thresholds import ThresholdConfig
from hf_daod.models.preprocessing import Preprocessing
from tests import reference


def close(value):
    return pytest.approx(value, rel=1e-4)


def test_padded_forward_pass():
    first, second = reference.inputs()["source.images"][0] / 255
    predictions = reference.detector().predict(normalise([first, second[:, :80, :110]], Preprocessing()))
    torch.testing.assert_close(predictions.logits, reference.inputs()["forward.logits"], rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(predictions.boxes, reference.inputs()["forward.boxes"], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("execution", [{}, {"attention": "torch", "activation_checkpointing": True}], ids=str)
def test_dru(tmp_path, execution):
    expected = reference.expected("dru")
    config = dru.DruConfig(window=3, mask_block=16)
    method = dru.Dru(reference.detector(**execution), TeacherConfig(alpha=0.9), config)
    logs = reference.train(method, 12, tmp_path)
    for ours, theirs in zip(logs, expected["steps"], strict=True):
        assert [name for name in ("update", "wait", "retrain") if ours[f"dru/{name}"]] == [theirs["decision"]]
        assert 2 * ours["pseudo_labels/per_image"] == theirs["teacher_boxes"]
        assert 2 * ours["pseudo_labels/historical_per_image"] == theirs["historical_boxes"]
        for loss in ("strong", "masked", "historical_strong", "historical_masked"):
            assert ours[f"loss/{loss}"] == close(theirs[f"loss_{loss}"])
        if theirs["decision"] != "retrain":
            assert ours["dru/uncertainty_before"] == close(theirs["uncertainty_when_seen"][-1])
            assert ours["dru/uncertainty_after"] == close(theirs["uncertainty_now"][-1])
    assert reference.drift(method.student) == close(expected["student_drift"])
    assert reference.drift(method.teacher) == close(expected["teacher_drift"])


def replayed_mrt(period):
    method = Mrt(
        reference.detector(),
        TeacherConfig(alpha=0.9, nms=0.7, class_only=True),
        RetrainingConfig(enabled=True, every=period),
        ThresholdConfig(every=period),
        DiscriminatorConfig(),
        MaeConfig(enabled=False),
    )
    method.discriminators.load_state_dict(load_file(reference.FOLDER / "discriminators.safetensors"))
    method.thresholds.values.copy_(torch.tensor([0.15, 0.2, 0.3]))
    return method


def test_mrt(tmp_path):
    expected, method = reference.expected("mrt"), replayed_mrt(period=100)
    weights = {"focal": 2, "l1": 5, "giou": 2, "domain_backbone": 0.3, "domain_encoder": 1, "domain_decoder": 1}
    for ours, theirs in zip(reference.train(method, 6, tmp_path), expected["steps"], strict=True):
        assert 2 * ours["pseudo_labels/per_image"] == theirs["teacher_boxes"]
        assert ours["loss/total"] == close(theirs["source"].pop("total") + theirs["target"].pop("total"))
        for domain in ("source", "target"):
            assert {term: ours[f"loss/{domain}_{term}"] / weights[term] for term in theirs[domain]} == close(
                theirs[domain]
            )
    assert method.thresholds.mean_confidence.tolist() == close(expected["mean_source_confidence"])
    assert reference.drift(method.student) == close(expected["student_drift"])
    assert reference.drift(method.teacher) == close(expected["teacher_drift"])


def test_mrt_thresholds_and_retraining(tmp_path):
    expected, method = reference.expected("mrt"), replayed_mrt(period=6)
    last = reference.train(method, 6, tmp_path)[-1]
    assert [last[f"threshold/{name}"] for name in method.student.classes] == close(expected["thresholds_after"])
    assert reference.drift(method.student) == close(expected["student_drift_after_retraining"])
    assert reference.drift(method.teacher) == close(expected["teacher_drift"])

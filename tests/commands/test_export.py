import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForObjectDetection

import hf_daod
from hf_daod import UserError
from hf_daod.commands import main as cli
from tests import reference
from tests.runs import CLASSES


def test_onnx_runtime_matches_the_detector(tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")  # before the import, or it reports to its makers' server
    import onnxruntime

    images, path = reference.images("target.weak", 0), tmp_path / "detector.onnx"
    height, width = images.sizes[0]
    cli.main(["export", f"--model={reference.DETECTOR}", f"--output={path}", f"--height={height}", f"--width={width}"])
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    notes = {name: json.loads(note) for name, note in session.get_modelmeta().custom_metadata_map.items()}
    assert notes["classes"] == list(CLASSES)

    steps = notes["preprocessing"]
    pixels = reference.inputs()["target.weak"][0, :1].permute(0, 2, 3, 1).numpy() * steps["rescale_factor"]
    pixels = ((pixels - steps["image_mean"]) / steps["image_std"]).transpose(0, 3, 1, 2).astype(np.float32)
    logits, boxes = session.run(["logits", "pred_boxes"], {"pixel_values": pixels})
    with torch.no_grad():
        expected = reference.detector().predict(images)
    np.testing.assert_allclose(logits, expected.logits[-1, :1], rtol=0, atol=1e-4)
    np.testing.assert_allclose(boxes, expected.boxes[-1, :1], rtol=0, atol=1e-4)
    assert list(tmp_path.iterdir()) == [path]
    for place in (hf_daod.__file__, torch.__file__):
        assert bytes(Path(place).parents[1]) not in path.read_bytes()


def test_mistakes_are_named(tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"--output must be .*\.onnx"):
        hf_daod.export(reference.DETECTOR, tmp_path / "model.safetensors", 96, 96)
    with pytest.raises(UserError, match="--height"):
        hf_daod.export(reference.DETECTOR, tmp_path / "a.onnx", 0, 96)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(UserError, match="pip install onnx"):
        hf_daod.export(reference.DETECTOR, tmp_path / "a.onnx", 96, 96)


def test_a_two_stage_detector_runs_in_onnx_runtime(tmp_path):
    import onnxruntime

    small = {"encoder_layers": 1, "decoder_layers": 2, "num_feature_levels": 3, "two_stage_num_proposals": 10}
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(reference.DETECTOR, two_stage=True, with_box_refine=True, **small)
    stock = AutoModelForObjectDetection.from_config(config).eval()
    stock.save_pretrained(tmp_path / "model")
    path = hf_daod.export(tmp_path / "model", tmp_path / "detector.onnx", 64, 96)
    pixels = torch.randn(1, 3, 64, 96)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    logits, boxes = session.run(None, {"pixel_values": pixels.numpy()})
    with torch.no_grad():
        expected = stock(pixels)
    np.testing.assert_allclose(logits, expected.logits, rtol=0, atol=1e-4)
    np.testing.assert_allclose(boxes, expected.pred_boxes, rtol=0, atol=1e-4)

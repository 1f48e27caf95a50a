import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnxscript import ir
from transformers import AutoConfig, AutoImageProcessor, AutoModelForObjectDetection, RTDetrImageProcessor

import hf_daod
from hf_daod import UserError
from hf_daod.commands import main as cli
from hf_daod.core.structures import Images
from hf_daod.models.conversion import onnx_export
from hf_daod.models.conversion.onnx_check import largest_difference
from hf_daod.models.detector import Execution
from hf_daod.models.storage import load_detector
from tests import reference
from tests.families import FAMILIES, SIDE, tiny_stock, write_tiny
from tests.runs import CLASSES


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")  # before the import, or it reports to its makers' server


def opened(path):
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session, {name: json.loads(note) for name, note in session.get_modelmeta().custom_metadata_map.items()}


def by_the_notes(image, steps):
    """(3, height, width) as the metadata says to make it, with floats so that nothing is rounded."""
    size = steps["height"], steps["width"]
    if steps["pad_size"]:
        scale = min(
            steps["processor_size"]["max_height"] / image.shape[1],
            steps["processor_size"]["max_width"] / image.shape[2],
        )
        size = int(image.shape[1] * scale), int(image.shape[2] * scale)
    mode, smoothing, _ = steps["resample"].split()
    pixels = F.interpolate(image[None] * steps["rescale_factor"], size, mode=mode, antialias=smoothing == "with")[0]
    mean, deviation = torch.tensor([steps["image_mean"], steps["image_std"]])[..., None, None]
    return F.pad((pixels - mean) / deviation, (0, steps["width"] - size[1], 0, steps["height"] - size[0]))


@pytest.mark.parametrize(
    "family", [each if each == "rf_detr" else pytest.param(each, marks=pytest.mark.slow) for each in FAMILIES]
)
def test_each_family_runs_in_onnx_runtime_as_its_metadata_says(family, tmp_path):
    folder = write_tiny(family, tmp_path / "model")
    if padded := family == "rt_detr":
        square, longest = {"height": SIDE, "width": SIDE}, {"max_height": SIDE, "max_width": SIDE}
        RTDetrImageProcessor(size=longest, do_pad=True, pad_size=square).save_pretrained(folder)
    detector, preprocessing = load_detector(folder, execution=Execution("torch"))
    size = () if padded or preprocessing.fixed_size else (SIDE, 96)
    path = hf_daod.export(folder, tmp_path / "detector.onnx", *size)
    session, notes = opened(path)
    assert (notes["classes"], notes["threshold"]) == (list(CLASSES), detector.threshold)
    assert ("padded canvas" in notes["outputs"]["pred_boxes"]) == padded

    images = torch.randint(256, (4, 3, 160, 240), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    pixels = torch.stack([by_the_notes(image, notes["preprocessing"]) for image in images])
    processed = AutoImageProcessor.from_pretrained(folder)(list(images), return_tensors="pt").pixel_values
    torch.testing.assert_close(pixels, processed, rtol=0, atol=0.02)  # a grey level, after normalising

    pixels = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(0))  # even padding would tie
    logits, boxes = map(torch.from_numpy, session.run(None, {"pixel_values": pixels.numpy()}))
    scores = logits.softmax(-1)[..., :-1] if notes["scores"] == "softmax" else logits.sigmoid()
    with torch.no_grad():
        expected = tiny_stock(family)(pixels)
        own = detector.predict(Images(pixels, (tuple(pixels.shape[2:]),) * len(pixels)))
    torch.testing.assert_close(logits, expected.logits, rtol=0, atol=1e-4)
    torch.testing.assert_close(boxes, expected.pred_boxes, rtol=0, atol=1e-4)
    torch.testing.assert_close(scores, own.logits[-1].sigmoid(), rtol=0, atol=1e-4)
    assert sorted(tmp_path.iterdir()) == [path, folder]
    for place in (hf_daod.__file__, torch.__file__):
        assert bytes(Path(place).parents[1]) not in path.read_bytes()


@pytest.mark.slow
def test_onnx_runtime_matches_the_detector(tmp_path):
    images, path = reference.images("target.weak", 0), tmp_path / "detector.onnx"
    height, width = images.sizes[0]
    cli.main(["export", f"--model={reference.DETECTOR}", f"--output={path}", f"--height={height}", f"--width={width}"])
    session, notes = opened(path)
    steps = notes["preprocessing"]
    pixels = reference.inputs()["target.weak"][0, :1].permute(0, 2, 3, 1).numpy() * steps["rescale_factor"]
    pixels = ((pixels - steps["image_mean"]) / steps["image_std"]).transpose(0, 3, 1, 2).astype(np.float32)
    logits, boxes = session.run(["logits", "pred_boxes"], {"pixel_values": pixels})
    with torch.no_grad():
        expected = reference.detector().predict(images)
    np.testing.assert_allclose(logits, expected.logits[-1, :1], rtol=0, atol=1e-4)
    np.testing.assert_allclose(boxes, expected.boxes[-1, :1], rtol=0, atol=1e-4)


def test_mistakes_are_named(tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"--output must be .*\.onnx"):
        hf_daod.export(reference.DETECTOR, tmp_path / "model.safetensors", 96, 96)
    with pytest.raises(UserError, match="--height"):
        hf_daod.export(reference.DETECTOR, tmp_path / "a.onnx", 0, 96)
    with pytest.raises(UserError, match="both --height and --width"):
        hf_daod.export(reference.DETECTOR, tmp_path / "a.onnx", 96)
    with pytest.raises(UserError, match=r"such as --height 64 --width 11[34] for 1280 x 720"):
        hf_daod.export(write_tiny("detr", tmp_path / "detr"), tmp_path / "a.onnx")
    with pytest.raises(UserError, match="can take is --height 64 --width 128"):
        hf_daod.export(write_tiny("rt_detr", tmp_path / "rt_detr"), tmp_path / "a.onnx", 64, 100)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(UserError, match="pip install onnx"):
        hf_daod.export(reference.DETECTOR, tmp_path / "a.onnx", 96, 96)


class Ranking(torch.nn.Module):
    """Its outputs are the places of its two best inputs."""

    def forward(self, pixel_values):
        places = pixel_values.flatten(1).topk(2, dim=1).indices.float()
        return places, -places


def test_the_check_forgives_another_order_of_ties_and_no_other(tmp_path):
    graph = """<ir_version: 9, opset_import: ["": 18]>
    ranking (float[n, 3] pixel_values) => (float[n, 2] logits, float[n, 2] boxes)
    <int64[1] k = {2}, float[3] shift = {0, SHIFT, 0}> {
        shifted = Add(pixel_values, shift)
        values, places = TopK(shifted, k)
        logits = Cast<to = 1>(places)
        boxes = Neg(logits)
    }"""
    for shift in ("0.00002", "0.2"):
        onnx.save(onnx.parser.parse_model(graph.replace("SHIFT", shift)), tmp_path / f"{shift}.onnx")
    assert (
        largest_difference(tmp_path / "0.00002.onnx", Ranking(), [{"pixel_values": torch.tensor([[0.50001, 0.5, 0]])}])
        == 0
    )
    with pytest.raises(UserError, match="logits differ"):
        largest_difference(tmp_path / "0.2.onnx", Ranking(), [{"pixel_values": torch.tensor([[0.6, 0.5, 0]])}])


def test_a_graph_that_fails_its_check_leaves_no_file(tmp_path, monkeypatch):
    def of_one_batch_size(model, inputs):
        size = inputs["pixel_values"].shape[2:]
        graph = f"""<ir_version: 9, opset_import: ["": 18]>
        fixed (float[2, 3, {size[0]}, {size[1]}] pixel_values) => (float[2, 3, {size[0]}, {size[1]}] logits) {{
            logits = Neg(pixel_values)
        }}"""
        return torch.onnx.ONNXProgram(ir.from_proto(onnx.parser.parse_model(graph)), None)

    monkeypatch.setattr(onnx_export, "_traced", of_one_batch_size)
    with pytest.raises(UserError, match="ONNX Runtime can't run"):
        hf_daod.export(reference.DETECTOR, tmp_path / "detector.onnx", 64, 64)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_two_stage_detector_runs_in_onnx_runtime(tmp_path):
    small = {"encoder_layers": 1, "decoder_layers": 2, "num_feature_levels": 3, "two_stage_num_proposals": 10}
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(reference.DETECTOR, two_stage=True, with_box_refine=True, **small)
    stock = AutoModelForObjectDetection.from_config(config).eval()
    stock.save_pretrained(tmp_path / "model")
    AutoImageProcessor.from_pretrained(reference.DETECTOR).save_pretrained(tmp_path / "model")
    path = hf_daod.export(tmp_path / "model", tmp_path / "detector.onnx", 64, 96)
    pixels = torch.randn(1, 3, 64, 96)
    logits, boxes = opened(path)[0].run(None, {"pixel_values": pixels.numpy()})
    with torch.no_grad():
        expected = stock(pixels)
    np.testing.assert_allclose(logits, expected.logits, rtol=0, atol=1e-4)
    np.testing.assert_allclose(boxes, expected.pred_boxes, rtol=0, atol=1e-4)

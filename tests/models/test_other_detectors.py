"""Detectors that only predict give what stock transformers gives, image by image."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import hf_daod
from hf_daod import UserError
from hf_daod.core.records import Record
from hf_daod.inference.tiled import detect
from hf_daod.models.storage import load_for_inference, load_model
from hf_daod_kernels.integration import FastAttention
from tests.models.other_detectors import write_other
from tests.runs import CLASSES

SIZES = [(48, 96), (80, 40), (48, 96)]


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for place, size in enumerate(SIZES):
        Image.fromarray(generator.integers(0, 256, (*size, 3), np.uint8)).save(folder / f"{place}.png")
    return [Record(path.name, path.stem, path, None) for path in sorted(folder.iterdir())]


def detections(folder, records, classes=None):
    detector, preprocessing = load_for_inference(folder, "torch", "cpu", classes)
    return detector, [result.detections for result in detect(detector, preprocessing, records)]


def assert_same(found, wanted):
    order = wanted["scores"].argsort(descending=True, stable=True)
    assert len(found) > 1 and found.scores[0] > found.scores[-1]
    np.testing.assert_allclose(found.scores, wanted["scores"][order], atol=1e-5)
    np.testing.assert_allclose(found.boxes, wanted["boxes"][order], atol=1e-2)
    np.testing.assert_array_equal(found.labels, wanted["labels"][order])


@pytest.mark.parametrize("kind", ["yolos", "table-transformer", "deimv2"])
def test_a_detector_that_cannot_be_trained_predicts_as_stock_does(kind, records, tmp_path):
    stock, processor = write_other(kind, tmp_path)
    detector, found = detections(tmp_path, records, ["ignored"])
    assert detector.classes == tuple(CLASSES) and detector.threshold == (0.4 if kind == "deimv2" else 0.7)
    assert any(isinstance(each, FastAttention) for each in detector.stock.modules()) == (kind == "deimv2")
    for record, size, own in zip(records, SIZES, found, strict=True):
        output = stock(processor(Image.open(record.image), return_tensors="pt").pixel_values)
        assert_same(own, processor.post_process_object_detection(output, 0, [size])[0])
    with pytest.raises(UserError, match=f"{detector.title} model, which can only predict"):
        load_model(tmp_path)


def test_boxes_on_a_padded_canvas_land_on_the_image(records, tmp_path):
    """The 48 x 96 image becomes 64 x 128, so the canvas stands for 96 x 96 of its pixels."""
    stock, processor = write_other("yolos", tmp_path, pad_size={"height": 128, "width": 128})
    output = stock(processor(Image.open(records[0].image), return_tensors="pt").pixel_values)
    wanted = processor.post_process_object_detection(output, 0, [(96, 96)])[0]
    assert_same(detections(tmp_path, records)[1][0], wanted)
    predicted = hf_daod.predict(tmp_path, records[0].image, threshold=0, attention="torch")[0]
    inside = (wanted["boxes"][:, 1] < 48) & (wanted["boxes"][:, 3] > 0)
    np.testing.assert_allclose(predicted.scores, wanted["scores"][inside].sort(descending=True).values, atol=1e-5)


@pytest.mark.parametrize("kind", ["owlv2", "owlvit", pytest.param("omdet-turbo", marks=pytest.mark.slow)])
def test_a_zero_shot_detector_is_prompted_with_the_names(kind, records, tmp_path):
    stock, processor = write_other(kind, tmp_path)
    detector, found = detections(tmp_path, records, ["Traffic_light", "car", "bus"])
    assert detector.classes == ("Traffic_light", "car", "bus")
    for record, size, own in zip(records, SIZES, found, strict=True):
        inputs = processor(Image.open(record.image), [["traffic light", "car", "bus"]], return_tensors="pt")
        output = stock(**inputs)
        assert_same(own, processor.post_process_grounded_object_detection(output, threshold=0, target_sizes=[size])[0])
    with pytest.raises(UserError, match=r"'car car .* tokens, .* Shorten it"):
        detections(tmp_path, records, ["car " * 30])


@pytest.mark.parametrize("kind", ["grounding-dino", pytest.param("mm-grounding-dino", marks=pytest.mark.slow)])
def test_grounding_dino_scores_each_name_by_its_own_tokens_in_as_many_prompts_as_it_takes(kind, records, tmp_path):
    stock, processor = write_other(kind, tmp_path)
    detector, found = detections(
        tmp_path, records, ["car", "race car", "Traffic_light", "light", "traffic. sign", "bus"]
    )
    assert any(isinstance(each, FastAttention) for each in detector.stock.modules())
    prompts = {  # the first has 12 tokens with its marks, which is this model's limit
        "car. race car. traffic light. light.": {0: [1], 1: [3, 4], 2: [6, 7], 3: [9]},
        "traffic sign. bus.": {4: [1, 2], 5: [4]},
    }
    for record, size, own in zip(records, SIZES, found, strict=True):
        parts = []
        for text, tokens in prompts.items():
            output = stock(**processor(Image.open(record.image), text, return_tensors="pt"))
            boxes = processor.post_process_grounded_object_detection(output, threshold=-1, target_sizes=[size])[0]
            by_class = torch.stack([output.logits[0, :, places].sigmoid().mean(1) for places in tokens.values()])
            parts.append((boxes["boxes"], torch.tensor(list(tokens))[by_class.argmax(0)], by_class.amax(0)))
        joined = map(torch.cat, zip(*parts, strict=True))
        assert_same(own, dict(zip(("boxes", "labels", "scores"), joined, strict=True)))
    with pytest.raises(UserError, match="can't read the class name 'tram'"):
        detections(tmp_path, records, ["car", "tram"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "owlv2"}, r"zero-shot detector \(OWLv2\).*--classes"),
        ({"model_type": "bert"}, "no object detector .* model_type bert"),
        ({"model_type": "yolov10", "auto_map": {"AutoConfig": "own.Config"}}, "no object detector .* yolov10"),
        ({"nc": 80}, "no object detector .* no model_type"),
        ({"model_type": "yolos"}, "Could not load"),
    ],
)
def test_what_cannot_run_is_named(settings, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match=message) as caught:
        load_for_inference(tmp_path, "torch", flag="--labeller")
    assert f"--labeller {tmp_path}" in str(caught.value)


@pytest.mark.parametrize("location", ["yolo11n.pt", "weights/best.pt"])
def test_a_pytorch_checkpoint_is_sent_to_pseudo_labels_or_convert(location):
    with pytest.raises(UserError, match=r"save_txt=True save_conf=True.*--pseudo_labels.*hf-daod convert"):
        load_for_inference(location)

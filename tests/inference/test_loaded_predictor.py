"""`hf_daod.Predictor`, and what `predict` and `evaluate` take from Python."""

import json
import platform
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import hf_daod
from hf_daod import Predictor, UserError
from hf_daod.commands import main as cli
from tests import miniatures, reference
from tests.families import tiny_stock, write_tiny
from tests.models.other_detectors import write_other
from tests.reference import DETECTOR


@pytest.fixture(scope="module")
def predictor():
    return Predictor(DETECTOR, threshold=0.05)


@pytest.fixture(scope="module")
def pixels():
    return reference.inputs()["source.images"][0, 0]


def assert_same(found, expected):
    assert len(expected) and found.names == expected.names
    np.testing.assert_array_equal(found.rows(), expected.rows())


def test_every_form_of_an_image_gives_what_its_file_does(predictor, pixels, tmp_path):
    image = Image.fromarray(pixels.permute(1, 2, 0).numpy()).resize((301, 200))
    image.save(path := tmp_path / "a.png")
    (expected,) = hf_daod.predict(DETECTOR, path, threshold=0.05)
    array = np.array(image)
    for form in (path, str(path), image, array, torch.from_numpy(array).permute(2, 0, 1) / 255):
        assert_same(predictor(form), expected)
        assert_same(*hf_daod.predict(predictor, form), expected)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_same(predictor(image), expected)
    several = predictor([array[:90], path])
    assert [(each.image, each.height) for each in several] == [("0", 90), (path.as_posix(), 200)]
    assert_same(several[1], expected)
    assert predictor([]) == []

    output = hf_daod.predict(predictor, [image, path], tmp_path / "out", pictures=True)
    assert len(json.loads((output / "annotations.json").read_text())["annotations"]) == 2 * len(expected)
    assert len(list((output / "pictures").iterdir())) == 2


def test_an_image_that_pillow_holds_in_pieces(predictor, pixels, tmp_path):
    image = Image.fromarray(pixels.permute(1, 2, 0).numpy()).resize((2400, 1800), Image.Resampling.NEAREST)
    image.save(path := tmp_path / "a.bmp")
    assert_same(predictor(image), predictor(path))


def looks(stock):
    weights = [(w.dtype, w.requires_grad, w.stride(), w.sum().item()) for w in stock.parameters()]
    return [(type(module), module.training) for module in stock.modules()], weights, stock.config.to_dict()


@pytest.mark.parametrize("kind", ["detr", "yolos", "owlvit"])
def test_a_loaded_model_or_pipeline_gives_the_same_and_stays_as_it_was(kind, pixels, tmp_path):
    write_tiny(kind, tmp_path) if kind == "detr" else write_other(kind, tmp_path)
    options = {"threshold": 0, "attention": "torch", "classes": ["car", "bus"] if kind == "owlvit" else None}
    expected = Predictor(tmp_path, **options)(pixels)
    pipeline = transformers.pipeline("zero-shot-" * (kind == "owlvit") + "object-detection", str(tmp_path))
    before = looks(stock := pipeline.model.train())
    assert_same(Predictor(pipeline, **options)(pixels), expected)
    assert_same(*hf_daod.predict(stock, pixels, **options), expected)
    assert_same(Predictor(stock, transformers.AutoProcessor.from_pretrained(tmp_path), **options)(pixels), expected)
    assert looks(stock) == before


def test_evaluate_takes_a_predictor(predictor, shapes):
    scores = hf_daod.evaluate(shapes, predictor)
    assert scores == hf_daod.evaluate(shapes, DETECTOR, threshold=predictor.threshold) and scores.AP50 > 0
    assert scores.per_class_AP50["ellipse"] == hf_daod.evaluate(shapes, Predictor(predictor, classes=["ellipse"])).AP50


def test_labelled_images_in_memory_are_scored_as_a_dataset(predictor, pixels):
    image = Image.fromarray(pixels.permute(1, 2, 0).numpy())
    found = predictor(image)
    rows = [{"image": image, "objects": {"bbox": found.boxes[:1].tolist(), "category": [found.names[0]]}}]
    assert pytest.approx(100) == hf_daod.evaluate(datasets.Dataset.from_list(rows), predictor, box_format="xyxy").AP


def test_classes_keep_their_own_detections(predictor, pixels, tmp_path, capsys):
    predictor = Predictor(predictor, threshold=0)
    every = predictor(pixels)
    name = every.names[0]
    own = every.only(np.array(every.names) == name)
    assert len(own) < len(every)
    (kept,) = hf_daod.predict(predictor, pixels, classes=[name.upper()])
    np.testing.assert_array_equal(kept.rows(), own.rows())
    assert_same(predictor(pixels), every)

    Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(path := tmp_path / "a.png")
    cli.main(["predict", f"--model={DETECTOR}", f"--data={path}", f"--classes=[{name}]", f"--output={tmp_path}/out"])
    assert {row["category_name"] for row in json.loads((tmp_path / "out/detections.json").read_text())} == {name}


def test_placeholders_are_no_classes(pixels, tmp_path):
    stock = transformers.AutoModelForObjectDetection.from_pretrained(DETECTOR)
    stock.config.id2label = {0: "N/A", 1: "ellipse", 2: "N/A"}
    predictor = Predictor(stock, threshold=0)
    assert set(predictor(pixels).names) == {"ellipse"}
    data = miniatures.write_coco(
        tmp_path / "data", {"val": [miniatures.Scene((("ellipse", (9, 9, 40, 40)),))]}, ("N/A", "ellipse")
    )
    output = hf_daod.predict(predictor, data, tmp_path / "out")
    assert all("N/A" not in file.read_text() for file in output.glob("*.json"))
    assert hf_daod.evaluate(data, predictor) == hf_daod.evaluate(
        data, detections=output / "detections.json", threshold=0
    )


def test_a_zero_shot_model_is_prompted(pixels, tmp_path):
    write_other("owlvit", model := tmp_path / "model")
    scene = miniatures.Scene((("ellipse", (9, 9, 40, 40)), ("triangle", (20, 9, 50, 40))))
    data = miniatures.write_coco(tmp_path / "data", {"val": [scene]}, ("N/A", "ellipse", "triangle"))
    class_map = {"ellipse": "car", "triangle": "bus"}
    predictor = Predictor(model, classes=["car", "N/A", "bus", "Car"], threshold=0)
    assert predictor.classes == ("car", "bus")
    scores = hf_daod.evaluate(data, model, class_map=class_map, threshold=0)
    assert list(scores.per_class_AP50) == ["car", "bus"]
    assert scores == hf_daod.evaluate(data, predictor, class_map=class_map)
    assert set(hf_daod.predict(predictor, pixels, classes=["sign"])[0].names) == {"sign"}


def test_mistakes_are_named(predictor, pixels):
    for mistake, message in (
        (lambda: Predictor(predictor, classes=["elipse"]), "lacks. Did you mean ellipse"),
        (lambda: Predictor(predictor, classes=[]), "at least one"),
        (lambda: Predictor(torch.nn.Linear(1, 1)), "type Linear"),
        (lambda: Predictor(tiny_stock("detr")), r"Predictor\(model, processor\)"),
        (lambda: hf_daod.predict(predictor, pixels, device="cpu"), "keeps its"),
        (lambda: hf_daod.predict(predictor, pixels, split="val"), "split is for a dataset"),
        (lambda: hf_daod.evaluate([pixels], predictor), r"no labels.*datasets\.Dataset"),
    ):
        with pytest.raises(UserError, match=message):
            mistake()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="looks at glibc's allocator")
def test_the_callers_process_stays_as_it_was(shapes):
    """In a process of its own, since training in this one may have changed it already."""
    command = [sys.executable, "-m", "tests.inference.caller", DETECTOR, shapes]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")

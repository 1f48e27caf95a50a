"""Every family through the recipes, and out to stock transformers."""

import json
import logging
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import hf_daod
from hf_daod.core.errors import UserError
from hf_daod.core.records import Detections
from hf_daod.core.run_folder import RunFolder
from hf_daod.models.storage import load_for_inference, save_model
from hf_daod.pseudo_labels.labeller import KNOWN, LABELS
from hf_daod.shared_work import ONLY, SharedWork
from tests import reference
from tests.families import FAMILIES, write_tiny
from tests.runs import adapt, write_shapes

ONE_OF_EACH_KIND = ("detr", "rt_detr_v2", "rf_detr")
STOCK_ONLY = """
import json, sys
sys.modules["hf_daod"] = sys.modules["hf_daod_kernels"] = None
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForObjectDetection
image, found = Image.open(sys.argv[1]), []
for folder in sys.argv[2:]:
    processor, model = AutoImageProcessor.from_pretrained(folder), AutoModelForObjectDetection.from_pretrained(folder)
    output = model(**processor(image, return_tensors="pt"))
    own = processor.post_process_object_detection(output, threshold=0, target_sizes=[image.size[::-1]])[0]
    label, score, box = (own[key][own["scores"].argmax()].tolist() for key in ("labels", "scores", "boxes"))
    found.append([model.config.id2label[label], score, box])
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"))


def losses(output):
    rows = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return [row["loss/total"] for row in rows if "loss/total" in row]


@pytest.mark.parametrize("families", [ONE_OF_EACH_KIND, pytest.param(FAMILIES, marks=pytest.mark.slow)], ids=len)
def test_each_recipe_takes_finite_steps_and_stock_transformers_reads_the_export(families, shapes, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    exports, quick = [], {"steps": 2, "mirror": True}
    for family in families:
        model, runs = write_tiny(family, tmp_path / family), tmp_path / f"{family}-runs"
        classes = ["triangle", "star", "ellipse"]
        adapt("source_only", runs / "source_only", model=model, source=shapes, classes=classes, **quick)
        model = runs / "source_only"
        adapt("adapt", runs / "adapt", model=model, target=shapes, **quick)
        adapt("mrt", runs / "mrt", model=model, source=shapes, target=shapes, config="paper", **quick)
        assert ("Leaving out the MAE" in caplog.text) == (family != "deformable_detr")
        caplog.clear()
        summary = adapt("dru", runs / "dru", model=model, target=shapes, config="paper", classes=classes[::2], **quick)
        assert summary["classes"] == ["triangle", "ellipse"] and summary["detector"]["model_type"] == family
        assert summary["detector"]["architecture"] in (runs / "dru" / "model" / "README.md").read_text()
        for output in runs.iterdir():
            assert len(losses(output)) == 2 and np.isfinite(losses(output)).all()
        exports.append(runs / "dru" / "model")

    image = tmp_path / "image.png"
    pixels = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((121, 90), Image.Resampling.BICUBIC).save(image)
    printed = subprocess.run(
        [sys.executable, "-c", STOCK_ONLY, image, *exports], capture_output=True, check=True
    ).stdout
    for export, (name, score, box) in zip(exports, json.loads(printed), strict=True):
        (ours,) = hf_daod.predict(export, image, threshold=0)
        assert ours.names[0] == name
        np.testing.assert_allclose(ours.scores[0], score, atol=1e-4)
        np.testing.assert_allclose(ours.boxes[0], np.clip(box, 0, [121, 90] * 2), atol=0.01)


@pytest.mark.parametrize("family", ["detr", pytest.param("d_fine", marks=pytest.mark.slow)])
def test_resuming_is_exact_and_accumulation_changes_only_rounding(family, shapes, tmp_path):
    options = {"model": write_tiny(family, tmp_path / "model"), "target": shapes, "config": "paper"}
    options |= {"teacher": {"threshold": 0.005, "alpha": 0.9}}
    adapt("dru", tmp_path / "whole", steps=3, **options)
    adapt("dru", tmp_path / "parts", steps=2, accumulation=2, **options)
    adapt("dru", tmp_path / "resumed", steps=2, **options)
    adapt("dru", tmp_path / "resumed", steps=3, **options)
    whole, resumed = ((tmp_path / run / "model" / "model.safetensors").read_bytes() for run in ("whole", "resumed"))
    assert whole == resumed
    np.testing.assert_allclose(losses(tmp_path / "parts")[0], losses(tmp_path / "whole")[0], rtol=1e-5)


def test_a_class_that_the_model_lacks_is_refused_with_the_nearest(shapes, tmp_path):
    with pytest.raises(UserError, match=r"--classes has triangles, which the model lacks.*nearest classes: triangle"):
        adapt("adapt", tmp_path / "run", target=shapes, classes=["triangles"])


def test_a_labeller_teaches_a_blind_student_and_labels_once(shapes, tmp_path, monkeypatch, caplog):
    labeller, preprocessing = load_for_inference(reference.DETECTOR)
    labeller.replace_classes(["Triangle", "cloud", "rectangle"], [2, 1, 0])
    labeller.threshold = 0.02
    save_model(labeller.stock, preprocessing, tmp_path / "labeller")
    options = {
        "model": write_tiny("conditional_detr", tmp_path / "student"),
        "target": shapes,
        "labeller": tmp_path / "labeller",
    }
    summary, work = adapt("adapt", tmp_path / "run", steps=3, **options), SharedWork(RunFolder(tmp_path / "run").labels)
    assert summary["settings"]["labeller"] == "labeller" and "lacks ellipse" in caplog.text
    found = [Detections.from_bytes(rows) for _, rows in work.saved(LABELS)]
    assert list(dict(work.saved(KNOWN))[ONLY]) == [True, False, True]
    assert len(found) == 6 and set(Detections.joined(found).labels) == {0, 2}
    rows = map(json.loads, (tmp_path / "run" / "metrics.jsonl").read_text().splitlines())
    assert all(row.get("pseudo_labels/per_image", 1) > 0 for row in rows)

    monkeypatch.setattr(
        "hf_daod.runs.before_teaching.load_for_inference", lambda *_: pytest.fail("it was loaded again")
    )
    assert adapt("adapt", tmp_path / "run", steps=4, **options)["steps"] == 4

"""Whole runs, as users start them."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hf_daod
from hf_daod.commands.main import main
from hf_daod.core.records import Detections
from hf_daod.data.opening import open_dataset
from hf_daod.evaluation.scoring import score
from hf_daod.inference.tta import suppressed
from tests import miniatures, reference, runs
from tests.families import tiny_stock
from tests.runs import WITHOUT_NETWORK

ROOT = Path(__file__).parents[2]
TINY = {
    "backbone": "test_resnet",
    "detector": {
        "pretrained": False,
        "width": 32,
        "feedforward": 32,
        "heads": 2,
        "encoder_layers": 1,
        "decoder_layers": 2,
        "queries": 5,
    },
    "image_size": 64,
    "max_image_size": 106,
    "log_with": "none",
    "report": False,
}
STOCK_DETECTIONS = """
import json, sys
import torch
from PIL import Image
from transformers import pipeline
detect = pipeline("object-detection", sys.argv[1])
found = []
for path in sys.argv[2:]:
    image = Image.open(path)
    with torch.no_grad():
        output = detect.model(**detect.image_processor(image, return_tensors="pt").to(detect.device))
    best = detect.image_processor.post_process_object_detection(output, 0, [image.size[::-1]])[0]
    assert abs(detect(image, threshold=0)[0]["score"] - best["scores"][0]) < 1e-5
    found.append({name: values.tolist() for name, values in best.items()})
assert not [name for name in sys.modules if name.startswith("hf_daod")]
print(json.dumps(found))
"""


def python(*arguments, cwd):
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def adapt(recipe="adapt", **options):
    return runs.adapt(recipe, **{"steps": 2} | options)


def test_a_launched_recipe_leaves_a_model_that_stock_transformers_scores_alike(shapes, tmp_path, capsys):
    output = tmp_path / "my run"
    flags = ["--model", reference.DETECTOR, "--target", shapes / "images", "--val", shapes, "--output", output]
    launch = ["-m", "accelerate.commands.launch", ROOT / "recipes/adapt.py"]
    done = python(
        *launch, *flags, "--steps", 4, "--batch_size", 2, "--select", "last", "--config", WITHOUT_NETWORK, cwd=tmp_path
    )
    assert "Attention backend: " in done.stderr and "a second" in done.stderr
    assert re.search(r"before.*after[\s\S]*triangle[\s\S]*AP50", done.stdout)
    logged = EventAccumulator(str(output / "logs")).Reload()
    assert [len(logged.Scalars(name)) for name in ("loss/total", "pseudo_labels/per_image")] == [4] * 2
    assert yaml.safe_load((output / "config.yaml").read_text())["teacher"]["alpha"] == 0.5
    weights, source = (
        load_file(folder / "model.safetensors") for folder in (output / "model", output / "stages/start")
    )
    assert weights.keys() == source.keys() and not all(torch.equal(weights[name], source[name]) for name in source)

    main(["evaluate", "--data", str(shapes), "--model", str(output / "model"), "--json"])
    ours = json.loads(capsys.readouterr().out)
    assert ours["AP50"] == pytest.approx(json.loads((output / "summary.json").read_text())["scores"]["after"]["AP50"])
    records = list(open_dataset(shapes))
    stock = json.loads(
        python("-c", STOCK_DETECTIONS, output / "model", *(r.image for r in records), cwd=tmp_path).stdout
    )
    found = [Detections(*(np.array(each[name]) for name in ("boxes", "labels", "scores"))) for each in stock]
    if iou := json.loads((output / "model/config.json").read_text()).get("detection_nms"):  # as its card says
        found = [suppressed(each, iou) for each in found]
    theirs = score([record.annotations for record in records], found, "abc")
    assert ours["AP50"] > 50 and (ours["AP50"], ours["AP"]) == pytest.approx((theirs.AP50, theirs.AP), abs=0.1)


def test_target_and_validation_labels_change_nothing(shapes, tmp_path):
    wrong = shutil.copytree(shapes, tmp_path / "wrong")
    for file in (wrong / "labels").iterdir():
        file.write_text("0 0.5 0.5 0.2 0.2\n")
    bare = adapt(target=shapes / "images", output=tmp_path / "bare")
    labelled = adapt(target=wrong, val=wrong, evaluate_every=1, output=tmp_path / "labelled")
    assert bare["selection"] == labelled["selection"]
    for file in ("model/model.safetensors", "checkpoints/step-000000002.safetensors"):
        first, second = (load_file(tmp_path / name / file) for name in ("bare", "labelled"))
        assert all(torch.equal(first[key], second[key]) for key in first)


BENCHMARKS = {
    "city2foggy": (miniatures.write_cityscapes, miniatures.write_foggy_cityscapes, 8, 4),
    "city2bdd": (miniatures.write_cityscapes, miniatures.write_bdd100k, 8, 2),
    "sim2city": (miniatures.write_sim10k, miniatures.write_cityscapes, 3, 4),
}


@pytest.mark.parametrize("preset", BENCHMARKS)
def test_presets_run_on_their_datasets_as_downloaded(tmp_path, preset):
    write_source, write_target, classes, target_images = BENCHMARKS[preset]
    source, target = write_source(tmp_path / "source"), write_target(tmp_path / "target")
    shared = {"config": preset, "target": target, "val": target, "batch_size": 2}
    mrt = hf_daod.adapt(
        "mrt", source=source, output=tmp_path / "mrt", steps=6, source_view={"largest_side": 64}, **shared, **TINY
    )
    assert [stage["name"] for stage in mrt["stages"]] == ["source_only", "mae", "teaching"] and mrt["steps"] == 6
    assert len(mrt["classes"]) == classes and mrt["data"]["target"]["images"] == target_images
    assert all("car" in stage["scores"]["per_class_AP50"] for stage in mrt["stages"])
    folders = ("stages/source_only", "stages/mae", "model")
    keys = [load_file(tmp_path / "mrt" / folder / "model.safetensors").keys() for folder in folders]
    assert keys[0] == keys[1] == keys[2], "no training-only weights are exported"
    model = tmp_path / "mrt/stages/source_only"
    dru = adapt("dru", model=model, output=tmp_path / "dru", image_size=64, max_image_size=106, **shared)
    assert dru["scores"]["before"] == mrt["stages"][0]["scores"]


def test_source_only_gives_a_model_the_datas_classes(tmp_path):
    data = miniatures.write_coco(tmp_path / "data", classes=("Ellipse", "car", "bus"))
    summary = adapt("source_only", source=data, output=tmp_path / "run", class_map={"bus": "car"}, batch_size=7)
    assert summary["classes"] == ["Ellipse", "car"]
    before, after = (load_file(f / "model.safetensors") for f in (reference.DETECTOR, tmp_path / "run/stages/start"))
    assert torch.equal(after["class_embed.0.weight"][0], before["class_embed.0.weight"][1])


@pytest.mark.parametrize(("recipe", "batch_size"), [("adapt", 1), ("adapt", 154), ("mrt", 1)])
def test_one_class_mixed_shapes_and_images_without_boxes(tmp_path, recipe, batch_size):
    scenes = [
        miniatures.Scene((("car", (5, 5, 30, 30)),)),
        miniatures.Scene((), size=(40, 90)),
        miniatures.Scene((("car", (5, 0, 30, 2)),), size=(400, 2)),
    ]
    data = miniatures.write_coco(tmp_path / "data", {"train": scenes}, classes=("car",))
    options = TINY | {"image_size": 32, "max_image_size": 53, "batch_size": batch_size, "steps": 3}
    summary = hf_daod.adapt(recipe, WITHOUT_NETWORK, source=data, target=data, output=tmp_path / "run", **options)
    assert (summary["steps"], summary["skipped_steps"], summary["classes"]) == (3, 0, ["car"])


def test_a_stage_runs_alone_and_a_model_skips_source_only(shapes, tmp_path):
    for name, stages, expected in (("a", None, ["mae", "teaching"]), ("b", "mae", ["mae"])):
        summary = adapt("mrt", source=shapes, target=shapes, stages=stages, output=tmp_path / name)
        assert [stage["name"] for stage in summary["stages"]] == expected


def test_the_documented_method_runs(shapes, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/new-method.md").read_text(), re.DOTALL)
    (tmp_path / "consistency.py").write_text(code)
    flags = ["--model", reference.DETECTOR, "--target", shapes, "--steps", 2, "--batch_size", 2, "--weight", 0.2]
    python("consistency.py", *flags, cwd=tmp_path)
    assert (tmp_path / "runs/consistency/metrics.jsonl").read_text().count('"loss/consistency"') == 2
    assert (tmp_path / "runs/consistency/model/README.md").exists()


def test_the_readmes_snippets_run(shapes, tmp_path, monkeypatch, capsys):
    readme = (ROOT / "README.md").read_text()
    monkeypatch.chdir(tmp_path)
    stock = tiny_stock("detr")  # a folder of the public model's name stands in for it
    stock.config.id2label[1], stock.class_labels_classifier.bias.data[1] = "apple", 10
    stock.save_pretrained("facebook/detr-resnet-50")
    Image.open(shutil.copytree(shapes / "images", "my_images") + "/00.png").save("my_images/photo.jpg")
    command = shlex.split(re.search(r"^hf-daod (.*)$", readme.replace("\\\n", ""), re.MULTILINE)[1], comments=True)
    main([*command, "--steps", "1", "--image_size", "64", "--config", WITHOUT_NETWORK])
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], {})
    assert "'label': 'apple'" in capsys.readouterr().out and Path("runs/mine/report.html").exists()


@pytest.mark.slow
@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu), "any"])
def test_the_demo_gains(tmp_path, device):
    summary = hf_daod.adapt(output=tmp_path)
    clear = json.loads((tmp_path / "source/summary.json").read_text())["scores"]["after"]["AP50"]
    before, after = (summary["scores"][when]["AP50"] for when in ("before", "after"))
    assert before < clear * 2 / 3 and after > before + 20
    assert summary["further_scores"]["val 2"]["after"]["AP50"] > clear - 5
    assert device == "any" or (summary["setup"]["precision"], summary["setup"]["attention"]) == ("bf16", "triton")

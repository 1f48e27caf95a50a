"""Models as people save them give the scores that they were trained to, or a remedy."""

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
from peft import LoraConfig, get_peft_model
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoImageProcessor, AutoModelForObjectDetection

import hf_daod
from hf_daod import UserError
from hf_daod.core.class_names import places_in
from hf_daod.core.structures import Images, Targets
from hf_daod.models import adapters
from hf_daod.models.families.catalog import as_detector
from hf_daod.models.losses.detection import detection_loss
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.runs.inputs.detector import DetectorOptions, first_detector
from tests.families import FAMILIES, tiny_stock, write_tiny
from tests.reference import DETECTOR
from tests.runs import CLASSES, adapt

FIXTURES = Path(__file__).parents[1] / "fixtures" / "padded"
PADDED, SCENES = FIXTURES / "detector", FIXTURES / "scenes"
WEIGHTS = load_file(DETECTOR / "model.safetensors")


def ap50(model):
    return round(hf_daod.evaluate(SCENES, model).AP50, 1)


def edited(folder, weights=WEIGHTS, classes=CLASSES, **processor):
    shutil.copytree(DETECTOR, folder)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    names = {"id2label": dict(enumerate(classes)), "label2id": {name: row for row, name in enumerate(classes)}}
    for name, changes in (("config.json", names), ("preprocessor_config.json", processor)):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    return folder


def test_a_model_that_learnt_a_masked_canvas_scores_as_it_did_and_so_does_its_exports_snippet(tmp_path):
    assert ap50(PADDED) == 88.3
    summary = adapt("adapt", tmp_path / "run", model=PADDED, target=SCENES, val=SCENES, steps=1)
    assert summary["padding"] == "masked" and round(summary["scores"]["before"]["AP50"], 1) == 88.3
    model, image = tmp_path / "run" / "model", next((SCENES / "images").iterdir())
    snippet = re.search(r"```python\n(.*?)```", (model / "README.md").read_text(), re.DOTALL)[1]
    exec(snippet.replace("ORG/NAME", str(model)).replace("image.jpg", str(image)), names := {})
    boxes = np.clip([list(found["box"].values()) for found in names["objects"]], 0, Image.open(image).size * 2)
    assert len(boxes) > 0
    np.testing.assert_allclose(boxes, hf_daod.Predictor(model)(image).boxes, atol=0.05)


def test_a_model_that_takes_the_canvas_for_its_image_is_run_without_the_mask(tmp_path):
    square = {"size": {"max_height": 128, "max_width": 128}, "do_pad": True, "pad_size": {"height": 128, "width": 128}}
    predictor = hf_daod.Predictor(edited(tmp_path / "model", **square))
    assert len(hf_daod.predict(predictor, SCENES)) == 8
    assert predictor.detector.padding == "visible" and ap50(predictor) > 80


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_stock_boxes_on_a_canvas(family):
    stock, canvas, mask = tiny_stock(family), torch.zeros(1, 3, 64, 64), torch.zeros(1, 64, 64, dtype=torch.long)
    canvas[..., :32, :], mask[:, :32] = torch.randn(1, 3, 32, 64), 1
    wanted = {"visible": stock(canvas).pred_boxes, "masked": stock(canvas, mask).pred_boxes}
    for padding in wanted if (detector := as_detector(stock).eval()).reads_mask else ["visible"]:
        stock.config.detection_padding = padding
        detector.prepare_for(Preprocessing(pad_size=(64, 64)))
        ours = detector.predict(Images(canvas[..., :32, :], ((32, 64),))).boxes[-1]
        torch.testing.assert_close(ours, wanted[padding] * torch.tensor([1, 2, 1, 2]), atol=1e-4, rtol=1e-4)


def test_trainers_folders_and_a_missing_processor(tmp_path):
    checkpoint = edited(tmp_path / "trainer" / "checkpoint-500")
    shutil.move(checkpoint / "preprocessor_config.json", checkpoint.parent)
    assert ap50(checkpoint) == ap50(checkpoint / "model.safetensors") == 98.9
    with pytest.raises(UserError, match=r"such as .*checkpoint-500"):
        ap50(checkpoint.parent)
    (checkpoint.parent / "preprocessor_config.json").unlink()
    with pytest.raises(UserError, match="image size that it was trained at is unknown") as refusal:
        ap50(checkpoint)
    sized = adapt("dru", tmp_path / "run", model=checkpoint, target=SCENES, val=SCENES, image_size=96, steps=1)
    assert sized["scores"]["before"]["AP50"] > 98
    _, *remedy, _ = shlex.split(str(refusal.value).splitlines()[1].replace("800", "96").replace("1333", "160"))
    subprocess.run([sys.executable, *remedy, checkpoint], check=True)
    assert ap50(checkpoint) == 98.9


def test_wrapped_weights_and_a_processor_that_does_not_resize(tmp_path):
    assert ap50(edited(tmp_path / "a", {f"_orig_mod.module.{key}": own for key, own in WEIGHTS.items()})) == 98.9
    assert (
        round(
            adapt("dru", tmp_path / "run", model=tmp_path / "a", target=SCENES, val=SCENES)["scores"]["before"]["AP50"]
        )
        == 99
    )
    assert ap50(edited(tmp_path / "b", do_resize=False, size={"shortest_edge": 20, "longest_edge": 30})) == 98.9


def test_an_adapter_counts_wherever_it_lies_and_is_named_without_peft(tmp_path, monkeypatch):
    image, processor = next((SCENES / "images").iterdir()), AutoImageProcessor.from_pretrained(DETECTOR)
    torch.manual_seed(0)
    settings = LoraConfig(target_modules=["fc1"], modules_to_save=["reference_points"], init_lora_weights=False)
    with adapters.without_embeddings():
        tuned = get_peft_model(AutoModelForObjectDetection.from_pretrained(DETECTOR), settings).eval()
        with torch.no_grad():
            tuned.model.model.reference_points.modules_to_save["default"].bias += 0.2
        for folder in (tmp_path / "alone", edited(tmp_path / "beside")):
            tuned.save_pretrained(folder), processor.save_pretrained(folder)
    wanted = tuned(**processor(Image.open(image), return_tensors="pt")).logits.sigmoid().max().item()
    assert abs(hf_daod.Predictor(DETECTOR)(image).scores[0] - wanted) > 0.005
    for model in (tuned, tmp_path / "alone", tmp_path / "beside"):
        assert hf_daod.Predictor(model, threshold=0)(image).scores[0] == pytest.approx(wanted, abs=1e-4)
    monkeypatch.setattr(adapters, "find_spec", lambda _: None)
    with pytest.raises(UserError, match=r"has an adapter.*pip install peft"):
        hf_daod.Predictor(tmp_path / "beside")


@pytest.mark.parametrize("rows", [[None, 0, 1, 2], [0, 1, 2, None]])
def test_rows_that_share_a_name_are_one_class_also_when_the_model_is_narrowed(tmp_path, rows):
    """None stands for Roboflow's parent category, which no object has."""
    heads = {}
    for key, unused in (("class_embed.0.weight", 0), ("class_embed.0.bias", -8)):
        own = WEIGHTS[key]
        heads[key] = torch.stack([torch.full_like(own[0], unused) if row is None else own[row] for row in rows])
    model = edited(tmp_path / "model", WEIGHTS | heads, [CLASSES[row or 0] for row in rows])
    assert hf_daod.evaluate(SCENES, model).per_class_AP50 == hf_daod.evaluate(SCENES, DETECTOR).per_class_AP50
    summary = adapt("dru", tmp_path / "run", model=model, target=SCENES, val=SCENES, classes=["rectangle"], steps=1)
    assert summary["scores"]["before"]["per_class_AP50"] == {"rectangle": 100}
    taught, _ = first_detector(DetectorOptions(model=str(model)), (), 0, may_add_classes=False, taught=["bus"])
    assert sorted(taught.stock.config.id2label.values()) == sorted([*CLASSES, "rectangle", "bus"])


@pytest.mark.parametrize(
    ("name", "content", "remedy"),
    [
        ("last.ckpt", {"state_dict": {}}, "load_from_checkpoint"),
        ("checkpoint_best_total.pth", {}, "rfdetr"),
        ("weights.pth", {"docs": "docs.ultralytics.com"}, "--pseudo_labels"),
        ("model_last.pth", {}, "save_pretrained.*hf-daod convert"),
        ("model.safetensors", {}, "single file.*save_pretrained"),
    ],
)
def test_a_single_file_gets_the_remedy_of_its_kind(tmp_path, name, content, remedy):
    torch.save(content, tmp_path / name)
    with pytest.raises(UserError, match=remedy):
        hf_daod.Predictor(tmp_path / name)


def test_a_run_asks_for_the_folder_of_a_loaded_model(tmp_path):
    with pytest.raises(UserError, match="can't be a Predictor in memory"):
        adapt("adapt", tmp_path / "run", model=hf_daod.Predictor(DETECTOR), target=SCENES)


def test_pascal_vocs_spellings_are_cocos_classes_unless_a_list_has_both(tmp_path):
    voc = ["motorbike", "aeroplane", "sofa", "pottedplant", "diningtable", "tvmonitor"]
    assert places_in(voc, ["motorcycle", "airplane", "couch", "potted plant", "Dining_Table", "tv"]) == list(range(6))
    assert places_in(["sofa"], ["sofa", "couch"]) == [0, None] and places_in(["sofa", "couch"], ["couch"]) == [1]
    model = edited(tmp_path / "model", classes=voc[:3])
    assert hf_daod.Predictor(model, classes=["couch"]).labels == [2]
    renamed = {"source": SCENES, "val": SCENES, "class_map": {"rectangle": "motorcycle"}}
    summary = adapt("source_only", tmp_path / "run", model=model, steps=1, **renamed)
    assert summary["scores"]["before"]["per_class_AP50"]["motorcycle"] > 95


def test_a_weight_that_is_no_number_gives_d_fine_a_loss_to_skip():
    detector = as_detector(stock := tiny_stock("d_fine"))
    with torch.no_grad():
        stock.model.decoder.pre_bbox_head.layers[-1].bias[0] = torch.nan
    targets = Targets.stack([torch.tensor([[0.5, 0.5, 0.2, 0.2]])], [torch.tensor([0])])
    predictions = detector.predict(Images(torch.randn(1, 3, 64, 64), ((64, 64),)))
    assert detection_loss(predictions, targets, 1).total.isnan()


def test_an_adapter_with_classes_of_its_own_asks_for_its_config_and_then_loads(tmp_path):
    base, folder = write_tiny("detr", tmp_path / "base"), tmp_path / "adapter"
    stock = AutoModelForObjectDetection.from_pretrained(base, id2label={0: "bus"}, ignore_mismatched_sizes=True)
    tuned = get_peft_model(stock, LoraConfig(target_modules=["q_proj"], modules_to_save=["class_labels_classifier"]))
    tuned.save_pretrained(folder), AutoImageProcessor.from_pretrained(base).save_pretrained(folder)
    with pytest.raises(UserError, match=r"model\.config\.save_pretrained"):
        hf_daod.Predictor(folder)
    tuned.config.save_pretrained(folder)
    image = next((SCENES / "images").iterdir())
    ours, theirs = (hf_daod.Predictor(model, threshold=0)(image) for model in (folder, tuned))
    assert set(ours.names) == {"bus"}
    np.testing.assert_allclose(ours.scores, theirs.scores, atol=1e-5)


def test_an_adapter_that_parts_shared_heads_is_refused_and_one_on_the_last_alone_is_merged():
    image, processor = next((SCENES / "images").iterdir()), AutoImageProcessor.from_pretrained(DETECTOR)
    with adapters.without_embeddings():
        stock = AutoModelForObjectDetection.from_pretrained(DETECTOR)
        tuned = get_peft_model(stock, LoraConfig(target_modules=r"class_embed\.\d")).eval()
    first, *_, last = (head.lora_B["default"].weight for head in stock.class_embed)
    torch.nn.init.constant_(last, 0.1)
    best = tuned(**processor(Image.open(image), return_tensors="pt")).logits.max().sigmoid().item()
    assert hf_daod.Predictor(tuned, processor, threshold=0)(image).scores[0] == pytest.approx(best, abs=1e-3)
    torch.nn.init.constant_(first, 0.1)
    with pytest.raises(UserError, match="heads that share their weights"):
        hf_daod.Predictor(tuned, processor)

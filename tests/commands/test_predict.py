import io
import json
import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO

import hf_daod
from hf_daod import UserError
from hf_daod.commands import main as cli
from hf_daod.core.records import Detections, Record
from hf_daod.core.structures import Predictions
from hf_daod.data.opening import open_dataset
from hf_daod.inference import predictor
from hf_daod.inference.objects import confident
from hf_daod.inference.predictor import Result, best_pairs
from hf_daod.inference.sources import with_distinct_ids
from hf_daod.inference.writers import write_results
from tests import miniatures, reference
from tests.loopback_hub import LoopbackHub, publish_bdd100k
from tests.reference import DETECTOR
from tests.runs import CLASSES


@pytest.fixture
def images(tmp_path):
    """Those that the reference detector finds objects in."""
    (tmp_path / "images").mkdir()
    for number, pixels in enumerate(reference.inputs()["source.images"][:2].flatten(0, 1)):
        Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(tmp_path / "images" / f"{number}.png")
    return tmp_path / "images"


def read(path):
    return json.loads(path.read_text())


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def result(name="a.png", image=b"", boxes=((1, 1, 5, 5),), labels=(0,), scores=(0.9,)):
    found = Detections(np.array(boxes, np.float32), np.array(labels), np.array(scores, np.float32))
    return Result(Record(name, 1, image, None), (10, 20), found)


def test_the_files_agree_with_python_and_open_as_coco(images, tmp_path):
    cli.main(["predict", f"--model={DETECTOR}", f"--data={images}", f"--output={tmp_path / 'out'}", "--pictures=true"])
    predictions = hf_daod.predict(DETECTOR, images)
    dataset = COCO(tmp_path / "out" / "annotations.json")
    assert "Model-labelled" in dataset.dataset["info"]["description"]
    assert len(dataset.loadRes(str(tmp_path / "out" / "detections.json")).anns) > len(dataset.anns) > 0
    for image, found in zip(dataset.imgs.values(), predictions, strict=True):
        objects = dataset.imgToAnns[image["id"]]
        assert (image["file_name"], image["width"], image["height"]) == (found.image, found.width, found.height)
        assert tuple(dataset.cats[each["category_id"]]["name"] for each in objects) == found.names
        corners = [[x, y, x + width, y + height] for x, y, width, height in (each["bbox"] for each in objects)]
        assert np.allclose(np.reshape(corners, (-1, 4)), found.boxes)
    assert len(list((tmp_path / "out" / "pictures").iterdir())) == 4
    assert hf_daod.predict(DETECTOR, images / "1.png")[0].scores == pytest.approx(predictions[1].scores, abs=1e-5)


def test_scoring_the_file_equals_scoring_the_model_with_the_datas_own_ids(images, tmp_path):
    ids = {"triangle": 3, "ellipse": 17, "rectangle": 40}
    content = {"images": [], "annotations": [], "categories": [{"id": ids[name], "name": name} for name in ids]}
    for number, found in enumerate(hf_daod.predict(DETECTOR, images, threshold=0.1)):
        content["images"].append({"id": 90 - 7 * number, "file_name": found.image})
        for name, (x1, y1, x2, y2) in list(zip(found.names, found.boxes.round().tolist(), strict=True))[::2]:
            box = [x1 + 1, y1, x2 - x1, y2 - y1]
            content["annotations"].append({"image_id": 90 - 7 * number, "category_id": ids[name], "bbox": box})
    miniatures.save_json(images / "annotations.json", content)
    output = hf_daod.predict(DETECTOR, images, tmp_path / "out")
    direct = hf_daod.evaluate(images, model=DETECTOR)
    from_file = hf_daod.evaluate(images, detections=output / "detections.json")
    assert 0 < direct.AP < 100
    assert from_file.per_class_AP50 == direct.per_class_AP50
    assert pytest.approx(direct.AP, abs=1e-9) == from_file.AP

    # Without the labels' ids, and with an image that they don't list.
    shutil.copy(images / "0.png", images / "00.png")
    for format in ("images", None):
        output = hf_daod.predict(DETECTOR, images, tmp_path / "out", format=format)
        assert len(read(output / "annotations.json")["images"]) == 5
        assert hf_daod.evaluate(images, detections=output / "detections.json").per_class_AP50 == direct.per_class_AP50
    assert {each["file_name"]: each["id"] for each in read(output / "annotations.json")["images"]}["1.png"] == 83


def test_the_models_own_threshold_holds_unless_one_is_given(images, tmp_path):
    def scores(model, **options):
        return np.concatenate([found.scores for found in hf_daod.predict(model, images, **options)]).tolist()

    every = scores(DETECTOR, threshold=0)
    assert scores(DETECTOR) == [score for score in every if score > 0.3]
    model = shutil.copytree(DETECTOR, tmp_path / "model")
    miniatures.save_json(model / "config.json", read(model / "config.json") | {"detection_threshold": 0.05})
    assert scores(DETECTOR) != scores(model) == [score for score in every if score > 0.05] != every
    assert scores(model, threshold=0) == every
    cli.main(["predict", f"--model={model}", f"--data={images}", f"--output={tmp_path / 'out'}"])
    written = read(tmp_path / "out" / "annotations.json")
    assert [each["score"] for each in written["annotations"]] == scores(model)
    assert "above 0.05." in written["info"]["description"]


def test_all_splits_are_taken_and_damaged_labels_stop_nothing(tmp_path):
    data = miniatures.write_yolo(tmp_path / "data", classes=CLASSES)
    written = read(hf_daod.predict(DETECTOR, data, tmp_path / "a") / "annotations.json")
    assert [each["id"] for each in written["categories"]] == list(open_dataset(data).category_ids)
    next(data.rglob("train_*.txt")).write_text("no numbers here")
    assert len(read(hf_daod.predict(DETECTOR, data, tmp_path / "b") / "annotations.json")["images"]) == 6


def test_a_stream_gets_its_own_category_ids_through_a_class_map(tmp_path):
    with LoopbackHub() as hub, hub.in_process():
        data = publish_bdd100k(hub, images=6, validation=2)
        own = open_dataset(data)
        output = hf_daod.predict(DETECTOR, data, tmp_path, pictures=True, class_map={"car": "triangle"})
    written = read(output / "annotations.json")
    ids = {each["name"]: each["id"] for each in written["categories"]}
    assert ids.pop("triangle") == own.category_ids[own.classes.index("car")]
    assert not set(ids.values()) & set(own.category_ids)
    assert len({each["id"] for each in written["images"]}) == len(list((output / "pictures").iterdir())) == 8


def test_repeated_ids_are_told_apart():
    records = [replace(result().record, id=id_) for id_ in (1, 2, "1")]
    assert [record.id for record in with_distinct_ids(records)] == [1, 2, "1#3"]


def test_only_its_own_unchanged_files_are_replaced(images, tmp_path):
    output = tmp_path / "out"
    notes = miniatures.save_text(output / "notes.txt", "mine")
    hf_daod.predict(DETECTOR, images, output, pictures=True)
    hf_daod.predict(DETECTOR, images, output, threshold=1)
    assert read(output / "annotations.json")["annotations"] == []
    assert notes.read_text() == "mine" and not (output / "pictures").exists()

    miniatures.save_image(output / "pictures" / "holiday.png")
    with pytest.raises(UserError, match="pictures exists"):
        hf_daod.predict(DETECTOR, images, output, pictures=True)
    hf_daod.predict(DETECTOR, images, output)
    miniatures.save_text(output / "annotations.json", "corrected by hand")
    before = snapshot(tmp_path)
    for data, folder, message in (
        (images, output, r"annotations\.json exists"),
        (images, images / "out", "inside the data"),
        (output / "pictures", output, "would replace the data"),
        (images, notes, "is a file"),
    ):
        with pytest.raises(UserError, match=message):
            hf_daod.predict(DETECTOR, data, folder)
    assert snapshot(tmp_path) == before and output / "pictures" / "holiday.png" in before


def test_a_failure_leaves_the_earlier_results(images, tmp_path):
    output = hf_daod.predict(DETECTOR, images, tmp_path / "out", pictures=True)
    before = snapshot(output)
    (images / "9.png").write_bytes(b"no image")
    with pytest.raises(UserError, match=r"9\.png"):
        hf_daod.predict(DETECTOR, images, output, pictures=True)
    assert snapshot(output) == before


def test_objects_are_clipped_and_have_one_label():
    boxes = [(-4, 2, 30, 8), (-4, 2, 30, 8), (25, 0, 30, 5), (1, 1, 2, 2)]
    found = confident(result(boxes=boxes, labels=(2, 0, 1, 1), scores=(0.9, 0.8, 0.7, 0.2)), CLASSES, 0.3)
    assert (found.boxes.tolist(), found.names) == ([[0, 2, 20, 8]], ("triangle",))


def test_names_neither_leave_the_folder_nor_collide(tmp_path):
    content = io.BytesIO()
    Image.new("RGB", (20, 10)).save(content, "PNG")
    names = ["../../a.png", f"{tmp_path}/a.png", "..\\a.png", "a.png", "A.jpg", "..", "\udcff\0" + "x" * 400]
    paths = {name: tmp_path / name for name in ("detections.json", "annotations.json", "pictures")}
    write_results([result(name, content.getvalue()) for name in names], paths, CLASSES, (1, 2, 3), 0.3)
    assert set(tmp_path.iterdir()) == set(paths.values())
    assert len(list(paths["pictures"].glob("*.jpg"))) == len(names)
    assert [image["file_name"] for image in read(paths["annotations.json"])["images"]] == names


def test_writing_takes_no_more_memory_for_more_images(tmp_path):
    def peak(count):
        paths = {name: tmp_path / name for name in ("detections.json", "annotations.json")}
        boxes = [(number / 10, 1, 15, 5) for number in range(10)]
        results = (result(boxes=boxes, labels=[0] * 10, scores=[0.9] * 10) for _ in range(count))
        tracemalloc.start()
        write_results(results, paths, CLASSES, (1, 2, 3), 0.3)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(100) * 1.5 > peak(400)


def test_every_box_above_the_threshold_is_kept(images, monkeypatch):
    logits = torch.full((1, 2, 300, 2), -5.0)
    logits[0, 0, :250, 1] = 5
    assert [len(each) for each in best_pairs(Predictions(logits, torch.rand(1, 2, 300, 4)), 0.3)] == [250, 100]
    every = [len(found) for found in hf_daod.predict(DETECTOR, images, threshold=0)]
    monkeypatch.setattr(predictor, "MOST_DETECTIONS", 2)
    assert [len(found) for found in hf_daod.predict(DETECTOR, images, threshold=0)] == every and min(every) > 2


@pytest.mark.parametrize(("size", "told"), [((1600, 1200), True), ((128, 96), False)])
def test_objects_that_shrink_to_nothing_are_told(tmp_path, caplog, size, told):
    scene = miniatures.Scene((("ellipse", (10, 10, 18, 18)),), size=size)
    data = miniatures.write_coco(tmp_path, {"val": [scene]}, CLASSES)
    hf_daod.evaluate(data, model=DETECTOR, device="cpu")
    assert ("100% of the objects are left smaller than 3 pixels" in caplog.text) == told
    hf_daod.predict(DETECTOR, data, device="cpu")
    assert ("objects under 38 pixels become too small" in caplog.text) == told


def test_a_device_that_is_absent_is_named(images):
    with pytest.raises(UserError, match=r"--device cuda:99 is not available.*cpu"):
        hf_daod.predict(DETECTOR, images, device="cuda:99")

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import hf_daod
from hf_daod.commands.main import main
from hf_daod.core.errors import UserError
from hf_daod.core.records import EVERY_CLASS, Detections
from hf_daod.data.classes import match_classes
from hf_daod.data.cleaning import clean_annotations
from hf_daod.data.opening import open_dataset
from hf_daod.evaluation.detection_files import read_detections
from hf_daod.evaluation.scoring import precision_recall, score
from tests import reference
from tests.miniatures import Scene, save_json, write_bdd100k, write_coco, write_yolo

CLASSES = ("car", "bus", "van")
HERE, THERE, FAR = (0, 0, 20, 20), (30, 30, 60, 60), (70, 0, 90, 20)


def truth(boxes, labels, difficult=None, **flags):
    objects = clean_annotations(boxes, labels, None, Counter(), **flags)
    return objects if difficult is None else replace(objects, difficult=np.array(difficult))


def found(boxes=(), labels=(), scores=()):
    return Detections(np.array(boxes, float).reshape(-1, 4), np.array(labels, np.int64), np.array(scores, float))


def random_image(rng):
    """Coarse corners and scores, so that overlaps, sizes and scores tie."""

    def boxes(count):
        corners = rng.integers(0, 4, (count, 2)) * 8
        return np.hstack([corners, corners + rng.choice([16, 24, 32, 64, 96, 112], (count, 2))])

    objects, detections = rng.integers(0, 12), rng.choice([0, 5, 30, 260])
    return (
        truth(boxes(objects), rng.integers(0, 2, objects), crowd=rng.random(objects) < 0.15),
        found(boxes(detections), rng.choice([0, 0, 1, 2], detections), rng.integers(1, 20, detections) / 20),
    )


def reference_scores(truths, detections):
    def entry(image, box, label):
        return {"image_id": image, "category_id": int(label), "bbox": [*box[:2], *(box[2:] - box[:2])]}

    annotations = [
        entry(image, box, label) | {"iscrowd": int(crowd), "area": area}
        for image, own in enumerate(truths)
        for box, label, crowd, area in zip(own.boxes, own.labels, own.crowd, own.areas, strict=True)
    ]
    results = [
        entry(image, box, label) | {"score": confidence}
        for image, own in enumerate(detections)
        for box, label, confidence in zip(own.boxes, own.labels, own.scores, strict=True)
    ]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(truths))],
        "categories": [{"id": label} for label in range(len(CLASSES))],
        "annotations": [annotation | {"id": number} for number, annotation in enumerate(annotations, 1)],
    }
    coco.createIndex()
    evaluation = COCOeval(coco, coco.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    per_class = 100 * evaluation.eval["precision"][0, :, :2, 0, -1].mean(0)
    return [100 * value if value >= 0 else -1 for value in evaluation.stats], dict(
        zip(CLASSES, per_class, strict=False)
    )


@pytest.mark.parametrize("seed", range(8))
def test_same_numbers_as_pycocotools(seed, capsys):
    rng = np.random.default_rng(seed)
    truths, detections = zip(*(random_image(rng) for _ in range(8)), strict=True)
    scores = score(truths, detections, CLASSES)
    assert capsys.readouterr().out == ""
    statistics, per_class = reference_scores(truths, detections)
    assert scores.coco == pytest.approx(statistics, abs=1e-9)
    assert scores.per_class_AP50 == pytest.approx(per_class, abs=1e-9)
    assert {type(value) for value in (scores.AP, *scores.coco, *scores.per_class_AP50.values())} == {float}


def test_no_detections_score_zero_and_no_objects_are_an_error():
    scores = score([truth([HERE], [0])], [found()], CLASSES)
    assert (scores.AP, scores.AP50, scores.per_class_AP50) == (0, 0, {"car": 0})
    with pytest.raises(UserError, match="no object to score"):
        score([truth([], [])], [found([HERE], [0], [1])], CLASSES)


def test_a_subset_of_classes():
    truths, detections = [truth([HERE, THERE], [0, 1])], [found([HERE], [0], [0.9])]
    assert (score(truths, detections, CLASSES).AP, score(truths, detections, CLASSES, ["Car", "van"]).AP) == (50, 100)
    with pytest.raises(UserError, match="--score_classes names tram"):
        score(truths, detections, CLASSES, ["car", "tram"])


def test_difficult_is_neither_hit_nor_miss_and_is_no_region():
    truths = [truth([HERE, THERE], [0, 0], difficult=[False, True])]
    assert score(truths, [found([HERE], [0], [0.5])], CLASSES).AP == 100
    assert score(truths, [found([HERE, THERE], [0, 0], [0.5, 0.9])], CLASSES).AP == 100
    assert score(truths, [found([HERE, (30, 30, 35, 35)], [0, 0], [0.5, 0.9])], CLASSES).AP == 50


@pytest.mark.parametrize(("label", "expected"), [(EVERY_CLASS, {"car": 100, "bus": 100}), (0, {"car": 100, "bus": 50})])
def test_crowd_regions(label, expected):
    truths = [truth([HERE, FAR, THERE], [0, 1, label], crowd=[False, False, True])]
    inside = (35, 35, 40, 40)
    detections = [found([HERE, FAR, inside, inside], [0, 1, 0, 1], [0.5, 0.5, 0.9, 0.9])]
    assert score(truths, detections, CLASSES).per_class_AP50 == expected


def test_precision_and_recall():
    truths = [truth([HERE, THERE], [0, 1]), truth([HERE, FAR, THERE], [0, 0, 0], crowd=[False, False, True])]
    detections = [found([HERE, HERE, THERE], [0, 0, 1], [0.9, 0.8, 0.2]), found([THERE], [0], [0.9])]
    assert precision_recall(truths, detections, CLASSES, 0.5) == pytest.approx((50, 25, 100 / 3))
    assert precision_recall(truths, detections, CLASSES, 0.95) == (0, 0, 0)


def result(image_id, category_id):
    return {"image_id": image_id, "category_id": category_id, "bbox": [30, 30, 30, 30], "score": 0.5}


@pytest.fixture
def dataset(tmp_path):
    return open_dataset(write_coco(tmp_path / "data", {"train": [Scene((("van", THERE),))] * 2}, CLASSES))


def test_results_follow_the_datas_order_and_its_class_map(tmp_path, dataset):
    file = save_json(tmp_path / "results.json", [result("2", 3), result(2, 2)])
    first, second = read_detections(file, dataset)
    assert (first.boxes.shape, second.boxes.tolist(), second.labels.tolist()) == ((0, 4), [list(THERE)] * 2, [2, 1])
    merged = match_classes(dataset, ["tram", "car"], {"van": "car", "bus": None})
    assert read_detections(file, merged)[1].labels.tolist() == [1]
    assert [len(own.scores) for own in read_detections(save_json(file, []), dataset)] == [0, 0]


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ([result(7, 1)], "image id 7.*--split"),
        ([result(1, 0), result(1, 1)], r"lacks: 0.*1 \(car\)"),
        ([result(1, 9)], "lacks: 9"),
        ([result(1, 1) | {"bbox": [0.1, 0.1, 0.5, 0.5]}], "fractions of the image"),
        ([{"image_id": 1, "category_id": 1, "bbox": [0, 0, 1, 1]}], "score"),
    ],
)
def test_results_of_other_data_are_refused(tmp_path, dataset, results, message):
    with pytest.raises(UserError, match=rf"results\.json.*{message}"):
        read_detections(save_json(tmp_path / "results.json", results), dataset)


def test_scalabel_predictions_go_by_name(tmp_path):
    dataset = open_dataset(write_bdd100k(tmp_path, {"train": [Scene(()), Scene((("person", HERE),))]}))
    label = {"category": "pedestrian", "score": 0.5, "box2d": {"x1": 0, "y1": 0, "x2": 19, "y2": 19}}
    frames = [{"name": "train_000001.jpg", "labels": [label]}, {"name": "night.jpg", "labels": [label]}]
    detections = read_detections(save_json(tmp_path / "predictions.json", frames), dataset)
    assert score([record.annotations for record in dataset], detections, dataset.classes).AP == 100
    with pytest.raises(UserError, match=r"night\.jpg"):
        read_detections(save_json(tmp_path / "predictions.json", frames[1:]), dataset)


def test_relative_boxes_are_not_scored_without_their_image(tmp_path):
    (write_yolo(tmp_path) / "images/train/train_000000.png").write_text("damaged")
    with pytest.raises(UserError, match="relative boxes"):
        read_detections(save_json(tmp_path / "results.json", []), open_dataset(tmp_path))


def named_results(files, classes=("van", "car")):
    """A dataset file with one detection in each image, whose ids differ from the data's."""
    return {
        "images": [{"id": number, "file_name": name} for number, name in enumerate(files, 1)],
        "categories": [{"id": number, "name": name} for number, name in enumerate(classes)],
        "annotations": [result(number, 0) | {"score": number / 10} for number in range(1, len(files) + 1)],
    }


@pytest.mark.parametrize("folder", ["", "train/", "C:\\data\\train\\", "renamed/"])
def test_a_dataset_file_goes_by_names(tmp_path, dataset, folder):
    content = named_results([f"{folder}train_000001.png", f"{folder}train_000000.png", "val/train_000000.jpg"])
    found = read_detections(save_json(tmp_path / "results.json", content), dataset)
    assert [(own.labels.tolist(), own.scores.tolist()) for own in found] == [([2], [0.2]), ([2], [0.1])]


def test_another_splits_namesake_is_another_image(tmp_path, dataset):
    content = named_results(["val/train_000000.png", "train/train_000000.png", "val/train_000001.png"])
    found = read_detections(save_json(tmp_path / "results.json", content), dataset)
    assert [own.scores.tolist() for own in found] == [[0.2], []]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (named_results(["val/train_000000.png"]), "isn't among the data's"),
        (named_results(["a/train_000000.png", "b/train_000000.png"]), "several images are called"),
        (named_results(["train_000000.png"] * 2), "several images called"),
        (named_results(["train_000000.png"], ["LABEL_0"]), "lacks: LABEL_0"),
    ],
)
def test_names_that_fit_nothing_or_twice_are_refused(tmp_path, dataset, content, message):
    with pytest.raises(UserError, match=message):
        read_detections(save_json(tmp_path / "results.json", content), dataset)


def test_evaluate_gives_precision_and_recall_at_the_detectors_threshold(shapes, capsys):
    main(["evaluate", "--data", str(shapes), "--model", str(reference.DETECTOR), "--json"])
    scores, objects = json.loads(capsys.readouterr().out), sum(hf_daod.inspect(shapes).boxes.values())
    found = sum(len(each.names) for each in hf_daod.predict(reference.DETECTOR, shapes))
    assert scores["precision"] * found == pytest.approx(scores["recall"] * objects) and scores["threshold"] == 0.3
    assert scores["F1"] == pytest.approx(2 / (1 / scores["precision"] + 1 / scores["recall"]))
    assert hf_daod.evaluate(shapes, reference.DETECTOR, threshold=0.7).recall < scores["recall"]

"""Counts and scores of public files, which lie beside the checkout and not in it."""

from pathlib import Path

import pytest

from hf_daod.data.inspection import inspect
from hf_daod.evaluation.detection_files import read_detections
from hf_daod.evaluation.scoring import score
from tests.data.reading import objects, read

FORMATS = Path(__file__).parents[2].parent / "shared" / "formats"
pytestmark = pytest.mark.skipif(not FORMATS.is_dir(), reason="the public samples are absent")

COCO = "50.3647 69.6973 57.1667 59.3252 55.7991 48.9363 38.6813 59.3680 59.5353 65.4764 60.3130 55.3744"
SCALABEL = "34.02939 55.32390 34.93873 20.91625 48.43647 64.28530 23.87734 38.05004 40.95160 25.55305 58.38595 66.04262"


@pytest.mark.parametrize(
    ("path", "images", "total", "some"),
    [
        ("cityscapes/datumaro_toy", 4, 0, {}),
        ("cityscapes/frankfurt_small", 1, 7, {"person": 4, "car": 3}),
        ("cityscapes/polygons_derived", 1, 7, {"person": 4, "car": 3}),
        ("bdd100k/det_20", 2, 13, {"traffic sign": 6, "person": 3, "traffic light": 2, "car": 2}),
        ("bdd100k/labels_2018_style/scalabel_det.json", 1, 4, {"traffic sign": 4}),
        ("bdd100k/labels_2018_style/unitest_val_bdd.json", 1, 34, {"car": 19, "rider": 1, "motorcycle": 1}),
        ("bdd100k/scalabel_eval/bbox_predictions.json", 202, 5372, {"car": 3693, "person": 709}),
        ("bdd100k/scalabel_eval", 202, 3241, {"car": 2726, "person": 191}),
        ("kitti/datumaro_toy", 2, 5, {"Van": 4, "Truck": 1}),
        ("kitti/real", 2, 8, {"DontCare": 4, "Pedestrian": 1}),
        ("voc/datumaro_toy", 2, 2, {"cat": 1, "person": 1}),
        ("voc/roboflow_toy", 3, 4, {"label_0": 2, "label_1": 2}),
        ("voc/voc2012_20", 20, 43, {"person": 11, "aeroplane": 7}),
        ("yolo/darknet_voc2012_20", 20, 43, {"person": 11, "aeroplane": 7}),
        ("yolo/roboflow_toy", 3, 4, {"label_0": 2, "label_1": 2}),
        ("yolo/roboflow_toy/val", 1, 2, {"label_0": 1, "label_1": 1}),
        ("coco/datumaro_toy", 2, 3, {"a": 1, "b": 2}),
        ("coco/roboflow_real", 100, 100, {"side": 62, "rear": 26, "corner": 11, "front": 1}),
        ("coco/roboflow_toy", 3, 4, {"label_0": 2, "label_1": 2}),
        ("coco_eval/sampled_gts_bbox_area.json", 100, 830, {"person": 250, "chair": 45}),
    ],
)
def test_counts(path, images, total, some):
    found = inspect(FORMATS / path)
    assert (found.images, sum(found.boxes.values())) == (images, total)
    assert some.items() <= found.boxes.items()


def test_real_mask():
    (found,) = objects(read(FORMATS / "cityscapes/frankfurt_small", fog=0.02))
    assert (found[0], found[-1]) == (("person", (119, 51, 121, 56)), ("car", (156, 38, 221, 72)))


def test_voc_and_darknet_labels_of_the_same_images_agree():
    voc = objects(read(FORMATS / "voc/voc2012_20"))
    darknet = objects(read(FORMATS / "yolo/darknet_voc2012_20", images=str(FORMATS / "voc/voc2012_20/JPEGImages")))
    assert [sorted((name, tuple(map(round, box))) for name, box in image) for image in darknet] == list(
        map(sorted, voc)
    )


@pytest.mark.parametrize(
    ("truth", "detections", "published"),
    [
        ("coco_eval/sampled_gts_bbox_area.json", "coco_eval/sampled_bbox_results.json", COCO),
        ("coco_eval/sampled_gts_bbox_area.json", "coco_eval/instances_val2014_fakebbox100_results.json", COCO),
        ("bdd100k/scalabel_eval/track_sample_anns.json", "bdd100k/scalabel_eval/bbox_predictions.json", SCALABEL),
    ],
)
def test_published_scores(truth, detections, published):
    dataset = read(FORMATS / truth, "val")
    found = read_detections(FORMATS / detections, dataset)
    scores = score([record.annotations for record in dataset], found, dataset.classes)
    assert scores.coco == pytest.approx(list(map(float, published.split())), abs=5e-5)

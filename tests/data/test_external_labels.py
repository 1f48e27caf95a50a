"""The file of --pseudo_labels."""

import numpy as np
import pytest

from hf_daod.core.errors import UserError
from hf_daod.data.cleaning import DROPPED
from hf_daod.data.external_labels import ExternallyLabelled
from hf_daod.data.opening import open_dataset
from tests.miniatures import save_image, save_json

NAMES = ("a.png", "b.png", "c.png", "d.png")


def detection(image, category=1, bbox=(10, 20, 30, 40), score=0.9):
    return {"image_id": image, "category_id": category, "bbox": bbox, "score": score}


def listed(id_, name):
    return {"id": id_, "file_name": name, "width": 200, "height": 100}


def hints(folder, **sections):
    for name in NAMES:
        save_image(folder / "images" / name)
    content = {
        "images": [listed(*each) for each in enumerate(NAMES)],
        "annotations": [detection(0)],
        "categories": [{"id": 1, "name": "bus"}, {"id": 2, "name": "car"}, {"id": 3, "name": "tree"}],
    }
    file, images = save_json(folder / "found.json", content | sections), open_dataset(folder / "images", labels=False)
    return {record.name: record.external for record in ExternallyLabelled(images, str(file), ("car", "bus"), {}, 0.35)}


@pytest.mark.parametrize("count", [0, 1, 3, 10, 60])
def test_each_image_gets_its_own_sure_detections(tmp_path, count):
    rng = np.random.default_rng(count)
    annotations = [
        detection(int(rng.integers(4)), int(rng.integers(1, 4)), rng.uniform(2, 50, 4).tolist(), rng.random())
        for _ in range(count)
    ]
    images = [listed(int(id_), NAMES[id_]) for id_ in rng.permutation(4)]
    found = hints(tmp_path, images=images, annotations=annotations)
    for id_, name in enumerate(NAMES):
        own = [a for a in annotations if a["image_id"] == id_ and a["category_id"] != 3 and a["score"] > 0.35]
        corners = [(x / 200, y / 100, (x + w) / 200, (y + h) / 100) for x, y, w, h in (a["bbox"] for a in own)]
        np.testing.assert_allclose(found[name].boxes, np.reshape(corners, (-1, 4)))
        assert found[name].labels.tolist() == [{1: 1, 2: 0}[a["category_id"]] for a in own]
        assert found[name].scores.tolist() == [a["score"] for a in own]


def test_boxes_are_clipped_and_the_empty_ones_counted(tmp_path, caplog):
    boxes = [(150, 50, 100, 100), (30, 30, -10, -10), (300, 300, 10, 10)]
    found = hints(tmp_path, annotations=[detection(0, bbox=box, score=1.0000001) for box in boxes])["a.png"]
    assert (found.boxes.tolist(), found.scores.tolist()) == ([[0.75, 0.5, 1, 1]], [1])
    assert f"{DROPPED}: 2" in caplog.text


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"images": [listed(0, "a.png"), listed("0", "b.png")]}, "two images have the id 0"),
        ({"images": [listed(0, "a.png"), listed(1, "a.png")]}, r"lists a\.png twice"),
        ({"images": [listed(0, "a.png") | {"width": 0}]}, r"gives a\.png no size"),
        ({"images": [], "annotations": []}, "names none of the images"),
        ({"categories": [{"id": 1, "name": "bus"}, {"id": 1, "name": "car"}]}, "two categories have the id 1"),
        ({"annotations": [detection(9)]}, "has the image_id 9"),
        ({"annotations": [detection(0, category=0)]}, "has the category_id 0"),
        ({"annotations": [detection(0, score=90), detection(1, score=4)]}, "scores from 4 to 90"),
        ({"annotations": [detection(0, score=-3), detection(1, score=0.5)]}, "scores from -3 to 0.5"),
        ({"annotations": [detection(0, bbox=(0.1, 0.2, 0.3, 0.4))]}, "fractions of the image"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, sections, cause):
    with pytest.raises(UserError, match=cause):
        hints(tmp_path, **sections)

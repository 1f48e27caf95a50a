import io

import numpy as np
import pytest
from PIL import Image

from hf_daod.core.errors import UserError
from hf_daod.data.cleaning import CLIPPED, DROPPED
from tests.data.streams.miniatures import CLASSES, bdd100k_files, frames, parquet_of
from tests.data.streams.reading import opened, written

FRAMES = frames(40)
SIDES = np.array([96, 64, 96, 64])
CONVENTIONS = {
    "xywh": lambda x, y, w, h: [x, y, w, h],
    "xyxy": lambda x, y, w, h: [x, y, x + w, y + h],
    "relative_xywh": lambda x, y, w, h: [x, y, w, h] / SIDES,
    "relative_xyxy": lambda x, y, w, h: [x, y, x + w, y + h] / SIDES,
    "relative_cxcywh": lambda x, y, w, h: [x + w / 2, y + h / 2, w, h] / SIDES,
}


@pytest.fixture
def table(tmp_path):
    def write(*objects, column="objects", image=FRAMES[0].content, features=None, **more):
        rows = [{"image": {"bytes": image, "path": None}, column: value, **more} for value in objects]
        return written(tmp_path, {"a.parquet": parquet_of(rows, features=features)})

    return write


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_the_convention_is_inferred_where_the_values_tell(table, convention):
    objects = [
        frame.objects | {"bbox": [list(CONVENTIONS[convention](*box)) for box in frame.boxes]} for frame in FRAMES
    ]
    for record, frame in zip(opened(table(*objects)), FRAMES, strict=True):
        expected = [CONVENTIONS["xyxy"](*box) for box in frame.boxes]
        np.testing.assert_allclose(record.annotations.boxes, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("boxes", "candidates"),
    [
        ([[4, 4, 20, 20]] * 30, "xywh, xyxy"),
        ([[0.4, 0.4, 0.1, 0.1]] * 30, "relative_xywh, relative_cxcywh"),
        ([[4, 4, 20, 20]] * 5 + [[40, 30, 60, 40]], "xywh, xyxy"),  # one box may merely overhang
        ([[400, 400, 500, 500]] * 30, "xywh, xyxy, relative_xywh"),
    ],
)
def test_values_that_do_not_tell_ask_for_the_flag(table, boxes, candidates):
    with pytest.raises(UserError, match=f"--box_format .* one of: {candidates}"):
        opened(table({"bbox": boxes, "category": ["car"] * len(boxes)}))


@pytest.mark.parametrize("numbered", [False, True])
def test_a_list_of_dicts_under_other_names(table, numbered):
    import datasets as ds

    label = ds.ClassLabel(names=["bus", "car"]) if numbered else ds.Value("string")
    fields = {
        "box": ds.List(ds.Value("int32")),
        "label": label,
        "iscrowd": ds.Value("int8"),
        "area": ds.Value("float32"),
    }
    bus, car = (0, 1) if numbered else ("bus", "car")
    things = [{"box": [1, 2, 9, 8], "label": car, "iscrowd": 1, "area": 7}, {"box": [0, 0, 2, 2], "label": bus}]
    features = ds.Features(image=ds.Image(), things=ds.List(fields), image_id=ds.Value("int64"))
    folder = table(things, [], None, column="things", features=features, image_id=0)
    with pytest.raises(UserError, match="`objects_column` to one of: image, things"):
        opened(folder, objects_column="thing")
    with pytest.raises(UserError, match=r"have box, label.*`box_column`"):
        opened(folder, objects_column="things")

    dataset = opened(folder, objects_column="things", box_column="box", category_column="label", box_format="xyxy")
    first, *empty = dataset
    assert (dataset.classes, first.id) == (("bus", "car"), 0)
    assert first.annotations.boxes.tolist() == [[1, 2, 9, 8], [0, 0, 2, 2]]
    assert first.annotations.labels.tolist() == [1, 0]
    assert first.annotations.crowd.tolist() == [True, False]
    assert first.annotations.areas.tolist() == [7, 4]
    assert [record.annotations.boxes.shape for record in empty] == [(0, 4), (0, 4)]


def test_a_class_of_the_last_row_alone_is_found(table):
    objects = [{"bbox": [[1, 1, 5, 5]], "category": [name]} for name in ["car"] * 40 + ["tram"]]
    assert opened(table(*objects), box_format="xywh").classes == ("car", "tram")


@pytest.mark.parametrize(("label", "names"), [(1, None), (2, ("bus", "car")), (-1, ("bus", "car")), ("tram", ("bus",))])
def test_a_class_without_a_name_is_an_error(table, label, names):
    with pytest.raises(UserError, match=f"{label}.*`class_names`"):
        list(opened(table({"bbox": [[1, 1, 5, 5]], "category": [label]}), box_format="xywh", class_names=names))


def test_class_names_name_the_numbers(table):
    dataset = opened(table({"bbox": [[1, 1, 5, 5]], "category": [1]}), box_format="xywh", class_names=("tram", "car"))
    assert [dataset.classes[record.annotations.labels[0]] for record in dataset] == ["car"]


def test_a_large_webdataset_is_not_read_whole_for_its_classes(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_daod.data.streams.tables._MOST_BYTES_SEARCHED", 1000)
    written(tmp_path, bdd100k_files(12, "webdataset"))
    with pytest.raises(UserError, match="--class_names"):
        opened(tmp_path)
    assert len(list(opened(tmp_path, class_names=CLASSES))) == 12


@pytest.mark.parametrize(
    "objects",
    [
        {"bbox": [[1, 2, 3]], "category": ["car"]},
        {"bbox": [[1, 2, 3, 4]] * 2, "category": ["car"]},
        {"bbox": [[1, 2], [3, 4]], "category": ["car"]},
        "text",
    ],
)
def test_malformed_objects_name_their_row_and_do_not_matter_without_labels(table, objects):
    with pytest.raises(UserError, match=r"row 0 of a\.parquet .* malformed"):
        opened(table(objects))
    assert opened(table(objects), labels=False).size == 1


def test_flawed_boxes_are_mended_and_logged_once(table, caplog):
    dataset = opened(table({"bbox": [[90, 0, 20, 9], [5, 5, 0, 9]], "category": ["car"] * 2}), box_format="xywh")
    stream = dataset.endless(0)
    assert [next(stream)[0].annotations.boxes.tolist() for _ in range(3)] == [[[90, 0, 96, 9]]] * 3
    assert dataset.problems == {CLIPPED: 1, DROPPED: 1}
    assert caplog.text.count(CLIPPED) == 1


def test_relative_boxes_follow_the_image_as_displayed(table):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 20)).save(turned := io.BytesIO(), "JPEG", exif=exif)
    folder = table({"bbox": [[0, 0, 1.0, 0.5]], "category": ["car"]}, image=turned.getvalue())
    assert [record.annotations.boxes.tolist() for record in opened(folder, box_format="relative_xyxy")] == [
        [[0, 0, 20, 20]]
    ]


def test_a_copy_of_bdd100k_gets_the_benchmarks_classes(hub):
    objects = {"bbox": [[1, 1, 5, 5]] * 3, "category": ["pedestrian", "other vehicle", "car"]}
    for repo in ("org/BDD100k-val", "org/streets"):
        hub.publish(repo, {"a.parquet": parquet_of([{"image": FRAMES[0].content, "objects": objects}])})
    assert opened("hf://datasets/org/streets", box_format="xywh").classes == ("car", "other vehicle", "pedestrian")
    dataset = opened("hf://datasets/org/BDD100k-val", box_format="xywh")
    (record,) = dataset
    assert (dataset.classes, dataset.category_ids) == (("car", "person"), (1, 3))
    assert (record.annotations.labels.tolist(), record.annotations.crowd.tolist()) == ([1, 0, 0], [False, True, False])

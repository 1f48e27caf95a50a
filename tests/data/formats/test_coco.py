import json
import shutil

import pytest

from hf_daod.core.errors import UserError
from hf_daod.data.listings.upright_boxes import MISSTATED, RESIZED
from tests.data.reading import CAR, ONE_CAR, names, objects, read
from tests.miniatures import Scene, coco_content, save_image, save_json, save_text, write_coco, write_cocostyle


@pytest.fixture
def content(tmp_path):
    save_image(tmp_path / "images/x/a.png")
    return coco_content({"x/a.png": Scene((CAR,))}, ("car",))


@pytest.mark.parametrize(("image_id", "category_id"), [(0, 0), (907, 17), ("frame-a", "vehicle"), ("7", "3")])
def test_loose_files_keep_their_own_ids(tmp_path, content, image_id, category_id):
    content["images"] = [{"id": image_id, "file_name": "x\\a.png", "width": "96", "height": "64"}]
    content["categories"][0]["id"] = category_id
    content["annotations"] = [
        {"id": 0, "image_id": str(image_id), "category_id": category_id, "bbox": [10, 20, 30, 30]}
    ]
    dataset = read(save_text(tmp_path / "labels.json", "\ufeff" + json.dumps(content)))
    (record,) = dataset
    assert (record.id, record.name, dataset.category_ids) == (image_id, "images/x/a.png", (category_id,))
    assert (objects(dataset), record.annotations.areas.tolist(), record.annotations.crowd.any()) == (
        [[CAR]],
        [900],
        False,
    )


def test_boxes_that_are_all_fractions_are_refused(tmp_path, content):
    fractions = content["annotations"][0] | {"bbox": [0.1, 0.2, 1.02, 0.5]}
    with pytest.raises(UserError, match="fractions of the image"):
        read(save_json(tmp_path / "a.json", content | {"annotations": [fractions]}))
    content["annotations"].append(fractions)
    assert len(objects(read(save_json(tmp_path / "a.json", content)))[0]) == 2


def test_own_area_and_crowd_are_kept(tmp_path, content):
    content["annotations"][0] |= {"area": 123.5, "iscrowd": 1.0}
    (record,) = read(save_json(tmp_path / "a.json", content))
    assert (record.annotations.areas.tolist(), record.annotations.crowd.tolist()) == ([123.5], [True])


@pytest.mark.parametrize("parent", ["vehicles", "car"])
def test_roboflow_parent_category_is_no_class(tmp_path, parent):
    content = coco_content({"a.png": Scene((CAR,))}, ("car", "bus"))
    children = [category | {"supercategory": parent} for category in content["categories"]]
    content["categories"] = [{"id": 0, "name": parent, "supercategory": "none"}, *children]
    for split in ("train", "valid"):
        save_image(tmp_path / split / "a.png")
        save_json(tmp_path / split / "_annotations.coco.json", content)
    dataset = read(tmp_path, "val")
    assert (dataset.classes, dataset.category_ids, names(dataset)) == (("car", "bus"), (1, 2), ["valid/a.png"])


def test_joined_splits_match_classes_by_name(tmp_path):
    write_coco(tmp_path, {"val": [Scene((CAR,))]}, ("car", "bus"))
    write_coco(tmp_path, {"test": [Scene((("Car", CAR[1]),))]}, ("van", "Car"))
    dataset = read(tmp_path, split="val+test")
    assert (dataset.classes, dataset.category_ids) == (("car", "bus", "van"), (1, 2, 3))
    assert (objects(dataset), [record.id for record in dataset]) == ([[CAR], [CAR]], ["val/1", "test/1"])


def test_layout_of_mrt_and_dru(tmp_path):
    write_cocostyle(tmp_path)
    annotations = tmp_path / "cityscapes/annotations"
    save_json(annotations / "cityscapes_train_caronly_cocostyle.json", coco_content({}))
    clear = read(tmp_path / "cityscapes", fog=0)
    foggy = read(tmp_path / "foggy_cityscapes", fog=0.02)
    assert objects(clear) == objects(foggy) == objects(read(tmp_path / "sim10k"))
    assert all(name.startswith("leftImg8bit_foggy/train/") and name.endswith("0.02.png") for name in names(foggy))
    assert names(read(annotations / "cityscapes_train_cocostyle.json")) == names(clear)
    day = read(tmp_path / "bdd100k", labels=False, filter="timeofday=daytime")
    assert names(day) == ["JPEGImages/train_000000.jpg", "JPEGImages/train_000002.jpg"]
    assert not [*clear.missing_images(), *foggy.missing_images(), *day.missing_images()]
    with pytest.raises(UserError, match=r"no images of fog density 0\.02"):
        read(tmp_path / "cityscapes", fog=0.02)


def test_filter_needs_the_attribute_or_a_name_that_states_it(tmp_path):
    content = coco_content({"a.png": Scene((CAR,)), "b.png": Scene(())})
    file = save_json(tmp_path / "annotations/bdd100k_train_cocostyle.json", content)
    with pytest.raises(UserError, match="no attribute 'timeofday'"):
        read(tmp_path, filter="timeofday=daytime")
    content["images"][0]["timeofday"], content["images"][1]["attributes"] = "night", {"timeofday": "daytime"}
    assert [record.id for record in read(save_json(file, content), filter="timeofday=daytime")] == [2]


def test_images_apart_or_under_a_stale_path(tmp_path, content):
    content["images"][0]["file_name"] = "C:\\Users\\me\\a.png"
    save_json(tmp_path / "annotations/a.json", content)
    assert names(read(tmp_path)) == ["images/x/a.png"]
    shutil.copytree(tmp_path / "images", tmp_path / "other")
    with pytest.raises(UserError, match=r"may be.*--images"):
        read(tmp_path)
    assert names(read(tmp_path, images=str(tmp_path / "other"))) == ["other/x/a.png"]


def test_a_missing_image_is_not_replaced_by_another_splits_namesake(tmp_path):
    for split in ("train", "val"):
        save_json(tmp_path / f"annotations/{split}.json", coco_content({"1.png": Scene((CAR,)), "2.png": Scene(())}))
    for name in ("train/1.png", "train/2.png", "val/1.png"):
        save_image(tmp_path / name)
    assert read(tmp_path, "val").missing_images() == [tmp_path / "val/2.png"]
    (tmp_path / "val/1.png").unlink()
    assert len(read(tmp_path, "val").missing_images()) == 2


@pytest.mark.parametrize(
    ("size", "box", "problem"), [((48, 32), (5, 10, 20, 25), RESIZED), ((60, 90), CAR[1], MISSTATED)]
)
def test_image_of_another_size_than_stated(tmp_path, size, box, problem):
    save_image(write_coco(tmp_path, ONE_CAR) / "train/train_000000.png", Scene((), size=size))
    dataset = read(tmp_path)
    assert (objects(dataset), dataset.problems) == ([[("car", box)]], {problem: 1})


@pytest.mark.parametrize(
    ("text", "message"),
    [('{\n"images": [\n{"id": 1,,}]}', "line 3"), ('{\n"images": [\n', "line 2"), ("oops", "line 1"), ("", "line 1")],
)
def test_malformed_json_names_file_and_line(tmp_path, text, message):
    save_text(write_coco(tmp_path) / "annotations/instances_train.json", text)
    with pytest.raises(UserError, match=rf"instances_train\.json, {message}"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"category_id": 9}, r"annotations\[0\] has the category_id 9"),
        ({"image_id": 9}, r"annotations\[0\] has the image_id 9"),
        ({"bbox": [1, 2, 3]}, r"annotations\[0\]\.bbox"),
    ],
)
def test_wrong_entry_is_named(tmp_path, content, change, message):
    content["annotations"][0] |= change
    with pytest.raises(UserError, match=rf"a\.json.*{message}"):
        read(save_json(tmp_path / "a.json", content))


def test_nameless_category(tmp_path, content):
    content["categories"][0]["name"] = " "
    with pytest.raises(UserError, match="category 1 has no name"):
        read(save_json(tmp_path / "a.json", content))


def test_repeated_image_id(tmp_path, content):
    content["images"] *= 2
    with pytest.raises(UserError, match="two images have the id 1"):
        read(save_json(tmp_path / "a.json", content))

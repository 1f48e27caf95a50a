"""What labelling tools export."""

import json
import shutil

import pytest

from hf_daod.core.errors import UserError
from hf_daod.data.external_labels import ExternallyLabelled
from hf_daod.data.files.kinds import UNLISTED, UNUSED_LABELS
from hf_daod.data.formats.shapes import NOT_BOXES
from hf_daod.evaluation.detection_files import read_detections
from tests.data.reading import CAR, ONE_CAR, names, objects, read
from tests.miniatures import (
    Scene,
    coco_content,
    save_image,
    save_json,
    save_text,
    write_darknet,
    write_kitti,
    write_yolo,
    yolo_rows,
)

ROW = yolo_rows(Scene((CAR,)), ("bus", "car")).strip()
SQUARE = [10, 20, 40, 20, 40, 50, 10, 50]


@pytest.fixture
def root(tmp_path):
    save_image(tmp_path / "data/images/a.png")
    return tmp_path / "data"


@pytest.mark.parametrize(
    "files",
    [
        {"classes.txt": "bus\ncar", "notes.json": '{"categories": [{"id": 0, "name": "bus"}], "info": {}}'},
        {"labels/labels.txt": "bus\r\ncar\r\n"},
        {"classes.txt": "bus\ncar", "labels/a.txt": f"{ROW} 17"},
    ],
    ids=["label studio", "makesense", "track id"],
)
def test_yolo_exports(root, files):
    for name, text in ({"labels/a.txt": ROW} | files).items():
        save_text(root / name, text)
    dataset = read(root)
    assert (dataset.format, objects(dataset), dataset.problems) == ("yolo", [[CAR]], {})


def test_each_folder_may_have_its_own_list_of_classes(tmp_path):
    save_text(tmp_path / "classes.txt", "car\nbus")
    for split, classes in (("train", ("car", "bus")), ("val", ("bus", "car"))):
        save_image(tmp_path / split / "a.png")
        save_text(tmp_path / split / "a.txt", yolo_rows(Scene((CAR,)), classes))
        save_text(tmp_path / split / "classes.txt", "\n".join(classes))
    assert objects(read(tmp_path, split="all")) == [[CAR], [CAR]]
    save_text(tmp_path / "data.yaml", "train: train\nval: val\nnames: [car, bus]")
    with pytest.raises(UserError, match=r"data\.yaml \(car, bus\) and .*val/classes\.txt \(bus, car\)"):
        read(tmp_path, "val")


def test_of_two_lists_of_names_one_can_be_given(tmp_path):
    other = save_text(write_darknet(tmp_path, ONE_CAR, ("bus", "car")) / "short.names", "b\nc")
    assert (objects(read(tmp_path)), objects(read(other))) == ([[CAR]], [[("c", CAR[1])]])
    save_text(other, "car\nbus")
    with pytest.raises(UserError, match="number the classes differently"):
        read(tmp_path)
    assert objects(read(tmp_path / "obj.names")) == [[CAR]]


@pytest.mark.parametrize("name", ["red car", "speed limit 30"])
def test_kitti_names_with_spaces(tmp_path, name):
    write_kitti(tmp_path, {"train": [Scene(((name, CAR[1]),))]})
    (tmp_path / "train/label_2").rename(tmp_path / "train/labels")
    assert objects(read(tmp_path)) == [[(name, CAR[1])]]


def test_labelme(root):
    def shape(kind, points, **more):
        return {"label": "car", "shape_type": kind, "points": points, **more}

    shapes = [
        shape("rectangle", [[40, 50], [10, 20]]),
        shape("circle", [[25, 35], [34, 47]]),
        shape("polygon", [[10, 20], [15, 20], [15, 25]], group_id=1),
        shape("polygon", [[40, 50], [35, 50], [35, 45]], group_id=1),
        shape("point", [[5, 5]]),
    ]
    save_json(root / "images/a.json", {"shapes": shapes, "imagePath": "..\\a.png", "imageWidth": 96, "imageHeight": 64})
    save_image(root / "images/b.png")
    dataset = read(root)
    assert (dataset.format, objects(dataset), dataset.problems) == ("labelme", [[CAR] * 3], {NOT_BOXES: 1, UNLISTED: 1})
    assert names(read(root, labels=False)) == ["images/a.png", "images/b.png"]


def test_a_conversion_goes_before_the_labelme_files_beside_it(tmp_path):
    save_json(write_yolo(tmp_path, ONE_CAR) / "images/train/train_000000.json", {"shapes": [], "imagePath": "a.png"})
    assert (read(tmp_path).format, read(tmp_path).problems) == ("yolo", {UNUSED_LABELS: 1})
    assert read(tmp_path, format="labelme").format == "labelme"


def test_cvat_xml(root):
    file = save_text(
        root / "annotations.xml",
        """<annotations><meta><job><labels><label><name>van</name></label></labels></job></meta>
        <image name="a.png" width="96" height="64">
        <box label="car" xtl="10" ytl="20" xbr="40" ybr="50"/>
        <box label="car" xtl="5" ytl="30" xbr="45" ybr="40" rotation="90.0"/>
        <ellipse label="car" cx="25" cy="35" rx="15" ry="15" rotation="45"/>
        <polygon label="car" points="10,20;40,30;25,50"/>
        <mask label="car" left="10" top="20" width="30" height="30" rle="900"/>
        <polyline label="car" points="1,1;9,9"/><tag label="night"/>
        </image></annotations>""",
    )
    for dataset in (read(root), read(file)):
        assert (dataset.format, dataset.classes, dataset.problems) == ("cvat", ("van", "car"), {NOT_BOXES: 1})
        assert objects(dataset) == [[CAR, ("car", (20, 15, 30, 55)), CAR, CAR, CAR]]
    save_text(file, '<annotations><track label="car"/></annotations>')
    with pytest.raises(UserError, match="CVAT for images"):
        read(root)


def test_cvats_subsets_are_splits(tmp_path):
    image = '<image name="a.png" subset="{}"><box label="car" xtl="10" ytl="20" xbr="40" ybr="50"/></image>'
    for subset in ("Train", "Validation"):
        save_image(tmp_path / "images" / subset / "a.png")
    save_text(
        tmp_path / "annotations.xml", f"<annotations>{image.format('Train')}{image.format('Validation')}</annotations>"
    )
    dataset = read(tmp_path, "val")
    assert (names(dataset), objects(dataset), dataset.problems) == (["images/Validation/a.png"], [[CAR]], {})


@pytest.mark.parametrize("column", ["category", "categories"])
def test_metadata_jsonl(tmp_path, column):
    root, box = tmp_path / "data", ("car", (50, 20, 80, 30))
    lines = [
        {"file_name": f"{name}.png", "time": name, "objects": {"bbox": [[50, 20, 30, 10]], column: ["car"]}}
        for name in "cba"
    ]
    save_text(root / "train/metadata.jsonl", "\ufeff" + "\r\n".join(map(json.dumps, lines)))
    for name in "abcd":
        save_image(root / f"train/{name}.png")
    for location in (root, shutil.make_archive(root, "zip", root)):
        dataset = read(location)
        assert (objects(dataset), dataset.problems) == ([[box]] * 3, {UNLISTED: 1})
        assert read(location, labels=False).size == 4
        assert names(read(location, labels=False, filter="time=b")) == ["train/b.png"]
    assert read(root).format == "imagefolder"


@pytest.mark.parametrize(
    ("change", "box"),
    [
        ({"bbox": [], "segmentation": [SQUARE]}, CAR[1]),
        ({"bbox": None, "segmentation": [SQUARE[:6], SQUARE[2:]]}, CAR[1]),
        ({"bbox": [0, 0, 0, 0], "segmentation": [SQUARE]}, CAR[1]),
        ({"bbox": [5, 30, 40, 10], "attributes": {"rotation": 270.0}}, (20, 15, 30, 55)),
        ({"attributes": {"rotation": "left"}}, CAR[1]),
        ({"attributes": ["parked"]}, CAR[1]),
    ],
)
def test_coco_boxes_from_polygons_and_rotations(root, change, box):
    content = coco_content({"a.png": Scene((CAR,))})
    content["annotations"][0] |= change
    assert objects(read(save_json(root / "labels.json", content))) == [[("car", box)]]


def test_corners_in_a_coco_bbox_are_refused_everywhere(root, tmp_path):
    boxes = [(50, 10, 80, 30), (10, 35, 30, 60), (2, 2, 20, 20)]
    content = coco_content({"a.png": Scene(tuple(("car", box) for box in boxes))})
    sound = read(save_json(root / "labels.json", content))
    for annotation, box in zip(content["annotations"], boxes, strict=True):
        annotation |= {"bbox": box, "score": 0.9}
    file = save_json(root / "labels.json", content)
    for attempt in (
        lambda: read(root),
        lambda: read_detections(file, sound),
        lambda: read_detections(save_json(tmp_path / "results.json", content["annotations"]), sound),
        lambda: ExternallyLabelled(read(root, labels=False), str(file), ["car"], {}, 0.3),
    ):
        with pytest.raises(UserError, match=r"2 of 3 boxes pass the image's edge.*corners"):
            attempt()
    assert objects(read(root, box_format="xyxy")) == objects(sound)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("annotations.xml", b"", r"annotations\.xml, line 1"),
        ("metadata.jsonl", b"", r"metadata\.jsonl is empty"),
        (
            "images/a.json",
            '{"shapes": [], "imagePath": "a.png"}'.encode("utf-16"),
            r"lie unused, such as images/a\.json",
        ),
    ],
)
def test_a_failed_export_does_not_pass_for_unlabelled_images(root, name, content, message):
    (root / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(root)

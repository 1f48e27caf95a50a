"""A folder of Ultralytics' predictions as --pseudo_labels."""

import numpy as np
import pytest

from hf_daod.core.errors import UserError
from hf_daod.data.external_labels import ExternallyLabelled, pseudo_label_files
from hf_daod.data.opening import open_dataset
from tests.miniatures import save_image

ROW, CORNERS = "2 0.5 0.4 0.2 0.4 0.875\n", [0.4, 0.2, 0.6, 0.6]
NAMES, POSE = "person\nbus\ncar\n", "names: [person, bus, car]\nkpt_shape: [3, 3]\n"


def write(folder, files, images=("a.png", "b.v2.png", "sub/c.png")):
    for name in images:
        save_image(folder / "images" / name)
    for name, text in ({"classes.txt": NAMES, "labels/a.txt": ROW} | files).items():
        if text is not None:
            (file := folder / "runs/predict" / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
    return open_dataset(folder / "images", labels=False)


def read(folder, files, given="runs/predict", class_map=None, **named):
    dataset = ExternallyLabelled(write(folder, files, **named), str(folder / given), ("car", "bus"), class_map or {})
    return {record.name: record.external for record in dataset}


@pytest.mark.parametrize("given", ["runs/predict", "runs/predict/labels"])
@pytest.mark.parametrize(
    "names",
    [
        {},
        {"classes.txt": None, "labels/classes.txt": NAMES},
        {"classes.txt": None, "coco.names": NAMES},
        {"classes.txt": None, "args.yaml": "task: detect\n", "own.yaml": "names: {0: person, 1: bus, 2: car}"},
    ],
)
def test_files_are_matched_by_stem_and_classes_by_name(tmp_path, given, names):
    others = "0 0.5 0.5 0.1 0.1 0.9\n1 0.95 0.5 0.2 0.2 1\n1 0.5 0.5 0 0 0.5\n"
    found = read(tmp_path, names | {"labels/c.txt": others}, given)
    np.testing.assert_allclose(found["a.png"].rows(), [[*CORNERS, 0, 0.875]], atol=1e-6)
    np.testing.assert_allclose(found["sub/c.png"].rows(), [[0.85, 0.4, 1, 0.6, 1, 1]], atol=1e-6)
    assert found["b.v2.png"] is None
    files = pseudo_label_files(str(tmp_path / given))
    assert [file.name for file in files[1:]] == ["a.txt", "c.txt"] and "car" in files[0].read_text()


@pytest.mark.parametrize(
    "files",
    [
        {"labels/b.v2.txt": ROW * 2},  # predicted twice
        {"labels/b.v2.txt": "2 0.5 0.4 0.2 0.4 0.875 17"},  # tracked
        {"labels/b.v2.txt": "2 0.5 0.2 0.6 0.4 0.5 0.6 0.4 0.4 0.875"},  # a turned box
        {"labels/b.v2.txt": "2 0.5 0.2 0.6 0.4 0.5 0.6 0.4 0.4 0.875 1"},
        {  # outlines, of which one is a line
            "labels/b.v2.txt": "2 0.4 0.2 0.6 0.3 0.5 0.6 0.875\n2 0.3 0.3 0.3 0.4 0.6",
            "labels/a.txt": "1 0.1 0.1 0.2 0.1 0.3 0.2 0.2 0.3 0.1 0.3 0.5",
        },
        {"labels/b.v2.txt": f"2 0.5 0.4 0.2 0.4 {'0.9 ' * 9}0.875", "classes.txt": None, "data.yaml": POSE},
    ],
)
def test_the_rows_of_every_task_give_upright_boxes(tmp_path, files):
    found = read(tmp_path, {"labels/a.txt": None} | files, class_map={"car": "bus"})["b.v2.png"]
    np.testing.assert_allclose(found.rows(), [[*CORNERS, 1, 0.875]], atol=1e-6)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"labels/a.txt": ROW + "2 0.5 0.4 0.2 0.4"}, r"a\.txt, line 2 has no confidence.*save_conf=True"),
        ({"labels/a.txt": "2 0.5 0.2 0.6 0.4 0.5 0.6 0.4 0.4"}, "no confidence.*save_conf=True"),
        ({"labels/a.txt": "2 0.5 0.4 0.2 0.4 7"}, "no confidence.*save_conf=True"),
        ({"labels/a.txt": "2 0.5 0.4 0.2 0.4 1"}, "are 1.*save_conf=True"),
        ({"labels/a.txt": "2 0.5 0.4 0.2 0.4 87.5"}, "confidence 87.5"),
        ({"labels/a.txt": "2 50 40 20 40 0.5"}, "looks like pixels"),
        ({"labels/a.txt": "7 0.5 0.4 0.2 0.4 0.5"}, "class 7 has no name"),
        ({"labels/a.txt": "".join(f"2 {'0.5 ' * 10}0.{n}\n" for n in (7, 8, 9))}, "pose model.*kpt_shape"),
        ({"classes.txt": None, "../data.yaml": "names: [a, b, car]"}, "(?s)only the numbers.*COCO.*classes.txt"),
        ({"data.yaml": "names: [car, bus, person]"}, "Several files name the classes"),
        ({"classes.txt": "cat\ndog\nfox"}, "share no class"),
        ({"labels/a.txt": None}, "no YOLO text files"),
        ({"labels/a.txt": None, "labels/z.txt": ROW}, r"none of the images.*z\.txt"),
    ],
)
def test_a_folder_that_would_be_misread_is_refused(tmp_path, files, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, files)


@pytest.mark.parametrize(("given", "cause"), [("runs", "whole runs.*predict"), ("best.pt", "the whole folder")])
def test_another_path_is_sent_to_the_runs_folder(tmp_path, given, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, {}, given)


def test_images_of_one_stem_are_told_apart_only_by_folders(tmp_path):
    images = ("left/a.png", "right/a.png")
    with pytest.raises(UserError, match=r"a\.txt could be left/a\.png or right/a\.png"):
        read(tmp_path / "flat", {}, images=images)
    found = read(tmp_path / "apart", {"labels/a.txt": None, "labels/right/a.txt": ROW}, images=images)
    assert found["left/a.png"] is None and len(found["right/a.png"]) == 1

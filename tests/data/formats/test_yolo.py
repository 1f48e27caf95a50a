import pytest

from hf_daod.core.errors import UserError
from tests.data.reading import CAR, names, objects, read
from tests.miniatures import Scene, save_image, save_text, write_yolo, yolo_rows

ROW = yolo_rows(Scene((CAR,)), ("bus", "car")).strip()


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "set"
    for split in ("train", "valid"):
        save_image(root / split / "images/a.b.jpg")
        save_text(root / split / "labels/a.b.txt", ROW)
    save_text(root / "data.yaml", "train: train/images\nval: valid/images\nnames: [bus, car]")
    return root


@pytest.mark.parametrize(
    "settings",
    [
        "val: ../valid/images\ntest: ../test/images\nnames: [bus, car]",
        "path: /content/gone\nval: valid/images\ntest:\nnames:\n  1: car\n  0: bus",
        "path: ../datasets/gone\nval: [valid]\nnames: {0: bus, 1: car}",
        "\ufeffval: C:\\data\\set\\valid\\images\r\nnames: [no, car]\r\n",
        "val: ../val/images\nnames: [bus, car]",
        "val: lists/val.txt\nnames: [bus, car]",
        "names: [bus, car]",
    ],
)
def test_ways_to_write_the_yaml(root, settings):
    save_text(root / "lists/val.txt", "./valid/images/a.b.jpg\r\n\r\n")
    for location in (root, save_text(root / "data.yaml", settings)):
        dataset = read(location, "val")
        assert (names(dataset), objects(dataset)) == (["valid/images/a.b.jpg"], [[CAR]])
    assert read(root, split="all").missing_images() == []


def test_yaml_apart_from_its_images(root):
    config = save_text(root.parent / "configs/a.yaml", "path: ../set\ntrain: train/images\nnames: [bus, car]")
    assert objects(read(config)) == [[CAR]]


def test_a_splits_own_folder_takes_the_names_above(root):
    assert objects(read(root / "valid")) == [[CAR]]
    (root / "data.yaml").unlink()
    with pytest.raises(UserError, match="no class names"):
        read(root / "valid")
    assert read(root / "valid", labels=False).size == 1


@pytest.mark.parametrize(
    "rows",
    [
        "\r\n" + ROW.replace(" ", "\t") + " \r\n\r\n",
        "\ufeff" + ROW.replace("1 ", "1.0 ", 1),
        f"1 {10 / 96} {20 / 64} {40 / 96} {30 / 64} {25 / 96} {50 / 64}",
    ],
)
def test_ways_to_write_a_row(root, rows):
    save_text(root / "train/labels/a.b.txt", rows)
    assert objects(read(root)) == [[CAR]]


def test_keypoints_are_no_polygon(root):
    save_text(root / "data.yaml", "train: train/images\nkpt_shape: [2, 3]\nnames: [bus, car]")
    save_text(root / "train/labels/a.b.txt", ROW + " 0.2 0.4 2 0.3 0.5 1")
    assert objects(read(root)) == [[CAR]]


@pytest.mark.parametrize("listed_in_yaml", [True, False])
def test_missing_and_empty_label_files_are_empty_scenes(root, listed_in_yaml):
    save_image(root / "train/images/empty.jpg")
    save_image(root / "train/images/missing.jpg")
    save_text(root / "train/labels/empty.txt", "")
    assert objects(read(root if listed_in_yaml else root / "train")) == [[CAR], [], []]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1 25 35 30 30", "pixels"),
        ("2 0.5 0.5 0.1 0.1", "class 2 has no name"),
        ("-1 0.5 0.5 0.1 0.1", "class -1 has no name"),
        ("1 0.5 0.5 0.1", "found 4 values"),
        ("1 0.5 0.5 0.1 0.1 0.9", "found 6 values"),
        ("1 0,5 0,5 0,1 0,1", "expected numbers"),
        ("1 nan 0.5 0.1 0.1", "expected numbers"),
    ],
)
def test_bad_row_names_file_and_line(root, row, message):
    save_text(root / "train/labels/a.b.txt", f"{ROW}\n\n{row}")
    with pytest.raises(UserError, match=rf"a\.b\.txt, line 3: .*{message}"):
        read(root)
    assert read(root, labels=False).size == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("train: train/images\nnames: [bus, car\nval: x", r"data\.yaml, line 3"),
        ("train: train/images\nnc: 2", r"data\.yaml: `names`"),
        ("train: gone/day\nval: valid/images\nnames: [a]", "gone/day, which doesn't exist"),
    ],
)
def test_bad_yaml(tmp_path, settings, message):
    save_image(tmp_path / "images/a.png")
    if "gone" not in settings:
        save_image(tmp_path / "train/images/a.png")
    with pytest.raises(UserError, match=message):
        read(save_text(tmp_path / "data.yaml", settings))


def test_a_lost_split_does_not_become_all_images(tmp_path):
    write_yolo(tmp_path, {"train": 1})
    with pytest.raises(UserError, match="doesn't exist"):
        read(save_text(tmp_path / "data.yaml", "train: images/train\nval: ../valid/images\nnames: [a]"), "val")

"""What holds whatever the format."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from hf_daod.core.errors import UserError
from hf_daod.data.cleaning import CLIPPED, DROPPED
from hf_daod.data.files import label_files, tree
from hf_daod.data.images.decoding import UnreadableImage, decode
from hf_daod.data.opening import check_images
from hf_daod.data.splits import choose_splits
from tests import miniatures
from tests.data.reading import CAR, ONE_CAR, names, objects, read
from tests.miniatures import Scene, make_scenes, save_image, save_text, write_coco, write_images, write_voc, write_yolo

WRITERS = {
    "cityscapes masks": partial(miniatures.write_cityscapes, polygons=False),
    "cityscapes polygons": partial(miniatures.write_cityscapes, masks=False),
    "cityscapes foggy": miniatures.write_foggy_cityscapes,
    "bdd100k det_20": miniatures.write_bdd100k,
    "bdd100k 2018": partial(miniatures.write_bdd100k, release="2018"),
    "bdd100k per image": partial(miniatures.write_bdd100k, release="2018", per_image=True),
    "coco": write_coco,
    "voc": write_voc,
    "kitti": miniatures.write_kitti,
    "yolo": write_yolo,
    "yolo darknet": miniatures.write_darknet,
}


@pytest.mark.parametrize("layout", WRITERS)
def test_one_scene_gives_the_same_records_in_every_format(tmp_path, layout):
    splits = {"train": [*make_scenes(8), Scene(())], "val": make_scenes(3, seed=5)}
    root = WRITERS[layout](tmp_path / "données [v2] (copy)", splits)
    for purpose, scenes in splits.items():
        dataset = read(root, purpose)
        assert (dataset.format, dataset.name) == (layout.split()[0], root.name)
        assert (dataset.splits, dataset.problems) == ({purpose: len(scenes)}, {})
        assert [sorted(found) for found in objects(dataset)] == [sorted(scene.objects) for scene in scenes]
        for number, record in enumerate(dataset, 1):
            assert (record.id, record.image, decode(record).size) == (number, root / record.name, (96, 64))
            assert np.allclose(
                record.annotations.areas, np.diff(record.annotations.boxes.reshape(-1, 2, 2), axis=1).prod(2).ravel()
            )

        target = read(root, purpose, labels=False)
        assert (names(target), target.classes) == (names(dataset), ())
        assert all(record.annotations is None for record in target)
    assert len({record.id for record in read(root, split="val+train")}) == 12


def test_bare_folder_is_nested_and_ignores_strays(tmp_path):
    for name in ("a.JPG", "x/b.png", "x/y/c.webp", ".thumbnails/d.png", "__MACOSX/e.png"):
        save_image(tmp_path / name)
    for name in (".DS_Store", "._a.jpg", "Thumbs.db", "notes.txt", "meta.json"):
        save_text(tmp_path / name, "stray")
    (tmp_path / "x/loop").symlink_to(tmp_path)
    dataset = read(tmp_path)
    assert (dataset.format, dataset.classes, names(dataset)) == ("images", (), ["a.JPG", "x/b.png", "x/y/c.webp"])
    assert [record.annotations for record in dataset] == [None] * 3
    assert names(read(tmp_path / "x/b.png")) == ["b.png"]


def test_bare_folders_have_splits_but_a_class_called_train_is_none(tmp_path):
    for name in ("split/train/a.png", "split/valid/b.png", "classes/train/a.png", "classes/car/b.png"):
        save_image(tmp_path / name)
    assert names(read(tmp_path / "split")) == ["train/a.png"]
    assert names(read(tmp_path / "split", "val")) == ["valid/b.png"]
    assert read(tmp_path / "classes").size == 2


def test_a_folder_name_can_meet_a_filter(tmp_path):
    save_image(tmp_path / "daytime/a.png")
    save_image(tmp_path / "night/b.png")
    assert names(read(tmp_path, filter="timeofday=daytime")) == ["daytime/a.png"]
    with pytest.raises(UserError, match=r"weather=rainy.*no attribute 'weather'"):
        read(tmp_path, filter="weather=rainy")
    with pytest.raises(UserError, match="NAME=VALUE"):
        read(tmp_path, filter="daytime")


@pytest.mark.parametrize(
    ("available", "wanted", "purpose", "chosen"),
    [
        ([], None, "val", []),
        ([], "all", "val", []),
        (["train2017", "val2017"], None, "val", ["val2017"]),
        (["training", "testing"], None, "train", ["training"]),
        (["train", "valid", "test"], "val+test", "train", ["valid", "test"]),
        (["train", "train_extra", "trainval"], None, "train", ["train"]),
        (["test"], None, "val", ["test"]),
        (["day", "night"], "Night", "val", ["night"]),
    ],
)
def test_split_choice(available, wanted, purpose, chosen):
    assert choose_splits(available, wanted, purpose, "data") == chosen


@pytest.mark.parametrize(
    ("available", "wanted", "message"),
    [
        (["train", "test"], None, "no split 'val'.*train, test"),
        (["val2014", "val2017"], None, "val2014, val2017"),
        (["train"], "val", "no split 'val'"),
        ([], "val", "has no splits"),
    ],
)
def test_unclear_split_names_the_candidates(available, wanted, message):
    with pytest.raises(UserError, match=f"{message}.*--split"):
        choose_splits(available, wanted, "val", "data")


def test_missing_path_and_empty_folder(tmp_path):
    with pytest.raises(UserError, match="nowhere doesn't exist"):
        read(tmp_path / "nowhere")
    with pytest.raises(UserError, match=rf"{tmp_path.name}.*\.jpg.*coco"):
        read(tmp_path)


def test_two_formats_need_a_choice(tmp_path):
    write_coco(write_voc(tmp_path))
    with pytest.raises(UserError, match=r"coco, voc.*--format"):
        read(tmp_path)
    assert read(tmp_path, format="coco").format == "coco"
    with pytest.raises(UserError, match="no files in the format 'kitti'"):
        read(tmp_path, format="kitti")
    with pytest.raises(UserError, match="--format pascal"):
        read(tmp_path, format="pascal")


@pytest.mark.parametrize("write", [write_coco, write_voc, write_yolo, miniatures.write_bdd100k, miniatures.write_kitti])
def test_bad_boxes_are_clipped_or_dropped_and_logged_once(tmp_path, caplog, write):
    boxes = [(80, -10, 120, 30), (5, 5, 5, 20), (100, 10, 110, 20)]
    dataset = read(write(tmp_path, {"train": [Scene((CAR, *(("car", box) for box in boxes)))]}))
    assert objects(dataset) == objects(dataset) == [[CAR, ("car", (80, 0, 96, 30))]]
    assert dataset.problems == {CLIPPED: 1, DROPPED: 2}
    assert caplog.text.count(CLIPPED) == 1


def test_an_unlabelled_split_is_not_joined_to_a_labelled_one(tmp_path):
    save_image(miniatures.write_kitti(tmp_path, ONE_CAR) / "testing/image_2/train_000000.png")
    assert read(tmp_path, split="test").classes == ()
    with pytest.raises(UserError, match="no labels for the split testing"):
        read(tmp_path, split="train+test")


def test_check_reports_missing_files(tmp_path):
    check_images(read(write_coco(tmp_path)))
    (tmp_path / "train/train_000003.png").unlink()
    with pytest.raises(UserError, match=r"1 image files.*train_000003\.png"):
        check_images(read(tmp_path))


def test_check_passes_one_damaged_image_but_not_all(tmp_path):
    first, second = sorted(write_images(tmp_path, 2).iterdir())
    first.write_text("damaged")
    check_images(read(tmp_path))
    second.write_text("damaged")
    with pytest.raises(UnreadableImage, match=first.name):
        check_images(read(tmp_path))


def test_limits_are_named(tmp_path, monkeypatch):
    save_image(tmp_path.joinpath("deep", *"d" * 40, "a.png"))
    with pytest.raises(UserError, match="limit of 32 nested folders"):
        read(tmp_path / "deep")
    nested = save_text(tmp_path / "nested.json", '{"images": [], "x": ' + "[" * 10**5 + "]" * 10**5 + "}")
    with pytest.raises(UserError, match="limit of nesting"):
        read(nested)
    with pytest.raises(UserError, match="limit of nesting"):
        read(save_text(tmp_path / "data.yaml", "names: " + "[" * 600 + "]" * 600))
    with nested.open("r+") as file:
        file.truncate(label_files.MAX_JSON_BYTES + 1)
    with pytest.raises(UserError, match="limit of 4,096 MiB"):
        read(nested)
    monkeypatch.setattr(tree, "MAX_FILES", 3)
    with pytest.raises(UserError, match="limit of 3 files"):
        read(write_images(tmp_path / "many"))


def test_inspecting_and_scoring_import_no_deep_learning_library(tmp_path):
    script = (
        "import sys, hf_daod.evaluation.scoring, hf_daod.evaluation.detection_files, hf_daod.data.inspection as module;"
        "module.inspect(sys.argv[1]); print({'torch', 'transformers', 'datasets'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, write_yolo(tmp_path)], text=True) == "set()\n"

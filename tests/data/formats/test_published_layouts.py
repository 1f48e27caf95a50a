"""The layouts of Cityscapes, BDD100k, Sim10k, VOC and KITTI, and the cache."""

import os
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hf_daod.core.errors import UserError
from hf_daod.data.files.kinds import UNLISTED, UNUSED_LABELS
from hf_daod.data.formats import bdd100k, cityscapes
from hf_daod.data.listings import upright_boxes
from tests.data.reading import CAR, ONE_CAR, edit, names, objects, read
from tests.miniatures import (
    CLASSES,
    FOG_DENSITIES,
    Scene,
    save_image,
    save_text,
    write_bdd100k,
    write_cityscapes,
    write_foggy_cityscapes,
    write_kitti,
    write_sim10k,
    write_voc,
    write_yolo,
)

GROUP = ("person", (50, 5, 90, 30))
WITH_CROWD = {"train": [Scene((CAR,), crowds=(GROUP,))]}


def crowds(dataset):
    return [entry for entry, crowd in zip(objects(dataset)[0], dataset[0].annotations.crowd, strict=True) if crowd]


@pytest.mark.parametrize("masks", [True, False])
def test_cityscapes_groups_are_crowds(tmp_path, masks):
    dataset = read(write_cityscapes(tmp_path, WITH_CROWD, masks=masks))
    assert (dataset.classes, crowds(dataset)) == (CLASSES, [GROUP])


@settings(max_examples=20, derandomize=True, database=None, deadline=None)
@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 1000))
def test_a_masks_boxes_are_the_extents_of_its_instances(tmp_path_factory, height, width, seed):
    mask = np.random.default_rng(seed).choice([7, 24000, 26000, 26001, 29000], (height, width)).astype(np.uint16)
    root = tmp_path_factory.mktemp("mask")
    Image.fromarray(mask).save(root / "a_gtFine_instanceIds.png")
    expected = []
    for value, name in ((24000, "person"), (26000, "car"), (26001, "car")):
        rows, columns = np.nonzero(mask == value)
        expected += [(name, (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1))] if len(rows) else []
    assert objects(read(root)) == [expected]


def test_one_fog_density_is_taken(tmp_path):
    write_foggy_cityscapes(tmp_path)
    save_image(
        tmp_path / "leftImg8bit_transmittance/val/town/val_000000_000019_leftImg8bit_transmittance_beta_0.02.png"
    )
    shutil.copytree(tmp_path / "leftImg8bit_foggy", tmp_path / "leftImg8bit_foggyDBF")
    for fog, ending in ((None, "foggy_beta_0.02.png"), (0.02, "foggy_beta_0.02.png"), (0.005, "foggy_beta_0.005.png")):
        assert [name.endswith(ending) for name in names(read(tmp_path, "val", fog=fog))] == [True, True]
    with pytest.raises(UserError, match=r"density 0, only 0\.005, 0\.01, 0\.02"):
        read(tmp_path, fog=0)
    shutil.rmtree(tmp_path / "gtFine")
    assert read(tmp_path, "val", labels=False, fog=0.02).size == 2


def test_clear_and_foggy_together(tmp_path):
    write_cityscapes(tmp_path, fogs=(0, *FOG_DENSITIES))
    assert all(name.startswith("leftImg8bit/") for name in names(read(tmp_path)))
    with pytest.raises(UserError, match="--fog"):
        read(tmp_path, labels=False)
    foggy = read(tmp_path / "leftImg8bit_foggy")
    assert objects(foggy) == objects(read(tmp_path, fog=0)) == objects(read(tmp_path, fog=0.01))
    assert all(name.endswith("0.02.png") for name in names(foggy))


def test_fog_leaves_other_images_alone_and_masks_are_no_images(tmp_path):
    save_image(write_cityscapes(tmp_path, ONE_CAR) / "train/own.png")
    found = names(read(tmp_path, format="images", fog=0))
    assert found == ["leftImg8bit/train/town/train_000000_000019_leftImg8bit.png", "train/own.png"]


def test_bdd100k_archives_unpacked_apart(tmp_path):
    expected = objects(read(write_bdd100k(tmp_path, release="2018")))
    os.renames(tmp_path / "labels", tmp_path / "labels_release/bdd100k/labels")
    os.renames(tmp_path / "images", tmp_path / "bdd100k/images")
    save_image(tmp_path / "bdd100k/seg/images/train/train_000000.jpg")
    dataset = read(tmp_path)
    assert (objects(dataset), dataset.missing_images()) == (expected, [])
    assert names(read(tmp_path, labels=False)) == names(dataset)


def test_cityscapes_archives_unpacked_apart(tmp_path):
    expected = objects(read(write_cityscapes(tmp_path)))
    for kind in ("gtFine", "leftImg8bit"):
        os.renames(tmp_path / kind, tmp_path / f"{kind}_trainvaltest" / kind)
    assert objects(read(tmp_path)) == expected


def test_boxes_from_masks_are_cached_outside_the_dataset(tmp_path, label_cache, monkeypatch):
    files = sorted(write_cityscapes(tmp_path, ONE_CAR).rglob("*"))
    assert objects(read(tmp_path)) == [[CAR]]
    (entry,) = label_cache.rglob("*.npz")
    assert sorted(tmp_path.rglob("*")) == files
    with monkeypatch.context() as patch:
        patch.delattr(cityscapes, "read_values")
        assert objects(read(tmp_path)) == [[CAR]]
    entry.write_bytes(entry.read_bytes()[:200])
    assert objects(read(tmp_path)) == [[CAR]]
    write_cityscapes(tmp_path, {"train": [Scene((GROUP,))]})
    assert objects(read(tmp_path)) == [[GROUP]]


def test_an_unwritable_cache_is_only_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HF_DAOD_CACHE", str(save_text(tmp_path / "file", "")))
    assert objects(read(write_cityscapes(tmp_path, ONE_CAR))) == [[CAR]]
    assert "HF_DAOD_CACHE" in caplog.text


def test_cached_sizes_follow_a_changed_image(tmp_path, monkeypatch):
    monkeypatch.setattr(upright_boxes, "_CACHE_FROM", 1)
    assert objects(read(write_yolo(tmp_path, ONE_CAR))) == [[CAR]]
    save_image(tmp_path / "images/train/train_000000.png", Scene((), size=(192, 128)))
    assert objects(read(tmp_path)) == [[("car", (20, 40, 80, 100))]]


def test_bdd100k_cache_serves_every_filter_and_follows_edits(tmp_path, monkeypatch):
    monkeypatch.setattr(bdd100k, "_CACHE_FROM_BYTES", 0)
    everything = objects(read(write_bdd100k(tmp_path)))
    with monkeypatch.context() as patch:
        patch.delattr(bdd100k, "read_frames")
        assert objects(read(tmp_path, filter="timeofday=night")) == everything[1::2]
    edit(tmp_path / "labels/det_20/det_train.json", '"car"', '"bus"')
    assert objects(read(tmp_path))[0][0][0] == "bus"


@pytest.mark.parametrize("release", ["2018", "det_20"])
def test_bdd100k_filter(tmp_path, release):
    save_image(write_bdd100k(tmp_path, release=release) / "images/10k/train/other.jpg")
    assert read(tmp_path).classes == (*CLASSES, "traffic light", "traffic sign")
    assert read(tmp_path, labels=False).size == 4
    day = [f"images/100k/train/train_00000{number}.jpg" for number in (0, 2)]
    assert names(read(tmp_path, filter="timeofday=daytime, weather=Clear")) == day
    (tmp_path / day[0]).unlink()
    assert names(read(tmp_path, labels=False, filter="timeofday=daytime")) == day[1:]
    with pytest.raises(UserError, match=r"timeofday=day keeps no image.*daytime, night"):
        read(tmp_path, filter="timeofday=day")
    shutil.rmtree(tmp_path / "labels")
    with pytest.raises(UserError, match="no attribute 'timeofday'"):
        read(tmp_path, labels=False, filter="timeofday=daytime")


def test_bdd100k_crowds_and_ignored_classes(tmp_path):
    scene = Scene((CAR, ("other vehicle", (1, 1, 9, 9))), crowds=(GROUP,))
    assert crowds(read(write_bdd100k(tmp_path, {"train": [scene]}))) == [("car", (1, 1, 9, 9)), GROUP]


def test_both_bdd100k_releases_need_a_choice(tmp_path):
    write_bdd100k(write_bdd100k(tmp_path), release="2018")
    with pytest.raises(UserError, match=r"images_train\.json.*det_train\.json"):
        read(tmp_path)
    dataset = read(tmp_path / "labels/det_20/det_val.json")
    assert (dataset.size, dataset.missing_images()) == (2, [])


def test_sim10k_has_no_splits(tmp_path):
    save_text(write_sim10k(tmp_path) / "VOC2012/ImageSets/Main/trainval10k.txt", "train_000000")
    save_image(tmp_path / "VOC2012/SegmentationClass/train_000000.png")
    dataset = read(tmp_path, "val")
    assert (dataset.size, dataset.splits, dataset.classes) == (4, {}, ("car", "motorbike", "person"))
    assert read(tmp_path, labels=False).size == 4


def test_loose_voc(tmp_path):
    file = write_voc(tmp_path, ONE_CAR) / "Annotations/train_000000.xml"
    head = "<name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox>"
    edit(file, "<object>", f"<object><part>{head}</part>")
    for old, new in {
        ">10<": "> 10.5 <",
        "train_000000": "wrong",
        ">96<": ">0<",
        "<difficult>0": "<difficult>1",
    }.items():
        edit(file, old, new)
    dataset = read(tmp_path)
    assert (objects(dataset), dataset[0].annotations.difficult.tolist()) == ([[("car", (10.5, 20, 40, 50))]], [True])


def test_voc_splits_may_overlap(tmp_path):
    save_text(write_voc(tmp_path) / "ImageSets/Main/trainval.txt", "train_000000\nval_000000")
    save_text(tmp_path / "ImageSets/Main/car_train.txt", "train_000000 -1")
    save_text(tmp_path / "classes.txt", "car")
    assert (read(tmp_path).size, read(tmp_path, split="all").size) == (4, 6)
    (tmp_path / "JPEGImages/val_000001.jpg").unlink()
    assert read(tmp_path, "val").missing_images() == [tmp_path / "JPEGImages/val_000001.jpg"]


def test_unpaired_files_are_counted(tmp_path):
    write_sim10k(tmp_path)
    (tmp_path / "VOC2012/JPEGImages/train_000000.jpg").unlink()
    (tmp_path / "VOC2012/Annotations/train_000001.xml").unlink()
    dataset = read(tmp_path)
    assert (dataset.size, dataset.problems) == (2, {UNLISTED: 1, UNUSED_LABELS: 1})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("</size>", "</sise>", "line 3"), (">10<", ">ten<", "object 1.*ten"), ("<xmin>10</xmin>", "", "object 1.*xmin")],
)
def test_bad_xml_is_named(tmp_path, old, new, message):
    edit(write_voc(tmp_path, ONE_CAR) / "Annotations/train_000000.xml", old, new)
    with pytest.raises(UserError, match=rf"train_000000\.xml, {message}"):
        read(tmp_path)


def test_kitti_dont_care_is_a_crowd_of_no_class(tmp_path):
    write_kitti(tmp_path, WITH_CROWD)
    for kind in ("image_2", "label_2"):
        os.renames(tmp_path / "train" / kind, tmp_path / f"data_object_{kind}/training" / kind)
    dataset = read(tmp_path)
    assert (dataset.classes, crowds(dataset)) == (("car",), [(None, GROUP[1])])


def test_bad_kitti_row_is_named(tmp_path):
    edit(write_kitti(tmp_path, WITH_CROWD) / "train/label_2/train_000000.txt", "DontCare 0.00", "DontCare")
    with pytest.raises(UserError, match=r"train_000000\.txt, line 2: found 14 values"):
        read(tmp_path)

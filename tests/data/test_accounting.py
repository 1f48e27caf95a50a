"""Every file is used or named, a wrong path is no cue to guess, and a target gives all its images."""

import shutil

import pytest

from hf_daod.core.errors import UserError
from hf_daod.data.classes import match_classes
from hf_daod.data.cleaning import CROWDED
from hf_daod.data.files import label_files
from hf_daod.data.files.kinds import OTHER_IMAGES, UNLISTED, UNREADABLE_VIDEOS, UNUSED_LABELS, VIDEOS
from hf_daod.data.images.duplicates import shared_images
from hf_daod.data.inspection import DUPLICATES, inspect
from hf_daod.data.listings.unlabelled import ABSENT
from hf_daod.data.opening import LOST_LABELS
from tests import miniatures
from tests.data.reading import CAR, ONE_CAR, names, objects, read
from tests.miniatures import Scene, coco_content, save_image, save_json, save_text, write_images, write_voc, write_yolo

BUS = ("bus", CAR[1])


def label_some(root, file, images):
    return save_json(root / file, coco_content(dict.fromkeys(images, Scene((CAR,)))))


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("labels", [False, True])
def test_heic_and_videos_are_named(tmp_path, caplog, labels, zipped):
    root = write_images(tmp_path / "phone", 2)
    for name in ("IMG_1.HEIC", "IMG_2.heic", "._IMG_1.HEIC", "clip.MOV"):
        save_text(root / name, "content")
    dataset = read(shutil.make_archive(root, "zip", root) if zipped else root, labels=labels)
    assert (len(list(dataset)), dataset.problems) == (2, {OTHER_IMAGES: 2, VIDEOS if zipped else UNREADABLE_VIDEOS: 1})
    assert sorted(dataset.problem_files[OTHER_IMAGES]) == ["IMG_1.HEIC", "IMG_2.heic"]
    assert caplog.text.count("clip.MOV") == 1


def test_a_folder_of_only_heic_names_the_remedy(tmp_path):
    save_text(tmp_path / "a.heic", "content")
    with pytest.raises(UserError, match=r"converted to JPEG.*a\.heic"):
        read(tmp_path)


@pytest.mark.parametrize("write", [write_yolo, write_voc, miniatures.write_kitti, miniatures.write_darknet])
def test_labels_that_miss_most_images_stop_a_labelled_opening(tmp_path, write):
    write(tmp_path, {"train": 4})
    shutil.rmtree(tmp_path / "ImageSets", ignore_errors=True)
    for file in [*tmp_path.rglob("train_00000[123].txt"), *tmp_path.rglob("train_00000[123].xml")]:
        file.rename(file.with_stem(f"cam_{file.stem[-1]}"))
    for location in [tmp_path, *tmp_path.glob("*.yaml")]:
        with pytest.raises(UserError, match=r"3 of 4 images found no label.*train_000001.*3 label files.*cam_1"):
            read(location)
        found = inspect(location)
        assert found.problems[UNUSED_LABELS] == 3 and "cam_3" in found.problem_files[LOST_LABELS][0]
        assert read(location, labels=False).size == 4


@pytest.mark.parametrize("folder", ["labels/train_labels", "lables/train"])
def test_a_misnamed_folder_is_told_with_the_place_that_was_searched(tmp_path, folder):
    write_yolo(tmp_path, {"train": 4})
    (tmp_path / folder).parent.mkdir(exist_ok=True)
    (tmp_path / "labels/train").rename(tmp_path / folder)
    for location in (tmp_path, tmp_path / "data.yaml"):
        with pytest.raises(UserError, match=f"looked for labels/train/train_000000.txt.*{folder}/train_000000.txt"):
            read(location)


def test_one_folder_among_several_may_have_lost_its_labels(tmp_path):
    write_yolo(tmp_path, {"day": 8, "night": 3})
    save_text(tmp_path / "data.yaml", f"train: [images/day, images/night]\nnames: {list(miniatures.CLASSES)}")
    (tmp_path / "labels/night").rename(tmp_path / "labels/nihgt")
    with pytest.raises(UserError, match="3 of 11 images found no label"):
        read(tmp_path)
    shutil.rmtree(tmp_path / "labels/nihgt")
    assert (read(tmp_path).size, read(tmp_path).problems) == (11, {})


def test_a_few_strays_are_named_and_notes_are_no_labels(tmp_path):
    write_yolo(tmp_path)
    (tmp_path / "images/train/train_000001.png").unlink()
    save_text(tmp_path / "calib/train_000000.txt", "P0: 7.2e+02 0.0 6.0e+02 0.0 0.0")
    save_text(tmp_path / "notes.txt", "Taken in 2021, with 2 cameras.")
    save_text(tmp_path / "export.csv", "filename,class,xmin,ymin,xmax,ymax")
    assert read(tmp_path).problem_files == {UNUSED_LABELS: ("export.csv", "labels/train/train_000001.txt")}
    assert read(tmp_path, labels=False).problems == {}


def test_a_partly_labelled_folder_gives_all_its_images_without_labels(tmp_path):
    write_images(tmp_path / "images", 4)
    file = label_some(tmp_path, "labels.json", ["images/000002.png", "images/gone.png"])
    assert read(tmp_path).problems == {UNLISTED: 3}
    target = read(tmp_path, labels=False)
    assert (names(target), target.problems) == ([f"images/00000{n}.png" for n in (2, 0, 1, 3)], {ABSENT: 1})
    assert len({record.id for record in target}) == 4
    assert names(read(file, labels=False)) == ["images/000002.png", "images/gone.png"]


def test_unlisted_images_join_the_training_split_and_no_other(tmp_path):
    write_images(tmp_path / "images", 4)
    label_some(tmp_path, "annotations/train.json", ["000001.png"])
    label_some(tmp_path, "annotations/val.json", ["000000.png"])
    assert names(read(tmp_path, labels=False)) == [f"images/00000{n}.png" for n in (1, 2, 3)]
    assert names(read(tmp_path, "val", labels=False)) == ["images/000000.png"]
    assert (read(tmp_path, labels=False, split="all").size, read(tmp_path).problems) == (4, {UNLISTED: 2})


def test_a_benchmarks_selection_stays(tmp_path):
    root = miniatures.write_cocostyle(tmp_path) / "bdd100k"
    assert read(root, labels=False).size == read(root, labels=False, filter="timeofday=daytime").size == 2


@pytest.mark.parametrize(
    "strays",
    [
        {"meta.json": '{"camera": "x", "images": ["1.png"]}'},
        {"annotations.json": '{"1.png123": {"filename": "1.png", "regions": []}}'},
        {"instances_train.json": '{"images": [{'},
        {"a.json": '{"images": []}', "b.json": '{"images": []}'},
        {"other.json": '{"images": [{"id": 1, "file_name": "elsewhere.png"}]}'},
        {"data.yaml": "names: [a"},
        {"metadata.jsonl": "{", "annotations.xml": "<annotations><"},
    ],
)
def test_stray_files_do_not_matter_to_a_target(tmp_path, strays):
    expected = names(read(write_images(tmp_path)))
    for name, text in strays.items():
        save_text(tmp_path / name, text)
    assert names(read(tmp_path, labels=False)) == expected


def test_a_target_may_fit_two_formats_and_keeps_its_splits(tmp_path):
    write_voc(tmp_path)
    label_some(tmp_path, "all.json", ["val_000000.jpg"])
    assert names(read(tmp_path, labels=False)) == names(read(tmp_path, format="voc"))


@pytest.mark.parametrize(
    "settings",
    ["val: ../fogg/images/val", "val: fogg/images/val", "path: ../fogg\nval: images/val", "val: ROOT/fogg/images/val"],
)
def test_a_wrong_path_is_not_replaced_by_the_images_beside_the_yaml(tmp_path, settings):
    for folder in ("day", "fog"):
        write_yolo(tmp_path / folder, {"val": 1})
    config = save_text(tmp_path / "day/data.yaml", settings.replace("ROOT", str(tmp_path)) + "\nnames: [a]")
    for location, labels in ((config, True), (config.parent, False)):
        with pytest.raises(UserError, match="fogg/images/val, which doesn't exist"):
            read(location, "val", labels)


def test_a_path_that_exists_goes_before_the_images_beside_the_yaml(tmp_path):
    write_yolo(tmp_path / "day", {"val": 1})
    fog = write_yolo(tmp_path / "fog", {"val": [Scene((BUS,))]}, ("bus",))
    save_text(tmp_path / "day/data.yaml", f"path: {fog}\nval: images/val\nnames: [bus]")
    assert objects(read(tmp_path / "day/data.yaml", "val")) == [[BUS]]
    assert [record.image.parents[2] for record in read(tmp_path / "day", "val", labels=False)] == [fog]


def test_a_stale_paths_last_folder_may_lie_beside_the_yaml(tmp_path):
    (write_yolo(tmp_path / "set", ONE_CAR, ("car",)) / "data.yaml").unlink()
    save_text(tmp_path / "data.yaml", "path: /home/someone/project/set\ntrain: images/train\nnames: [car]")
    assert objects(read(tmp_path)) == [[CAR]]


def test_a_missing_image_is_not_replaced_by_another_folders_namesake(tmp_path):
    for name in ("day/1.png", "day/2.png", "night/1.png"):
        save_image(tmp_path / name)
    label_some(tmp_path, "labels.json", ["night/1.png", "night/2.png"])
    assert read(tmp_path).missing_images() == [tmp_path / "night/2.png"]


def test_copies_are_found_within_and_between_datasets(tmp_path):
    source, other = write_yolo(tmp_path / "source", {"train": 3}), tmp_path / "other"
    save_image(other / "own.png")
    for name in ("a.png", "b.png"):
        shutil.copy(source / "images/train/train_000001.png", other / name)
    assert (inspect(source).problems, inspect(other).problem_files) == ({}, {DUPLICATES: ["b.png = a.png"]})
    expected = [(name, "images/train/train_000001.png") for name in ("a.png", "b.png")]
    for copies in (other, shutil.make_archive(other, "zip", other)):
        assert shared_images(read(copies), match_classes(read(source), ["car"])) == expected


@pytest.mark.parametrize(("count", "problems"), [(100, {}), (1200, {CROWDED: 1})])
def test_more_objects_than_scores_count_are_told(tmp_path, count, problems):
    assert read(miniatures.write_coco(tmp_path, {"train": [Scene((CAR,) * count)]})).problems == problems


def test_a_file_that_exhausts_the_memory_is_named(tmp_path, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr(label_files, "read_bytes", exhausted)
    with pytest.raises(UserError, match=r"too little memory to read .*instances_train\.json"):
        read(miniatures.write_coco(tmp_path))

"""Nothing in a folder or a table goes unused without a word."""

import io
import stat
import zipfile

import datasets
import numpy as np
import pytest
from PIL import Image

import hf_daod
from hf_daod import UserError
from hf_daod.data.files.cache import cached_arrays
from hf_daod.data.files.kinds import OTHER_FILES, SEVERAL_PAGES
from hf_daod.data.images import scenes
from tests.data.reading import names, read
from tests.miniatures import Scene, save_image, save_json, save_text, write_images
from tests.reference import DETECTOR


def png(seed):
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (32, 32, 3), np.uint8)).save(
        file := io.BytesIO(), "PNG"
    )
    return file.getvalue()


def test_unused_files_and_pages_are_named_whatever_their_suffix(tmp_path):
    write_images(tmp_path, 2)
    for name in ("ch1.xyz", "IMG_1", "README.md"):
        save_text(tmp_path / name, "?")
    first, second = (Image.open(io.BytesIO(png(seed))) for seed in (0, 1))
    for name in ("a.gif", "b.tif", "c.webp", "d.png"):
        first.save(tmp_path / name, save_all=True, append_images=[second])
    first.save(tmp_path / "pyramid.tif", save_all=True, append_images=[first.reduce(2)])
    files = read(tmp_path, labels=False).problem_files
    assert files == {OTHER_FILES: ("IMG_1", "ch1.xyz"), SEVERAL_PAGES: files[SEVERAL_PAGES]}
    assert sorted(files[SEVERAL_PAGES]) == ["a.gif", "b.tif", "c.webp", "d.png"]


def test_archives_go_before_a_thumbnail_but_not_before_what_was_unpacked_from_them(tmp_path):
    save_image(tmp_path / "thumbnail.jpg"), save_json(tmp_path / "split_name_to_num_samples.json", {"train": 3})
    with zipfile.ZipFile(tmp_path / "train.zip", "w") as archive:
        for number in range(3):
            archive.writestr(f"{number}.png", png(number))
    dataset = read(tmp_path, labels=False)
    assert dataset.size == 3 and ["thumbnail.jpg"] in map(list, dataset.problem_files.values())
    zipfile.ZipFile(tmp_path / "train.zip").extract("0.png", tmp_path)
    assert names(read(tmp_path, labels=False)) == ["0.png", "thumbnail.jpg"]


def test_labelled_images_go_before_a_larger_archive(tmp_path):
    save_image(tmp_path / "images/a.jpg"), save_text(tmp_path / "labels/a.txt", "0 0.5 0.5 0.2 0.2")
    save_text(tmp_path / "classes.txt", "car")
    with zipfile.ZipFile(tmp_path / "more.zip", "w") as archive:
        for number in range(3):
            archive.writestr(f"{number}.png", png(number))
    dataset = read(tmp_path)
    assert (dataset.size, dataset.classes) == (1, ("car",))
    assert dataset.problem_files[OTHER_FILES] == ("more.zip",)


@pytest.mark.parametrize("stems", [["1", "2", "10"], ["003", "001", "002"], ["img1", "img2", "img10"]])
def test_ultralytics_ids_are_the_files_stems(tmp_path, stems):
    save_text(tmp_path / "data/classes.txt", "car")
    found = []
    for place, stem in enumerate(stems):
        save_image(tmp_path / f"data/images/{stem}.jpg", Scene((), size=(100, 100)))
        save_text(tmp_path / f"data/labels/{stem}.txt", f"0 {0.1 + 0.3 * place} 0.5 0.2 0.2")
        id_ = int(stem) if stem.isdecimal() else stem
        found.append({"image_id": id_, "category_id": 1, "bbox": [30 * place, 40, 20, 20], "score": 0.9})
    assert hf_daod.evaluate(tmp_path / "data", detections=save_json(tmp_path / "found.json", found)).AP50 == 100


@pytest.mark.parametrize("columns", [{"faces": [{"bbox": [[1, 1, 9, 9]]}]}, {"bboxes": [[[1, 1, 9, 9]]]}])
def test_columns_that_look_like_labels_are_named(columns):
    table = datasets.Dataset.from_dict({"image": [png(0)], **columns}).cast_column("image", datasets.Image())
    with pytest.raises(UserError, match=rf"--objects_column.*\({next(iter(columns))}\)"):
        hf_daod.evaluate(table, DETECTOR)


def test_a_filter_by_index_counts_over_all_shards():
    table = datasets.Dataset.from_dict({"image": list(map(png, range(16)))}).cast_column("image", datasets.Image())
    first = table.to_iterable_dataset(4).filter(lambda row, index: index < 3, with_indices=True)
    assert len(list(read(first, labels=False))) == 3


@pytest.mark.parametrize("folder", ["", "images/"])
def test_numbered_frames_are_parted_by_their_content_in_any_folder(folder):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 24, 24), np.uint8)
    found = scenes.Thumbnails([f"{folder}frame_{n:06}.png" for n in range(12)], pixels.repeat(2, 0)).scenes()
    assert found.tolist() == np.arange(6).repeat(2).tolist()


def test_among_thousands_every_near_copy_is_found_and_no_other():
    rng = np.random.default_rng(0)
    originals = rng.integers(20, 236, (3000, 24, 24))
    pixels = np.vstack([originals, originals[:500] + rng.integers(-18, 19, (500, 24, 24))]).astype(np.uint8)
    found = scenes.Thumbnails([f"{n}.png" for n in range(3500)], pixels).scenes()
    assert len(set(found)) == 3000 and (found[:500] == found[3000:]).all()


def test_the_cache_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DAOD_CACHE", str(tmp_path))
    cached_arrays("thumbnails", [__file__], lambda: {"pixels": np.zeros(1)})
    assert [stat.S_IMODE(file.stat().st_mode) for file in tmp_path.rglob("*.npz")] == [0o600]

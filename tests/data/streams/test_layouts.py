import gzip
import io
import json
import tarfile
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from hf_daod.core.errors import UserError
from hf_daod.data.images.decoding import UnreadableImage, decode
from hf_daod.data.opening import open_dataset
from hf_daod.data.options import DataOptions
from hf_daod.data.streams.opening import handles
from tests.data.streams import miniatures
from tests.data.streams.miniatures import CLASSES, bdd100k_files, frames, parquet, parquet_of, tar_of, zip_of
from tests.data.streams.reading import LAYOUTS, content, number, opened, written
from tests.loopback_hub import publish_bdd100k

FRAMES = frames(24)
IMAGE = FRAMES[0].content


def numbers(dataset):
    return [number(record) for record in dataset]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("local", [False, True])
def test_every_layout_gives_the_same_records(hub, tmp_path, small_blocks, layout, local):
    if local:
        dataset = opened(written(tmp_path / "bdd [é]", bdd100k_files(24, layout, validation=4)))
    else:
        dataset = opened(publish_bdd100k(hub, "org/bdd", 24, layout, validation=4))
    assert (dataset.name, dataset.format, dataset.classes) == ("bdd [é]" if local else "org/bdd", layout, CLASSES)
    assert dataset.category_ids == ((0, 1, 2) if layout == "parquet" else (1, 2, 3))
    assert dataset.size == (None if layout == "webdataset" else 24)
    for position, (record, frame) in enumerate(zip(dataset, FRAMES, strict=True), 1):
        assert (record.id, number(record), content(record)) == (position, position - 1, frame.content)
        corners = [[x, y, x + width, y + height] for x, y, width, height in frame.boxes]
        np.testing.assert_allclose(record.annotations.boxes, corners, rtol=0, atol=1e-9)
        assert record.annotations.labels.tolist() == frame.labels


def test_other_formats_of_datasets_are_read_too(hub, tmp_path):
    rows = [{"image": f"images/{frame.name}", "objects": frame.objects} for frame in FRAMES[:2]]
    card = "---\nconfigs:\n- {config_name: default, data_files: rows.jsonl}\n---"
    linked = {row["image"]: frame.content for row, frame in zip(rows, FRAMES, strict=False)}
    hub.publish("org/json", linked | {"rows.jsonl": "\n".join(map(json.dumps, rows)), "README.md": card})
    hub.publish("org/gzip", {"a.tar.gz": gzip.compress(miniatures.webdataset(FRAMES[:2]))})
    miniatures.dataset(FRAMES[:2]).save_to_disk(tmp_path / "saved")
    for location in ("hf://datasets/org/json", "hf://datasets/org/gzip", tmp_path / "saved"):
        records = list(open_dataset(location, DataOptions(box_format="xywh")))
        assert [(content(record), record.annotations.labels.tolist()) for record in records] == [
            (frame.content, frame.labels) for frame in FRAMES[:2]
        ]


def test_values_are_not_cast_to_the_types_of_the_first_rows(tmp_path):
    whole = [replace(frame, boxes=[[1, 1, 5, 5]] * 2) for frame in FRAMES[:6]]
    last = replace(FRAMES[6], boxes=[[1.5, 1.5, 5.0, 5.0]] * 2)
    written(tmp_path, {"a[1].tar": miniatures.webdataset([*whole, last])})
    assert list(opened(tmp_path, box_format="xywh"))[-1].annotations.boxes[0].tolist() == [1.5, 1.5, 6.5, 6.5]


def test_each_parquet_file_has_its_own_class_numbers(tmp_path, monkeypatch):
    written(tmp_path, {"a.parquet": parquet(FRAMES[:1])})
    monkeypatch.setattr(miniatures, "CLASSES", CLASSES[::-1])
    written(tmp_path, {"b.parquet": parquet(FRAMES[:1])})
    assert [record.annotations.labels.tolist() for record in opened(tmp_path, box_format="xywh")] == [[0, 1], [2, 1]]


@pytest.mark.parametrize(
    "index",
    [
        {"metadata.csv": "file_name,day\n0.jpg,2024-05-01\n1.jpg,2024-05-02"},
        {
            "metadata.jsonl": "\n".join(
                json.dumps({"file_name": f"{n}.jpg", "day": f"2024-05-0{n + 1}"}) for n in (0, 1)
            )
        },
    ],
)
def test_an_image_folders_index_gives_attributes_as_written(hub, index):
    hub.publish("org/days", {"0.jpg": IMAGE, "1.jpg": IMAGE} | index)
    assert numbers(opened("hf://datasets/org/days", filter="day=2024-05-02")) == [1]


def test_many_parquet_files_are_not_all_asked_at_the_start(hub, monkeypatch):
    monkeypatch.setattr("hf_daod.data.streams.parquet._MOST_FOOTERS", 2)
    dataset = opened(publish_bdd100k(hub, images=24), labels=False)
    assert (dataset.size, hub.bytes_sent("00002-of")) == (None, 0)
    assert numbers(dataset) == list(range(24))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_filtered_out_images_are_never_opened_or_fetched(hub, monkeypatch, layout):
    from PIL import Image

    address = publish_bdd100k(hub, images=24, layout=layout, corrupt=("night", "dawn/dusk"))
    seen, open_image = [], Image.open
    monkeypatch.setattr(Image, "open", lambda file: seen.append(file.getvalue()) or open_image(file))
    records = list(opened(address, filter="timeofday=Daytime"))
    assert [number(record) for record in records] == list(range(0, 24, 2))
    assert {decode(record).size for record in records} == {(96, 64)}
    assert set(seen) == {frame.content for frame in FRAMES[::2]}
    assert not any(hub.bytes_sent(frame.name) for frame in FRAMES[1::2])


@pytest.mark.parametrize("layout", ["zip", "imagefolder", "fiftyone"])
def test_an_image_file_is_fetched_only_on_demand_and_in_one_request(hub, layout):
    dataset = opened(publish_bdd100k(hub, images=24, layout=layout), box_format="xywh")
    hub.requests.clear()
    records = list(dataset)
    assert not hub.requests
    assert records[5].image() == FRAMES[5].content
    assert len(hub.requests) == 1
    assert hub.bytes_sent() < len(FRAMES[5].content) + 100


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_filter_that_keeps_nothing_is_an_error(hub, layout):
    address = publish_bdd100k(hub, images=8, layout=layout)
    with pytest.raises(UserError, match=r"timeofday=noon.*org/bdd100k.*dawn/dusk, daytime, night"):
        opened(address, filter="timeofday=noon")
    with pytest.raises(UserError, match=r"--filter.*weather"):
        opened(address, filter="weather=clear")


def test_a_row_group_without_a_match_is_not_downloaded(hub):
    large = frames(8, size=(640, 480))
    hub.publish("org/sorted", {"a.parquet": parquet([*large[::2], *large[2::4], large[1], large[5]], group_rows=2)})
    assert numbers(opened("hf://datasets/org/sorted", labels=False, filter="timeofday=night")) == [1, 5]
    assert hub.bytes_sent() < 2.5 * len(large[1].content) + 2**16  # with the footer


def test_a_filter_reaches_nested_and_numbered_attributes(tmp_path):
    import datasets

    features = datasets.Features(
        image=datasets.Image(),
        attributes={"weather": datasets.ClassLabel(names=["rain", "sun"]), "lanes": datasets.Value("int8")},
    )
    rows = [
        {"image": {"bytes": IMAGE, "path": f"/home/ada/{n}.jpg"}, "attributes": {"weather": n % 2, "lanes": n // 2}}
        for n in range(4)
    ]
    folder = written(tmp_path, {"a.parquet": parquet_of(rows, features=features)})
    assert [record.name for record in opened(folder, filter="weather=sun,lanes=1")] == ["3.jpg"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_without_labels_there_are_no_annotations(hub, layout):
    dataset = opened(publish_bdd100k(hub, images=6, layout=layout), labels=False)
    assert dataset.classes == ()
    assert [record.annotations for record in dataset] == [None] * 6


@pytest.mark.parametrize(
    "files",
    [
        {"a.parquet": parquet_of([{"jpeg": IMAGE}]), "preview.png": IMAGE},
        {"a.zip": zip_of({"x/a.JPG": IMAGE, "__MACOSX/x/._a.JPG": b"", "x/Thumbs.db": b""})},
        {"a.tar": tar_of({"./._a.jpg": b"", "./a.jpg": IMAGE, "./notes.txt": b""})},
        {"x/a b#?.jpg": IMAGE, ".cache/b.jpg": b""},
    ],
)
def test_images_alone_are_a_dataset(hub, files):
    hub.publish("org/plain", files)
    assert [(content(record), record.annotations) for record in opened("hf://datasets/org/plain")] == [(IMAGE, None)]


@pytest.mark.parametrize("layout", LAYOUTS[:4])
def test_the_purpose_or_the_option_chooses_the_split(hub, layout):
    address = publish_bdd100k(hub, images=6, layout=layout, validation=3)
    assert numbers(opened(address, labels=False, purpose="val")) == [6, 7, 8]
    joined = opened(address, labels=False, split="val+train")
    assert numbers(joined) == [6, 7, 8, *range(6)]
    assert joined.splits == (
        {"validation": None, "train": None} if layout == "webdataset" else {"validation": 3, "train": 6}
    )
    with pytest.raises(UserError, match=r"no split 'test'.*train, validation"):
        opened(address, split="test")


def test_folders_in_a_zip_and_fiftyones_tags_are_splits(tmp_path):
    archive = zip_of({"images/train/0.jpg": IMAGE, "images/val/1.jpg": IMAGE})
    samples = [
        miniatures.fiftyone_sample(frame) | {"tags": ["hard", tag]}
        for frame, tag in zip(FRAMES, ["train", "validation"], strict=False)
    ]
    for name, files in {"zip": {"train_val.zip": archive}, "tags": miniatures.fiftyone(FRAMES[:2], samples)}.items():
        folder = written(tmp_path / name, files)
        assert [numbers(opened(folder, purpose=purpose)) for purpose in ("train", "val")] == [[0], [1]]


def test_the_card_declares_subsets_and_their_splits(hub):
    card = """---
configs:
- config_name: clear
  data_files:
  - {split: train, path: clear/a*}
  - {split: validation, path: [clear/b.parquet]}
- {config_name: fog, data_dir: fog}
---"""
    paths = ["clear/a.parquet", "clear/b.parquet", "fog/train.parquet", "fog/val.parquet"]
    hub.publish(
        "org/two", {path: parquet([frame]) for path, frame in zip(paths, FRAMES, strict=False)} | {"README.md": card}
    )
    found = [
        numbers(opened("hf://datasets/org/two", labels=False, subset=subset, purpose=purpose))
        for subset in ("clear", "fog")
        for purpose in ("train", "val")
    ]
    assert found == [[0], [1], [2], [3]]
    for subset in (None, "rain"):
        with pytest.raises(UserError, match="`subset` to one of: clear, fog"):
            opened("hf://datasets/org/two", subset=subset)


def test_a_listing_of_several_pages_is_read_whole(hub):
    hub.publish("org/many", {f"{n}.jpg": IMAGE for n in range(1200)})
    assert opened("hf://datasets/org/many").size == 1200


@pytest.mark.parametrize(
    ("files", "remedy", "option"),
    [
        ({"a.parquet": parquet_of([{"left": b"", "right": IMAGE}])}, "left, right", {"image_column": "right"}),
        ({"a.tar": tar_of({"a.mask.png": b"", "a.jpg": IMAGE})}, "mask.png, jpg", {"image_column": "jpg"}),
        ({"a.parquet": parquet_of([{"a": 1}]), "a.zip": zip_of({"a.jpg": IMAGE})}, "parquet, zip", {"format": "zip"}),
    ],
)
def test_what_is_ambiguous_asks_for_the_option(tmp_path, files, remedy, option):
    with pytest.raises(UserError, match=remedy) as error:
        opened(written(tmp_path, files))
    assert next(iter(option)) in str(error.value)
    assert [content(record) for record in opened(tmp_path, **option)] == [IMAGE]


def test_fiftyone_without_sizes_or_with_two_sets_of_boxes(hub):
    sample = miniatures.fiftyone_sample(FRAMES[0]) | {"metadata": None, "predictions": {"detections": []}}
    hub.publish(
        "org/two", miniatures.fiftyone(FRAMES[:2], [sample, {"filepath": "data/000001.jpg", "detections": None}])
    )
    with pytest.raises(UserError, match="detections, predictions"):
        opened("hf://datasets/org/two")
    boxed, bare = opened("hf://datasets/org/two", objects_column="detections")
    np.testing.assert_allclose(boxed.annotations.boxes[:, :2], np.array(FRAMES[0].boxes)[:, :2])
    assert bare.annotations.boxes.shape == (0, 4)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.parquet": parquet(FRAMES[:2])[:-20]}, "Can't read a.parquet in .*Parquet"),
        ({"a.parquet": b""}, "Can't read a.parquet in .*Parquet"),
        ({"a.parquet": parquet([])}, "holds no images"),
        ({"a.parquet": parquet_of([{"image": "a.jpg"}])}, "must be embedded"),
        ({"a.zip": zip_of({"a.jpg": IMAGE})[:-30]}, "a.zip in .* no whole zip"),
        ({"a.zip": zip_of({"a.txt": b""})}, "holds no images"),
        ({"a.tar": tar_of({"a.jpg": IMAGE})[:900]}, "Can't read a.tar in .*(end of data|breaks off)"),
        (
            {"a.tar": tar_of({"a.jpg": IMAGE, "b.jpg": IMAGE})[: 512 + -(-len(IMAGE) // 512) * 512]},
            "Can't read a.tar in .*(end of data|breaks off)",
        ),
        ({"a.tar": tar_of({"a.jpg": IMAGE, "a.json": b"{"})}, "Can't read a.tar in .*Expecting property name"),
        ({"a.7z": b"x"}, "nothing that can be streamed"),
        ({"samples.json": "{"}, "samples.json in .* malformed"),
        ({"samples.json": json.dumps({"samples": [{"filepath": "../a.jpg"}]})}, "lists the image ../a.jpg"),
        ({"a.jpg": IMAGE, "metadata.jsonl": '{"file_name": "a.jpg"}\n{'}, "metadata.jsonl in .*JSON parse error"),
        ({"a.jpg": IMAGE, "README.md": "---\nconfigs: [\n---\n"}, "README.md in .* malformed"),
    ],
)
def test_a_bad_file_is_named(hub, files, message):
    hub.publish("org/bad", files)
    with pytest.raises(UserError, match=message):
        opened("hf://datasets/org/bad")


@pytest.mark.parametrize("damage", [b"?" * 8, bytes(512)], ids=["garbled", "zeroed"])
def test_a_damaged_header_inside_a_tar_is_an_error(tmp_path, damage):
    names = [f"{'long' * 30}{n}.jpg" for n in range(12)]  # each has a second header for its name
    whole = tar_of(dict.fromkeys(names, IMAGE))
    assert [record.name for record in opened(written(tmp_path, {"a.tar": whole}), labels=False)] == names
    for member in tarfile.open(fileobj=io.BytesIO(whole)).getmembers()[1::5]:  # noqa: SIM115
        written(tmp_path, {"a.tar": whole[: member.offset] + damage + whole[member.offset + len(damage) :]})
        with pytest.raises(UserError, match=f"a.tar in .*header at byte {member.offset:,} is damaged"):
            list(opened(tmp_path, labels=False))


def test_a_local_index_may_lie_beside_the_images_folder(tmp_path):
    line = {"file_name": "../images/a.jpg", "objects": {"bbox": [[1, 2, 30, 40]], "category": ["car"]}}
    written(tmp_path, {"images/a.jpg": IMAGE, "labels/metadata.jsonl": json.dumps(line)})
    for place in (tmp_path, tmp_path / "labels", tmp_path / "labels" / "metadata.jsonl"):
        (record,) = open_dataset(place, DataOptions(box_format="xyxy"))
        assert decode(record).size == (96, 64) and record.annotations.boxes.tolist() == [[1, 2, 30, 40]]


@pytest.mark.parametrize("layout", ["parquet", "zip"])
def test_a_damaged_image_is_left_for_the_decoder_to_report(tmp_path, layout):
    stored = zip_of({frame.name: frame.content for frame in FRAMES[:2]}, zipfile.ZIP_STORED)
    files = {"a.zip": stored.replace(FRAMES[1].content, FRAMES[1].content[::-1])}
    if layout == "parquet":
        files = {"a.parquet": parquet(frames(2, corrupt=["night"]))}
    whole, damaged = opened(written(tmp_path, files), box_format="xywh")
    assert decode(whole).size == (96, 64)
    with pytest.raises(UnreadableImage, match=r"000001\.jpg"):
        decode(damaged)


@pytest.mark.parametrize(
    ("names", "streamed"),
    [
        (["data/train-0.parquet", "README.md", "dataset_infos.json"], True),
        (["a.tar", "b.tar", "_info.json", "LICENSE.txt"], True),
        (["a.zip", ".DS_Store"], True),
        (["samples.json", "data/a.jpg"], True),
        (["a.parquet", "b.parquet", "preview.png"], True),
        (["images/a.jpg", "images.zip"], False),
        (["a.mp4", "b.MOV", "clips.zip"], False),
        (["labels/train.json", "labels.zip"], False),
        (["a.jpg", "b.jpg", "metadata.parquet"], False),
        (["a.jpg"], False),
        ([], False),
    ],
)
def test_a_stray_archive_does_not_make_a_folder_a_stream(tmp_path, names, streamed):
    assert handles(written(tmp_path, dict.fromkeys(names, b"content"))) is streamed


def test_addresses_and_single_files_are_streams(tmp_path):
    written(tmp_path, {"a.parquet": parquet(FRAMES[:2]), "b.parquet": parquet(FRAMES[2:4]), "a.json": "{}"})
    assert all(map(handles, ["hf://datasets/a/b", Path("hf://datasets/a/b"), tmp_path / "a.parquet"]))
    assert not any(map(handles, [tmp_path / "a.json", tmp_path / "missing.zip"]))
    assert numbers(opened(tmp_path / "b.parquet", labels=False)) == [2, 3]


def test_a_zip_of_foggy_cityscapes_gives_each_scene_once(tmp_path):
    names = [f"train/ulm/ulm_0_0_leftImg8bit_foggy_beta_{density}.png" for density in (0.005, 0.01, 0.02)]
    written(tmp_path, {"foggy.zip": zip_of(dict.fromkeys(names, IMAGE))})
    assert [[record.name for record in opened(tmp_path, fog=fog)] for fog in (0.01, None)] == [names[1:2], names[2:]]


def test_an_image_without_metadata_is_no_empty_scene(tmp_path):
    written(tmp_path, miniatures.image_folder(FRAMES[:2]) | {FRAMES[2].name: FRAMES[2].content})
    assert numbers(opened(tmp_path, box_format="xywh")) == [0, 1]
    assert numbers(opened(tmp_path, labels=False)) == [0, 1, 2]


def test_open_dataset_hands_streams_over(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(written(tmp_path, {"sets/a.parquet": parquet(FRAMES[:3])})))
    assert numbers(open_dataset("~/sets", labels=False)) == [0, 1, 2]
    assert numbers(open_dataset(publish_bdd100k(hub, images=3), labels=False)) == [0, 1, 2]

import json
import shutil
from fractions import Fraction
from itertools import islice

import av
import numpy as np
import pytest
from PIL import Image

import hf_daod
from hf_daod import UserError
from hf_daod.data.files.kinds import UNREADABLE_VIDEOS, VIDEOS
from hf_daod.data.images.decoding import decode
from hf_daod.data.video.frames import CUT_OFF, DAMAGED
from tests.data.reading import ONE_CAR, names, read
from tests.miniatures import save_text, write_coco, write_images
from tests.videos import HEIGHT, RATE, WIDTH, counting, number_in, write_video


def frames(path, **options):
    return read(path, labels=False, **options)


def numbers(records):
    return [number_in(decode(record)) for record in records]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Site A: [1].MP4", {}),
        ("open.mp4", {"options": {"x264-params": "open-gop=1:scenecut=0:b-adapt=0"}}),
        ("refresh.mp4", {"options": {"x264-params": "intra-refresh=1:bframes=0:scenecut=0"}}),
        ("deep.mkv", {"pix_fmt": "yuv420p10le"}),
        ("a.ts", {}),
        ("a.avi", {}),
        ("a.h264", {}),
        ("a.mpg", {"codec": "mpeg2video", "options": {"bf": "2"}}),
        ("a.webm", {"codec": "libvpx-vp9", "options": {"deadline": "realtime"}}),
    ],
)
def test_the_right_frames_come_in_order_and_at_random(tmp_path, name, settings):
    dataset = frames(write_video(tmp_path / name, counting(50), **settings), frame_rate=4)
    wanted = [0, 7, 13, 19, 25, 32, 38, 44]
    assert numbers(dataset) == wanted and not dataset.problems
    assert [record.image.time for record in dataset] == pytest.approx(np.divide(wanted, RATE))
    assert names(dataset)[1] == f"{name}#t=0.280"
    shuffled = [record for record, _ in islice(dataset.endless(seed=1), 8)]
    assert numbers(shuffled) == [round(record.image.time * RATE) for record in shuffled] != wanted
    assert sorted(numbers(shuffled)) == wanted


def test_tags_that_are_no_unicode_are_passed_over(tmp_path):
    path = write_video(tmp_path / "a%d.mkv", counting(5))
    content = path.read_bytes()
    assert b"Lavf" in content
    path.write_bytes(content.replace(b"Lavf", b"L\xe9\xff\xfe"))
    assert numbers(frames(path, frame_rate=RATE)) == list(range(5))


def test_a_variable_rate_gives_true_times_and_no_frame_twice(tmp_path):
    path = write_video(tmp_path / "a.mp4", counting(6), times=[0, 0.1, 0.2, 3, 3.05, 3.6])
    assert [(number_in(decode(each)), each.image.time) for each in frames(path, frame_rate=2)] == [
        (0, 0),
        (3, 3),
        (5, 3.6),
    ]
    assert numbers(frames(path)) == list(range(6))  # short footage gives all


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_phones_rotation_is_applied(tmp_path, turns):
    picture = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    picture[:16, :32] = 200, 40, 40
    (record,) = frames(write_video(tmp_path / "a.mov", [picture], rotation=90 * turns))
    image = decode(record)
    assert image.size == record.size and np.abs(np.asarray(image) - np.rot90(picture, turns).astype(int)).mean() < 2


def test_wide_pixels_are_stretched_and_fields_are_not_combed(tmp_path):
    picture = np.full((HEIGHT, WIDTH, 3), 40, np.uint8)
    picture[1::2] = 200  # the other field
    options = {"x264-params": "tff=1"}
    path = write_video(tmp_path / "a.mp4", [picture] * 3, options=options, sample_aspect_ratio=Fraction(4, 3))
    image = decode(frames(path)[2])
    assert image.size == (128, HEIGHT) and np.abs(np.asarray(image, int) - 40).max() < 8


def still_camera(count):
    scene = Image.fromarray(np.random.default_rng(0).integers(60, 160, (6, 10, 3), np.uint8)).resize((160, 96))
    return (np.asarray(scene) + np.random.default_rng(1).normal(0, 3, (count, 96, 160, 1))).astype(np.uint8)


def test_still_frames_are_dropped_and_a_small_object_is_not(tmp_path):
    pictures = still_camera(130)
    for second in (23, 24, 25):
        pictures[second, 50:55, 4 * second : 4 * second + 5] += 60
    path = write_video(tmp_path / "a.mp4", pictures, rate=1)
    wanted = [0, 23, 24, 25, 26, 60, 120]  # with one frame of each minute
    assert [record.image.time for record in frames(path)] == wanted
    assert len(list(frames(path, still_frames="keep"))) == 130
    drawn = [(record.image.time, cursor) for record, cursor in islice(frames(path).endless(seed=3), 14)]
    assert sorted(time for time, _ in drawn) == sorted(wanted * 2)
    resumed = frames(path).endless(seed=3, cursor=json.loads(json.dumps(drawn[4][1])))
    assert [(record.image.time, cursor) for record, cursor in islice(resumed, 9)] == drawn[5:]
    (video,) = hf_daod.inspect(path).as_json()["videos"]
    assert video == {"name": "a.mp4", "seconds": 130, "frames": 130, "sampled": 130, "still": 123}


def test_slow_movement_adds_up(tmp_path):
    pictures = still_camera(60)
    for number, picture in enumerate(pictures):
        picture[40:56, 40:56] += number  # too little from one frame to the next
    assert 4 <= len(list(frames(write_video(tmp_path / "a.mp4", pictures)))) <= 12


def noisy_counting(count):
    """Frames of enough bytes that damage to the file falls into a few of them."""
    return counting(count) + np.random.default_rng(0).integers(0, 30, (count, HEIGHT, WIDTH, 1), np.uint8)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_cut_off_file_gives_what_it_has_and_says_so(tmp_path, caplog, name):
    path = write_video(tmp_path / name, noisy_counting(50), options={"bf": "0"})
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    found = numbers(dataset := frames(path))
    assert found == list(range(len(found))) and 20 <= len(found) <= 35
    assert dataset.problems == {CUT_OFF: 1} and f"{CUT_OFF}: 1 ({name})" in caplog.text


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_frames_after_damage_are_read(tmp_path, caplog, name):
    path = write_video(tmp_path / name, noisy_counting(50))
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) * 6 // 10] = bytes(len(content) * 6 // 10 - len(content) // 2)
    path.write_bytes(content)
    found = numbers(dataset := frames(path))
    assert found[:18] == list(range(18)) and found[-10:] == list(range(40, 50)) and len(found) < 50
    assert dataset.problems == {DAMAGED: 1} and "damage" in caplog.text
    assert len(numbers(record for record, _ in islice(frames(path).endless(seed=0), 50))) == 50


def write_sound(path):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 2048), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode()])


def test_a_file_without_frames_names_its_cause(tmp_path):
    write_sound(tmp_path / "sound.mp4")
    whole = write_video(tmp_path / "whole.mov", noisy_counting(10))
    (tmp_path / "cut.mov").write_bytes(whole.read_bytes()[:2000])
    save_text(tmp_path / "empty.mkv", "")
    save_text(tmp_path / "list.mp4", "ffconcat version 1.0\nfile whole.mov\n")
    causes = {"sound.mp4": "only sound", "cut.mov": "lacks its index", "empty.mkv": "no video", "list.mp4": "no video"}
    for name, cause in causes.items():
        with pytest.raises(UserError, match=f"{name}: .*{cause}"):
            frames(tmp_path / name)
    folder = frames(tmp_path)
    assert folder.size == 10 and sorted(folder.problem_files[UNREADABLE_VIDEOS]) == sorted(causes)
    with pytest.raises(UserError, match="--frame_rate must be positive"):
        frames(whole, frame_rate=-1)


def test_a_folder_gives_images_and_videos_by_split(tmp_path):
    write_images(tmp_path / "train", 2)
    shutil.copy(write_video(tmp_path / "train/a.mp4", counting(2)), write_images(tmp_path / "val", 1) / "b.mp4")
    dataset = frames(tmp_path)
    assert names(dataset)[2:] == ["train/a.mp4#t=0.000", "train/a.mp4#t=0.040"] and not dataset.problems
    assert [record.id for record in dataset] == [1, 2, 3, 4] and dataset.format == "images + video"
    without = frames(tmp_path, frame_rate=0)
    assert (without.size, without.problems) == (2, {VIDEOS: 1})
    assert hf_daod.inspect(tmp_path, sheet=tmp_path.with_suffix(".png")).images == 7


def test_videos_beside_labels_are_only_named(tmp_path):
    write_video(write_coco(tmp_path, ONE_CAR) / "raw.mp4", counting(2))
    assert (frames(tmp_path).size, frames(tmp_path).problems) == (1, {VIDEOS: 1})

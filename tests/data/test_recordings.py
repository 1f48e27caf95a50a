"""Footage as cameras and recorders write it."""

import json
import shutil
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import hf_daod
from hf_daod.data.external_labels import ExternallyLabelled
from hf_daod.data.images.decoding import decode
from hf_daod.data.indexed import listed
from hf_daod.data.video.frames import OTHER_TRACKS
from tests.data.reading import read
from tests.miniatures import save_text
from tests.reference import DETECTOR
from tests.runs import adapt
from tests.videos import counting, number_in, write_video

RECORDINGS = Path(__file__).parents[1] / "fixtures" / "recordings"


def every_frame(path):
    return read(path, labels=False, frame_rate=1000, still_frames="keep")


def pixels(records):
    return np.array([np.asarray(decode(record)) for record in records], int)


def write_planes(path, values, format, **tags):
    """Lossless, with even colour."""
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1", 10)
        stream.height, stream.width, stream.pix_fmt = *values[0].shape, format
        for name, tag in tags.items():
            setattr(stream.codec_context, name, tag)
        for number, own in enumerate(values):
            frame = av.VideoFrame(stream.width, stream.height, format)
            for place, plane in enumerate(frame.planes):
                rows = np.frombuffer(plane, own.dtype).reshape(plane.height, -1)
                rows[:, : plane.width] = 2 ** (frame.format.components[0].bits - 1) if place else own
            frame.pts, frame.time_base = number, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("a.h265", {"codec": "libx265", "options": {"x265-params": "log-level=none:b-adapt=0:scenecut=0:pools=none"}}),
        ("a.h264", {"options": {"x264-params": "open-gop=1:scenecut=0:b-adapt=0"}}),
        ("a.avi", {"codec": "mpeg4", "options": {"bf": "2"}}),
    ],
)
def test_frames_shown_before_their_keyframe_are_all_read_and_counted_from_0(tmp_path, name, settings):
    dataset = every_frame(write_video(tmp_path / name, counting(60), **settings))
    for records in (list(dataset), list(listed(dataset))):
        assert [number_in(decode(own)) for own in records] == [own.image.number for own in records] == list(range(60))
    sparse = list(read(tmp_path / name, labels=False, frame_rate=1.3))
    assert [number_in(decode(own)) for own in sparse] == [own.image.number for own in sparse] and len(sparse) == 4


@pytest.mark.parametrize("name", ["ch1.dav", "camcorder.MOD", "ipcam.mjpeg", "bt2020cl.ts"])
def test_a_recorders_file_gives_all_frames_in_any_order(tmp_path, name):
    shutil.copy(RECORDINGS / name, tmp_path)
    dataset = every_frame(tmp_path)
    in_order = pixels(dataset)
    assert len(in_order) == 30 and not dataset.problems
    np.testing.assert_array_equal(pixels(listed(dataset)), in_order)


def test_a_second_camera_in_a_file_is_named():
    assert every_frame(RECORDINGS / "twocam.avi").problem_files[OTHER_TRACKS] == ["twocam.avi"]


def test_a_thermal_clip_has_one_stretch_as_a_deep_image_of_all_its_frames_would(tmp_path):
    values = (np.random.default_rng(0).integers(7000, 7200, (5, 32, 48)) + 60 * np.arange(5)[:, None, None]).astype(
        "<u2"
    )
    Image.fromarray(np.vstack(values)).save(tmp_path / "all.png")
    video = write_planes(tmp_path / "thermal.mkv", values, "gray16le")
    np.testing.assert_array_equal(np.vstack(pixels(read(video, labels=False))), pixels(read(tmp_path / "all.png"))[0])


@pytest.mark.parametrize("transfer", [pytest.param(16, id="PQ"), pytest.param(18, id="HLG", marks=pytest.mark.slow)])
def test_hdr_keeps_its_highlights(tmp_path, transfer):
    steps = np.tile(np.linspace(600, 900, 6).astype("<u2").repeat(8), (1, 16, 1))
    video = write_planes(tmp_path / "a.mkv", steps, "yuv420p10le", color_trc=transfer, color_primaries=9, colorspace=9)
    assert (np.diff(pixels(every_frame(video))[0, 8, 4::8, 1]) > 5).all()


def test_untagged_hd_is_bt709(tmp_path):
    green = av.VideoFrame.from_ndarray(np.full((720, 1280, 3), (40, 200, 60), np.uint8))
    planes = green.reformat(format="yuv420p", dst_colorspace="ITU709").to_ndarray()
    with av.open(tmp_path / "a.y4m", "w") as container:
        stream = container.add_stream("rawvideo", 10, width=1280, height=720)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv420p")))
    np.testing.assert_allclose(pixels(every_frame(tmp_path / "a.y4m"))[0, 9, 9], (40, 200, 60), atol=3)


def test_predict_numbers_frames_and_ultralytics_files_find_theirs(tmp_path):
    video = write_video(tmp_path / "base.mp4", counting(12), times=np.arange(12) ** 2 / 50)
    hf_daod.predict(DETECTOR, video, tmp_path / "found", frame_rate=1)
    assert [own["frame"] for own in json.loads((tmp_path / "found/annotations.json").read_text())["images"]] == [
        0,
        8,
        10,
    ]
    save_text(tmp_path / "predict/classes.txt", "car")
    save_text(tmp_path / "predict/labels/base_4.txt", "0 0.5 0.5 0.2 0.2 0.9")
    labelled = ExternallyLabelled(every_frame(video), str(tmp_path / "predict"), ["car"], {})
    assert [number_in(decode(own)) for own in labelled if own.external] == [3]


def test_a_still_scene_is_one_image_to_a_run(tmp_path):
    video = write_video(tmp_path / "still.mp4", counting(1).repeat(200, 0), rate=5)
    summary = adapt("adapt", tmp_path / "run", target=video, steps=None, epochs=2)
    assert summary["data"]["target"]["images"] == 1 and summary["steps"] == 2
    assert "clear lead" not in summary["selection"]["reason"]

import json

import av
import numpy as np
import pytest
from PIL import Image

import hf_daod
from tests import reference
from tests.videos import write_video


def test_every_frame_has_its_time_and_each_video_its_picture(tmp_path):
    pictures = reference.inputs()["source.images"][0].permute(0, 2, 3, 1).numpy()[[0, 0, 1]]
    times, data, output = [0, 0.5, 2], tmp_path / "data", tmp_path / "out"
    for name in ("a.mp4", "b/a.mkv"):
        write_video(data / name, pictures, times, options={"crf": "10"})
    Image.fromarray(pictures[0]).save(data / "photo.png")
    found = hf_daod.predict(reference.DETECTOR, data)
    places = [(None, None), *((video, time) for video in ("a.mp4", "b/a.mkv") for time in times)]
    assert [(each.video, each.time) for each in found] == places  # with the still frame
    assert found[1].names == found[0].names != () and np.abs(found[1].boxes - found[0].boxes).max() < 3
    assert len(hf_daod.predict(reference.DETECTOR, data / "a.mp4", still_frames="drop")) == 2

    hf_daod.predict(reference.DETECTOR, data, output, pictures=True)
    images = json.loads((output / "annotations.json").read_text())["images"]
    assert [(image["id"], (image.get("video"), image.get("time"))) for image in images] == list(enumerate(places, 1))
    assert json.loads((output / "detections.json").read_text())[-1]["time"] == 2
    photo, *videos = sorted((output / "pictures").iterdir())
    assert [path.name for path in videos] == ["000002_a.mp4", "000005_a.mp4"]
    with av.open(str(videos[1])) as container:
        shown = list(container.decode(video=0))
    assert [frame.time for frame in shown] == pytest.approx(times)
    drawn = np.asarray(Image.open(photo), int)
    plain = np.asarray(Image.fromarray(pictures[0]).resize(drawn.shape[1::-1], Image.Resampling.NEAREST))
    frame = shown[0].to_ndarray(format="rgb24")
    assert np.abs(frame - drawn).mean() < np.abs(frame - plain.astype(int)).mean()

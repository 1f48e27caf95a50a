"""The paired bootstrap, and which images it resamples together."""

import json

import numpy as np
import pytest
from PIL import Image

import hf_daod
from hf_daod.commands.main import main
from hf_daod.core.records import Detections, Record
from hf_daod.evaluation.comparison import compare, in_words
from hf_daod.evaluation.scenes import scenes_of
from hf_daod.evaluation.scoring import matches_by_class, score, weighted_ap50
from hf_daod.pseudo_labels.thresholds import as_truth
from tests import reference

CLASSES = ("a", "b")


def images_and_detectors(count, seed, recalls=(0.8, 0.5)):
    rng, truths, found = np.random.default_rng(seed), [], [[] for _ in recalls]
    for _ in range(count):
        rows = np.array([(9 * n, 0, 9 * n + 8, 8, rng.integers(2), 1) for n in range(rng.integers(1, 6))], float)
        truths.append(as_truth(Detections.from_rows(rows), np.zeros(2)))
        for own, recall in zip(found, recalls, strict=True):
            rows[:, 1], rows[:, 5] = 7 * (rng.random(len(rows)) > recall), rng.random(len(rows))
            own.append(Detections.from_rows(rows))
    return truths, *found


@pytest.mark.parametrize("seed", range(10))
def test_a_weight_is_as_many_copies_of_an_image(seed):
    truths, found, _ = images_and_detectors(12, seed)
    weights = np.random.default_rng(seed).integers(3, size=12)
    copies = ([own[place] for place in np.repeat(range(12), weights)] for own in (truths, found))
    ours = {CLASSES[label]: weighted_ap50(own, weights) for label, own in matches_by_class(truths, found).items()}
    assert ours == pytest.approx(score(*copies, CLASSES).per_class_AP50)


def test_the_interval_narrows_with_scenes_and_not_with_frames():
    few, many = images_and_detectors(12, 0), images_and_detectors(300, 0)
    frames = [own * 25 for own in few]
    gains = [compare(*few, np.arange(12), CLASSES), compare(*frames, np.arange(300) % 12, CLASSES)]
    gains.append(compare(*many, np.arange(300), CLASSES))
    widths = [gain["high"] - gain["low"] for gain in gains]
    assert widths[1] == pytest.approx(widths[0], rel=0.05) and widths[2] < widths[0] / 3
    assert 0 < gains[2]["low"] < gains[2]["AP50"] < gains[2]["high"] and "too few" not in in_words(gains[2])
    assert "300 images of 3 scenes are too few" in in_words(compare(*frames, np.arange(300) % 3, CLASSES))
    assert "too few to tell which" in in_words(
        compare(*images_and_detectors(12, 0, (0.6, 0.6)), np.arange(12), CLASSES)
    )


def noise(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(24, 24, 3), dtype=np.uint8)).resize((96, 96))


@pytest.mark.parametrize(
    ("names", "scenes"),
    [
        (["0001.jpg", "0002.jpg", "IMG_1.jpg", "IMG_2.jpg", "cat.jpg", "dog.jpg", "hen.jpg"], 7),
        (["a/frame_001.png", "a/frame_002.png", "b/frame_001.png", "cat.png"], 3),
        (["gate_mp4-12_jpg.rf.a1.jpg", "gate_mp4-40_jpg.rf.b2.jpg", "yard.mp4#t=1.000", "yard.mp4#t=2.000"], 2),
        ([f"seq{video}/img1/{frame:06}.jpg" for video in range(5) for frame in range(3)], 5),
    ],
)
def test_frames_are_known_by_their_names(names, scenes):
    assert scenes_of(Record(name, n, noise(n), None) for n, name in enumerate(names)).max() + 1 == scenes


def test_frames_are_known_by_their_looks():
    images = [Image.blend(noise(number % 2), noise(10 + number), 0.2) for number in range(6)]
    assert scenes_of(Record(f"{n}.jpg", n, image, None) for n, image in enumerate(images)).tolist() == [0, 1] * 3


def test_a_model_is_compared_with_a_file_or_a_model(shapes, tmp_path, capsys):
    detections = hf_daod.predict(reference.DETECTOR, shapes, tmp_path, classes=["triangle"]) / "detections.json"
    main(["evaluate", f"--data={shapes}", f"--model={reference.DETECTOR}", f"--against={detections}", "--json"])
    scores = json.loads(capsys.readouterr().out)
    gain, own = scores["against"]["gain"], scores["per_class_AP50"]
    assert gain["AP50"] == pytest.approx(scores["AP50"] - scores["against"]["AP50"]) and gain["low"] > 0
    assert {name: each["AP50"] for name, each in gain["per_class"].items()} == pytest.approx(own | {"triangle": 0})
    main(["evaluate", f"--data={shapes}", f"--model={reference.DETECTOR}", f"--against={reference.DETECTOR}"])
    assert "+0.0, with a 95% interval from +0.0 to +0.0" in capsys.readouterr().out

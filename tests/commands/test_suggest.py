"""`suggest`, and the way of its files back into a run."""

import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import hf_daod
from hf_daod.commands.main import main
from hf_daod.core.files import file_digest
from hf_daod.data.opening import open_dataset
from tests import reference
from tests.runs import adapt
from tests.training.shapes import picture


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Ten scenes, of which the first has twenty near copies, and a broken file."""
    folder = tmp_path_factory.mktemp("target")
    for number in range(10):
        picture(3 * number)[0].save(folder / f"scene {number}.png")
    for number in range(20):
        picture(0)[0].point(lambda value, number=number: value + number % 3).save(folder / f"still {number}.png")
    (folder / "broken.png").write_bytes(b"no image")
    return folder


@pytest.fixture(scope="module")
def suggested(target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("out")
    main(["suggest", f"--model={reference.DETECTOR}", f"--data={target}", "--count=6", f"--output={folder}"])
    return folder


def originals(folder, target):
    names = {file_digest(path): path.stem for path in target.iterdir()}
    return [names[file_digest(path)].replace("scene 0", "still") for path in (folder / "images").iterdir()]


def test_it_picks_no_near_copies_and_then_others(target, suggested, tmp_path, caplog):
    again = hf_daod.suggest(reference.DETECTOR, target, tmp_path, count=6, labelled=suggested / "annotations.json")
    first, second = originals(suggested, target), originals(again, target)
    assert (len(first), len(second)) == (6, 4) and "Only 4 images differ" in caplog.text
    assert len({"still" if name.startswith("still") else name for name in first + second}) == 10


def test_both_tools_get_the_detectors_boxes_as_model_labelled(suggested):
    assert "Model-labelled" in json.loads((suggested / "annotations.json").read_text())["info"]["description"]
    records = list(open_dataset(suggested))
    tasks = json.loads((suggested / "extras/label_studio_tasks.json").read_text())
    assert len(records) == 6 and Image.open(suggested / "extras/contact_sheet.jpg").width > 1000
    for record, task in zip(records, tasks, strict=True):
        found = hf_daod.Predictor(reference.DETECTOR)(record.image)
        np.testing.assert_allclose(record.annotations.boxes, found.boxes, atol=0.51)
        values = [region["value"] for region in task["predictions"][0]["result"]]
        corners = [(v["x"], v["y"], v["x"] + v["width"], v["y"] + v["height"]) for v in values]
        np.testing.assert_allclose(
            np.multiply(corners, (found.width, found.height) * 2) / 100, record.annotations.boxes
        )
        assert task["data"]["image"].endswith(record.image.name) and [v["rectanglelabels"][0] for v in values] == [
            *found.names
        ]
    labels = ElementTree.parse(suggested / "extras/label_studio_interface.xml").iter("Label")
    assert [label.get("value") for label in labels] == ["rectangle", "ellipse", "triangle"]


def test_a_rotated_photograph_is_written_upright(tmp_path):
    (exif := Image.Exif())[274] = 6
    (folder := tmp_path / "photos").mkdir()
    (image := picture(0)[0]).transpose(Image.Transpose.ROTATE_90).save(folder / "turned.jpg", exif=exif)
    (copy,) = (hf_daod.suggest(reference.DETECTOR, folder, tmp_path / "out") / "images").iterdir()
    assert copy.suffix == ".png" and Image.open(copy).size == image.size


def test_uncorrected_suggestions_are_refused_and_corrected_ones_never_replaced(target, suggested, tmp_path, caplog):
    own = shutil.copytree(suggested, tmp_path / "own")
    with pytest.raises(hf_daod.UserError, match="none was corrected"):
        adapt("adapt", tmp_path / "run", target=target, target_labels=own)
    labels = json.loads((own / "annotations.json").read_text())
    labels["annotations"][0]["bbox"][2] -= 2
    (own / "annotations.json").write_text(json.dumps(labels))
    adapt("adapt", tmp_path / "run", target=target, target_labels=own, steps=1)
    assert "5 of the 6 images" in caplog.text
    with pytest.raises(hf_daod.UserError, match="was changed since"):
        hf_daod.suggest(reference.DETECTOR, target, own)

import io
import json

import numpy as np
import pytest
from PIL import Image
from rich.console import Console

from hf_daod.commands.main import main
from hf_daod.core.drawing import class_colour, draw, grid
from hf_daod.core.errors import UserError
from hf_daod.data.inspection import MISSING, UNREADABLE, inspect
from hf_daod.data.options import DataOptions
from tests.miniatures import Scene, save_image, write_coco, write_images, write_kitti

CAR = ("car", (10, 20, 40, 60))


def shown(inspection):
    console = Console(file=io.StringIO(), width=200)
    inspection.show(console)
    return console.file.getvalue()


def has_colour(image, colour):
    return (np.asarray(image) == colour).all(2).any()


def test_all_splits_are_counted_unless_one_is_named(tmp_path):
    write_kitti(tmp_path, {"train": [Scene((CAR, CAR)), Scene(())], "val": [Scene((CAR,), crowds=(CAR,))]})
    save_image(tmp_path / "testing/image_2/a.png", Scene((), size=(200, 64)))
    found = json.loads(json.dumps(inspect(tmp_path).as_json()))
    assert (found["format"], found["images"], found["boxes"]) == ("kitti", 4, {"car": 3, "DontCare": 1})
    assert (found["splits"], found["crowd"]) == ({"train": 2, "val": 1, "testing": 1}, 1)
    assert (found["image_sizes"]["width"], found["box_sizes"]["height"]) == ([96, 96, 200], [40, 40, 40])
    assert inspect(tmp_path, DataOptions(split="train")).boxes == {"car": 2}


def test_problems_are_shown_with_an_example(tmp_path):
    write_coco(tmp_path)
    (tmp_path / "train/train_000001.png").unlink()
    (tmp_path / "val/val_000001.png").write_text("damaged")
    found = inspect(tmp_path)
    assert found.problems == {MISSING: 1, UNREADABLE: 1}
    assert "train/train_000001.png" in shown(found) and "val/val_000001.png" in shown(found)


def test_names_are_not_markup(tmp_path):
    name = "[/bold] :car:"
    text = shown(inspect(write_coco(tmp_path / "[red]", {"train": 1}, (name,))))
    assert name in text and "[red]" in text


def test_unlabelled_data(tmp_path):
    found = inspect(write_images(tmp_path / "data", 15), sheet=tmp_path / "sheet.jpg")
    assert (found.images, found.boxes, found.box_sizes) == (15, {}, {})
    assert "no labels" in shown(found) and (tmp_path / "sheet.jpg").is_file()


def test_contact_sheet_has_the_boxes(tmp_path):
    data = write_coco(tmp_path / "data", {"train": [Scene((CAR,))]}, ("bus", "car"))
    inspect(data, sheet=tmp_path / "new/sheet.png")
    with Image.open(tmp_path / "new/sheet.png") as sheet:
        assert has_colour(sheet, class_colour(1)) and not has_colour(sheet, class_colour(0))
    with pytest.raises(UserError, match=r"sheet\.unknown"):
        inspect(data, sheet=tmp_path / "sheet.unknown")


@pytest.mark.parametrize(("side", "zoom"), [(40, 8), (2000, 1)])
def test_boxes_are_drawn_in_place_on_a_copy(side, zoom):
    image = Image.new("L", (side, side))
    boxes = np.array([(0.25, 0.25, 0.75, 0.75), (2, 2, 1.5, 1.5), (np.nan, 0, 1, 1)]) * side
    drawn = draw(image, boxes, [1, -1, 0], ["bus", "café"], [0.9, 0.5, 0.1])
    middle = side * zoom // 2
    assert (drawn.getpixel((middle // 2, middle)), drawn.getpixel((middle, middle))) == (class_colour(1), (0, 0, 0))
    assert image.getbbox() is None and draw(image, [], [], []).getbbox() is None


def test_grid_holds_images_of_mixed_sizes():
    colours = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
    images = [Image.new("RGB", size, colour) for size, colour in zip([(50, 9), (9, 40), (1, 1)], colours, strict=True)]
    sheet = np.asarray(grid(images, 2, ["a" * 300, "two\nlines", ""]))
    assert [(sheet == colour).all(2).sum() for colour in colours] == [450, 360, 1]


@pytest.mark.parametrize("name", ["sheet.png", "sheet.jpg"])
def test_a_sheet_replaces_only_an_earlier_sheet(tmp_path, name):
    data = write_coco(tmp_path / "data")
    for _ in range(2):
        inspect(data, sheet=tmp_path / name)
    image = data / "val/val_000000.png"
    before = image.read_bytes()
    with pytest.raises(UserError, match="is no contact sheet"):
        inspect(data / "annotations/instances_train.json", sheet=image)
    with pytest.raises(UserError, match="would pass for one of the data's images"):
        inspect(data, sheet=data / name)
    assert image.read_bytes() == before and not (data / name).exists()
    with (tmp_path / name).open("ab") as edited:
        edited.write(b"notes")
    with pytest.raises(UserError, match="or was edited"):
        inspect(data, sheet=tmp_path / name)


def test_names_in_any_script_can_be_told_apart(tmp_path):
    def tag(label, classes):
        return (np.asarray(draw(Image.new("RGB", (320, 99), "white"), [(9, 50, 99, 90)], [label], classes)) < 60).all(2)

    for classes in (["汽车", "行人"], ["Кот", "Дом"]):
        assert (tag(0, classes) != tag(1, classes)).any()
    text = shown(inspect(write_coco(tmp_path, {"train": 1}, ("汽车", "Кот"))))
    assert "汽车 (drawn as #1)" in text and "Кот (" not in text


@pytest.mark.parametrize("name", ["Site A: night", "[a]", "2024"])
def test_a_path_is_not_yaml(tmp_path, monkeypatch, capsys, name):
    write_images(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    main(["inspect", name, "--sheet", f"{name}: all.png", "--json"])
    assert json.loads(capsys.readouterr().out)["name"] == name and (tmp_path / f"{name}: all.png").is_file()

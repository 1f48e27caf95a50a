import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from hf_daod.core.records import Record
from hf_daod.data.images import decoding
from hf_daod.data.images.decoding import UnreadableImage, decode, image_size
from tests.data.reading import CAR, objects, read
from tests.miniatures import Scene, coco_content, save_json, write_yolo


def encoded(image, format="PNG", **settings):
    file = io.BytesIO()
    image.save(file, format, **settings)
    return Record("a/b.img", 1, file.getvalue(), None)


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags


def marked():
    """White where the car is."""
    image = Image.new("RGB", (96, 64))
    image.paste("white", CAR[1])
    return image


@pytest.mark.parametrize(
    ("image", "format", "shown"),
    [
        (Image.new("L", (4, 2), 77), "PNG", (77, 77, 77)),
        (Image.new("1", (4, 2), 1), "PNG", (255, 255, 255)),
        (Image.new("P", (4, 2), (200, 10, 30)), "GIF", (200, 10, 30)),
        (Image.new("RGBA", (4, 2), (200, 10, 30, 255)), "PNG", (200, 10, 30)),
        (Image.new("RGBA", (4, 2), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("LA", (4, 2), (0, 51)), "PNG", (204, 204, 204)),
        (Image.new("CMYK", (4, 2), (255, 0, 0, 0)), "JPEG", (0, 255, 255)),
        (Image.new("I;16", (4, 2), 100 * 257), "PNG", (100, 100, 100)),
        (Image.new("I;16B", (4, 2), 100 * 257), "TIFF", (100, 100, 100)),
        (Image.new("F", (4, 2), 0.2), "TIFF", (51, 51, 51)),
    ],
)
def test_modes_decode_as_shown(image, format, shown):
    decoded = decode(encoded(image, format))
    assert (decoded.mode, decoded.size, decoded.getpixel((1, 1))) == ("RGB", (4, 2), shown)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(format, orientation):
    record = encoded(marked(), format, exif=exif(orientation))
    shown = ImageOps.exif_transpose(Image.open(io.BytesIO(record.image))).convert("RGB")
    assert image_size(record) == shown.size == ((64, 96) if orientation >= 5 else (96, 64))
    assert np.array_equal(decode(record), shown)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_lie_on_the_turned_image(tmp_path, orientation):
    record = encoded(marked(), exif=exif(orientation))
    shown = Scene((("car", decode(record).getbbox()),), size=image_size(record))
    write_yolo(tmp_path / "yolo", {"train": [shown]})
    for file in ("yolo/images/train/train_000000.png", "a.png"):
        (tmp_path / file).write_bytes(record.image)
    assert objects(read(tmp_path / "yolo")) == [list(shown.objects)]
    # Labelled as shown, or, where the stated size tells, on the stored pixels.
    for scene in (shown, Scene((CAR,))) if orientation >= 5 else (shown,):
        dataset = read(save_json(tmp_path / "a.json", coco_content({"a.png": scene})))
        assert (objects(dataset), dataset.problems) == ([list(shown.objects)], {})


def test_size_needs_only_the_header_and_damage_names_the_record():
    content = encoded(Image.effect_noise((96, 64), 50)).image
    truncated = Record("a/b.img", 1, lambda: content[:200], None)
    assert image_size(truncated) == (96, 64)
    for record in (truncated, Record("a/b.img", 1, b"", None), Record("a/b.img", 1, b"<html>", None)):
        with pytest.raises(UnreadableImage, match=r"a/b\.img"):
            decode(record)


def test_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 5000)
    with pytest.raises(UnreadableImage, match="limit of 5,000 pixels"):
        decode(encoded(marked()))
    with pytest.raises(UnreadableImage, match="limit of 5,000 pixels"):
        read(write_yolo(tmp_path))

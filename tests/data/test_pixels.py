"""Deep pixels keep their contrast, and the card's snippet gives a stock pipeline the same ones."""

import struct
import zlib

import numpy as np
import pytest
from jinja2 import Environment, PackageLoader
from PIL import Image

from hf_daod.core.errors import UserError
from hf_daod.core.records import Record
from hf_daod.data.images import decoding
from hf_daod.data.images.decoding import decode
from hf_daod.data.inspection import UNSUPPORTED, inspect
from hf_daod.data.opening import check_images
from tests.data.reading import read
from tests.miniatures import Scene, save_image, write_images

GREY = np.tile(np.arange(76, 196), (8, 1))  # an 8-bit scene of middling contrast
COLOUR = np.stack([GREY, GREY[:, ::-1], GREY], -1)
STRETCHED = ((GREY - 78) / 115 * 255).clip(0, 255).round()  # two of the 120 levels are cut at each end
CLEAR_LEFT = np.where(GREY < 100, 0, 255)


def save_png48(path, values):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


def save_colour_tiff(path, values, deflate=False):
    content = zlib.compress(values.tobytes()) if deflate else values.tobytes()
    height, width, bands = values.shape
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 8 if deflate else 1, 262: 2, 273: 8, 277: bands}
    tags |= {278: height, 279: len(content), 339: 3 if values.dtype.kind == "f" else 1}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    path.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(content)) + content + b"\x0a\0" + entries + bytes(4))


def saved(values, dtype, **settings):
    return lambda path: Image.fromarray(values.astype(dtype)).save(path, **settings)


def with_border(values, fill):
    return np.concatenate([values, np.full_like(values, fill)])


def turned():
    exif = Image.Exif()
    exif[274] = 6
    return exif


COLOUR_STRETCHED = np.stack([STRETCHED, STRETCHED[:, ::-1], STRETCHED], -1)
CASES = {
    "full16.png": (saved(GREY * 257, np.uint16), GREY),
    "unit_float.tif": (saved(GREY / 255, np.float32), GREY),
    "byte_float.tif": (saved(GREY, np.float32), GREY),
    "bit12.png": (saved(GREY * 16, np.uint16), STRETCHED),
    "thermal.tif": (saved(7000 + GREY * 4, np.uint16), STRETCHED),
    "thermal_turned.png": (saved(7000 + GREY * 4, np.uint16, exif=turned()), np.rot90(STRETCHED, -1)),
    "ct.tif": (saved(GREY * 8 - 1000, np.int32), STRETCHED),
    "kelvin.tif": (saved(280 + GREY / 8, np.float32), STRETCHED),
    "not_a_number.tif": (saved(with_border(GREY / 8, np.nan), np.float32), with_border(STRETCHED, 0)),
    "full48.png": (lambda path: save_png48(path, COLOUR * 257), COLOUR),
    "bit12_colour.png": (lambda path: save_png48(path, COLOUR * 16), COLOUR_STRETCHED),
    "bit12_colour.tif": (lambda path: save_colour_tiff(path, (COLOUR * 16).astype("<u2")), COLOUR_STRETCHED),
    "deflated.tif": (lambda path: save_colour_tiff(path, (COLOUR * 16).astype("<u2"), True), COLOUR_STRETCHED),
    "near_infrared.tif": (saved(np.dstack([COLOUR, GREY + 60]), np.uint8), COLOUR),
    "clear.tif": (saved(np.dstack([COLOUR, CLEAR_LEFT]), np.uint8), np.where(CLEAR_LEFT[..., None], COLOUR, 255)),
    "clear.png": (saved(np.dstack([GREY, CLEAR_LEFT]), np.uint8), np.where(CLEAR_LEFT, GREY, 255)),
    "keyed.png": (saved(GREY, np.uint8, transparency=80), np.where(GREY == 80, 255, GREY)),
    "plain.png": (saved(COLOUR, np.uint8), COLOUR),
}


def pixels(path):
    return np.asarray(decode(Record(path.name, 1, path, None)))


@pytest.fixture(scope="module")
def read_image():
    names = {}
    exec(
        Environment(loader=PackageLoader("hf_daod.reporting", ".")).get_template("read_image.py.jinja").render(), names
    )
    return names["read_image"]


@pytest.mark.parametrize("name", CASES)
def test_training_and_the_snippet_see_the_scene(tmp_path, read_image, name):
    save, expected = CASES[name]
    save(tmp_path / name)
    expected = expected if expected.ndim == 3 else np.dstack([expected] * 3)
    assert np.array_equal(pixels(tmp_path / name), expected)
    assert np.array_equal(read_image(tmp_path / name), expected)


@pytest.mark.parametrize("fill", [-9999, 0, 65535])
def test_a_border_or_a_no_data_value_takes_no_contrast(tmp_path, fill):
    saved(with_border(7000 + GREY, fill), np.int32)(tmp_path / "a.tif")
    assert len(np.unique(pixels(tmp_path / "a.tif"))) == 117


def test_float_colour_is_refused_by_its_cause(tmp_path):
    save_colour_tiff(tmp_path / "a.tif", (COLOUR / 255).astype("<f4"))
    assert inspect(tmp_path).problems == {UNSUPPORTED: 1}
    with pytest.raises(UserError, match=r"a\.tif: it is a TIFF with float colour.*Convert"):
        check_images(read(tmp_path))


def test_an_oversized_target_image_is_found_before_training(tmp_path, monkeypatch):
    save_image(write_images(tmp_path, 10) / "last.png", Scene((), size=(200, 100)))
    monkeypatch.setattr(decoding, "MAX_PIXELS", 10_000)
    with pytest.raises(UserError, match=r"last\.png is past the limit of 10,000 pixels"):
        check_images(read(tmp_path, labels=False))


def test_the_shortest_oversized_file_is_not_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 80_000_000)  # a larger file takes too long to write
    Image.new("1", (10_000, 8001)).save(tmp_path / "flat.png", compress_level=9)
    assert decoding.may_be_oversized(str(tmp_path / "flat.png"))
    assert not decoding.may_be_oversized(str(save_image(tmp_path / "small.png")))

"""An image in memory has the pixels that its file would give."""

import numpy as np
import pytest
import torch
from PIL import Image

from hf_daod.core.errors import UserError
from hf_daod.data.images.decoding import decode
from hf_daod.data.images.in_memory import GivenImages
from tests.data.test_pixels import save_png48, turned

VALUES = np.random.default_rng(0).integers(256, size=(6, 9, 4), dtype=np.uint8)
RGB = VALUES[..., :3]


def pixels(image):
    return np.asarray(decode(GivenImages(image)[0]))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("RGB", "jpg"), ("CMYK", "jpg"), ("RGB", "tif"), *((mode, "png") for mode in ("RGBA", "LA", "P", "1", "I;16"))],
)
def test_a_pil_image_is_turned_and_converted_as_its_file(tmp_path, mode, suffix):
    whole = Image.fromarray(VALUES[..., 0].astype(np.uint16) * 9 if mode == "I;16" else VALUES)
    whole.convert(mode).save(path := tmp_path / f"a.{suffix}", exif=turned())
    assert pixels(path).shape == (9, 6, 3)
    with Image.open(path) as image:
        for each in (image, image, image.copy()):  # not yet loaded, loaded, and without a file
            np.testing.assert_array_equal(pixels(each), pixels(path))
        assert image.mode == mode


def test_deep_colour_keeps_its_low_bits(tmp_path):
    save_png48(path := tmp_path / "a.png", values := RGB.astype(np.uint16) * 3)
    with Image.open(path) as image:
        for each in (values, image, image):
            np.testing.assert_array_equal(pixels(each), pixels(path))


@pytest.mark.parametrize("values", [RGB, RGB[::-1, :, ::-1], VALUES, RGB[..., 0], RGB[..., 0] * np.uint16(9)])
def test_arrays_and_tensors_of_any_layout(tmp_path, values):
    Image.fromarray(values).save(path := tmp_path / "a.png")
    first = torch.from_numpy(np.atleast_3d(values).copy()).permute(2, 0, 1)
    floats = [values / 255, (first / 255).requires_grad_()] if values.dtype == np.uint8 else []
    for each in (values, first, first.numpy(), *floats):
        np.testing.assert_array_equal(pixels(each), pixels(path))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (RGB.astype(np.float32), "floats from .* to 25"),
        (RGB / 255 - 0.5, "Don't normalise"),
        (np.full((8, 8), np.nan), "floats from nan"),
        (RGB.astype(np.int64), "type int64"),
        (RGB[:3], "first or last. Give a PIL image"),
        (VALUES[..., :2], r"shape \(6, 9, 2\)"),
        (RGB[None], r"list\(batch\)"),
        (RGB[:0], "shape"),
        (Image.new("RGB", (0, 4)), "no pixels"),
        ([None], "type NoneType"),
        (".", r"hf_daod\.predict"),
        ("absent.png", "Can't read the image absent.png"),
    ],
)
def test_what_is_unclear_is_refused(image, message):
    with pytest.raises(UserError, match=message):
        pixels(image)


def test_an_image_that_was_closed_unread_is_named(tmp_path):
    Image.fromarray(RGB).save(path := tmp_path / "a.png")
    with Image.open(path) as image:
        pass
    with pytest.raises(UserError, match="closed"):
        pixels(image)

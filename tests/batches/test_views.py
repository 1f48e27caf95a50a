import hashlib
import io

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as TF
from transformers import DeformableDetrImageProcessor

from hf_daod.batches.augment import Photometry
from hf_daod.batches.collation import normalise, source_batch, target_batch, to_unit
from hf_daod.batches.views import View, make_sample, read_pixels, resize
from hf_daod.core.boxes import to_corners
from hf_daod.core.records import Annotations, Record
from hf_daod.models.preprocessing import Preprocessing, size_rule
from hf_daod.recipe.demo.scenes import make_scene

CPU = torch.device("cpu")
UNSCALED = Preprocessing(size_rule(120), (0, 0, 0), (1, 1, 1))


def record_of(pixels, boxes=(), crowd=False):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "BMP")
    count = len(boxes)
    flags = (np.full(count, crowd), np.zeros(count, bool))
    return Record(
        "a", 1, file.getvalue(), Annotations(np.reshape(boxes, (-1, 4)) * 1.0, np.arange(count), *flags, np.ones(count))
    )


def painted(rng):
    """Class c is a box that lights channel c."""
    height, width = rng.integers(60, 240, 2)
    pixels, boxes = np.zeros((height, width, 3), np.uint8), []
    for channel in range(3):
        left, top = rng.integers(0, (width - 20, height - 20))
        right, bottom = rng.integers((left + 15, top + 15), (width, height), endpoint=True)
        pixels[top:bottom, left:right, channel] = 255
        boxes.append((left, top, right, bottom))
    return record_of(pixels, boxes)


@pytest.mark.parametrize("view", [View(), View(largest_side=120)], ids=["flips", "crops"])
@pytest.mark.parametrize("seed", range(20))
def test_boxes_follow_their_pixels_through_flips_crops_resizing_and_padding(view, seed):
    rng = np.random.default_rng(seed)
    samples = [make_sample(painted(rng), view, UNSCALED, 3 * seed + i) for i in range(3)]
    batch = source_batch(samples, UNSCALED, (203, 201), CPU)
    for i, (height, width) in enumerate(batch.images.sizes):
        count, pixels = batch.targets.counts[i], batch.images.pixels[i]
        corners = to_corners(batch.targets.boxes[i, :count]) * torch.tensor([width, height] * 2)
        boxes = dict(zip(batch.targets.labels[i, :count].tolist(), corners, strict=True))
        assert not pixels[:, height:].any() and not pixels[:, :, width:].any()
        for channel in range(3):
            rows, columns = (pixels[channel] > 0.5).nonzero().T
            if len(rows):
                lit = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
                assert (lit - boxes[channel]).abs().max() <= 1.5
            elif channel in boxes:
                assert (boxes[channel][2:] - boxes[channel][:2]).min() < 2


def test_crowds_are_not_trained_on_and_slivers_keep_a_pixel():
    sliver = record_of(np.zeros((1, 3000, 3), np.uint8), [(0, 0, 10, 1)], crowd=True)
    for seed in range(6):
        sample = make_sample(sliver, View(True, 120, 16), UNSCALED, seed)
        assert min(sample.size) >= 1 and len(sample.objects) == 0


def test_target_views_share_their_geometry_and_mask_whole_blocks():
    record = record_of(np.random.default_rng(0).integers(1, 255, (120, 170, 3), np.uint8))
    samples = [make_sample(record, View(strong=True, mask_block=16), UNSCALED, seed) for seed in range(24)]
    batch = target_batch(samples, UNSCALED, (120, 170), CPU, 16)
    original = to_unit(read_pixels(record), CPU)
    flipped = [torch.equal(weak, original.flip(2)) for weak in batch.weak.pixels]
    assert 4 < sum(flipped) < 20 and sum(torch.equal(weak, original) for weak in batch.weak.pixels) == 24 - sum(flipped)
    kept = torch.stack([sample.keep for sample in samples]).repeat_interleave(16, 1).repeat_interleave(16, 2)
    assert torch.equal(batch.masked.pixels, batch.strong.pixels * kept[:, None, :120, :170])
    assert kept.float().mean() == pytest.approx(0.5, abs=0.05)
    assert not torch.equal(batch.strong.pixels, batch.weak.pixels)


def test_photometry_has_the_papers_odds():
    draws = [Photometry.draw(np.random.default_rng(seed)) for seed in range(2000)]
    shares = np.mean([(bool(draw.jitters), draw.grey, draw.blur is not None) for draw in draws], 0)
    assert shares == pytest.approx((0.8, 0.2, 0.5), abs=0.03)
    amounts = np.array([[dict(draw.jitters)[i] for i in range(4)] for draw in draws if draw.jitters])
    assert amounts.min(0) == pytest.approx((0.6, 0.6, 0.6, -0.1), abs=0.01)
    assert amounts.max(0) == pytest.approx((1.4, 1.4, 1.4, 0.1), abs=0.01)


@pytest.mark.parametrize("turns", [-0.1, 0.0, 0.03, 0.1])
def test_hue_is_torchvisions(turns):
    image = (torch.rand(3, 40, 40, generator=torch.Generator().manual_seed(0)) * 4).round() / 4  # with ties and greys
    torch.testing.assert_close(Photometry(((3, turns),), False, None).apply(image), TF.adjust_hue(image, turns))


def test_blur_is_torchvisions_away_from_the_border():
    image = torch.rand(3, 40, 40)
    ours, theirs = Photometry((), False, 1.9).apply(image), TF.gaussian_blur(image, [13, 13], [1.9, 1.9])
    torch.testing.assert_close(ours[:, 6:-6, 6:-6], theirs[:, 6:-6, 6:-6])


@pytest.mark.parametrize(
    "size", [size_rule(80), {"height": 64, "width": 90}, {"max_height": 70, "max_width": 100}], ids=str
)
def test_evaluation_sees_what_the_stock_processor_gives(size):
    rng, processor, preprocessing = (
        np.random.default_rng(0),
        DeformableDetrImageProcessor(size=size),
        Preprocessing(size),
    )
    for height, width in [(72, 128), *rng.integers(30, 300, (20, 2))]:
        pixels = rng.integers(0, 255, (height, width, 3), np.uint8)
        ours = normalise([to_unit(resize(read_pixels(record_of(pixels)), preprocessing), CPU)], preprocessing)
        torch.testing.assert_close(ours.pixels, processor(Image.fromarray(pixels), return_tensors="pt").pixel_values)


def test_the_demos_scenes_have_not_changed():
    scenes = [make_scene(np.random.default_rng(seed), foggy) for seed in range(3) for foggy in (False, True)]
    assert [round(np.asarray(scene.image).std(), 1) for scene in scenes] == pytest.approx(
        [50.0, 30.6, 43.1, 24.8, 44.5, 29.3], abs=0.15
    )
    assert (
        hashlib.sha1(str([np.round(scene.objects, 5).tolist() for scene in scenes]).encode()).hexdigest()[:8]
        == "1f9c2f36"
    )

import numpy as np
import pytest
import torch

from hf_daod.batches.mosaic import Mosaic
from hf_daod.core.records import Detections


@pytest.mark.parametrize("seed", range(30))
def test_boxes_follow_their_pixels_and_padding_stays_empty(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(60, 140, 2).tolist()
    left, top = rng.integers(0, (width - 24, height - 20))
    image = torch.zeros(3, height + 5, width + 9)
    image[:, :height, :width] = 0.25
    image[:, top : top + 20, left : left + 24] = 1
    found = Detections.from_rows([[left / width, top / height, (left + 24) / width, (top + 20) / height, 2, 0.5]])
    mosaic = Mosaic.draw((height, width), found, rng)
    pixels, moved = mosaic.pixels(image)[0], mosaic.objects(found)
    assert not pixels[height:].any() and not pixels[:, width:].any() and pixels[:height, :width].min() > 0.24
    assert set(moved.labels) <= {2} and set(moved.scores) <= {0.5}
    for x1, y1, x2, y2 in (moved.boxes * ([width, height] * 2)).round().astype(int):
        assert pixels[y1:y2, x1:x2].min() > 0.4
        pixels[max(0, y1 - 1) : y2 + 1, max(0, x1 - 1) : x2 + 1] = 0
    # What is lit and has no box is a sliver in one of the other parts.
    assert (pixels > 0.6).sum() <= (4 - len(moved)) * 0.4 * 24 * 20 * np.exp(0.5)


@pytest.mark.parametrize("size", [(1, 1), (1, 50), (2, 3)])
def test_slivers_of_images_without_boxes(size):
    nothing = Detections.from_rows([])
    mosaic = Mosaic.draw(size, nothing, np.random.default_rng(0))
    assert mosaic.pixels(torch.ones(3, *size)).min() == pytest.approx(1) and not len(mosaic.objects(nothing))

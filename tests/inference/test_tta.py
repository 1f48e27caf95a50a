from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hf_daod.batches.collation import normalise
from hf_daod.core.boxes import to_centres
from hf_daod.core.records import Detections
from hf_daod.core.structures import Predictions
from hf_daod.inference.tta import detect_augmented, merge
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.selection.views import judging_views, teaching_views

TEACHING_VIEWS, JUDGING_VIEWS = teaching_views((0.87, 1.75), True), judging_views((1, 1.15), True)


def box_finder(images):
    """A perfect detector of the one lit box in each image."""
    boxes = []
    for pixels, (height, width) in zip(images.pixels, images.sizes, strict=True):
        rows, columns = (pixels[0] > 0).nonzero().T
        lit = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        boxes.append(to_centres(torch.tensor(lit) / torch.tensor([width, height] * 2)))
    return Predictions(torch.ones(1, len(boxes), 1, 1), torch.stack(boxes)[None, :, None])


@pytest.mark.parametrize("seed", range(10))
def test_every_view_puts_a_box_in_its_place(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(50, 120, 2)
    left, top = rng.integers(0, (width - 20, height - 20))
    picture = torch.zeros(3, height, width)
    picture[:, top : top + 20, left : left + 15] = 1
    images, detector = normalise([picture], Preprocessing()), SimpleNamespace(predict=box_finder, pad_size=None)
    singles = [detect_augmented(detector, images, view)[0] for view in (*TEACHING_VIEWS, *JUDGING_VIEWS)]
    for found in (*singles, merge(singles)):
        # Half a pixel of the smallest view.
        np.testing.assert_allclose(found.boxes * ([width, height] * 2), [[left, top, left + 15, top + 20]], atol=0.6)
        assert found.scores == pytest.approx([1 / (1 + np.exp(-1))])


def found(*rows):
    return Detections.from_rows(rows)


def test_merging_averages_boxes_counts_misses_and_ignores_duplicates():
    first = found(
        (0, 0, 0.4, 0.4, 0, 0.9), (0, 0, 0.4, 0.41, 0, 0.5), (0, 0, 0.4, 0.4, 1, 0.6), (0.7, 0.7, 0.7, 0.7, 0, 1)
    )
    merged = merge([first, found((0, 0, 0.48, 0.4, 0, 0.3)), found()])
    assert merged.labels.tolist() == [0, 1]
    assert merged.scores.tolist() == pytest.approx([0.4, 0.2])
    assert merged.boxes[0].tolist() == pytest.approx([0, 0, 0.42, 0.4])
    assert len(merge([found(), found()])) == 0


def test_an_opinion_without_a_vote_on_a_class_neither_lowers_nor_adds_to_it():
    own, other = found((0, 0, 0.4, 0.4, 0, 0.9), (0.5, 0.5, 1, 1, 1, 0.8)), found((0, 0.6, 0.2, 1, 1, 0.7))
    merged = merge([own, other], np.array([[1, 1], [2, 0]]))
    assert merged.labels.tolist() == [0, 1] and merged.scores.tolist() == pytest.approx([0.3, 0.8])

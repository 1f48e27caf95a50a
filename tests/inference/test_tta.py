from types import SimpleNamespace

import pytest
import torch

from hf_daod.batches.collation import normalise
from hf_daod.core.boxes import to_centres
from hf_daod.core.structures import Predictions
from hf_daod.inference.tta import MIRROR, TILES, WHOLE, Found, look_at, merge, with_hints
from hf_daod.models.preprocessing import Preprocessing


def box_finder(images):
    """A perfect detector of the one lit box in each image."""
    boxes, logits = [], []
    for pixels, (height, width) in zip(images.pixels, images.sizes, strict=True):
        rows, columns = (pixels[0] > 0).nonzero().T
        lit = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] if len(rows) else [0, 0, 1, 1]
        boxes.append(to_centres(torch.tensor(lit) / torch.tensor([width, height] * 2)))
        logits.append(1.0 if len(rows) else -9.0)
    return Predictions(torch.tensor(logits).view(1, -1, 1, 1), torch.stack(boxes)[None, :, None])


@pytest.mark.parametrize("seed", range(15))
def test_every_look_puts_a_box_in_its_place_and_a_cut_one_costs_no_score(seed):
    generator, pictures, wanted = torch.Generator().manual_seed(seed), [], []
    for _ in range(3):
        height, width = torch.randint(50, 120, (2,), generator=generator).tolist()
        left, top = (int(torch.randint(0, side - 20, (), generator=generator)) for side in (width, height))
        pictures.append(torch.zeros(3, height, width))
        pictures[-1][:, top : top + 20, left : left + 15] = 1
        wanted.append(torch.tensor([[left, top, left + 15, top + 20]]) / torch.tensor([width, height] * 2))
    images, detector = normalise(pictures, Preprocessing()), SimpleNamespace(predict=box_finder)
    by_look = look_at(detector, images, (WHOLE, MIRROR, *TILES))
    for box, *looks in zip(wanted, *by_look, strict=True):
        assert sum(len(look.scores) for look in looks[2:]) >= 1
        for found in (*(look for look in looks if len(look.scores)), merge(looks)):
            torch.testing.assert_close(found.boxes, box)
            torch.testing.assert_close(found.scores, torch.ones(1).sigmoid())


def found(*rows):
    table = torch.tensor(rows, dtype=torch.float32).view(-1, 6)
    return Found(table[:, :4], table[:, 4].long(), table[:, 5])


def test_merging_averages_boxes_counts_misses_and_ignores_duplicates():
    first = found(
        (0, 0, 0.4, 0.4, 0, 0.9), (0, 0, 0.4, 0.41, 0, 0.5), (0, 0, 0.4, 0.4, 1, 0.6), (0.7, 0.7, 0.7, 0.7, 0, 1)
    )
    merged = merge([first, found((0, 0, 0.48, 0.4, 0, 0.3)), found()])
    assert merged.labels.tolist() == [0, 1]
    assert merged.scores.tolist() == pytest.approx([0.4, 0.2])
    assert merged.boxes[0].tolist() == pytest.approx([0, 0, 0.42, 0.4])
    assert len(merge([found(), found()]).scores) == 0


def test_a_hint_replaces_the_teachers_box_whatever_its_class():
    own = found((0, 0, 0.4, 0.4, 0, 0.9), (0.6, 0.6, 0.9, 0.9, 0, 0.8))
    assert with_hints(own, found((0, 0, 0.42, 0.4, 2, 0.5))).labels.tolist() == [2, 0]
    assert with_hints(own, found()).labels.tolist() == [0, 0]

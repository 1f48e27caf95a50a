import pytest
import torch
from torchvision.ops import generalized_box_iou, sigmoid_focal_loss

from hf_daod.core.boxes import generalised_iou, to_centres, to_corners
from hf_daod.core.structures import Predictions, Targets
from hf_daod.models.losses.detection import detection_loss


def random_boxes(*shape):
    return 0.05 + 0.9 * torch.rand(*shape, 4)


@pytest.mark.parametrize("seed", range(5))
def test_box_arithmetic_is_torchvisions(seed):
    torch.manual_seed(seed)
    first, second = random_boxes(7), random_boxes(9)
    torch.testing.assert_close(to_centres(to_corners(first)), first)
    torch.testing.assert_close(
        generalised_iou(first[:, None], second), generalized_box_iou(to_corners(first), to_corners(second))
    )


@pytest.mark.parametrize("counts", [(0, 0), (0, 3), (9, 1)], ids=["no boxes", "an empty image", "more than queries"])
def test_any_number_of_boxes(counts):
    torch.manual_seed(0)
    predictions = Predictions(torch.randn(2, 2, 5, 1, requires_grad=True), random_boxes(2, 2, 5).requires_grad_())
    targets = Targets.stack([random_boxes(n) for n in counts], [torch.zeros(n, dtype=torch.int64) for n in counts])
    loss = detection_loss(predictions, targets, sum(counts))
    loss.total.backward()
    assert len(loss.matches.query) == 2 * sum(min(5, n) for n in counts)
    assert predictions.logits.grad.isfinite().all() and predictions.boxes.grad.isfinite().all()
    wanted = torch.zeros(2, 2, 5, 1)
    wanted[loss.matches.layer, loss.matches.image, loss.matches.query] = 1
    torch.testing.assert_close(
        loss.terms["focal"], sigmoid_focal_loss(predictions.logits, wanted).sum() / max(1, sum(counts))
    )


def test_proposals_are_trained_as_class_zero():
    boxes = random_boxes(1, 1, 4)
    decoder, proposals = (Predictions(torch.zeros(1, 1, 4, 3, requires_grad=True), boxes) for _ in range(2))
    targets = Targets.stack([boxes[0, 0, 1:2]], [torch.tensor([2])])
    detection_loss(Predictions(decoder.logits, boxes, proposals), targets, 1).total.backward()
    assert (decoder.logits.grad < 0).nonzero().tolist() == [[0, 0, 1, 2]]
    assert (proposals.logits.grad < 0).nonzero().tolist() == [[0, 0, 1, 0]]

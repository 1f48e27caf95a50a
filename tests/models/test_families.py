"""What holds for every family."""

import copy

import numpy as np
import pytest
import torch
from transformers.loss.loss_d_fine import DFineLoss
from transformers.loss.loss_for_object_detection import HungarianMatcher, ImageLoss
from transformers.loss.loss_lw_detr import LwDetrImageLoss

from hf_daod.batches.collation import normalise
from hf_daod.core.errors import UserError
from hf_daod.core.structures import Images, Predictions, Targets
from hf_daod.models.detector import Execution
from hf_daod.models.families.catalog import as_detector
from hf_daod.models.losses.detection import detection_loss
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.models.storage import load_model, save_model
from tests.families import FAMILIES, SIDE, tiny_stock

every_family = pytest.mark.parametrize("family", FAMILIES)
TARGETS = Targets.stack(
    [torch.tensor([[0.3, 0.4, 0.2, 0.3], [0.6, 0.6, 0.3, 0.2]]), torch.tensor([[0.5, 0.3, 0.4, 0.3]])],
    [torch.tensor([0, 2]), torch.tensor([1])],
)


def images(*sizes):
    generator = torch.Generator().manual_seed(1)
    return normalise(
        [torch.rand(3, *size, generator=generator) for size in sizes or [(SIDE, SIDE)] * 2], Preprocessing()
    )


def scores_of(family, output):
    return output.logits.softmax(-1)[..., :-1] if family == "detr" else output.logits.sigmoid()


def gradient(loss, model, names):
    parameters = dict(model.named_parameters())
    found = torch.autograd.grad(loss, [parameters[name] for name in names], materialize_grads=True)
    return torch.cat([each.flatten() for each in found])


@every_family
def test_the_last_layer_and_its_gradient_equal_stocks(family):
    stock, batch = tiny_stock(family), images()
    detector = as_detector(copy.deepcopy(stock)).train()
    ours, theirs = detector.predict(batch), stock.requires_grad_(True)(batch.pixels.contiguous())
    scores, wanted = ours.logits[-1].sigmoid(), scores_of(family, theirs)
    assert len(ours.logits) >= 2 and wanted.std(1).min() > 1e-5
    torch.testing.assert_close(scores, wanted, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(ours.boxes[-1], theirs.pred_boxes, rtol=1e-4, atol=1e-5)
    names = [name.removeprefix("stock.") for name in detector.names_in()]
    mine = gradient(scores.sum() + ours.boxes[-1].sum(), detector.stock, names)
    right = gradient(wanted.sum() + theirs.pred_boxes.sum(), stock, names)
    assert (mine - right).norm() < 1e-3 * right.norm()


@every_family
def test_padding_leaves_boxes_in_place(family):
    """Stock's boxes are relative to the image where it reads a mask, and to the canvas where it doesn't."""
    stock, batch = tiny_stock(family), images((SIDE, 32), (48, SIDE))
    mask = torch.zeros(2, SIDE, SIDE, dtype=torch.long)
    mask[0, :, :32] = mask[1, :48] = 1
    sides = torch.tensor([[32, SIDE] * 2, [SIDE, 48] * 2])[:, None]
    unit = SIDE if family in ("rt_detr", "rt_detr_v2", "d_fine") else sides
    in_pixels = stock(batch.pixels.contiguous(), mask).pred_boxes * unit
    torch.testing.assert_close(as_detector(stock).eval().predict(batch).boxes[-1] * sides, in_pixels, rtol=0, atol=2e-3)


@every_family
def test_any_image_size_runs(family):
    detector = as_detector(tiny_stock(family)).eval()
    for size in ((37, 90), (9, 11)):
        assert detector.predict(images(size)).boxes.isfinite().all()


@every_family
def test_every_parameter_has_one_part_and_each_part_learns(family):
    detector = as_detector(tiny_stock(family)).train()
    parts = {part: detector.names_in(part) for part in (*detector.parts(), "other")}
    assert sorted(name for names in parts.values() for name in names) == sorted(detector.names_in())
    loss = detection_loss(detector.predict(images()), TARGETS, 3).total
    loss.backward()
    for names in parts.values():
        assert any((grad := detector.get_parameter(name).grad) is not None and grad.any() for name in names)
    assert not [name for name in parts["other"] if "backbone" in name or ".layers.0.self_attn" in name]
    assert not [name for name in detector.names_in() if name.endswith((".up", ".reg_scale"))]


@every_family
def test_other_classes_keep_their_weights_and_reload(family, tmp_path):
    detector = as_detector(tiny_stock(family)).eval()
    before = detector.predict(images()).logits[-1]
    detector.replace_classes(["c", "a", "new", "b"], [2, 0, None, 1])
    with torch.no_grad():
        for head in detector.class_heads():
            head.bias[2] = -30  # so that it takes nothing from a softmax, and chooses no query
    save_model(detector.stock, Preprocessing(), tmp_path)
    again = as_detector(load_model(tmp_path)[0]).eval()
    assert again.classes == ("c", "a", "new", "b")
    torch.testing.assert_close(again.predict(images()).logits[-1][..., [1, 3, 0]], before, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["detr", "rt_detr_v2", "d_fine", "rf_detr"])
def test_recomputing_changes_no_gradient_and_bf16_leaves_boxes_in_float32(family):
    plain, recomputing = (
        as_detector(tiny_stock(family), execution=Execution(activation_checkpointing=on)).train()
        for on in (False, True)
    )
    first, second = (
        gradient(detection_loss(each.predict(images()), TARGETS, 3).total, each, each.names_in())
        for each in (plain, recomputing)
    )
    assert torch.equal(first, second)
    with torch.autocast("cpu", torch.bfloat16):
        output = plain(images())
    assert output.predictions.boxes.dtype == output.queries.dtype == torch.float32
    assert not torch.equal(output.last_map.values, plain(images()).last_map.values)


def stock_arguments(predictions, logits):
    matches = detection_loss(predictions, TARGETS, 3).matches
    pairs = [(matches.query[matches.image == i], matches.box[matches.image == i]) for i in range(2)]
    labels = [
        {"class_labels": TARGETS.labels[i, :n], "boxes": TARGETS.boxes[i, :n]} for i, n in enumerate(TARGETS.counts)
    ]
    return {"logits": logits, "pred_boxes": predictions.boxes[0]}, labels, pairs, 3


@pytest.mark.parametrize("term", ["softmax", "varifocal", "iou_aware"])
def test_class_terms_and_their_gradients_equal_transformers(term):
    torch.manual_seed(0)
    logits, boxes = torch.randn(1, 2, 9, 4, requires_grad=True), 0.3 + 0.3 * torch.rand(1, 2, 9, 4)
    softmax = term == "softmax"
    predictions = (
        Predictions.from_softmax(logits, boxes) if softmax else Predictions(logits[..., :3], boxes, None, term)
    )
    arguments = stock_arguments(predictions, logits[0] if softmax else logits[0, ..., :3])
    if softmax:
        theirs = ImageLoss(None, 3, 0.1, []).loss_labels(*arguments)
        for pair, own in zip(HungarianMatcher(1, 5, 2)(*arguments[:2]), arguments[2], strict=True):
            assert all(map(torch.equal, pair, own))
    elif term == "varifocal":
        theirs = DFineLoss(tiny_stock("d_fine").config).loss_labels_vfl(*arguments)
    else:
        theirs = LwDetrImageLoss(None, 3, 0.25, [], 1).loss_labels(*arguments)
    (wanted,), ours = theirs.values(), detection_loss(predictions, TARGETS, 3).terms[term]
    torch.testing.assert_close(ours, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits, retain_graph=True) for loss in (ours, wanted)))


def test_the_loss_on_edges_equals_transformers():
    detector = as_detector(tiny_stock("d_fine"))
    whole = detector.predict(images())
    edges = type(whole.edges)(whole.edges.logits[-1:], whole.edges.references, whole.edges.bins)
    last = Predictions(
        whole.logits[-1:], 0.3 + 0.3 * torch.rand_like(whole.boxes[-1:]), class_term="varifocal", edges=edges
    )
    outputs, *others = stock_arguments(last, last.logits[0])
    corners = edges.logits[0].flatten(-2)
    outputs |= {"pred_corners": corners, "teacher_corners": corners, "ref_points": edges.references}
    wanted = DFineLoss(detector.stock.config).loss_local(outputs, *others)["loss_fgl"] * 0.15
    assert wanted > 0
    torch.testing.assert_close(detection_loss(last, TARGETS, 3).terms["edges"], wanted)


def test_a_sure_softmax_keeps_finite_logits_and_gradients():
    logits = torch.tensor([[[[60.0, 0, -5], [-50, -60, 70]]]], requires_grad=True)
    predictions = Predictions.from_softmax(logits, torch.rand(1, 1, 2, 4))
    np.testing.assert_allclose(predictions.logits[0, 0, :, 0].detach(), [60 - np.log1p(np.exp(-5)), -120], rtol=1e-6)
    assert torch.autograd.grad(predictions.logits.sum(), logits)[0].isfinite().all()


def test_a_processor_that_pads_to_a_square_is_followed():
    detector = as_detector(stock := tiny_stock("rt_detr")).eval()
    detector.prepare_for(Preprocessing(pad_size=(96, 96)))
    canvas = torch.zeros(1, 3, 96, 96)
    canvas[..., :48, :] = images((48, 96)).pixels
    ours = detector.predict(Images(canvas[..., :48, :], ((48, 96),))).boxes[-1]
    torch.testing.assert_close(ours, stock(canvas).pred_boxes * torch.tensor([1, 2, 1, 2]))


def test_an_image_size_that_stock_would_crash_on_is_refused():
    detector, own = as_detector(tiny_stock("rt_detr")), Preprocessing({"height": 64, "width": 128})
    assert detector.at_size(own, 96, None).fixed_size == (96, 192)
    with pytest.raises(UserError, match="--image_size 128 --max_image_size 224"):
        detector.at_size(own, 100, None)

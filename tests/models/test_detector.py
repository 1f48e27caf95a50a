"""Our forward pass against the stock model's, and the ways in which a detector starts."""

import math

import pytest
import timm
import torch
from transformers import DeformableDetrConfig, DeformableDetrForObjectDetection, ResNetConfig

from hf_daod.batches.collation import normalise
from hf_daod.core.errors import UserError
from hf_daod.models.creation import DetectorConfig, new_model
from hf_daod.models.detector import Execution
from hf_daod.models.families.catalog import as_detector
from hf_daod.models.losses.detection import detection_loss
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.models.storage import load_model, save_model
from hf_daod.training.optimization import Optimizer, OptimizerConfig
from tests import reference

SMALL = DetectorConfig(False, width=64, feedforward=64, heads=4, encoder_layers=1, decoder_layers=2, queries=20)
OWN_RESNET = ResNetConfig(embedding_size=16, hidden_sizes=[16] * 4, depths=[1] * 4, out_indices=[2, 3, 4]).to_dict()
VARIANTS = {
    "plain": {},
    "refine": {"with_box_refine": True},
    "two stages": {"with_box_refine": True, "two_stage": True, "two_stage_num_proposals": 12},
    "learned positions, gelu": {"position_embedding_type": "learned", "activation_function": "gelu"},
    "one level": {"num_feature_levels": 1},
    "five levels": {"num_feature_levels": 5},
    "transformers' resnet": {"backbone_config": OWN_RESNET},
}


def random_stock(variant):
    torch.manual_seed(0)
    options = {} if "backbone_config" in VARIANTS[variant] else {"backbone": "test_resnet"}
    sizes = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    config = DeformableDetrConfig(num_queries=12, num_labels=3, **sizes, **options, **VARIANTS[variant])
    stock = DeformableDetrForObjectDetection(config).eval()
    for name, tensor in stock.state_dict().items():
        if name.endswith("running_var") or (tensor.dim() == 1 and name.endswith("weight")):
            tensor.uniform_(0.5, 1.5)
        else:
            tensor.normal_(std=0.1 if tensor.dim() == 1 else tensor[0].numel() ** -0.5)
    return stock


def padded_images():
    images = normalise([torch.rand(3, 97, 90), torch.rand(3, 61, 131)], Preprocessing())
    return images, (images.pixels != 0).any(1).long()


@pytest.mark.parametrize("variant", VARIANTS)
def test_outputs_and_gradients_are_the_stock_models(variant):
    stock, (images, mask) = random_stock(variant), padded_images()
    detector = as_detector(stock).eval()
    ours, theirs = detector.predict(images), stock(images.pixels, mask)
    torch.testing.assert_close(ours.logits[-1], theirs.logits, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(ours.boxes[-1], theirs.pred_boxes, rtol=1e-4, atol=1e-5)
    trained = [p for p in stock.parameters() if p.requires_grad]
    mine, wanted = (
        torch.cat([g.flatten() for g in torch.autograd.grad(loss, trained, materialize_grads=True)])
        for loss in (ours.logits[-1].sum() + ours.boxes[-1].sum(), theirs.logits.sum() + theirs.pred_boxes.sum())
    )
    assert (mine - wanted).norm() < 1e-3 * wanted.norm()


@pytest.mark.parametrize("variant", ["plain", "refine", "two stages"])
def test_half_precision_checkpoints_train_every_head_and_save_whole(tmp_path, variant):
    random_stock(variant).half().save_pretrained(tmp_path / "half")
    stock, preprocessing = load_model(tmp_path / "half", needs_processor=False)
    detector, source = as_detector(stock), reference.batch(0).source
    detector.replace_classes(["a", "b", "c", "d"], [2, None, 0, 1])
    optimizer = Optimizer(detector, OptimizerConfig())
    detection_loss(detector.predict(source.images), source.targets, source.targets.total).total.backward()
    assert all(p.dtype == torch.float32 and p.grad.isfinite().all() for p in optimizer.parameters.values())
    assert all(head.weight.grad.any() for head in (*stock.class_embed, *(box.layers[2] for box in stock.bbox_embed)))
    optimizer.step(1e-2)
    save_model(stock, preprocessing, tmp_path / "saved")
    again = DeformableDetrForObjectDetection.from_pretrained(tmp_path / "saved")(source.images.pixels)
    torch.testing.assert_close(again.logits, detector.predict(source.images).logits[-1], rtol=1e-4, atol=1e-4)


def test_new_classes_start_at_the_prior_and_old_ones_keep_their_weights():
    detector, images = reference.detector(), reference.batch(0).source.images
    before = detector.predict(images).logits
    detector.replace_classes(["triangle", "star"], [2, None])
    assert detector.classes == ("triangle", "star")
    torch.testing.assert_close(detector.predict(images).logits[..., 0], before[..., 2])
    assert detector.stock.class_embed[0].bias[1].item() == pytest.approx(-math.log(99))
    assert detector.stock.class_embed[0].weight is detector.stock.class_embed[2].weight


def test_a_new_detector_has_imagenet_weights_and_the_originals_start(tmp_path):
    try:
        imagenet = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True, out_indices=(2, 3, 4))
    except OSError:
        pytest.skip("the ImageNet weights can't be fetched")
    torch.manual_seed(0)
    stock = new_model("resnet18.a1_in1k", DetectorConfig(**vars(SMALL) | {"pretrained": True}), ["a", "b", "c"])
    save_model(stock, Preprocessing(), tmp_path)
    detector, source = as_detector(load_model(tmp_path)[0]).eval(), reference.batch(0).source
    output = detector(source.images)
    torch.testing.assert_close(
        output.features.last_map, imagenet.eval()(source.images.pixels)[-1], rtol=1e-3, atol=1e-4
    )
    assert detection_loss(output.predictions, source.targets, source.targets.total).terms["focal"] < 3
    torch.testing.assert_close(output.predictions.boxes[..., 2:].unique(), torch.tensor([-2.0]).sigmoid())
    frozen = {name.split(".")[4] for name, p in detector.named_parameters() if not p.requires_grad}
    assert frozen == {"conv1", "layer1"}


def test_a_backbone_from_scratch_has_live_norms_that_load_frozen(tmp_path):
    detector = as_detector(new_model("test_resnet", SMALL, ["a"]), from_scratch=True).train()
    images = reference.batch(0).source.images
    detector.predict(images).logits.sum().backward()
    assert detector.stock.model.backbone.model.conv1[0].weight.grad.any()
    assert detector.stock.model.backbone.model.bn1.running_mean.any()
    save_model(detector.stock, Preprocessing(), tmp_path)
    loaded = as_detector(load_model(tmp_path)[0]).train()
    torch.testing.assert_close(
        loaded.predict(images).logits, detector.eval().predict(images).logits, rtol=1e-4, atol=1e-4
    )


def test_dropout_acts_only_in_training():
    detector, images = reference.detector(dropout=0.1), reference.batch(0).source.images
    assert torch.equal(detector.predict(images).logits, reference.detector().predict(images).logits)
    assert not torch.equal(detector.train().predict(images).logits, detector.predict(images).logits)


def test_bf16_keeps_boxes_within_a_pixel():
    detector, images = reference.detector(), reference.batch(0).source.images
    with torch.autocast("cpu", torch.bfloat16):
        rough = detector.predict(images)
    assert rough.boxes.dtype == rough.logits.dtype == torch.float32
    assert 0 < (rough.boxes - detector.predict(images).boxes).abs().mean() * 128 < 0.25


@pytest.mark.slow
def test_compiled_layers_give_the_same_gradients():
    gradients = []
    for execution in (Execution(), Execution(compile=True)):
        detector = reference.detector(**vars(execution))
        detector.predict(reference.batch(0).source.images).logits.square().sum().backward()
        gradients.append(torch.cat([p.grad.flatten() for p in detector.parameters() if p.grad is not None]))
    assert (gradients[0] - gradients[1]).norm() < 1e-4 * gradients[0].norm()


@pytest.mark.parametrize("backbone", ["resnet0", "test_efficientnet", "test_vit"])
def test_unusable_backbones_are_refused(backbone):
    with pytest.raises(UserError, match=f"--backbone {backbone}"):
        new_model(backbone, SMALL, ["a"])


def test_folders_that_hold_no_whole_detector_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"config\.json"):
        load_model(tmp_path)
    reference.detector().stock.model.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="lacks"):
        load_model(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(UserError, match="Could not load"):
        load_model(tmp_path)

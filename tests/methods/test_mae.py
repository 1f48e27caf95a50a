from dataclasses import replace

import pytest
import torch

from benchmarks.baseline import dense_mae_loss, stock_pass
from hf_daod.batches.collation import normalise
from hf_daod.methods.mean_teacher import RetrainingConfig, TeacherConfig
from hf_daod.methods.mrt.discriminators import DiscriminatorConfig
from hf_daod.methods.mrt.mae_decoder import MaeDecoder, draw_visible
from hf_daod.methods.mrt.stages import CrossDomainMae, MaeConfig, Mrt
from hf_daod.methods.mrt.thresholds import ThresholdConfig
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.recipe.config import Scale
from tests import reference

TOKENS = 12 * 16 + 6 * 8 + 3 * 4 + 2 * 2


@pytest.fixture
def parts():
    torch.manual_seed(0)
    detector = reference.detector()
    return detector, MaeDecoder(detector, (3, 4)).eval()


def errors(detector, mae, features, visible):
    return mae(detector, features, detector.encode(features, visible), visible)


def test_the_papers_size_has_882_queries():
    assert MaeConfig().resolved(Scale(1, None, (666, 1333))).grid == (21, 42)


def test_visible_tokens_alone_give_the_dense_loss_and_gradients(parts):
    (detector, mae), images, visible = parts, reference.batch(0).target.strong, draw_visible([1, 2], TOKENS, 0.8)
    assert detector.encode(detector.extract(images), visible).tokens.shape[1] == visible.sum(1).max() < TOKENS / 3
    ours = errors(detector, mae, detector.extract(images), visible).mean()
    dense = dense_mae_loss(detector.stock, mae, stock_pass(detector.stock, images), visible)
    torch.testing.assert_close(ours, dense)
    trained = [p for module in parts for p in module.parameters() if p.requires_grad]
    gradients = (torch.autograd.grad(loss, trained, materialize_grads=True) for loss in (ours, dense))
    for mine, wanted in zip(*gradients, strict=True):
        torch.testing.assert_close(mine, wanted, rtol=1e-3, atol=1e-7 + 1e-4 * wanted.abs().max().item())


def test_masked_and_padded_tokens_have_no_influence(parts):
    detector, mae = parts
    features = detector.extract(normalise([torch.rand(3, 150, 70), torch.rand(3, 60, 200)], Preprocessing()))
    visible = draw_visible([1, 2], features.tokens.shape[1], 0.8)
    read, cells = (visible & features.geometry.valid)[..., None], features.geometry.masks[2][:, None]
    scrambled = replace(
        features,
        tokens=torch.where(read, features.tokens, 100 * torch.randn_like(features.tokens)),
        last_map=torch.where(cells, features.last_map, 100),
    )
    before = errors(detector, mae, features, visible)
    assert torch.equal(errors(detector, mae, scrambled, visible), before)
    torch.testing.assert_close(errors(detector, mae, scrambled, visible | ~features.geometry.valid), before)
    assert not torch.equal(errors(detector, mae, replace(features, tokens=features.tokens + read), visible), before)


@pytest.mark.parametrize("hidden", ["level", "row", "column", "everything"])
def test_the_loss_is_finite_whatever_is_masked(parts, hidden):
    detector, mae = parts
    features, visible = detector.extract(reference.batch(0).target.strong), torch.ones(2, TOKENS, dtype=torch.bool)
    levels = features.geometry.split(visible[..., None])
    views = {"level": [levels[2]], "row": [m[:, :, 0] for m in levels], "column": [m[..., 0] for m in levels]}
    for view in views.get(hidden, [visible]):
        view.fill_(False)
    loss = errors(detector, mae, features, visible).sum()
    loss.backward()
    assert not visible.all() and loss.isfinite()
    assert all(p.grad.isfinite().all() for module in parts for p in module.parameters() if p.grad is not None)


def test_its_stage_lowers_the_loss_without_detecting_on_target_images(tmp_path):
    torch.manual_seed(0)
    method, detections = CrossDomainMae(reference.detector(), MaeConfig(grid=(3, 4))), []
    method.student.register_forward_hook(lambda *_: detections.append(1))
    logs = reference.train(method, 12, tmp_path, make=lambda step: reference.batch(step % 6, method.student.device))
    assert sum(step["loss/mae"] for step in logs[6:]) < 0.9 * sum(step["loss/mae"] for step in logs[:6])
    assert len(detections) == 12


def test_a_dropped_branch_is_not_run_and_stops_changing(tmp_path):
    heads = (RetrainingConfig(), ThresholdConfig(), DiscriminatorConfig(), MaeConfig(steps=2, grid=(3, 4)))
    method, calls = Mrt(reference.detector(), TeacherConfig(alpha=0.9), *heads), []
    method.mae.register_forward_hook(lambda *_: calls.append(1))
    start = method.mae.output.weight.detach().clone()
    trainer = reference.trainer(method, 2, tmp_path)
    trainer.run()
    at_drop = {name: tensor.clone() for name, tensor in method.mae.state_dict().items()}
    trainer.span = replace(trainer.span, steps=4)
    trainer.run()
    assert len(calls) == 2 and trainer.done == 4 and not torch.equal(start, at_drop["output.weight"].cpu())
    assert all(torch.equal(tensor, at_drop[name]) for name, tensor in method.mae.state_dict().items())

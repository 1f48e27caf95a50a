from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.baseline import dense_mae_loss, stock_pass
from hf_daod.batches.collation import normalise
from hf_daod.methods.mean_teacher import RetrainingConfig, TeacherConfig
from hf_daod.methods.mrt.discriminators import DiscriminatorConfig
from hf_daod.methods.mrt.mae_decoder import MaeDecoder, draw_visible
from hf_daod.methods.mrt.stages import CrossDomainMae, MaeConfig, Mrt
from hf_daod.methods.mrt.thresholds import ThresholdConfig
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.runs.plan import Scale
from hf_daod.training.optimization import Optimizer
from tests import reference

TOKENS = 12 * 16 + 6 * 8 + 3 * 4 + 2 * 2


@pytest.fixture
def parts():
    torch.manual_seed(0)
    detector = reference.detector()
    return detector, MaeDecoder(detector, (3, 4)).eval()


def errors(detector, mae, features, visible):
    return mae(detector, features, detector.encode(features, visible), visible)


def close(value):
    return pytest.approx(value, rel=1e-4)


def load_released_weights(mae):
    tensors = load_file(reference.FOLDER / "mae.safetensors")
    del tensors["visible"]
    mae.load_state_dict({name.removeprefix("weights."): tensor for name, tensor in tensors.items()})


def gradient_norms(named_parameters):
    """By the parts that the reference names. Those without a gradient are left out."""
    prefixes = {part: f"student.stock.{prefix}" for part, prefix in reference.PREFIXES.items()} | {"mae": "mae."}
    prefixes |= {f"discriminators.{part}": f"discriminators.{part}." for part in ("backbone", "encoder", "decoder")}
    squares = defaultdict(float)
    for name, parameter in named_parameters:
        if parameter.grad is not None:
            part = next((part for part, prefix in prefixes.items() if name.startswith(prefix)), "other")
            squares[part] += parameter.grad.double().square().sum().item()
    return {part: total**0.5 for part, total in squares.items()}


def test_the_replays_mask_is_the_one_drawn_for_their_seeds():
    visible = load_file(reference.FOLDER / "mae.safetensors")["visible"]
    assert torch.equal(draw_visible(reference.batch(0).target.seeds, TOKENS, MaeConfig().mask_ratio), visible)


def test_replay_of_the_branch_alone(parts):
    (detector, mae), expected = parts, reference.expected("mae")["mae_alone"]
    load_released_weights(mae)
    features = detector.extract(reference.batch(0).target.strong)
    loss = errors(detector, mae, features, draw_visible([0, 1], TOKENS, 0.8)).mean()
    loss.backward()
    assert loss.item() == close(expected["loss"])
    both = [*detector.named_parameters("student"), *mae.named_parameters("mae")]
    assert gradient_norms(both) == close(expected["gradient_norms"])
    # The softmax cancels a key's bias, so its gradient is rounding alone.
    by_tensor = {name: p.grad.norm().item() for name, p in mae.named_parameters() if not name.endswith("k_proj.bias")}
    assert by_tensor == close(expected["mae_gradient_norms"])


@pytest.mark.parametrize("loss", ["class_only", "full"])
def test_replay_of_a_teaching_step(tmp_path, monkeypatch, loss):
    expected = reference.expected("mae")["teaching_step"][loss]
    teacher = TeacherConfig(alpha=0.9, nms=0.7, class_only=loss == "class_only")
    heads = (RetrainingConfig(), ThresholdConfig(every=100), DiscriminatorConfig(), MaeConfig(steps=1, grid=(3, 4)))
    method = Mrt(reference.detector(), teacher, *heads)
    method.discriminators.load_state_dict(load_file(reference.FOLDER / "discriminators.safetensors"))
    method.thresholds.values.copy_(torch.tensor([0.15, 0.2, 0.3]))
    load_released_weights(method.mae)
    norms, clip = {}, Optimizer.clip

    def measure_then_clip(optimizer):
        norms.update(gradient_norms(optimizer.parameters.items()))
        return clip(optimizer)

    monkeypatch.setattr(Optimizer, "clip", measure_then_clip)
    (ours,) = reference.train(method, 1, tmp_path)
    assert ours["loss/total"] == close(expected["total"])
    assert ours["loss/mae"] == close(expected["target"].pop("mae"))
    weights = {"focal": 2, "l1": 5, "giou": 2, "domain_backbone": 0.3, "domain_encoder": 1, "domain_decoder": 1}
    for domain in ("source", "target"):
        terms = {term: ours[f"loss/{domain}_{term}"] / weights[term] for term in expected[domain]}
        assert terms == close(expected[domain])
    assert norms == close(expected["gradient_norms"])


def test_the_released_parameters_train_at_the_low_rate(parts):
    _, mae = parts
    slow = sorted(name for name, parameter in mae.named_parameters() if parameter in set(mae.slow_parameters()))
    assert slow == reference.expected("mae")["slow_mae_parameters"]


def test_it_starts_as_one_cloned_layer_with_pytorchs_defaults_outside_the_deformable_attention(parts):
    detector, mae = parts
    (first, second), width = mae.layers, detector.width
    for ours, clone in zip(first.parameters(), second.parameters(), strict=True):
        assert torch.equal(ours, clone) and ours.data_ptr() != clone.data_ptr()
    attention, deformable = first.self_attn, first.encoder_attn
    plain = (first.mlp.fc1, first.mlp.fc2, mae.reference_points, mae.output)
    uniform_bounds = {
        **{layer: layer.in_features**-0.5 for layer in (*plain, attention.o_proj)},
        **dict.fromkeys((attention.q_proj, attention.k_proj, attention.v_proj), (6 / (4 * width)) ** 0.5),
        **dict.fromkeys((deformable.value_proj, deformable.output_proj), (6 / (2 * width)) ** 0.5),
    }
    for layer, bound in uniform_bounds.items():
        assert 0.95 * bound < layer.weight.abs().max() <= bound
        assert layer.bias.any() == (layer in plain)
    assert not any(p.any() for p in (deformable.sampling_offsets.weight, *deformable.attention_weights.parameters()))
    reaches = deformable.sampling_offsets.bias.view(-1, deformable.n_points, 2).abs().amax(-1)
    assert (reaches == torch.arange(1, deformable.n_points + 1)).all()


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

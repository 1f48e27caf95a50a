"""Each ablation does what it says, and the plain baselines are the same methods."""

import copy

import pytest
import torch

from benchmarks.baseline import PlainDru, PlainMrt
from hf_daod.methods.dru import Dru, DruConfig
from hf_daod.methods.mean_teacher import MeanTeacher, RetrainingConfig, TeacherConfig
from hf_daod.methods.mrt.discriminators import DiscriminatorConfig
from hf_daod.methods.mrt.stages import MaeConfig, Mrt
from hf_daod.methods.mrt.thresholds import ThresholdConfig
from hf_daod.training.optimization import Optimizer, OptimizerConfig
from tests import reference

TEACHER = TeacherConfig(alpha=0.9)


def unmasked(step):
    batch = reference.batch(step)
    return type(batch)(target=type(batch.target)(batch.target.weak, batch.target.strong))


def unmoved(detector):
    return {part for part, distance in reference.drift(detector).items() if distance == 0}


class NeverImproves(Dru):
    def _student_improved(self, step):
        return False


def test_dru_with_everything_off_is_the_mean_teacher(tmp_path):
    config = DruConfig(masked_view=False, historical_loss=False, dynamic=False, mask_block=16)
    dru, plain = Dru(reference.detector(), TEACHER, config), MeanTeacher(reference.detector(), TEACHER)
    assert dru.views == plain.views
    for method in (dru, plain):
        reference.train(method, 3, tmp_path, make=unmasked)
    assert reference.drift(dru.teacher) == pytest.approx(reference.drift(plain.teacher), rel=1e-4)
    assert not unmoved(plain.teacher)


@pytest.mark.parametrize(
    ("retrain", "restored"),
    [("decoder", {"input_proj", "decoder", "other"}), ("encoder", {"backbone", "encoder"}), ("nothing", set())],
)
def test_what_dru_retrains(tmp_path, retrain, restored):
    method = NeverImproves(reference.detector(), TEACHER, DruConfig(window=2, retrain=retrain))
    reference.train(method, 2, tmp_path)
    assert unmoved(method.student) == restored
    assert len(unmoved(method.teacher)) == 5


def test_a_fixed_teacher_interval(tmp_path):
    method = Dru(reference.detector(), TEACHER, DruConfig(teacher_interval=2, historical_loss=False))
    logs = reference.train(method, 4, tmp_path)
    assert [step["dru/update"] for step in logs] == [0, 1, 0, 1]
    assert "loss/historical_strong" not in logs[0]


def test_the_mean_teacher_can_retrain_selectively(tmp_path):
    method = MeanTeacher(reference.detector(), TEACHER, RetrainingConfig(enabled=True, every=2))
    reference.train(method, 2, tmp_path)
    assert unmoved(method.student) == {"backbone", "input_proj", "encoder", "other"}
    assert not unmoved(method.teacher)


def test_mrt_with_its_heads_and_thresholds_off(tmp_path):
    off = (ThresholdConfig(dynamic=False, every=1), DiscriminatorConfig(0, 0, 0), MaeConfig(enabled=False))
    method = Mrt(reference.detector(), TEACHER, RetrainingConfig(), *off)
    logs = reference.train(method, 2, tmp_path)
    assert not [name for name in logs[0] if "domain" in name or "mae" in name]
    assert method.thresholds.values.tolist() == pytest.approx([0.3] * 3)


def test_weight_decay_follows_each_groups_rate():
    detector = reference.detector()
    optimizer, model = Optimizer(detector, OptimizerConfig(weight_decay=0.5)), detector.stock.model
    watched = (
        model.input_proj[0][0].weight,
        model.reference_points.weight,
        model.backbone.model.layer2[0].conv1.weight,
    )
    before = [weight.detach().clone() for weight in watched]
    for parameter in optimizer.parameters.values():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step(0.2)
    for weight, old, kept in zip(watched, before, (0.9, 0.99, 0.99), strict=True):
        torch.testing.assert_close(weight.detach(), kept * old)


def test_the_plain_dru_baseline_replays_the_released_code():
    loop = PlainDru(reference.detector().stock, alpha=0.9, window=3)
    for step, expected in enumerate(reference.expected("dru")["steps"][:9]):
        total = sum(value for name, value in expected.items() if name.startswith("loss_"))
        assert loop.step(reference.batch(step)) == pytest.approx(total, rel=1e-4)


def test_the_plain_mrt_baseline_takes_our_steps(tmp_path):
    heads = (RetrainingConfig(), ThresholdConfig(), DiscriminatorConfig(), MaeConfig(steps=9, grid=(3, 4)))
    method = Mrt(reference.detector(), TeacherConfig(alpha=0.9, nms=0.7, class_only=True), *heads)
    loop = PlainMrt(reference.detector().stock, *copy.deepcopy((method.discriminators, method.mae.eval())), alpha=0.9)
    for step, ours in enumerate(reference.train(method, 3, tmp_path)):
        assert loop.step(reference.batch(step)) == pytest.approx(ours["loss/total"], rel=1e-4)


def test_a_subclass_may_write_through_data_whatever_its_module_is_called(tmp_path):
    class Zeroing(MeanTeacher):
        __module__ = "hf_daod.methods.mine"

        def update_teacher(self):
            for parameter in self.teacher.parameters():
                parameter.data.zero_()

    method = Zeroing(reference.detector(), TEACHER)
    reference.train(method, 2, tmp_path)
    images = reference.images("target.weak", 0)
    fresh = method.teacher.frozen_copy()
    torch.testing.assert_close(method.teacher(images).last_map.values, fresh(images).last_map.values)

"""adapt's anchor and its backbone's rate."""

import pytest
import torch

from hf_daod.methods.dru import DruRecipe
from hf_daod.methods.mean_teacher import MeanTeacher, TeacherConfig
from hf_daod.recipe.credits import method_changes
from hf_daod.training.optimization import OptimizerConfig
from tests import reference


@torch.no_grad()
def test_an_anchored_teacher_settles_short_of_the_student():
    method = MeanTeacher(reference.detector(), TeacherConfig(alpha=0.5, anchor=0.25))
    start = method.student.get_parameter(name := method.trained[-1]).clone()
    method.student.get_parameter(name).add_(1)
    for _ in range(30):
        method.update_teacher()
    torch.testing.assert_close(method.teacher.get_parameter(name), start + 0.75)


def test_an_anchor_makes_a_papers_method_a_variant():
    assert method_changes(DruRecipe(teacher=TeacherConfig(anchor=0.25))) == ["--teacher.anchor 0.25"]


@pytest.mark.parametrize(
    ("factor", "rate", "slow"), [(0.25, 4e-4, 1e-4), (0.25, 4e-5, 2.5e-5), (0.25, 1e-6, 1e-6), (0, 4e-5, 0)]
)
def test_the_least_slow_rate_neither_passes_the_main_rate_nor_thaws_a_frozen_backbone(factor, rate, slow):
    assert OptimizerConfig(slow_factor=factor, least_slow_rate=2.5e-5).slow_rate(rate) == pytest.approx(slow)

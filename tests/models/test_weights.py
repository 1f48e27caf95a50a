"""Moving weights between copies of a detector."""

import copy

import torch
from torch import nn

from hf_daod.models import weights


def test_averages_and_copies_are_exact():
    teacher, student = nn.Linear(40, 30), nn.Linear(40, 30)
    before = copy.deepcopy(teacher)
    weights.average_weights(teacher, {student: 1}, ["weight"], 0.98)
    assert torch.equal(teacher.weight, torch.add(before.weight * 0.98, student.weight, alpha=1 - 0.98))
    assert torch.equal(teacher.bias, before.bias)
    weights.copy_weights(teacher, student, ["bias"])
    assert torch.equal(teacher.bias, student.bias)

"""Moving weights, with and without torch's private operators on lists."""

import copy

import pytest
import torch
from torch import nn

from hf_daod.models import weights


@pytest.mark.parametrize("missing", [None, "_foreach_copy_", "_foreach_mul_", "_foreach_add_"])
def test_averages_and_copies_are_exact_with_any_operators(missing, monkeypatch, request):
    weights._has_list_operators.cache_clear()
    request.addfinalizer(weights._has_list_operators.cache_clear)
    if missing:
        monkeypatch.delattr(torch, missing)
    teacher, student = nn.Linear(40, 30), nn.Linear(40, 30)
    before = copy.deepcopy(teacher)
    weights.average_weights(teacher, student, ["weight"], 0.98)
    assert torch.equal(teacher.weight, torch.add(before.weight * 0.98, student.weight, alpha=1 - 0.98))
    assert torch.equal(teacher.bias, before.bias)
    weights.copy_weights(teacher, student, ["bias"])
    assert torch.equal(teacher.bias, student.bias) and weights._has_list_operators() == (missing is None)

"""The benchmark compares kernels that compute the same thing."""

import pytest
import torch

from benchmarks import attention
from benchmarks.machine import describe
from hf_daod_kernels.integration import FastAttention
from tests.kernels.problems import attend, make_problem


@pytest.mark.parametrize("name", attention.available_kernels("cpu"))
def test_an_installed_kernel_matches_the_reference_and_can_be_replaced(name):
    block = torch.nn.ModuleDict({"attn": FastAttention("torch")})
    operands = make_problem(0)
    output = attention.call_kernel(attention.install_kernel(block, name).attn, operands)
    torch.testing.assert_close(output, attend(operands, "torch"))
    assert attention.install_kernel(block, "ours").attn.backend == "auto"


def test_the_description_names_the_versions():
    assert f"torch {torch.__version__.partition('+')[0]}" in describe("cpu")

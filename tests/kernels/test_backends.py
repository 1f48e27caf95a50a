"""Choosing a backend, and refusing one that is absent or wrong."""

import subprocess
import sys

import pytest
import torch

from hf_daod_kernels import KernelError, fused, resolve_backend
from hf_daod_kernels.cpu import launch
from tests.kernels.problems import assert_identical, attend, make_problem


@pytest.fixture
def first_use():
    fused.load_launcher.cache_clear()
    fused.checked_launcher.cache_clear()


@pytest.mark.parametrize(
    ("backend", "device", "name"), [("auto", "cpu", "numba"), ("auto", "mps", "torch"), ("torch", "cuda", "torch")]
)
def test_resolution(backend, device, name):
    assert resolve_backend(backend, device) == name


@pytest.mark.parametrize(
    ("backend", "device", "message"),
    [
        ("numba", "cuda", "runs on the CPU"),
        ("triton", "cpu", "needs a CUDA device|pip install triton"),
        ("hub", "cpu", "needs a CUDA device"),
        ("cuda", "cpu", "Choose one of: auto, numba, triton, hub, torch"),
    ],
)
def test_a_backend_that_cannot_run_is_refused(backend, device, message):
    with pytest.raises(KernelError, match=message):
        resolve_backend(backend, device)


def test_a_missing_library_is_named(first_use, monkeypatch):
    monkeypatch.setitem(sys.modules, fused.LAUNCHERS["numba"], None)
    with pytest.raises(KernelError, match="pip install numba"):
        resolve_backend("auto", "cpu")


@pytest.mark.parametrize(
    ("function", "spoil", "message"),
    [
        ("forward", lambda output: output * 1.001, "output is off"),
        ("forward", lambda output: output * torch.nan, "output is off by nan"),
        ("forward", lambda output: 1 / 0, "division by zero"),
        ("backward", lambda grads: grads._replace(points=-grads.points), "location gradient is off"),
    ],
)
def test_a_wrong_kernel_never_runs(first_use, monkeypatch, function, spoil, message):
    correct = getattr(launch, function)
    monkeypatch.setattr(launch, function, lambda *arguments: spoil(correct(*arguments)))
    for _ in range(2):
        with pytest.raises(KernelError, match=f'failed its self-check.*{message}.*backend "torch"'):
            attend(make_problem(2), "auto")


def test_the_self_check_runs_once_and_draws_no_random_numbers(first_use, monkeypatch):
    checks, real_check, state = [], fused.self_check, torch.get_rng_state()
    monkeypatch.setattr(fused, "self_check", lambda *arguments: checks.append(real_check(*arguments)))
    attend(make_problem(2), "auto")
    attend(make_problem(2, ((3, 3), (2, 2)), batch=1, queries=5), "auto")
    assert len(checks) == 1
    assert_identical(torch.get_rng_state(), state)


def test_importing_the_package_loads_no_compiler():
    heavy = {"numba", "triton", "transformers", "torch._dynamo"}
    script = f"import sys, hf_daod_kernels; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"

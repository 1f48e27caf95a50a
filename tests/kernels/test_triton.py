"""What is particular to the GPU kernel. Without a GPU it is interpreted, and compiled for two architectures."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hf_daod_kernels import KernelError, resolve_backend
from hf_daod_kernels.self_check import Form, small_problem
from tests.kernels.problems import Target, assert_matches_reference, attend, make_problem, results

triton = pytest.importorskip("triton")
launch = pytest.importorskip("hf_daod_kernels.gpu.launch")
pytestmark = pytest.mark.skipif(launch.INTERPRETED, reason="needs Triton's compiler")

CUDA = Target("triton", "cuda")


def test_the_kernel_tests_pass_in_the_interpreter():
    tests = [Path(__file__).with_name(name) for name in ("test_attention.py", "test_epilogues.py")]
    command = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", *tests]
    run = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "[interpreter] PASSED" in run.stdout and "SKIPPED" not in run.stdout


@pytest.fixture
def compile_for(monkeypatch):
    """Specialise and compile the kernel as a launch would, with a stand-in for the driver of an absent GPU."""

    def compile_kernel(architecture, operands, backward):
        driver = SimpleNamespace(
            get_current_device=lambda: f"absent sm_{architecture}",
            get_current_stream=lambda device: 0,
            get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", architecture, 32),
        )
        monkeypatch.setattr(triton.runtime.jit, "driver", SimpleNamespace(active=driver))
        output = operands.value.new_empty(operands.output_shape)
        arguments = launch.kernel_arguments(operands, output, launch.new_gradients(operands) if backward else None)
        return launch.attention_kernel.warmup(**arguments, grid=(1,), num_warps=launch.WARPS)

    return compile_kernel


def test_new_image_and_batch_sizes_reuse_the_compiled_kernel(compile_for):
    first = compile_for(80, make_problem(0), backward=False)
    assert compile_for(80, make_problem(0, ((16, 32), (32, 1)), batch=1, queries=1), backward=False) is first


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize(
    ("architecture", "form"),
    [
        (80, Form(levels=2, coordinates=4, value_dtype=torch.float16)),
        (80, Form(heads=2, channels=19, levels=2, points=3, coordinates=0)),
        (90, Form(value_dtype=torch.bfloat16, points_dtype=torch.bfloat16, scores_dtype=torch.bfloat16)),
    ],
)
def test_it_compiles_with_relaxed_float32_atomics(compile_for, architecture, form, backward):
    compiled = compile_for(architecture, small_problem(form)[0], backward)
    assert compiled.asm["cubin"] and f".target sm_{architecture}" in compiled.asm["ptx"]
    atomics = [line for line in compiled.asm["ptx"].splitlines() if "atom.global" in line or "red.global" in line]
    assert bool(atomics) == backward
    assert all(".relaxed" in line and ".f32" in line for line in atomics)


@pytest.mark.gpu
def test_it_is_the_default_on_cuda():
    assert resolve_backend("auto", "cuda") == "triton"


@pytest.mark.gpu
def test_a_batch_beyond_cudas_grid_limit_gives_each_image_its_own_result():
    operands = make_problem(0, batch=1, queries=1)
    many = operands.map(lambda tensor: tensor.cuda().expand(70_001, *tensor.shape[1:]))
    torch.testing.assert_close(attend(many, "triton").cpu(), attend(operands, "torch").expand(70_001, -1, -1))


@pytest.mark.gpu
def test_values_beyond_two_to_the_31_elements_are_reached():
    if torch.cuda.mem_get_info()[0] < 6 * 2**30:
        pytest.skip("needs 6 GiB of free GPU memory")
    operands = make_problem(0, ((256, 256), (1, 3)), batch=1).map(torch.Tensor.cuda)
    operands = operands._replace(value=operands.value.half())
    batch = 2**31 // operands.value.numel() + 2
    many = operands.map(lambda tensor: tensor.expand(batch, *tensor.shape[1:]))
    torch.testing.assert_close(attend(many, "triton")[-1:], attend(operands, "triton"))


@pytest.mark.gpu
def test_new_image_sizes_never_make_the_host_wait():
    assert_matches_reference(make_problem(2), CUDA)
    operands = make_problem(2, ((16, 32), (1, 1))).map(lambda tensor: tensor.cuda().requires_grad_())
    torch.cuda.set_sync_debug_mode("error")
    try:
        attend(operands, "triton").sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert operands.value.grad.any()


@pytest.mark.gpu
def test_deterministic_mode_is_refused():
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(KernelError, match="no fixed order"):
            results(make_problem(0), CUDA)
    finally:
        torch.use_deterministic_algorithms(False)

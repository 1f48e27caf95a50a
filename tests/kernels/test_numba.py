"""What is particular to the CPU kernel."""

import os
import subprocess
import sys

import pytest
import torch

from hf_daod_kernels.cpu import threads
from tests.kernels.problems import Target, assert_identical, assert_matches_reference, make_problem, results

NUMBA = Target("numba", "cpu")

# Compiles without importing torch, which would take longer than the compilation.
COMPILE = """
import importlib.util, sys
sys.modules["hf_daod_kernels"] = importlib.util.module_from_spec(importlib.util.find_spec("hf_daod_kernels"))
from hf_daod_kernels.cpu.compiler import Variant, compile_worker
print([compile_worker(Variant(int(channels), 1, 1, "float32"), False).cache_hits for channels in sys.argv[1:]])
"""


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("queries", [5, 20, 300], ids=["in place", "copied unless split", "copied"])
def test_results_are_the_same_bits_on_any_number_of_threads(set_threads, queries):
    operands = make_problem(4, batch=1, queries=queries)
    set_threads(1)
    expected = results(operands, NUMBA)
    for count in 2, 3, 7:
        set_threads(count)
        assert_identical(results(operands, NUMBA), expected)


def test_python_threads_stand_in_where_torch_has_no_openmp(set_threads, monkeypatch):
    set_threads(3)
    monkeypatch.setattr(threads, "openmp_parallel", lambda: None)
    assert_matches_reference(make_problem(2, queries=50), NUMBA)


@pytest.mark.skipif(sys.platform != "linux", reason="torch's OpenMP runtime is only known on Linux")
def test_torchs_own_thread_pool_is_found():
    assert threads.openmp_parallel() is not None


def test_float64_is_computed_in_float64():
    assert_matches_reference(make_problem(4).map(torch.Tensor.double), NUMBA, tolerance=1e-13)


def test_gradients_on_pixel_centres_take_the_side_that_float32_pytorch_takes():
    """A new detector's samples all lie there, where the slope jumps and rounding picks the side."""
    operands = make_problem(2, ((7, 13), (7, 13)), queries=91)
    rows, columns = torch.meshgrid(torch.arange(7), torch.arange(13), indexing="ij")
    centres = torch.stack([(columns + 0.5) / 13, (rows + 0.5) / 7], -1).view(1, 91, 1, 2).expand(2, 91, 2, 2)
    operands = operands._replace(references=centres, points=operands.points.round())
    torch.testing.assert_close(results(operands, NUMBA)[3], results(operands, Target("torch", "cpu"))[3])


def test_processes_that_compile_at_once_fill_one_cache(tmp_path):
    def start(*channels):
        environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
        return subprocess.Popen([sys.executable, "-c", COMPILE, *channels], env=environment, stdout=subprocess.PIPE)

    assert [process.communicate()[0].strip() for process in (start("2"), start("3"))] == [b"[0]", b"[0]"]
    assert start("2", "3").communicate()[0].strip() == b"[1, 1]"

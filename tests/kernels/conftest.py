import os

import pytest

from tests.kernels.problems import Target

# Triton reads this variable on import, so test_triton.py sets it for a second process.
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
TARGETS = (
    [pytest.param(Target("triton", "cpu"), id="interpreter")]
    if INTERPRETING
    else [
        pytest.param(Target("numba", "cpu"), id="numba"),
        pytest.param(Target("triton", "cuda"), id="cuda", marks=pytest.mark.gpu),
    ]
)


@pytest.fixture(params=TARGETS, scope="session")
def target(request):
    """Each fused kernel that can run in this process."""
    return request.param

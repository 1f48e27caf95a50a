"""A device that lacks memory, or a compiler for the attention kernel."""

import pytest
import torch

import hf_daod
from hf_daod.inference import predictor
from hf_daod.models import runtime
from hf_daod.models.preprocessing import Preprocessing
from hf_daod_kernels import KernelError
from tests import reference
from tests.families import write_tiny
from tests.runs import adapt


@pytest.mark.parametrize("room", [3, 0])
def test_a_batch_is_halved_until_it_fits_and_stays_so(monkeypatch, room):
    monkeypatch.setattr(predictor, "_pixels_that_fit", {})
    pixels, tried = [torch.full((3, 8, 8), number, dtype=torch.uint8) for number in range(12)], []

    def work(images):
        tried.append(len(images))
        if len(images) > room:
            raise torch.OutOfMemoryError
        return images.pixels[:, 0, 0, 0].tolist()

    if room:
        values = predictor.in_batches(work, pixels, Preprocessing(), torch.device("cpu"))
        assert len(set(values)) == 12 and values == sorted(values) and tried == [12, 6, 3, 3, 3, 3]
    else:
        with pytest.raises(torch.OutOfMemoryError):
            predictor.in_batches(work, pixels, Preprocessing(), torch.device("cpu"))
        assert tried == [12, 6, 3, 1]


@pytest.fixture
def no_compiler(monkeypatch):
    def refuse(*_):
        raise KernelError("Failed to find a C compiler.")

    monkeypatch.setattr(runtime, "resolve_backend", refuse)
    monkeypatch.setattr("hf_daod_kernels.attention.fused_attention", refuse)


@pytest.mark.usefixtures("no_compiler")
def test_without_a_kernel_a_run_says_so_and_takes_torchs_attention_unless_one_was_named(shapes, tmp_path, caplog):
    assert adapt("adapt", tmp_path / "run", target=shapes, steps=1, report=True)["setup"]["attention"] == "torch"
    assert "Failed to find a C compiler" in caplog.text
    with pytest.raises(hf_daod.UserError, match="--attention numba: Failed"):
        hf_daod.Predictor(reference.DETECTOR, attention="numba")


@pytest.mark.usefixtures("no_compiler")
def test_a_model_without_deformable_attention_asks_for_no_kernel(shapes, tmp_path, caplog):
    summary = adapt("adapt", tmp_path / "run", model=write_tiny("detr", tmp_path / "detr"), target=shapes, steps=1)
    hf_daod.Predictor(tmp_path / "run")
    assert summary["setup"]["attention"] is None and "compiler" not in caplog.text

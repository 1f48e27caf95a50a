"""Each family on a GPU: against the CPU, and replayed from a CUDA graph against its own plain pass."""

import json
import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves

import hf_daod
from hf_daod.core.structures import Images
from hf_daod.models.families.catalog import as_detector
from hf_daod.models.fast import gpu_operators
from hf_daod.models.fast.cuda_graphs import CudaGraphs
from tests import reference
from tests.families import FAMILIES, tiny_stock
from tests.models.test_detector import VARIANTS, random_stock

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _full_precision_and_all_kernels(monkeypatch):
    monkeypatch.setattr(gpu_operators, "_LEAST_VALUES", 1)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def detector_of(kind):
    return as_detector(random_stock(kind) if kind in VARIANTS else tiny_stock(kind)).train()


def images(seed, sizes=((64, 64),) * 2, device="cuda"):
    return Images(torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(seed)).to(device), sizes)


def learnt(detector, *batches, bf16=False):
    """The predictions, and the gradient of one backward pass through them all."""
    detector.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, bf16, cache_enabled=False):
        outputs = [t for t in tree_leaves(list(map(detector.predict, batches))) if torch.is_tensor(t)]
    sum(t.sin().sum() for t in outputs).backward()
    gradient = torch.cat([p.grad.flatten() for p in detector.parameters() if p.grad is not None])
    return [t.detach().cpu() for t in (*outputs, gradient)]


def assert_alike(ours, theirs, tolerance):
    for own, other in zip(ours, theirs, strict=True):
        assert (own - other).norm() <= tolerance * other.norm()


def after_some_steps(detector, batch, bf16=False):
    with (graphs := CudaGraphs()).in_use():
        for _ in range(5):
            learnt(detector, batch, bf16=bf16)
    return graphs


@pytest.mark.parametrize("family", [*FAMILIES, "plain"])
def test_predictions_and_gradients_are_the_cpus(family):
    expected = learnt(detector := detector_of(family), images(0, device="cpu"))
    assert_alike(learnt(detector.cuda(), images(0)), expected, 1e-3)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("kind", [*FAMILIES, "two stages", "learned positions, gelu"])
def test_a_replay_takes_new_images_and_new_weights(kind, bf16, caplog):
    caplog.set_level("DEBUG", "hf_daod")
    graphs = after_some_steps(detector := detector_of(kind).cuda(), images(0), bf16)
    assert list(map(bool, graphs.recordings.values())) == [True]
    with torch.no_grad():
        for weight in detector.parameters():
            weight.mul_(1.05)
    with graphs.in_use():
        replayed = learnt(detector, images(1), bf16=bf16)
    assert_alike(replayed, learnt(detector, images(1), bf16=bf16), 2e-2 if bf16 else 1e-4)


def test_a_replay_survives_other_sizes_and_a_second_pass_before_its_backward_one():
    sizes = (64, 40), (50, 64)
    graphs = after_some_steps(detector := detector_of("plain").cuda(), images(0, sizes))
    assert all(graphs.recordings.values())
    for side in range(20, 30):  # which drives the recorded pass's geometry out of its cache
        learnt(detector, images(0, ((side, 64), (64, side))))
    with graphs.in_use():
        replayed = learnt(detector, images(1, sizes), images(2, sizes))
    assert_alike(replayed, learnt(detector, images(1, sizes), images(2, sizes)), 1e-4)


def test_a_larger_image_gets_the_graphs_memory():
    def private_bytes():
        torch.cuda.empty_cache()
        return sum(own["total_size"] for own in torch.cuda.memory_snapshot() if own["segment_pool_id"] == pool)

    graphs = after_some_steps(detector := detector_of("plain").cuda(), images(0))
    pool = graphs.pool.handle
    assert private_bytes()
    with graphs.in_use():
        learnt(detector, Images(torch.randn(2, 3, 96, 96, device="cuda"), ((96, 96),) * 2))
        assert not private_bytes()
        replayed = [learnt(detector, images(1)) for _ in range(5)][-1]
    assert list(map(bool, graphs.recordings.values())) == [True]
    assert_alike(replayed, learnt(detector, images(1)), 1e-4)


def test_a_pass_that_waits_runs_as_it_is_and_others_are_still_recorded():
    detector, padded = detector_of("detr").cuda(), images(0, ((64, 40), (50, 64)))
    with detector.class_heads()[0].register_forward_hook(lambda _, __, logits: logits / logits.std().item()):
        graphs, expected = after_some_steps(detector, images(0)), learnt(detector, images(1))
        with graphs.in_use():
            assert_alike(learnt(detector, images(1)), expected, 1e-4)
    with graphs.in_use():
        replayed = [learnt(detector, padded) for _ in range(5)][-1]
    assert list(map(bool, graphs.recordings.values())) == [False, True]
    assert_alike(replayed, learnt(detector, padded), 1e-4)


def test_a_run_under_ddp_and_nccl_has_the_losses_of_a_plain_one(shapes, tmp_path):
    options = {"model": reference.DETECTOR, "target": shapes, "steps": 10, "batch_size": 2, "precision": "float32"}
    options |= {"image_size": 64, "max_image_size": 64, "select": "last", "report": False, "log_with": "none"}
    flags = [f"--{name}={value}" for name, value in options.items()]
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=1", "-m", "hf_daod"]
    subprocess.run([*launch, "dru", *flags, f"--output={tmp_path / 'replayed'}"], check=True)
    hf_daod.adapt("dru", output=tmp_path / "plain", cuda_graphs=False, **options)
    rows = ((tmp_path / name / "metrics.jsonl").read_text().splitlines() for name in ("replayed", "plain"))
    replayed, plain = ([row["loss/total"] for row in map(json.loads, own) if "loss/total" in row] for own in rows)
    assert len(plain) == 10 and replayed == pytest.approx(plain, rel=2e-2)

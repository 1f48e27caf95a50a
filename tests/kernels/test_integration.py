"""The kernels inside stock transformers models."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from transformers.integrations import hub_kernels
from transformers.models.deformable_detr import modeling_deformable_detr as stock

from hf_daod_kernels import KernelError, hub, offset_attention, use_fast_attention
from hf_daod_kernels.integration import FastAttention, attention_blocks
from tests.kernels.detectors import FAMILIES, tiny_detector
from tests.kernels.problems import attend, make_problem


def outputs_and_gradients(model, images):
    """The last hidden state, the attention weights, and the gradients of the blocks and of the images."""
    images = images.clone().requires_grad_()
    outputs = model(pixel_values=images, output_attentions=True)
    outputs.last_hidden_state[..., ::2].square().mean(1).sum().backward()
    gradients = [parameter.grad for block in attention_blocks(model) for parameter in block.parameters()]
    return outputs.last_hidden_state, *outputs.cross_attentions, *gradients, images.grad


def record_locations(model):
    """A list that gets the locations of each call of the kernel."""
    calls = []
    for block in attention_blocks(model):
        block.attn.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[4]))
    return calls


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stock_model_keeps_its_numbers_and_keys(family, target, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    plain = tiny_detector(family).to(target.device)
    fast = copy.deepcopy(plain)
    # RF-DETR's one level would cost Numba a compilation of its own.
    backend = "torch" if (family, target.backend) == ("rf_detr", "numba") else target.backend
    assert use_fast_attention(fast, backend) is fast
    fast = copy.deepcopy(fast.train().eval())
    if family not in ("lw_detr", "rf_detr"):  # which cannot be pickled as they come
        fast = pickle.loads(pickle.dumps(fast))
    assert list(fast.state_dict()) == list(plain.state_dict())

    images, calls = torch.randn(2, 3, 64, 64).to(target.device), record_locations(fast)
    for actual, expected in zip(outputs_and_gradients(fast, images), outputs_and_gradients(plain, images), strict=True):
        assert (actual - expected).abs().max() < 1e-4 * expected.abs().max()
    assert len(calls) == len(attention_blocks(plain)) == (3 if family == "deformable_detr" else 2)


@pytest.mark.parametrize("family", ["deformable_detr", "d_fine"])
def test_a_saved_model_is_the_stock_one_and_a_loaded_one_keeps_the_kernel(family, tmp_path):
    model = tiny_detector(family)
    model.save_pretrained(tmp_path / "stock")
    use_fast_attention(model).save_pretrained(tmp_path / "fast")
    assert all(path.read_bytes() == (tmp_path / "fast" / path.name).read_bytes() for path in tmp_path.glob("stock/*"))
    loaded = use_fast_attention(type(model).from_pretrained(tmp_path / "fast")).train().eval()
    assert {type(block.attn) for block in attention_blocks(loaded)} == {FastAttention}


@pytest.mark.parametrize("family", ["rt_detr_v2", "d_fine"])
def test_discrete_sampling_gives_stocks_result(family):
    model, images = tiny_detector(family, decoder_method="discrete"), torch.randn(1, 3, 64, 64)
    expected = model(images).last_hidden_state
    assert torch.equal(use_fast_attention(model)(images).last_hidden_state, expected)


@pytest.mark.parametrize("family", ["rt_detr", "rt_detr_v2", "d_fine"])
def test_locations_are_float32_under_autocast(family):
    block = use_fast_attention(attention_blocks(tiny_detector(family))[0], "torch")
    shapes, calls = [(5, 7), (3, 4), (1, 2)], record_locations(block)
    with torch.autocast("cpu", torch.bfloat16):
        block(
            torch.randn(2, 6, 32).bfloat16(),
            encoder_hidden_states=torch.randn(2, 49, 32).bfloat16(),
            reference_points=torch.rand(2, 6, 1, 4).bfloat16(),
            spatial_shapes=torch.tensor(shapes),
            spatial_shapes_list=shapes,
        )
    assert [locations.dtype for locations in calls] == [torch.float32]


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("coordinates", [2, 4])
def test_offset_attention_is_the_stock_blocks_arithmetic(backend, coordinates):
    block = attention_blocks(tiny_detector("deformable_detr"))[-1]
    shapes = [(5, 7), (3, 4), (1, 2)]
    queries, memory, references = torch.randn(2, 6, 32), torch.randn(2, 49, 32), torch.rand(2, 6, 3, coordinates)
    expected, _ = block(
        queries,
        encoder_hidden_states=memory,
        reference_points=references,
        spatial_shapes=torch.tensor(shapes),
        spatial_shapes_list=shapes,
    )
    offsets, logits = block.sampling_offsets(queries).view(2, 6, 4, 3, 2, 2), block.attention_weights(queries)
    value = block.value_proj(memory).view(2, 49, 4, 8)
    actual = offset_attention(value, torch.tensor(shapes), references, offsets, logits.view(2, 6, 4, 6), backend)
    torch.testing.assert_close(block.output_proj(actual), expected)


@pytest.mark.parametrize("family", ["deformable_detr", "d_fine"])
def test_a_second_call_changes_the_backend(family):
    model = use_fast_attention(use_fast_attention(tiny_detector(family)), "torch")
    assert {block.attn.backend for block in attention_blocks(model)} == {"torch"}


def test_a_model_without_this_attention_or_an_unknown_backend_is_refused():
    detr = tiny_detector("detr")
    assert attention_blocks(detr) == []
    with pytest.raises(KernelError, match="DetrForObjectDetection has no deformable attention"):
        use_fast_attention(detr)
    with pytest.raises(KernelError, match="no attention backend 'fast'"):
        use_fast_attention(tiny_detector("deformable_detr"), "fast")


def test_the_hub_adapter_speaks_the_stock_signature():
    operands = make_problem(4)
    actual = hub.attend_with_layer(stock.MultiScaleDeformableAttention(), operands)
    torch.testing.assert_close(actual, attend(operands, "torch"))
    sizes, starts = hub.level_tensors(operands.shapes, torch.device("cpu"))
    assert sizes.tolist() == [[5, 7], [1, 3]] and starts.tolist() == [0, 35]


def test_a_hub_kernel_that_cannot_be_loaded_names_the_remedy(monkeypatch):
    monkeypatch.setattr(hub_kernels, "get_kernel", lambda *_, **__: SimpleNamespace())
    with pytest.raises(KernelError, match=r'cannot be loaded from the Hub.*backend "triton"'):
        hub.load_hub_attention(torch.device("cuda"))

"""The kernels inside stock transformers models."""

import copy
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers.integrations import hub_kernels
from transformers.models.deformable_detr import modeling_deformable_detr as stock

from hf_daod_kernels import KernelError, hub, offset_attention, use_fast_attention
from hf_daod_kernels.integration import FastAttention, attention_blocks
from tests.kernels.problems import attend, make_problem

RESNET = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4, "out_indices": [2, 3, 4]}
TRANSFORMER = {
    "d_model": 32,
    "num_queries": 6,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "num_feature_levels": 3,
    "decoder_n_points": 2,
    "dropout": 0.0,
}


def deformable_detr():
    backbone = transformers.ResNetConfig(**RESNET)
    config = transformers.DeformableDetrConfig(backbone_config=backbone, encoder_n_points=2, **TRANSFORMER)
    return transformers.DeformableDetrForObjectDetection(config)


def rt_detr():
    config = transformers.RTDetrConfig(
        backbone_config=transformers.RTDetrResNetConfig(**RESNET),
        encoder_in_channels=[8] * 3,
        encoder_hidden_dim=32,
        decoder_in_channels=[32] * 3,
        **TRANSFORMER,
    )
    return transformers.RTDetrForObjectDetection(config)


def hidden_states_and_gradients(model, images):
    hidden = model(pixel_values=images).last_hidden_state
    hidden[..., ::2].square().sum().backward()
    return hidden, [parameter.grad for block in attention_blocks(model) for parameter in block.parameters()]


@pytest.mark.parametrize(("build", "blocks"), [(deformable_detr, 3), (rt_detr, 2)])
def test_a_stock_model_keeps_its_numbers_and_keys(build, blocks, tmp_path):
    torch.manual_seed(0)
    built = build()
    built.save_pretrained(tmp_path)
    plain, fast = (type(built).from_pretrained(tmp_path) for _ in range(2))
    assert use_fast_attention(fast) is fast
    fast = copy.deepcopy(fast.train().eval()).train()
    assert sum(isinstance(module, FastAttention) for module in fast.modules()) == blocks
    assert list(fast.state_dict()) == list(plain.state_dict())

    images = torch.randn(2, 3, 64, 96)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        actual = hidden_states_and_gradients(fast, images)
    assert sum(event.name == "hf_daod_kernels::attention_backward" for event in profile.events()) == blocks
    torch.testing.assert_close(actual, hidden_states_and_gradients(plain.train(), images), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("coordinates", [2, 4])
def test_offset_attention_is_the_stock_blocks_arithmetic(backend, coordinates):
    torch.manual_seed(0)
    block = attention_blocks(deformable_detr())[-1]
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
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


def test_a_second_call_changes_the_backend():
    model = use_fast_attention(use_fast_attention(deformable_detr()), "torch")
    assert {block.attn.backend for block in attention_blocks(model)} == {"torch"}


def test_a_model_without_this_attention_or_an_unknown_backend_is_refused():
    with pytest.raises(KernelError, match="Linear has no MultiScaleDeformableAttention"):
        use_fast_attention(torch.nn.Linear(1, 1))
    with pytest.raises(KernelError, match="no attention backend 'fast'"):
        use_fast_attention(deformable_detr(), "fast")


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

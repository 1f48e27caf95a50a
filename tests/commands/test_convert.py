import os

import pytest
import torch
from torch import nn
from transformers import DeformableDetrConfig, DeformableDetrForObjectDetection

import hf_daod
from hf_daod import UserError
from hf_daod.commands import main as cli
from hf_daod.models.storage import load_model
from tests.miniatures import CLASSES, save_json


def original_model(backbone, slots, **size):
    """With slot 0, and with no two norms or biases alike, so that any mix-up shows."""
    torch.manual_seed(0)
    backbone_config = {"model_type": "timm_backbone", "backbone": backbone, "out_indices": [2, 3, 4]}
    model = DeformableDetrForObjectDetection(
        DeformableDetrConfig(backbone_config=backbone_config, num_labels=slots, **size)
    ).eval()
    for name, values in model.state_dict().items():
        if values.ndim == 1 or "sampling_offsets" in name or "attention_weights" in name or "bbox_embed" in name:
            values += 0.05 * torch.randn_like(values)
    return model


def released_state(stock):
    """The state dict of modules that are nested and named as in the released code."""

    def sampling(attention):
        names = ("sampling_offsets", "attention_weights", "value_proj", "output_proj")
        return nn.ModuleDict({name: getattr(attention, name) for name in names})

    def fused(attention):
        joined = nn.MultiheadAttention(stock.config.d_model, stock.config.decoder_attention_heads)
        projections = (attention.q_proj, attention.k_proj, attention.v_proj)
        joined.in_proj_weight.data = torch.cat([each.weight for each in projections])
        joined.in_proj_bias.data = torch.cat([each.bias for each in projections])
        joined.out_proj = attention.o_proj
        return joined

    def stack(layers, parts):
        own = [nn.ModuleDict({"linear1": each.mlp.fc1, "linear2": each.mlp.fc2, **parts(each)}) for each in layers]
        return nn.ModuleDict({"layers": nn.ModuleList(own)})

    def encoder_parts(layer):
        norms = {"norm1": layer.self_attn_layer_norm, "norm2": layer.final_layer_norm}
        return {"self_attn": sampling(layer.self_attn), **norms}

    def decoder_parts(layer):
        attentions = {"cross_attn": sampling(layer.encoder_attn), "self_attn": fused(layer.self_attn)}
        norms = {"norm1": layer.encoder_attn_layer_norm, "norm2": layer.self_attn_layer_norm}
        return attentions | norms | {"norm3": layer.final_layer_norm}

    model = stock.model
    transformer = nn.Module()
    transformer.encoder = stack(model.encoder.layers, encoder_parts)
    transformer.decoder = stack(model.decoder.layers, decoder_parts)
    transformer.level_embed, transformer.reference_points = model.level_embed, model.reference_points
    parts = {
        "backbone": nn.ModuleDict({"intermediate_getter": model.backbone.model}),
        "input_proj": model.input_proj,
        "query_embed": model.query_position_embeddings,
        "transformer": transformer,
        "class_embed": stock.class_embed,
        "bbox_embed": stock.bbox_embed,
    }
    return nn.ModuleDict(parts).state_dict()


def assert_same_without_slot_0(original, folder):
    converted, preprocessing = load_model(folder)
    pixels = torch.randn(1, 3, 64, 96)
    with torch.no_grad():
        expected, found = original(pixel_values=pixels), converted(pixel_values=pixels)
    torch.testing.assert_close(found.logits, expected.logits[..., 1:], rtol=0, atol=1e-5)
    torch.testing.assert_close(found.pred_boxes, expected.pred_boxes, rtol=0, atol=1e-5)
    assert (preprocessing.short_side, preprocessing.long_side) == (800, 1333)
    return list(converted.config.id2label.values())


def test_a_paper_sized_checkpoint_gives_the_same_detections(tmp_path):
    original = original_model("resnet50", 9)
    torch.save({f"module.{name}": value for name, value in released_state(original).items()}, tmp_path / "dru.pth")
    categories = [{"id": 8 - place, "name": name} for place, name in enumerate(CLASSES)]
    coco = save_json(tmp_path / "train.json", {"categories": categories})
    cli.main(["convert", str(tmp_path / "dru.pth"), f"--output={tmp_path / 'model'}", f"--coco={coco}"])
    assert assert_same_without_slot_0(original, tmp_path / "model") == list(CLASSES[::-1])


def test_a_smaller_checkpoint_converts_and_other_structures_are_refused(tmp_path):
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    widths = {"d_model": 64, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    original = original_model("resnet18", 3, encoder_layers=1, decoder_layers=2, num_queries=7, **heads, **widths)
    state, path = released_state(original), tmp_path / "mrt.pth"
    for changed, message in (
        (state | {"class_embed.1.bias": torch.ones(3)}, "isn't shared"),
        (state | {"transformer.enc_output.weight": torch.ones(3)}, "no place for model.enc_output"),
    ):
        torch.save(changed, path)
        with pytest.raises(UserError, match=message):
            hf_daod.convert(path, tmp_path / "model", classes=["b", "a"])
    torch.save(state, path)
    folder = hf_daod.convert(path, tmp_path / "model", classes=["b", "a"])
    assert assert_same_without_slot_0(original, folder) == ["b", "a"]


def test_mistakes_are_named_and_write_nothing(tmp_path):
    path = tmp_path / "head.pth"
    torch.save({"class_embed.0.weight": torch.zeros(3, 32)}, path)
    torch.save([1], tmp_path / "list.pth")
    coco = save_json(tmp_path / "coco.json", {"categories": [{"id": 0, "name": "a"}, {"id": 1, "name": "b"}]})
    for options, message in (
        ({"classes": None}, "--coco or --classes"),
        ({"classes": ["a", "b", "c"]}, "has 2 classes"),
        ({"classes": ["a", "A"]}, "different names"),
        ({"classes": None, "coco": coco}, r"category ids \[0, 1\]"),
        ({"output": tmp_path}, "new or empty"),
        ({"checkpoint": tmp_path / "absent.pth"}, "Could not read"),
        ({"checkpoint": coco}, "damaged"),
        ({"checkpoint": tmp_path / "list.pth"}, "has no class_embed"),
        ({}, "backbone or transformer differs"),
    ):
        with pytest.raises(UserError, match=message):
            hf_daod.convert(**{"checkpoint": path, "output": tmp_path / "model", "classes": ["a", "b"]} | options)
    assert not (tmp_path / "model").exists()


def test_pickled_code_is_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"class_embed.0.weight": MakesFolder()}, tmp_path / "code.pth")
    with pytest.raises(UserError, match="could run code"):
        hf_daod.convert(tmp_path / "code.pth", tmp_path / "model", classes=["a"])
    assert not (tmp_path / "ran").exists()

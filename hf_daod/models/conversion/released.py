"""The checkpoints of MRT's and DRU's released code, as stock models."""

import pickle
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hf_daod.core.errors import UserError
from hf_daod.models.creation import PAPER_BACKBONE, DetectorConfig, new_model

Weights = Mapping[str, Tensor]

# Applied in turn to each name.
_RENAMES = (
    (r"^backbone\.intermediate_getter\.", "model.backbone.model."),
    (r"^input_proj\.", "model.input_proj."),
    (r"^query_embed\.", "model.query_position_embeddings."),
    (r"^transformer\.", "model."),
    (r"(encoder\.layers\.\d+)\.norm1\.", r"\1.self_attn_layer_norm."),
    (r"(encoder\.layers\.\d+)\.norm2\.", r"\1.final_layer_norm."),
    (r"\.norm1\.", ".encoder_attn_layer_norm."),
    (r"\.norm2\.", ".self_attn_layer_norm."),
    (r"\.norm3\.", ".final_layer_norm."),
    (r"\.cross_attn\.", ".encoder_attn."),
    (r"\.linear([12])\.", r".mlp.fc\1."),
    (r"\.out_proj\.", ".o_proj."),
)
# By the blocks in the third stage, and the convolutions in a block.
_BACKBONES = {(2, 2): "resnet18", (6, 2): "resnet34", (6, 3): PAPER_BACKBONE, (23, 3): "resnet101"}
_OFFSETS_A_HEAD = 4 * 4 * 2  # levels, points and coordinates. Shapes can't tell heads from points.
_CLASS_HEAD = "class_embed.0.weight"


def read_checkpoint(path: Path) -> Weights:
    """Without running any code that the file holds."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise UserError(f"Could not read {path}: {error.strerror}. Give the checkpoint's .pth file.") from error
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError) as error:
        raise UserError(
            f"{path} is damaged, or holds more than tensors and could run code when loaded. "
            "Download it again, or save its state dict alone."
        ) from error
    is_state = isinstance(content, dict) and all(isinstance(value, Tensor) for value in content.values())
    weights = {str(name).removeprefix("module."): value for name, value in content.items()} if is_state else {}
    if _CLASS_HEAD not in weights:
        raise UserError(f"{path} has no {_CLASS_HEAD}. Give a state dict that MRT's or DRU's released code saved.")
    return weights


def class_count(weights: Weights) -> int:
    """Without slot 0, which no object was ever given."""
    return len(weights[_CLASS_HEAD]) - 1


def _renamed(weights: Weights) -> dict[str, Tensor]:
    renamed = {}
    for name, value in weights.items():
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        if "in_proj_" in name:
            for letter, part in zip("qkv", value.chunk(3), strict=True):
                renamed[name.replace("in_proj_", f"{letter}_proj.")] = part
        elif not name.endswith("num_batches_tracked"):
            renamed[name] = value[1:] if name.startswith("class_embed.") else value
    return renamed


def _empty_model(weights: Weights, classes: Sequence[str]) -> Any:
    def count(prefix: str) -> int:
        return len({match[1] for name in weights if (match := re.match(re.escape(prefix) + r"(\d+)\.", name))})

    feedforward, width = weights["transformer.encoder.layers.0.linear1.weight"].shape
    config = DetectorConfig(
        pretrained=False,
        width=width,
        feedforward=feedforward,
        heads=len(weights["transformer.encoder.layers.0.self_attn.sampling_offsets.bias"]) // _OFFSETS_A_HEAD,
        encoder_layers=count("transformer.encoder.layers."),
        decoder_layers=count("transformer.decoder.layers."),
        queries=len(weights["query_embed.weight"]),
    )
    stage = "backbone.intermediate_getter.layer3."
    return new_model(_BACKBONES[count(stage), count(f"{stage}0.conv")], config, classes)


def stock_model(weights: Weights, classes: Sequence[str], path: Path) -> Any:
    """`classes` name the slots from 1. `path` is for errors."""
    foreign = f"{path} isn't a detector as MRT's and DRU's released code builds it"
    remedy = "Give one of their checkpoints, with a ResNet of 18, 34, 50 or 101 layers."
    try:
        stock = _empty_model(weights, classes)
    except KeyError as error:
        raise UserError(f"{foreign}: its backbone or transformer differs. {remedy}") from error
    given, own = _renamed(weights), stock.state_dict()
    for problem, names in (
        ("it lacks", own.keys() - given.keys()),
        ("there is no place for", given.keys() - own.keys()),
        ("the shape differs in", {name for name in own.keys() & given.keys() if own[name].shape != given[name].shape}),
    ):
        if names:
            raise UserError(f"{foreign}: {problem} {min(names)} and {len(names) - 1} more. {remedy}")
    stock.load_state_dict(given)
    # The layers share their heads, so of heads that differ, only the last would survive loading.
    if changed := [name for name, value in own.items() if not torch.equal(value, given[name].to(value.dtype))]:
        raise UserError(f"{foreign}: {changed[0]} isn't shared by all layers, or holds NaN. {remedy}")
    return stock

"""New detectors, initialised as in the original Deformable DETR."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import timm
import torch
from timm.layers import BatchNormAct2d
from torch import nn
from transformers import DeformableDetrConfig, DeformableDetrForObjectDetection
from transformers.models.deformable_detr.modeling_deformable_detr import DeformableDetrDecoderLayer

from hf_daod.core.errors import UserError, require
from hf_daod.models.parts.class_heads import label_fields, new_class_head

PAPER_BACKBONE = "resnet50.tv_in1k"
_STRIDES = (8, 16, 32)


@dataclass(frozen=True)
class DetectorConfig:
    """The size of a new detector. The defaults are the papers'."""

    pretrained: bool = True
    """Start the backbone from its ImageNet weights. Without them all of it trains, with live batch norm."""
    width: int = 256
    """Channels of the transformer: a multiple of 32 and of the heads."""
    feedforward: int = 1024
    """Hidden channels of the feed-forward networks."""
    heads: int = 8
    """Attention heads."""
    encoder_layers: int = 6
    """Encoder layers."""
    decoder_layers: int = 6
    """Decoder layers, at least two."""
    queries: int = 300
    """The most objects that one image can give."""

    def __post_init__(self) -> None:
        for name in ("width", "feedforward", "heads", "encoder_layers", "queries"):
            require(getattr(self, name) > 0, f"detector.{name}", "positive")
        require(self.decoder_layers >= 2, "detector.decoder_layers", "2 or more")  # transformers can't build one
        require(self.width % 32 == 0 == self.width % self.heads, "detector.width", "a multiple of 32 and of the heads")


def _timm_backbone(name: str, pretrained: bool) -> tuple[Any, list[int]]:
    try:
        strides = timm.create_model(name, features_only=True).feature_info.reduction()
        indices = [strides.index(stride) for stride in _STRIDES]
        network = timm.create_model(
            name, pretrained=pretrained, features_only=True, out_indices=indices, zero_init_last=False
        )
    except OSError as error:
        raise UserError(
            f"Could not fetch the ImageNet weights of --backbone {name}: {error}\n"
            "Check the connection, or train from scratch with --detector.pretrained false."
        ) from error
    except (RuntimeError, ValueError, TypeError) as error:
        raise UserError(
            f"--backbone {name} is not a timm ResNet with maps at strides 8, 16 and 32 ({error}). Try {PAPER_BACKBONE}."
        ) from error
    if any(isinstance(module, BatchNormAct2d) for module in network.modules()):
        raise UserError(
            f"--backbone {name} keeps its activations inside its batch norms, and transformers drops them when it "
            f"freezes the norms. Take a ResNet, such as {PAPER_BACKBONE}."
        )
    return network, indices


def _initialise_layers(layers: nn.Module) -> None:
    """Xavier-uniform matrices, except that sampling starts on a fixed grid with equal weights."""
    for module in layers.modules():
        if isinstance(module, nn.Linear):
            module.reset_parameters()
            nn.init.xavier_uniform_(module.weight)
    _initialise_attention(layers)


@torch.no_grad()
def _initialise_attention(layers: nn.Module) -> None:
    attention: Any
    for attention in layers.modules():
        if hasattr(attention, "o_proj"):
            # PyTorch's attention draws query, key and value as one matrix of three times the height.
            for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
                nn.init.xavier_uniform_(projection.weight, gain=math.sqrt(0.5))
            for projection in attention.children():
                projection.bias.zero_()
        elif hasattr(attention, "sampling_offsets"):
            for projection in (attention.value_proj, attention.output_proj, attention.attention_weights):
                projection.bias.zero_()
            attention.attention_weights.weight.zero_()
            attention.sampling_offsets.weight.zero_()
            angles = torch.arange(attention.n_heads) * (2 * math.pi / attention.n_heads)
            directions = torch.stack([angles.cos(), angles.sin()], -1)
            directions /= directions.abs().amax(-1, keepdim=True)
            grid = directions[:, None, None] * torch.arange(1, attention.n_points + 1)[:, None]
            attention.sampling_offsets.bias.copy_(grid.expand(-1, attention.n_levels, -1, -1).flatten())


def new_decoder_layer(stock: Any) -> nn.Module:
    """Of the model's size, drawn as in MRT's released MAE: PyTorch's defaults outside the deformable attention."""
    layer = DeformableDetrDecoderLayer(stock.config)
    for projection in (layer.encoder_attn.value_proj, layer.encoder_attn.output_proj):
        nn.init.xavier_uniform_(projection.weight)
    _initialise_attention(layer)
    return layer


@torch.no_grad()
def new_model(backbone: str, config: DetectorConfig, classes: Sequence[str]) -> Any:
    """A stock model, drawn from torch's global generator."""
    network, indices = _timm_backbone(backbone, config.pretrained)
    stock = DeformableDetrForObjectDetection(
        DeformableDetrConfig(
            backbone_config={"model_type": "timm_backbone", "backbone": backbone, "out_indices": indices},
            d_model=config.width,
            num_queries=config.queries,
            encoder_layers=config.encoder_layers,
            decoder_layers=config.decoder_layers,
            encoder_ffn_dim=config.feedforward,
            decoder_ffn_dim=config.feedforward,
            encoder_attention_heads=config.heads,
            decoder_attention_heads=config.heads,
            **label_fields(classes),
        )
    )
    model = stock.model
    model.backbone.model.load_state_dict(network.state_dict())
    _initialise_layers(model.encoder)
    _initialise_layers(model.decoder)
    for layer in (model.reference_points, *(projection[0] for projection in model.input_proj)):
        nn.init.xavier_uniform_(layer.weight)
        layer.bias.zero_()
    model.query_position_embeddings.weight.normal_()
    model.level_embed.normal_()
    stock.class_embed[0].load_state_dict(new_class_head(config.width, len(classes)).state_dict())
    *hidden, last = stock.bbox_embed[0].layers
    for layer in hidden:
        layer.reset_parameters()
    last.weight.zero_()
    last.bias.copy_(torch.tensor([0.0, 0.0, -2.0, -2.0]))
    return stock

"""MRT's domain discriminators, behind gradient reversal."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_daod.core.errors import require
from hf_daod.models.detector import Detector, FeatureMap, Output
from hf_daod.models.fast.products import dense

SOURCE, TARGET = 0, 1


@dataclass(frozen=True)
class DiscriminatorConfig:
    """The weight of each domain loss. 0 removes that discriminator."""

    switches = ("backbone", "encoder", "decoder")

    backbone: float = 0.3
    """On the backbone's last map."""
    encoder: float = 1.0
    """On the encoder's output."""
    decoder: float = 1.0
    """On the last decoder layer's queries."""

    def __post_init__(self) -> None:
        for name, weight in vars(self).items():
            require(weight >= 0, f"discriminators.{name}", "0 or more")


class _Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return -grad


def _convolutions(*channels: int) -> nn.ModuleList:
    layers = nn.ModuleList(nn.Conv2d(inputs, outputs, 3, padding=1) for inputs, outputs in pairwise(channels))
    return layers.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _entropy(layers: Any, x: Tensor, domain: int, mask: Tensor | None = None) -> Tensor:
    """(images,): cross-entropy summed over cells or queries. Padding is zeroed before each layer, like the border."""
    x = _Reversal.apply(x)
    for layer in layers:
        x = dense(layer, x if mask is None else torch.where(mask[:, None], x, 0), relu=layer is not layers[-1])
    entropy = -F.log_softmax(x.float().movedim(1, -1) if x.dim() == 4 else x.float(), -1)[..., domain]
    return (entropy if mask is None else entropy * mask).flatten(1).sum(1)


def _mean_entropy(discriminators: Any, maps: Sequence[FeatureMap], domain: int) -> Tensor:
    """(images,): over each image's own cells in all the maps."""
    sums = [_entropy(layers, own.values, domain, own.mask) for layers, own in zip(discriminators, maps, strict=True)]
    cells = sum(own.values.shape[2:].numel() if own.mask is None else own.mask.sum((1, 2)) for own in maps)
    return torch.stack(sums).sum(0) / cells


class Discriminators(nn.Module):
    def __init__(self, detector: Detector, config: DiscriminatorConfig) -> None:
        super().__init__()
        self.config, width = config, detector.width
        if config.backbone:
            self.backbone = _convolutions(detector.backbone_channels, width, width, 2)
        if config.encoder:
            channels = detector.encoded_channels
            self.encoder = nn.ModuleList(_convolutions(channels, width, width, 2) for _ in range(detector.levels))
        if config.decoder:
            self.decoder = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise((width, width, width, 2)))

    def forward(self, output: Output, domain: int, shares: Tensor, images: int) -> dict[str, Tensor]:
        """`shares` is each image's part of the whole batch's area, and `images` the whole batch's size."""
        config, losses = self.config, {}
        if config.backbone:
            mean = _mean_entropy([self.backbone], [output.last_map], domain)
            losses["domain_backbone"] = config.backbone * (mean * shares).sum()
        if config.encoder:
            losses["domain_encoder"] = (
                config.encoder * (_mean_entropy(self.encoder, output.encoded, domain) * shares).sum()
            )
        if config.decoder:
            entropy = _entropy(self.decoder, output.queries, domain).sum()
            losses["domain_decoder"] = config.decoder * entropy / (images * output.queries.shape[1])
        return losses

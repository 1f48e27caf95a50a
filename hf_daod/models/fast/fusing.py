"""Faster stand-ins for the building blocks of a stock model. Only classes change: weights and their names stay."""

from typing import Any

import torch.nn.functional as F
from timm.models import FeatureListNet
from torch import Tensor, nn

from hf_daod.models.fast.products import FastConv2d, FastLinear, convolve, is_plain_convolution
from hf_daod.models.parts import backbone, norms
from hf_daod.models.prepared import shared_unless_trained

# The endings of the names of transformers' classes that only run their children in order, a convolution first.
_CHAINS = ("ResNetConvLayer", "HGNetV2ConvLayer", "ResNetShortCut", "ConvNormLayer")
_PARALLEL_BRANCHES = ("RTDetrRepVggBlock", "RTDetrV2RepVggBlock", "DFineRepVggBlock")


class _Chain(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return backbone.run_in_order(self.children(), x)


class _FusedSequential(_Chain, nn.Sequential):
    pass


class _TimmFeatures(FeatureListNet):
    def forward(self, x: Tensor) -> list[Tensor]:
        return backbone.run_stages(self, [], x, backbone.residual_block)


class _RepVgg(nn.Module):
    """The sum of a 3 x 3 and a 1 x 1 convolution is one 3 x 3 convolution."""

    conv1: Any
    conv2: Any
    activation: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        wide, narrow = self.conv1, self.conv2
        if not norms.can_fold(wide.norm):
            return self.activation(wide(x) + narrow(x))

        def joined() -> tuple[Tensor, Tensor]:
            (scale, shift), (other_scale, other_shift) = (norms.scale_and_shift(b.conv, b.norm) for b in (wide, narrow))
            return wide.conv.weight * scale + F.pad(narrow.conv.weight * other_scale, (1, 1, 1, 1)), shift + other_shift

        sources = [t for b in (wide, narrow) for t in (b.conv.weight, *norms.folding_sources(b.conv, b.norm))]
        return self.activation(convolve(x, wide.conv, *shared_unless_trained("joined", joined, *sources)))


def _stand_in(module: nn.Module) -> type | None:
    kind = type(module)
    if kind is nn.Linear:
        return FastLinear
    if is_plain_convolution(module):
        return FastConv2d
    if kind is FeatureListNet:
        return _TimmFeatures
    if kind is nn.Sequential and any(map(norms.is_batch_norm, module.children())):
        return _FusedSequential
    if kind.__name__.endswith(_CHAINS):
        return _Chain
    return _RepVgg if kind.__name__ in _PARALLEL_BRANCHES else None


def fuse(stock: nn.Module) -> None:
    """Fold batch norms into their convolutions as they run, and send products to `products`."""
    for module in stock.modules():
        if stand_in := _stand_in(module):
            module.__class__ = stand_in

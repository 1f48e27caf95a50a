"""Runs a backbone in two parts: the frozen stem, which all copies of a detector share, and the trained stages."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from timm.models import FeatureListNet
from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn

from hf_daod.models.fast.products import is_plain_convolution
from hf_daod.models.parts.norms import convolve_and_norm, is_batch_norm

_STEM_STRIDE = 4  # the papers freeze a ResNet up to and including `layer1`


def stem_names(network: Any) -> list[str]:
    """The children of a timm backbone that form its stem. Other backbones can't be cut, and have none."""
    if not isinstance(network, FeatureListNet):
        return []
    ends = {info["module"].replace(".", "_") for info in network.feature_info.info if info["reduction"] <= _STEM_STRIDE}
    names = list(network)
    return names[: max((i + 1 for i, name in enumerate(names) if name in ends), default=0)]


def stem_modules(network: Any) -> list[nn.Module]:
    if hasattr(network, "embedder"):  # transformers' own ResNets and HGNet
        return [network.embedder, network.encoder.stages[0]]
    network = getattr(network, "_backbone", network)  # transformers' wrapper of timm
    return [network[name] for name in stem_names(network)]


def freeze_stem(network: Any) -> None:
    for module in stem_modules(network):
        module.requires_grad_(False)


def _is_plain_block(module: Any) -> bool:
    return (
        type(module) in (BasicBlock, Bottleneck)
        and module.se is None
        and module.drop_path is None
        and type(module.act1) is nn.ReLU
        and type(module.aa) is type(module.drop_block) is nn.Identity
        and is_batch_norm(module.bn1)
    )


def residual_block(block: Any, x: Tensor) -> Tensor:
    shortcut = x if block.downsample is None else run_in_order([block.downsample], x)
    x = convolve_and_norm(x, block.conv1, block.bn1, relu=True)
    if isinstance(block, BasicBlock):
        return convolve_and_norm(x, block.conv2, block.bn2, shortcut, relu=True)
    x = convolve_and_norm(x, block.conv2, block.bn2, relu=True)
    return convolve_and_norm(x, block.conv3, block.bn3, shortcut, relu=True)


def _flattened(modules: Any) -> list[nn.Module]:
    return [leaf for module in modules for leaf in (_flattened(module) if type(module) is nn.Sequential else [module])]


def run_in_order(modules: Iterable[nn.Module], x: Tensor, run_block: Callable[..., Tensor] = residual_block) -> Tensor:
    queue = _flattened(modules)
    while queue:
        module = queue.pop(0)
        if is_plain_convolution(module) and queue and is_batch_norm(queue[0]):
            norm = queue.pop(0)
            relu = bool(queue) and type(queue[0]) is nn.ReLU
            queue = queue[1:] if relu else queue
            x = convolve_and_norm(x, module, norm, relu=relu)
        else:
            x = run_block(module, x) if _is_plain_block(module) else module(x)
    return x


def run_stem(network: Any, names: list[str], pixels: Tensor, run_block: Callable[..., Tensor]) -> Tensor:
    pixels = pixels.contiguous(memory_format=torch.channels_last)
    return run_in_order([network[name] for name in names], pixels, run_block)


def run_stages(network: Any, stem: list[str], x: Tensor, run_block: Callable[..., Tensor]) -> list[Tensor]:
    """The maps that the detector reads, from the stem's output."""
    if not isinstance(network, FeatureListNet):
        maps = network(x)
        return list(getattr(maps, "feature_maps", maps))
    maps, pending = [], []
    for name, module in network.items():
        if name not in stem:
            pending.append(module)
        if name in network.return_layers:
            x = run_in_order(pending, x, run_block)
            maps.append(x)
            pending = []
    return maps

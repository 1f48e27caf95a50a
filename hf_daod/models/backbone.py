"""Runs a backbone in two parts: the frozen stem, which all copies of a detector share, and the trained stages."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from timm.models import FeatureListNet
from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn
from transformers.models.deformable_detr.modeling_deformable_detr import DeformableDetrFrozenBatchNorm2d as FrozenNorm

from hf_daod.models.products import convolve, dense, finish

_STEM_STRIDE = 4  # the papers freeze a ResNet up to and including `layer1`
_NORM_EPSILON = 1e-5  # fixed in transformers' frozen norm
_LEAST_VARIANCE = 0.0025  # of the old one: a channel that is silent on a few images must not explode on others


def stem_names(network: Any) -> list[str]:
    """The children of a timm backbone that form its stem. Other backbones can't be cut, and have none."""
    if not isinstance(network, FeatureListNet):
        return []
    ends = {info["module"].replace(".", "_") for info in network.feature_info.info if info["reduction"] <= _STEM_STRIDE}
    names = list(network)
    return names[: max((i + 1 for i, name in enumerate(names) if name in ends), default=0)]


def stem_modules(network: Any) -> list[nn.Module]:
    if hasattr(network, "embedder"):  # transformers' own ResNet
        return [network.embedder, network.encoder.stages[0]]
    return [network[name] for name in stem_names(network)]


def freeze_stem(network: Any) -> None:
    for module in stem_modules(network):
        module.requires_grad_(False)


def thaw_norms(network: nn.Module) -> None:
    """Give a backbone live batch norm. It saves under the frozen norm's keys, and so is frozen when it is loaded."""
    for name, module in list(network.named_modules()):
        if isinstance(module, FrozenNorm):
            live = nn.BatchNorm2d(len(module.weight))
            live.num_batches_tracked = None
            for key, tensor in live.state_dict().items():
                tensor.copy_(getattr(module, key))
            network.set_submodule(name, live)


def _convolve_and_norm(x: Tensor, conv: Any, norm: Any, residual: Tensor | None = None, relu: bool = False) -> Tensor:
    if not isinstance(norm, FrozenNorm):
        return finish(norm(dense(conv, x)), residual, relu)
    scale = norm.weight * (norm.running_var + _NORM_EPSILON).rsqrt()
    shift = norm.bias - (norm.running_mean if conv.bias is None else norm.running_mean - conv.bias) * scale
    output_pixels = x.numel() // (x.shape[1] * conv.stride[0] * conv.stride[1])
    if conv.weight[0].numel() < output_pixels * 2:
        return convolve(x, conv, conv.weight * scale[:, None, None, None], shift, residual, relu)
    # On a small map the output is smaller than the weights, and cheaper to scale.
    y = convolve(x, conv, conv.weight, None)
    return finish(torch.addcmul(shift.to(y.dtype)[:, None, None], y, scale.to(y.dtype)[:, None, None]), residual, relu)


def _is_plain_block(module: Any) -> bool:
    return (
        type(module) in (BasicBlock, Bottleneck)
        and module.se is None
        and module.drop_path is None
        and type(module.act1) is nn.ReLU
        and type(module.aa) is type(module.drop_block) is nn.Identity
        and isinstance(module.bn1, FrozenNorm | nn.BatchNorm2d)
    )


def residual_block(block: Any, x: Tensor) -> Tensor:
    shortcut = x if block.downsample is None else _run_in_order([block.downsample], x, residual_block)
    x = _convolve_and_norm(x, block.conv1, block.bn1, relu=True)
    if isinstance(block, BasicBlock):
        return _convolve_and_norm(x, block.conv2, block.bn2, shortcut, relu=True)
    x = _convolve_and_norm(x, block.conv2, block.bn2, relu=True)
    return _convolve_and_norm(x, block.conv3, block.bn3, shortcut, relu=True)


def _flattened(modules: Any) -> list[nn.Module]:
    return [leaf for module in modules for leaf in (_flattened(module) if type(module) is nn.Sequential else [module])]


def _run_in_order(modules: list[nn.Module], x: Tensor, run_block: Callable[..., Tensor]) -> Tensor:
    queue = _flattened(modules)
    while queue:
        module = queue.pop(0)
        if type(module) is nn.Conv2d and queue and isinstance(queue[0], FrozenNorm):
            norm = queue.pop(0)
            relu = bool(queue) and type(queue[0]) is nn.ReLU
            queue = queue[1:] if relu else queue
            x = _convolve_and_norm(x, module, norm, relu=relu)
        else:
            x = run_block(module, x) if _is_plain_block(module) else module(x)
    return x


def run_stem(network: Any, names: list[str], pixels: Tensor, run_block: Callable[..., Tensor]) -> Tensor:
    pixels = pixels.contiguous(memory_format=torch.channels_last)
    return _run_in_order([network[name] for name in names], pixels, run_block)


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
            x = _run_in_order(pending, x, run_block)
            maps.append(x)
            pending = []
    return maps


@torch.no_grad()
def measure_norms(network: Any, pixels: Tensor, stem_only: bool) -> None:
    """Replace frozen norms' statistics by those of these images, each measured after the ones before it changed."""

    def measure(norm: Any, inputs: tuple[Tensor]) -> None:
        variance, mean = torch.var_mean(inputs[0], (0, 2, 3))
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance.maximum(norm.running_var * _LEAST_VARIANCE))

    parts = stem_modules(network) if stem_only else [network]
    with ExitStack() as hooks:
        for norm in (module for part in parts for module in part.modules() if isinstance(module, FrozenNorm)):
            hooks.enter_context(norm.register_forward_pre_hook(measure))
        network(pixels)

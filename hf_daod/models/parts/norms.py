"""Batch norms: folding them into convolutions, thawing them, and measuring their statistics."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from hf_daod.models.fast.cpu_operators import finish, serves, working_type
from hf_daod.models.fast.products import convolve, dense
from hf_daod.models.prepared import shared_unless_trained

_FROZEN_EPSILON = 1e-5  # fixed in transformers' frozen norms
_LEAST_VARIANCE = 0.0025  # of the old one: a channel that is silent on a few images must not explode on others


def _is_frozen(module: nn.Module) -> bool:
    """Each family has a class of its own for it."""
    return type(module).__name__.endswith("FrozenBatchNorm2d")


def is_batch_norm(module: nn.Module) -> bool:
    return type(module) is nn.BatchNorm2d or _is_frozen(module)


def batch_norms(network: nn.Module) -> list[Any]:
    return list(filter(is_batch_norm, network.modules()))


def thaw(network: nn.Module) -> None:
    """Give a backbone live batch norm. It saves under the frozen norm's keys, and so is frozen when it is loaded."""
    for name, module in list(network.named_modules()):
        if _is_frozen(module):
            live = nn.BatchNorm2d(len(module.get_buffer("weight")))
            live.num_batches_tracked = None
            for key, tensor in live.state_dict().items():
                tensor.copy_(getattr(module, key))
            network.set_submodule(name, live)


def can_fold(norm: Any) -> bool:
    """Not while it is live, nor while a hook measures its input."""
    return not (norm._forward_pre_hooks or (norm.training and not _is_frozen(norm)))


def folding_sources(conv: Any, norm: Any) -> tuple[Tensor | None, ...]:
    return norm.running_var, norm.running_mean, norm.weight, norm.bias, conv.bias


def scale_and_shift(conv: Any, norm: Any) -> tuple[Tensor, Tensor]:
    """What the norm and the convolution's bias together do: a factor for the weight, and a bias in its place."""

    def compute() -> tuple[Tensor, Tensor]:
        scale = norm.weight * (norm.running_var + getattr(norm, "eps", _FROZEN_EPSILON)).rsqrt()
        mean = norm.running_mean if conv.bias is None else norm.running_mean - conv.bias
        return scale[:, None, None, None], norm.bias - mean * scale

    return shared_unless_trained("folded", compute, *folding_sources(conv, norm))


def convolve_and_norm(x: Tensor, conv: Any, norm: Any, residual: Tensor | None = None, relu: bool = False) -> Tensor:
    if not can_fold(norm):
        increment_version(norm.running_var)  # a live norm changes its statistics without
        return finish(norm(dense(conv, x)), residual, relu)
    scale, shift = scale_and_shift(conv, norm)
    output_pixels = x.numel() // (x.shape[1] * conv.stride[0] * conv.stride[1])
    if serves(x) and working_type(x) == torch.float32 and conv.weight[0].numel() > 8 * output_pixels:
        # On a small map, scaling the output in every pass costs a CPU less than scaling the weight once an update.
        return finish(
            torch.addcmul(shift[:, None, None], convolve(x, conv, conv.weight, None), scale[:, 0]), residual, relu
        )
    if scale.requires_grad:
        return convolve(x, conv, conv.weight * scale, shift, residual, relu)
    return convolve(x, conv, conv.weight, shift, residual, relu, scale)


@torch.no_grad()
def measure(network: nn.Module, pixels: Tensor) -> None:
    """Give the norms the statistics of these images, each measured after the ones before it changed."""

    def take_in(norm: Any, inputs: tuple[Tensor]) -> None:
        mean, variance = torch.batch_norm_update_stats(inputs[0], None, None, 0)  # much faster than `var_mean`
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance.maximum(norm.running_var * _LEAST_VARIANCE))

    with ExitStack() as hooks:
        for norm in batch_norms(network):
            hooks.enter_context(norm.register_forward_pre_hook(take_in))
        network(pixels)

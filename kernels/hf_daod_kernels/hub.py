"""The CUDA kernel that transformers fetches from the Hugging Face Hub."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from hf_daod_kernels.errors import KernelError
from hf_daod_kernels.operands import Operands
from hf_daod_kernels.reference import locations_and_weights, reference_attention
from hf_daod_kernels.self_check import Form, self_check, through_autograd

REPOSITORY, VERSION = "kernels-community/deformable-detr", 2


@functools.lru_cache(maxsize=256)
def level_tensors(shapes: tuple[tuple[int, int], ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """The shapes (L, 2) and first tokens (L,) of the levels. Kept, since a copy to a GPU waits for the GPU."""
    with torch.inference_mode(False):  # a later call may save them for its backward pass
        sizes = torch.tensor(shapes, device=device)
        areas = sizes.prod(1)
        return sizes, areas.cumsum(0) - areas


def attend_with_layer(layer: nn.Module, operands: Operands) -> Tensor:
    """Run a module with the signature of transformers' MultiScaleDeformableAttention."""
    value, shapes = operands.value, operands.shapes
    locations, weights = (tensor.contiguous() for tensor in locations_and_weights(operands))
    if locations.numel() == 0:  # CUDA refuses to launch an empty grid
        return reference_attention(operands)
    sizes, starts = level_tensors(shapes, value.device)
    # The kernel takes one type for all inputs, and a step that divides the batch.
    widened = value.to(locations.dtype).contiguous()
    return layer(widened, sizes, list(shapes), starts, locations, weights, len(value)).to(value.dtype)


@functools.cache
def load_hub_attention(device: torch.device) -> Callable[[Operands], Tensor]:
    if device.type != "cuda":
        raise KernelError(f'The hub attention kernel needs a CUDA device, not {device}. Choose the backend "auto".')
    try:
        from transformers.integrations.hub_kernels import get_kernel

        layer = get_kernel(REPOSITORY, version=VERSION).layers.MultiScaleDeformableAttention()
    except Exception as error:  # no `kernels` package, no network, or no build for this torch
        raise KernelError(
            f"The attention kernel {REPOSITORY} cannot be loaded from the Hub: {error}. "
            'Run `pip install kernels` and go online, or choose the attention backend "triton".'
        ) from error
    attention = functools.partial(attend_with_layer, layer)
    self_check("hub", through_autograd(attention), Form(coordinates=0), device)
    return attention

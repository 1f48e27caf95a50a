"""Matrix products and convolutions, with the residual sum and the ReLU that follow them."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from hf_daod.models.fast import cpu_operators
from hf_daod.models.fast.cpu_operators import Convolution, Product, Winograd, finish, working_type
from hf_daod.models.fast.gpu_operators import epilogues_for
from hf_daod.models.prepared import cast_weight

_SMALL_PRODUCT = 2**22  # multiply-adds, below which a call to oneDNN costs more than it saves


def _cast(x: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """As autocast would, but once for each update and not for each pass."""
    dtype = working_type(x)
    return cast_weight(weight, dtype, scale), None if bias is None else cast_weight(bias, dtype)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None, relu: bool = False
) -> Tensor:
    """`relu(x·weightᵀ + bias + residual)`."""
    if cpu_operators.serves(x) and x.numel() * len(weight) >= _SMALL_PRODUCT:
        return cpu_operators.run(Product, (), x, weight, None, bias, residual, relu)
    if relu and residual is None and x.is_cuda:  # in place, on a view as this is, its backward pass would make a copy
        return F.linear(x, *_cast(x, weight, bias)).relu()
    return finish(F.linear(x, *_cast(x, weight, bias)), residual, relu)


def convolve(
    x: Tensor,
    layer: Any,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    relu: bool = False,
    scale: Tensor | None = None,
) -> Tensor:
    """`relu(layer(x) + residual)` with the given weight and bias in place of the layer's, in channels-last order.

    The weight is multiplied by `scale`, (outputs, 1, 1, 1), which gets no gradient.
    """
    stride, padding = layer.stride, layer.padding
    if not cpu_operators.serves(x) or layer.groups != 1 or layer.dilation != (1, 1):
        (weight, shift), layout = _cast(x, weight, bias, scale), (stride, padding, layer.dilation, layer.groups)
        keeps_type = residual is None or residual.dtype == weight.dtype
        if shift is not None and keeps_type and (epilogues := epilogues_for(x)):
            return epilogues.add_bias(F.conv2d(x, weight, None, *layout), shift, residual, relu)
        return finish(F.conv2d(x, weight, shift, *layout), residual, relu)
    if layer.kernel_size == (1, 1) and padding == (0, 0):
        pixels = (x if stride == (1, 1) else x[:, :, :: stride[0], :: stride[1]]).permute(0, 2, 3, 1)
        residual = None if residual is None else residual.permute(0, 2, 3, 1)
        return cpu_operators.run(Product, (), pixels, weight, scale, bias, residual, relu).permute(0, 3, 1, 2)
    kind = Winograd if Winograd.suits(x, layer) else Convolution
    return cpu_operators.run(kind, (stride, padding), x, weight, scale, bias, residual, relu)


def is_plain_convolution(module: Any) -> bool:
    """Whether `convolve` computes what the module does."""
    plain = isinstance(module, nn.Conv2d) and type(module).__module__ in (nn.Conv2d.__module__, __name__)
    return plain and module.padding_mode == "zeros" and isinstance(module.padding, tuple)


def dense(layer: Any, x: Tensor, residual: Tensor | None = None, relu: bool = False) -> Tensor:
    """Apply an `nn.Linear` or an `nn.Conv2d`."""
    if isinstance(layer, nn.Conv2d):
        return convolve(x, layer, layer.weight, layer.bias, residual, relu)
    return linear(x, layer.weight, layer.bias, residual, relu)


class FastLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return dense(self, input)


class FastConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return dense(self, input)

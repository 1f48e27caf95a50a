"""3 x 3 convolutions with a quarter of the multiplications, by Winograd's F(4 x 4, 3 x 3) (Lavin and Gray, 2016).

A convolution is a product of polynomials. Evaluated at six points along each axis, a tile of 6 x 6 pixels and the
kernel multiply cell by cell, which over all channels is 36 matrix products. Such values are a "spectrum" here.
All tensors are float32 on the CPU, maps and kernels have their channels last, which are a multiple of 16, and both
the stride and the padding are 1.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hf_daod_kernels.cpu.tiles import Matrix, Tiling, transform_tiles

Multiply = Callable[[Tensor, Tensor], Tensor]  # as `torch.bmm`
_STEP, _SIDE = 4, 6  # of a tile's output and of its input
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # and infinity. These round several times less than 0, ±1 and ±2.


def _evaluation(coefficients: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, coefficients, increasing=True), np.eye(coefficients)[-1]])


def _and_transposed(matrix: np.ndarray) -> tuple[Matrix, Matrix]:
    rounded = matrix.round(12) + 0.0  # zeros must be exact to be left out
    return tuple(map(tuple, rounded.tolist())), tuple(map(tuple, rounded.T.tolist()))


_KERNEL, _KERNEL_GRADIENT = _and_transposed(_evaluation(3))
_OUTPUT_GRADIENT, _OUTPUT = _and_transposed(_evaluation(_STEP))
_INPUT_GRADIENT, _INPUT = _and_transposed(np.linalg.inv(_evaluation(_SIDE)))


def _grid(maps: Tensor) -> tuple[int, int, int]:
    return maps.shape[0], -(-maps.shape[2] // _STEP), -(-maps.shape[3] // _STEP)


def _spectrum(matrix: Matrix, maps: Tensor, margin: int) -> Tensor:
    """(36, tiles, channels)."""
    shape = (*_grid(maps), maps.shape[1])
    tiles = maps.new_empty(_SIDE, _SIDE, *shape)
    transform_tiles(matrix, Tiling.over(maps, _STEP, margin), Tiling.apart(tiles), shape)
    return tiles.view(_SIDE**2, -1, shape[-1])


def _tiles_of(spectrum: Tensor, maps: Tensor) -> tuple[Tiling, tuple[int, ...]]:
    shape = (*_grid(maps), maps.shape[1])
    return Tiling.apart(spectrum.view(_SIDE, _SIDE, *shape)), shape


def _new_maps(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu", memory_format=torch.channels_last)


def kernel_spectrum(weight: Tensor) -> Tensor:
    """(36, outputs, inputs). Each output channel's kernel is an image of one tile."""
    return _spectrum(_KERNEL, weight, 0)


def convolve(
    x: Tensor, kernel: Tensor, bias: Tensor | None, residual: Tensor | None, relu: bool, multiply: Multiply
) -> Tensor:
    """`kernel` is a `kernel_spectrum`."""
    products = multiply(_spectrum(_INPUT, x, 1), kernel.mT)
    y = _new_maps(len(x), kernel.shape[1], *x.shape[2:])
    source, shape = _tiles_of(products, y)
    addend = None if residual is None else Tiling.over(residual, _STEP)
    transform_tiles(_OUTPUT, source, Tiling.over(y, _STEP), shape, addend, bias, relu)
    return y


def gradients(
    grad: Tensor, x: Tensor, kernel: Tensor, to_x: bool, to_weight: bool, multiply: Multiply
) -> tuple[Tensor | None, ...]:
    """Of the input and the weight, given the output's."""
    spectrum, grad_x, grad_weight = _spectrum(_OUTPUT_GRADIENT, grad, 0), None, None
    if to_x:
        products, grad_x = multiply(spectrum, kernel), _new_maps(*x.shape).zero_()
        (source, shape), target = _tiles_of(products, x), Tiling.over(grad_x, _STEP, 1)
        transform_tiles(_INPUT_GRADIENT, source, target, shape, addend=target)
    if to_weight:
        products, grad_weight = multiply(spectrum.mT, _spectrum(_INPUT, x, 1)), _new_maps(*kernel.shape[1:], 3, 3)
        source, shape = _tiles_of(products, grad_weight)
        transform_tiles(_KERNEL_GRADIENT, source, Tiling.over(grad_weight, _STEP), shape)
    return grad_x, grad_weight

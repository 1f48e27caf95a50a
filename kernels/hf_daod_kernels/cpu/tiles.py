"""One small matrix applied to both sides of every tile of a channels-last tensor: M · tile · Mᵀ."""

import functools
import math
from array import array
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from hf_daod_kernels.cpu.compiler import compile_cached
from hf_daod_kernels.cpu.memory import INT64, item_pointer, load_record, stack, store, take_ticket
from hf_daod_kernels.cpu.sampling import inlined
from hf_daod_kernels.cpu.threads import run_on_threads
from hf_daod_kernels.cpu.vectors import Lowering, Vector, call_llvm, lowering

LANES = 16  # channels at a time: a cache line
_CELLS = 36  # of the largest tile

Matrix = tuple[tuple[float, ...], ...]


class Tiling(NamedTuple):
    """Where the tiles' cells lie, as 64-bit integers. Strides are in bytes, and each cell's channels are contiguous."""

    address: int
    image_stride: int
    tile_row_stride: int
    tile_column_stride: int
    row_stride: int
    column_stride: int
    # Cell (i, j) of tile (r, c) is pixel (r · step + i − margin, c · step + j − margin), if that is inside.
    step: int
    margin: int
    height: int
    width: int

    @classmethod
    def over(cls, maps: Tensor, step: int, margin: int = 0) -> "Tiling":
        """`maps` is (images, channels, height, width). Tiles may overlap, and reach past the border."""
        image, _, row, column = (4 * stride for stride in maps.stride())
        first = maps.data_ptr() - margin * (row + column)
        return cls(first, image, step * row, step * column, row, column, step, margin, *maps.shape[2:])

    @classmethod
    def apart(cls, tiles: Tensor) -> "Tiling":
        """`tiles` is (side, side, images, tile rows, tile columns, channels)."""
        row, column, image, tile_row, tile_column, _ = (4 * stride for stride in tiles.stride())
        return cls(tiles.data_ptr(), image, tile_row, tile_column, row, column, 0, 0, *tiles.shape[:2])


class _Job(NamedTuple):
    """It is followed by the `Tiling`s of the source, the target and the addend."""

    tasks_taken: int
    images: int
    tile_rows: int
    tile_columns: int
    vectors: int  # of `LANES` channels
    parts: int  # tasks that share an image, by channels, since overlapping tiles can't be written at once
    zeros: int  # a cell that stands in for those outside, to read
    waste: int  # and one to write
    bias: int
    relu: int


_SOURCE = 8 * len(_Job._fields)
_TARGET, _ADDEND = _SOURCE + 8 * len(Tiling._fields), _SOURCE + 16 * len(Tiling._fields)


@inlined
def _list_cells(tiling: Tiling, side: int, image: int, row: int, column: int, outside: int, table: int) -> None:
    corner = tiling.address + image * tiling.image_stride + row * tiling.tile_row_stride
    corner += column * tiling.tile_column_stride
    for i in range(side):
        for j in range(side):
            y, x = row * tiling.step + i - tiling.margin, column * tiling.step + j - tiling.margin
            inside = 0 <= y < tiling.height and 0 <= x < tiling.width
            store(corner + i * tiling.row_stride + j * tiling.column_stride if inside else outside, table, i * side + j)


def _emit_product(builder: ir.IRBuilder, factors: tuple[float, ...], vectors: list[ir.Value]) -> ir.Value:
    terms = [(vector, vector.type([factor] * LANES)) for factor, vector in zip(factors, vectors, strict=True) if factor]
    total = builder.fmul(*terms[0])
    for term in terms[1:]:
        total = call_llvm(builder, "fmuladd", total.type, *term, total)
    return total


@intrinsic(prefer_literal=True)
def _transform_vector(
    typing: Any, name: Any, sources: Any, targets: Any, addends: Any, bias: Any, relu: Any, index: Any
) -> Lowering:
    """One vector of channels of one tile, in straight code without the matrix's zeros. Tables hold addresses."""
    matrix, kind = _matrices[name.literal_value], Vector(types.float32, LANES)
    inner, outer = range(len(matrix[0])), range(len(matrix))

    def emit(context: Any, builder: ir.IRBuilder, _: Any, *arguments: ir.Value) -> None:
        sources, targets, addends, bias, relu, index = arguments

        def cell(table: ir.Value, place: int) -> ir.Value:
            address = builder.load(item_pointer(context, builder, types.int64, table, INT64(place)))
            return item_pointer(context, builder, kind, address, index)

        columns = []
        for j in inner:
            column = [builder.load(cell(sources, i * len(inner) + j), align=1) for i in inner]
            columns.append([_emit_product(builder, factors, column) for factors in matrix])
        shift = builder.load(item_pointer(context, builder, kind, bias, index), align=1)
        zero = shift.type(None)
        floor = builder.select(builder.trunc(relu, ir.IntType(1)), zero, shift.type([-math.inf] * LANES))
        for i in outer:
            for j in outer:
                value = _emit_product(builder, matrix[j], [column[i] for column in columns])
                addend = builder.load(cell(addends, i * len(outer) + j), align=1)
                value = builder.fadd(builder.fadd(value, shift), addend)
                value = builder.select(builder.fcmp_ordered("<", value, floor), floor, value)  # keeps NaN
                builder.store(value, cell(targets, i * len(outer) + j), align=1)

    return lowering(types.void, (name, *[types.int64] * 6), emit)


_matrices: dict[str, Matrix] = {}  # by their text, which Numba can take as a constant


@functools.cache
def _compile_worker(matrix: Matrix) -> Any:
    name, outer, inner = repr(matrix), len(matrix), len(matrix[0])
    _matrices[name] = matrix

    def worker(address: int) -> None:
        job, source = load_record(_Job, address), load_record(Tiling, address + _SOURCE)
        target, addend = load_record(Tiling, address + _TARGET), load_record(Tiling, address + _ADDEND)
        sources, targets, addends = (stack(address, _CELLS), stack(address, _CELLS), stack(address, _CELLS))
        while True:
            task = take_ticket(address, 0)
            if task >= job.images * job.parts:
                return
            image, part = divmod(task, job.parts)
            for row in range(job.tile_rows):
                for column in range(job.tile_columns):
                    _list_cells(source, inner, image, row, column, job.zeros, sources)
                    _list_cells(target, outer, image, row, column, job.waste, targets)
                    _list_cells(addend, outer, image, row, column, job.zeros, addends)
                    for index in range(job.vectors * part // job.parts, job.vectors * (part + 1) // job.parts):
                        _transform_vector(name, sources, targets, addends, job.bias, job.relu, index)

    return compile_cached(worker, "tiles", matrix)


def transform_tiles(
    matrix: Matrix,
    source: Tiling,
    target: Tiling,
    shape: tuple[int, ...],
    addend: Tiling | None = None,
    bias: Tensor | None = None,
    relu: bool = False,
) -> None:
    """target ← relu(matrix · source · matrixᵀ + bias + addend), in float32. The addend may be the target.

    `shape` is images, tile rows, tile columns, and channels, which are a multiple of `LANES`.
    """
    images, rows, columns, channels = shape
    spare, threads = torch.zeros(2, channels, dtype=torch.float32, device="cpu"), torch.get_num_threads()
    zeros, waste = spare.data_ptr(), spare.data_ptr() + 4 * channels
    parts = min(channels // LANES, threads // math.gcd(threads, images))
    job = _Job(0, images, rows, columns, channels // LANES, parts, zeros, waste, zeros, relu)
    job = job if bias is None else job._replace(bias=bias.data_ptr())
    shared = array("q", (*job, *source, *target, *(addend or [0] * len(source))))
    run_on_threads(_compile_worker(matrix), shared.buffer_info()[0], threads)

"""Raw memory access for Numba. Addresses are integers, and an index counts items of the type read or written."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hf_daod_kernels.cpu.vectors import INT32, Lowering, Vector, lowering

CACHE_LINE = 64  # bytes
INT64 = ir.IntType(64)


def item_bytes(context: Any, kind: types.Type) -> int:
    if isinstance(kind, Vector):  # packed as in a tensor, where LLVM would pad to a power of two
        return kind.lanes * kind.element.bitwidth // 8
    return context.get_abi_sizeof(context.get_value_type(kind))


def item_pointer(context: Any, builder: ir.IRBuilder, kind: types.Type, address: ir.Value, index: ir.Value) -> ir.Value:
    start = builder.inttoptr(address, cgutils.voidptr_t)
    item = builder.gep(start, [builder.mul(index, INT64(item_bytes(context, kind)))])
    return builder.bitcast(item, context.get_value_type(kind).as_pointer())


@intrinsic
def size_of(typing: Any, like: Any) -> Lowering:
    return lowering(types.int64, (like,), lambda context, *_: INT64(item_bytes(context, like)))


@intrinsic
def load(typing: Any, like: Any, address: Any, index: Any) -> Lowering:
    def emit(context: Any, builder: ir.IRBuilder, _: ir.Value, *place: ir.Value) -> ir.Value:
        return builder.load(item_pointer(context, builder, like, *place), align=1)

    return lowering(like, (like, types.int64, types.int64), emit)


@intrinsic
def load_lane(typing: Any, like: Any, address: Any, index: Any) -> Lowering:
    """One number of the type of `like`'s lanes."""

    def emit(context: Any, builder: ir.IRBuilder, _: ir.Value, *place: ir.Value) -> ir.Value:
        return builder.load(item_pointer(context, builder, like.element, *place))

    return lowering(like.element, (like, types.int64, types.int64), emit)


@intrinsic
def store(typing: Any, item: Any, address: Any, index: Any) -> Lowering:
    def emit(context: Any, builder: ir.IRBuilder, value: ir.Value, *place: ir.Value) -> None:
        builder.store(value, item_pointer(context, builder, item, *place), align=1)

    return lowering(types.void, (item, types.int64, types.int64), emit)


@intrinsic
def prefetch(typing: Any, like: Any, address: Any, index: Any) -> Lowering:
    """Start fetching an item into the cache. It is a hint, harmless at any address."""

    def emit(context: Any, builder: ir.IRBuilder, _: ir.Value, *place: ir.Value) -> None:
        start = builder.bitcast(item_pointer(context, builder, like, *place), cgutils.voidptr_t)
        signature = ir.FunctionType(ir.VoidType(), [start.type, INT32, INT32, INT32])
        hint = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        for line in range(0, item_bytes(context, like), CACHE_LINE):
            builder.call(hint, [builder.gep(start, [INT64(line)]), INT32(0), INT32(3), INT32(1)])  # read, L1, data

    return lowering(types.void, (like, types.int64, types.int64), emit)


@intrinsic(prefer_literal=True)
def stack(typing: Any, like: Any, count: Any) -> Lowering:
    """The address of room for a constant `count` of items, valid until the calling function returns."""

    def emit(context: Any, builder: ir.IRBuilder, *_: ir.Value) -> ir.Value:
        with builder.goto_entry_block():
            room = builder.alloca(ir.ArrayType(ir.IntType(8), item_bytes(context, like) * count.literal_value))
        room.align = CACHE_LINE
        return builder.ptrtoint(room, INT64)

    return lowering(types.int64, (like, count), emit)


@intrinsic
def take_ticket(typing: Any, address: Any, index: Any) -> Lowering:
    """Add one to a counter that threads share, and return what it held."""

    def emit(context: Any, builder: ir.IRBuilder, *place: ir.Value) -> ir.Value:
        return builder.atomic_rmw("add", item_pointer(context, builder, types.int64, *place), INT64(1), "monotonic")

    return lowering(types.int64, (types.int64, types.int64), emit)


@intrinsic
def load_record(typing: Any, record_class: Any, address: Any) -> Lowering:
    """A named tuple of 64-bit integers."""
    fields = record_class.instance_class
    record = types.NamedUniTuple(types.int64, len(fields._fields), fields)

    def emit(context: Any, builder: ir.IRBuilder, _: ir.Value, start: ir.Value) -> ir.Value:
        return builder.load(item_pointer(context, builder, record, start, INT64(0)))

    return lowering(record, (record_class, types.int64), emit)

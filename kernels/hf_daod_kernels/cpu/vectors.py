"""A SIMD vector type for Numba, with its arithmetic and shuffles.

A vector has any number of lanes, fixed at compile time; LLVM splits it into the registers of the CPU at hand. This
keeps a head's running sum in registers, which Numba's automatic vectoriser does not. Functions take the type of
their result from an argument named `like`, whose value they ignore. Numbers are broadcast to all lanes.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Lowering = tuple[Any, Callable[..., ir.Value]]  # what an intrinsic returns: its signature and its code generator
INT32 = ir.IntType(32)


class Vector(types.Type):
    """`lanes` numbers of the type `element`."""

    def __init__(self, element: types.Type, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"Vector({element}, {lanes})")


@register_model(Vector)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.element).get_value_type(), vector.lanes))


def shuffle(builder: ir.IRBuilder, first: ir.Value, lanes: Iterable[int], second: ir.Value = None) -> ir.Value:
    """Pick `lanes` from `first` followed by `second`, which is zero by default."""
    indices = list(lanes)
    second = first.type(None) if second is None else second
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(indices))(indices))


def call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value, **flags: Any) -> ir.Value:
    """Call the LLVM intrinsic `name`, overloaded on the vector type of the last value."""
    vector = values[-1].type
    full_name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, full_name), values, **flags)


def broadcast(context: Any, builder: ir.IRBuilder, value: ir.Value, kind: types.Type, like: Vector) -> ir.Value:
    if isinstance(kind, Vector):
        return value
    number = context.cast(builder, value, kind, like.element)
    first_lane = builder.insert_element(context.get_value_type(like)(None), number, INT32(0))
    return shuffle(builder, first_lane, [0] * like.lanes)


def define_operator(function: Any, on_floats: Any, on_integers: Any, compares: bool = False) -> None:
    """Teach Numba `function` for two vectors, or a vector and a number in either order."""

    def find_vector(*kinds: types.Type) -> Any:
        return next((kind for kind in kinds if isinstance(kind, Vector)), None)

    def result_type(left: types.Type, right: types.Type) -> Vector | None:
        like = find_vector(left, right)
        return Vector(types.boolean, like.lanes) if like is not None and compares else like

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        like = find_vector(*signature.args)
        operands = [broadcast(context, builder, *pair, like) for pair in zip(values, signature.args, strict=True)]
        return (on_floats if isinstance(like.element, types.Float) else on_integers)(builder, *operands)

    type_callable(function)(lambda context: result_type)
    for kinds in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(function, *kinds)(generate)


def define_comparison(function: Any, symbol: str) -> None:
    """For floats. As with numbers, a comparison with NaN is false."""
    define_operator(function, lambda builder, *operands: builder.fcmp_ordered(symbol, *operands), None, compares=True)


define_operator(operator.add, ir.IRBuilder.fadd, ir.IRBuilder.add)
define_operator(operator.sub, ir.IRBuilder.fsub, ir.IRBuilder.sub)
define_operator(operator.mul, ir.IRBuilder.fmul, ir.IRBuilder.mul)
define_operator(operator.truediv, ir.IRBuilder.fdiv, None)
define_operator(operator.and_, None, ir.IRBuilder.and_)
define_comparison(operator.lt, "<")
define_comparison(operator.ge, ">=")


def lowering(result: types.Type, kinds: tuple[types.Type, ...], emit: Callable[..., ir.Value]) -> Lowering:
    """An intrinsic from `kinds` to `result`, whose code is written by `emit(context, builder, *arguments)`."""
    return result(*kinds), lambda context, builder, signature, values: emit(context, builder, *values)


def zeros_of(result: Vector, *kinds: types.Type) -> Lowering:
    return lowering(result, kinds, lambda context, *_: context.get_constant_null(result))


@intrinsic(prefer_literal=True)
def zeros(typing: Any, element: Any, lanes: Any) -> Lowering:
    """Zeros of the type named `element`, such as "float32". Both arguments are compile-time constants."""
    return zeros_of(Vector(getattr(types, element.literal_value), lanes.literal_value), element, lanes)


@intrinsic(prefer_literal=True)
def times(typing: Any, like: Any, factor: Any) -> Lowering:
    """Zeros with a constant `factor` times the lanes of `like`."""
    return zeros_of(Vector(like.element, like.lanes * factor.literal_value), like, factor)


@intrinsic
def lane_count(typing: Any, like: Any) -> Lowering:
    return lowering(types.int64, (like,), lambda context, *_: context.get_constant(types.int64, like.lanes))


@intrinsic
def where(typing: Any, mask: Any, chosen: Any, otherwise: Any) -> Lowering:
    like = chosen if isinstance(chosen, Vector) else otherwise

    def emit(context: Any, builder: ir.IRBuilder, condition: ir.Value, yes: ir.Value, no: ir.Value) -> ir.Value:
        yes, no = broadcast(context, builder, yes, chosen, like), broadcast(context, builder, no, otherwise, like)
        return builder.select(condition, yes, no)

    return lowering(like, (mask, chosen, otherwise), emit)


@intrinsic
def multiply_add(typing: Any, vector: Any, factor: Any, addend: Any) -> Lowering:
    """`vector * factor + addend`, in one instruction where the CPU has it."""

    def emit(context: Any, builder: ir.IRBuilder, first: ir.Value, second: ir.Value, third: ir.Value) -> ir.Value:
        second = broadcast(context, builder, second, factor, vector)
        third = broadcast(context, builder, third, addend, vector)
        return call_llvm(builder, "fmuladd", first.type, first, second, third)

    return lowering(vector, (vector, factor, addend), emit)


@intrinsic
def floor(typing: Any, vector: Any) -> Lowering:
    return lowering(vector, (vector,), lambda context, builder, value: call_llvm(builder, "floor", value.type, value))


@intrinsic
def to_int64(typing: Any, vector: Any) -> Lowering:
    """Whole numbers that fit 32 bits, the widest that all CPUs convert a vector at a time. Others are undefined."""

    def emit(context: Any, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        narrow = builder.fptosi(value, ir.VectorType(INT32, vector.lanes))
        return builder.sext(narrow, ir.VectorType(ir.IntType(64), vector.lanes))

    return lowering(Vector(types.int64, vector.lanes), (vector,), emit)


@intrinsic
def exp_nonpositive(typing: Any, vector: Any) -> Lowering:
    """e to the power of lanes that are at most zero, or NaN."""

    def emit(context: Any, builder: ir.IRBuilder, power: ir.Value) -> ir.Value:
        if vector.element != types.float32:
            return call_llvm(builder, "exp", power.type, power)  # one library call a lane
        floats, integers = power.type, ir.VectorType(INT32, vector.lanes)

        def fused(first: ir.Value, second: ir.Value, third: ir.Value) -> ir.Value:
            return call_llvm(builder, "fmuladd", floats, first, second, third)

        # e^power = 2^n * e^rest, with |rest| <= ln(2) / 2. Adding 1.5 * 2^23 rounds n into the low bits, and 127
        # more makes those bits the exponent field of 2^n.
        rounder = floats(1.5 * 2**23 + 127)
        shifted = fused(power, floats(1 / math.log(2)), rounder)
        n = builder.fsub(shifted, rounder)
        coarse_ln2 = round(math.log(2) * 512) / 512  # few enough bits that its product with n is exact
        rest = fused(n, floats(coarse_ln2 - math.log(2)), fused(n, floats(-coarse_ln2), power))
        series = floats(1 / math.factorial(7))  # the next term is below float32's rounding
        for degree in reversed(range(7)):
            series = fused(series, rest, floats(1 / math.factorial(degree)))
        two_to_n = builder.bitcast(builder.shl(builder.bitcast(shifted, integers), integers(23)), floats)
        underflows = builder.fcmp_ordered("<", power, floats(-87.0))
        return builder.select(underflows, floats(None), builder.fmul(series, two_to_n))

    return lowering(vector, (vector,), emit)


@intrinsic
def largest(typing: Any, vector: Any) -> Lowering:
    """The largest lane, or any lane if one is NaN. LLVM's own reduction takes the lanes one by one to handle NaN."""

    def emit(context: Any, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        while (count := value.type.count) > 1:
            low = shuffle(builder, value, range((count + 1) // 2))
            high = shuffle(builder, value, range(count // 2, count))
            value = builder.select(builder.fcmp_ordered(">", low, high), low, high)
        return builder.extract_element(value, INT32(0))

    return lowering(vector.element, (vector,), emit)


@intrinsic
def total(typing: Any, vector: Any) -> Lowering:
    def emit(context: Any, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        element = value.type.element
        return call_llvm(builder, "vector.reduce.fadd", element, element(-0.0), value, fastmath=("reassoc",))

    return lowering(vector.element, (vector,), emit)


@intrinsic(prefer_literal=True)
def spread(typing: Any, vector: Any, like: Any, start: Any, step: Any) -> Lowering:
    """`vector[start::step]` for constant bounds, with each lane repeated to fill `like`."""
    picked = range(start.literal_value, vector.lanes, step.literal_value)
    lanes = [lane for lane in picked for _ in range(like.lanes // len(picked))]
    return lowering(like, (vector, like, start, step), lambda _, builder, value, *rest: shuffle(builder, value, lanes))


@intrinsic
def interleave(typing: Any, even: Any, odd: Any) -> Lowering:
    lanes = [lane + side for lane in range(even.lanes) for side in (0, even.lanes)]
    result = Vector(even.element, len(lanes))
    return lowering(result, (even, odd), lambda _, builder, first, second: shuffle(builder, first, lanes, second))


def add_all(builder: ir.IRBuilder, values: list[ir.Value]) -> ir.Value:
    return (
        values[0] if len(values) == 1 else builder.fadd(add_all(builder, values[::2]), add_all(builder, values[1::2]))
    )


@intrinsic(prefer_literal=True)
def fold(typing: Any, vector: Any, lanes: Any) -> Lowering:
    """A vector of a constant number of `lanes` with the same total, without moving data across registers."""
    width = lanes.literal_value

    def emit(context: Any, builder: ir.IRBuilder, value: ir.Value, _: ir.Value) -> ir.Value:
        chunks = [range(start, start + width) for start in range(0, vector.lanes, width)]
        return add_all(builder, [shuffle(builder, value, (min(i, vector.lanes) for i in chunk)) for chunk in chunks])

    return lowering(Vector(vector.element, width), (vector, lanes), emit)


@intrinsic
def group_totals(typing: Any, vector: Any, like: Any) -> Lowering:
    """The totals of equal runs of consecutive lanes, one for each lane of `like`."""

    def emit(context: Any, builder: ir.IRBuilder, value: ir.Value, _: ir.Value) -> ir.Value:
        while (run := value.type.count // like.lanes) > 1:
            step = run if run % 2 else 2  # halving keeps every register full
            picks = [shuffle(builder, value, range(start, value.type.count, step)) for start in range(step)]
            value = add_all(builder, picks)
        return value

    return lowering(like, (vector, like), emit)

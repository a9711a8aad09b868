"""Fixed-width SIMD vectors for Numba kernels.

Numba leaves short loops, such as one over a head's 8 channels, as scalar code. These values map
directly to LLVM vectors, which LLVM lowers to the registers of the host processor.
They support + - * / & | << >> < == and v[lane]; a scalar operand is broadcast. Widths must be
compile-time constants. Nothing here checks bounds, and only `fma` fuses a multiply with an add.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from .jit import jit_inline

_intrinsic = intrinsic(prefer_literal=True)
_INT32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Vector({dtype}, {width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.width))


def _shuffle(builder: Any, value: Any, lanes: Iterable[int], other: Any = None) -> Any:
    lanes = list(lanes)
    pattern = ir.Constant(ir.VectorType(_INT32, len(lanes)), lanes)
    return builder.shuffle_vector(value, value if other is None else other, pattern)


def _broadcast(context: Any, builder: Any, value: Any, source_type: Any, target_type: Vector) -> Any:
    if isinstance(source_type, Vector):
        return value
    scalar = context.cast(builder, value, source_type, target_type.dtype)
    one_lane = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, _INT32(0))
    return _shuffle(builder, one_lane, [0] * target_type.width)


def _get_vector_pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, vector: Vector) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), context.get_value_type(vector).as_pointer())


@_intrinsic
def load(_: Any, array: Any, offset: Any, width: Any) -> Any:
    """Return `width` elements from a flat offset into a contiguous array."""
    result = Vector(array.dtype, width.literal_value)

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(_get_vector_pointer(context, builder, array, args[0], args[1], result), align=1)

    return result(array, types.intp, width), codegen


@_intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write `vector` at a flat offset into a contiguous array of the same dtype."""

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.store(args[2], _get_vector_pointer(context, builder, array, args[0], args[1], vector), align=1)

    return (types.void(array, types.intp, vector), codegen) if array.dtype == vector.dtype else None


@_intrinsic
def splat(_: Any, scalar: Any, width: Any) -> Any:
    """Return a vector of `width` copies of `scalar`."""
    result = Vector(types.unliteral(scalar), width.literal_value)
    return result(scalar, width), lambda context, builder, _, args: _broadcast(
        context, builder, args[0], scalar, result
    )


def _make_shuffle(get_lanes: Callable[[int, int], Iterable[int]]) -> Any:
    def typer(_: Any, vector: Any, times: Any) -> Any:
        pattern = list(get_lanes(vector.width, times.literal_value))
        result = Vector(vector.dtype, len(pattern))
        return result(vector, times), lambda _, builder, __, args: _shuffle(builder, args[0], pattern)

    return _intrinsic(typer)


# repeat([a, b], 2) is [a, a, b, b], and tile([a, b], 2) is [a, b, a, b].
repeat = _make_shuffle(lambda width, times: (lane // times for lane in range(width * times)))
tile = _make_shuffle(lambda width, times: (lane % width for lane in range(width * times)))


@_intrinsic
def sum_groups(_: Any, vector: Any, group_count: Any) -> Any:
    """Return the sum of each of `group_count` equal ranges of float lanes."""

    def codegen(_: Any, builder: Any, __: Any, args: Any) -> Any:
        value = args[0]
        while (group_size := value.type.count // group_count.literal_value) > 1:
            step = next(factor for factor in range(2, group_size + 1) if group_size % factor == 0)
            value, *addends = (_shuffle(builder, value, range(i, value.type.count, step)) for i in range(step))
            for addend in addends:
                value = builder.fadd(value, addend)
        return value

    return Vector(vector.dtype, group_count.literal_value)(vector, group_count), codegen


def _make_reduction(name: str) -> Any:
    def typer(_: Any, vector: Any) -> Any:
        def codegen(_: Any, builder: Any, __: Any, args: Any) -> Any:
            lanes = args[0].type
            function = f"llvm.vector.reduce.{name}.v{lanes.count}{lanes.element}"
            signature = ir.FunctionType(lanes.element, [lanes])
            return builder.call(cgutils.get_or_insert_function(builder.module, signature, function), args)

        return vector.dtype(vector), codegen

    return _intrinsic(typer)


reduce_any = _make_reduction("or")
reduce_max = _make_reduction("smax")  # of integers


def _make_conversion(instruction: str) -> Any:
    def typer(_: Any, vector: Any, dtype: Any) -> Any:
        result = Vector(dtype.instance_type, vector.width)
        return result(vector, dtype), lambda context, builder, _, args: getattr(builder, instruction)(
            args[0], context.get_value_type(result)
        )

    return _intrinsic(typer)


bitcast = _make_conversion("bitcast")
sign_extend = _make_conversion("sext")  # of integers


def _make_binary_operation(
    float_operation: Callable[..., Any] | None, integer_operation: Callable[..., Any] | None, dtype: Any = None
) -> Any:
    def typer(_: Any, left: Any, right: Any) -> Any:
        vector = left if isinstance(left, Vector) else right
        operation = float_operation if isinstance(vector.dtype, types.Float) else integer_operation
        if operation is None or (isinstance(right, Vector) and right != vector):
            return None

        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pairs = zip(args, signature.args, strict=True)
            return operation(builder, *(_broadcast(context, builder, *pair, vector) for pair in pairs))

        return Vector(dtype or vector.dtype, vector.width)(left, right), codegen

    return _intrinsic(typer)


def _make_comparison(symbol: str) -> Any:
    return _make_binary_operation(
        lambda builder, a, b: builder.fcmp_ordered(symbol, a, b),
        lambda builder, a, b: builder.icmp_signed(symbol, a, b),
        types.boolean,
    )


def _overload_operator(python_operator: Any, implementation: Any) -> None:
    @overload(python_operator, jit_options={"forceinline": True})
    def _(left, right):  # type: ignore[no-untyped-def]  # Numba requires identical signatures
        if isinstance(left, Vector) or isinstance(right, Vector):
            return lambda left, right: implementation(left, right)
        return None


@_intrinsic
def _extract_lane(_: Any, vector: Any, lane: Any) -> Any:
    return vector.dtype(vector, types.intp), lambda _, builder, __, args: builder.extract_element(*args)


_Builder = ir.IRBuilder
for _operator, _implementation in {
    operator.add: _make_binary_operation(_Builder.fadd, _Builder.add),
    operator.sub: _make_binary_operation(_Builder.fsub, _Builder.sub),
    operator.mul: _make_binary_operation(_Builder.fmul, _Builder.mul),
    operator.truediv: _make_binary_operation(_Builder.fdiv, None),
    operator.and_: _make_binary_operation(None, _Builder.and_),
    operator.or_: _make_binary_operation(None, _Builder.or_),
    operator.lshift: _make_binary_operation(None, _Builder.shl),
    operator.rshift: _make_binary_operation(None, _Builder.ashr),
    operator.lt: _make_comparison("<"),
    operator.eq: _make_comparison("=="),
    operator.getitem: _extract_lane,
}.items():
    _overload_operator(_operator, _implementation)


@_intrinsic
def where(_: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Select lanes by `mask`. `if_true` is a vector; `if_false` may be a scalar."""

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.select(args[0], args[1], _broadcast(context, builder, args[2], if_false, if_true))

    return if_true(mask, if_true, if_false), codegen


@_intrinsic
def fma(_: Any, vector: Any, factor: Any, addend: Any) -> Any:
    """Return vector * factor + addend, in one instruction where the processor has one."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b, c = (_broadcast(context, builder, *pair, vector) for pair in zip(args, signature.args, strict=True))
        return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])

    return vector(vector, factor, addend), codegen


@jit_inline
def minimum(vector: Any, other: Any) -> Any:
    return where(vector < other, vector, other)


@jit_inline
def maximum(vector: Any, other: Any) -> Any:
    return where(other < vector, vector, other)


@jit_inline
def exp_non_positive(x: Any) -> Any:
    """Return exp of float32 lanes that are at most 0, with a relative error of 1e-6. NaN propagates."""
    rounding_constant = np.float32(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits
    shifted = fma(x, 1.442695041, rounding_constant)
    exponent = shifted - rounding_constant
    # x - exponent * ln 2, with ln 2 split into two terms for precision.
    remainder = fma(exponent, 2.12194440e-4, fma(exponent, -0.693359375, x))
    series = fma(fma(fma(remainder, 1 / 720, 1 / 120), remainder, 1 / 24), remainder, 1 / 6)
    series = fma(fma(fma(series, remainder, 0.5), remainder, 1.0), remainder, 1.0)
    scale = bitcast((bitcast(shifted, np.int32) + 127) << 23, np.float32)
    # Flush to zero well above the denormals, whose arithmetic is slow.
    return where(x < -60.0, bitcast(bitcast(x, np.int32) & 0, np.float32), series * scale)

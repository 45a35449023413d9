"""Arithmetic, lane by lane or across the lanes. A right operand may be a number."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from gpuenc.kernels.numba_bodies.simd.vector import (
    FLOAT,
    INT16,
    INT32,
    INT64,
    Vector,
    as_vector,
    call_lanewise,
    lanewise,
    pick,
)


def _fold_to(builder: Any, vector: Any, combine: Callable[..., Any], lanes: int) -> Any:
    while (half := vector.type.count // 2) >= lanes:
        halves = pick(builder, vector, range(half)), pick(builder, vector, range(half, 2 * half))
        vector = combine(builder, *halves)
    return vector


def _fold(builder: Any, vector: Any, combine: Callable[..., Any]) -> Any:
    return builder.extract_element(_fold_to(builder, vector, combine, 1), INT32(0))


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _int16_pairs(builder: Any, low: Any, high: Any) -> Any:
    kind = ir.VectorType(INT32, low.type.count)
    low, high = (builder.fptosi(call_lanewise(builder, "rint", half), kind) for half in (low, high))
    return builder.or_(builder.and_(low, kind(0xFFFF)), builder.shl(high, kind(16)))


def _power_of_two(builder: Any, a: Any) -> Any:
    whole, bias, shift = (INT32, 127, 23) if a.type.element == FLOAT else (INT64, 1023, 52)
    kind = ir.VectorType(whole, a.type.count)
    exponents = builder.sext(builder.fptosi(a, ir.VectorType(INT32, a.type.count)), kind)
    return builder.bitcast(builder.shl(builder.add(exponents, kind(bias)), kind(shift)), a.type)


sqrt = lanewise(lambda builder, a: call_lanewise(builder, "sqrt", a))
absolute = lanewise(lambda builder, a: call_lanewise(builder, "fabs", a))
rounded = lanewise(lambda builder, a: call_lanewise(builder, "rint", a))
power_of_two = lanewise(_power_of_two)  # of whole numbers in [-126, 127]
with_sign_of = lanewise(lambda builder, a, b: call_lanewise(builder, "copysign", a, b))
maximum = lanewise(_larger)
minimum = lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
total = lanewise(lambda builder, a: _fold(builder, a, ir.IRBuilder.fadd), lambda kind: kind.dtype)
largest = lanewise(lambda builder, a: _fold(builder, a, _larger), lambda kind: kind.dtype)
int16_pairs = lanewise(_int16_pairs, lambda kind: Vector(types.int32, kind.lanes))


@intrinsic
def to_float(typing: Any, whole: Any, like: Any) -> Any:
    """A vector of whole numbers in the type of another."""
    return like(whole, like), lambda _, builder, __, arguments: builder.sitofp(
        arguments[0], arguments[1].type
    )


@intrinsic
def multiply_add(typing: Any, vector: Any, number: Any, sums: Any) -> Any:
    """`vector * number + sums`. An int32 holds two int16 here, and the product is their dot product."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        factors = arguments[0], as_vector(context, builder, arguments[1], number, vector)
        if vector.dtype != types.int32:
            return call_lanewise(builder, "fmuladd", *factors, arguments[2])
        # LLVM turns this pattern into one pmaddwd or vpdpwssd.
        count = 2 * vector.lanes
        halves = (builder.bitcast(factor, ir.VectorType(INT16, count)) for factor in factors)
        products = builder.mul(*(builder.sext(half, ir.VectorType(INT32, count)) for half in halves))
        even, odd = (pick(builder, products, range(first, count, 2)) for first in (0, 1))
        return builder.add(builder.add(even, odd), arguments[2])

    return vector(vector, number, sums), emit


@intrinsic
def where_less(typing: Any, a: Any, b: Any, chosen: Any, other: Any) -> Any:
    """`chosen` in the lanes where `a < b`, and `other` in the rest."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = [
            as_vector(context, builder, *pair, a) for pair in zip(arguments, signature.args, strict=True)
        ]
        return builder.select(builder.fcmp_ordered("<", *vectors[:2]), *vectors[2:])

    return a(a, b, chosen, other), emit


@intrinsic
def totals(typing: Any, vectors: Any) -> Any:
    """The `total` of each of four vectors as lanes, with a third of the shuffles."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def fold(a: Any, b: Any, picks: list[int], apart: int) -> Any:
            lanes = [4 * group + pick for group in range(a.type.count // 4) for pick in picks]
            first, second = (pick(builder, a, [lane + shift for lane in lanes], b) for shift in (0, apart))
            return builder.fadd(first, second)

        (a, b, c, d), n = cgutils.unpack_tuple(builder, arguments[0]), vectors.dtype.lanes
        pairs = fold(a, b, [0, n, 1, n + 1], 2), fold(c, d, [0, n, 1, n + 1], 2)
        return _fold_to(builder, fold(*pairs, [0, 1, n, n + 1], 2), ir.IRBuilder.fadd, 4)

    return Vector(vectors.dtype.dtype, 4)(vectors), emit


def _define_operator(symbols: tuple[Any, ...], instruction: str) -> None:
    def operate(builder: Any, a: Any, b: Any) -> Any:
        if isinstance(a.type.element, ir.IntType):
            return getattr(builder, instruction.removeprefix("f"))(a, b)
        return getattr(builder, instruction)(a, b, flags=["contract"])

    apply = lanewise(operate)
    for symbol in symbols:
        lower = overload(symbol, inline="always")
        lower(lambda a, b: (lambda a, b: apply(a, b)) if isinstance(a, Vector) else None)


_define_operator((operator.add, operator.iadd), "fadd")
_define_operator((operator.sub, operator.isub), "fsub")
_define_operator((operator.mul, operator.imul), "fmul")
_define_operator((operator.truediv,), "fdiv")

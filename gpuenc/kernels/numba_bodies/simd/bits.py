"""Comparisons as the bits of an integer, and the places of those bits."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpuenc.kernels.numba_bodies.simd.vector import (
    INT32,
    INT64,
    LANES,
    Vector,
    as_vector,
    call_llvm,
    lanewise,
    pick,
)

_COMPRESS = "x86.avx512.mask.compress.v16i32"
# For each byte, the places of its set bits, one in each byte.
_BYTE_PLACES = [int.from_bytes([i for i in range(8) if n >> i & 1], "little") for n in range(256)]


def _bits_at_least(builder: Any, a: Any, b: Any) -> Any:
    mask = builder.fcmp_unordered(">=", a, b)
    return builder.zext(builder.bitcast(mask, ir.IntType(a.type.count)), INT64)


bits_at_least = lanewise(_bits_at_least, lambda kind: types.int64)  # bit i is set unless a[i] < b[i]


@intrinsic
def places_of_bits(typing: Any, bits: Any, first: Any) -> Any:
    """`first` plus the place of each set bit among the lowest LANES, in order. Other lanes hold `first`."""
    kind = Vector(types.int32, LANES)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes, low = context.get_value_type(kind), builder.trunc(arguments[0], ir.IntType(LANES))
        if LANES == 16:
            mask = builder.bitcast(low, ir.VectorType(ir.IntType(1), LANES))
            places = call_llvm(builder, _COMPRESS, lanes, lanes(list(range(LANES))), lanes(None), mask)
        else:
            entries = ir.ArrayType(INT64, len(_BYTE_PLACES))(_BYTE_PLACES)
            table = context.insert_unique_const(builder.module, "byte_places", entries)
            entry = builder.load(builder.gep(table, [INT32(0), builder.zext(low, INT32)]))
            places = builder.zext(builder.bitcast(entry, ir.VectorType(ir.IntType(8), LANES)), lanes)
        return builder.add(places, as_vector(context, builder, arguments[1], first, kind))

    return kind(types.int64, first), emit


@intrinsic
def pairs_at(typing: Any, places: Any, whole: Any, floats: Any) -> Any:
    """Lane i of `whole` and lane `places[i]` of `floats` by turns, the first as integers of the same size."""
    kind = Vector(floats.dtype, 2 * floats.lanes)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (indices, numbers, values), count = arguments, floats.lanes
        picked = values
        for lane in map(INT32, range(count)):  # LLVM makes one permutation of these
            value = builder.extract_element(values, builder.extract_element(indices, lane))
            picked = builder.insert_element(picked, value, lane)
        numbers = builder.sext(numbers, ir.VectorType(ir.IntType(floats.dtype.bitwidth), count))
        turns = [lane // 2 + lane % 2 * count for lane in range(2 * count)]
        return pick(builder, builder.bitcast(numbers, values.type), turns, picked)

    return kind(places, whole, floats), emit


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    """The place of the lowest set bit."""
    return bits(bits), lambda context, builder, _, arguments: builder.cttz(arguments[0], cgutils.true_bit)


@intrinsic
def bits_up_to(typing: Any, number: Any) -> Any:
    """Ones from the lowest bit to the highest that is set in a positive int64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.lshr(INT64(-1), builder.ctlz(arguments[0], cgutils.true_bit))

    return types.int64(types.int64), emit


@intrinsic
def count_bits(typing: Any, bits: Any) -> Any:
    return bits(bits), lambda context, builder, _, arguments: builder.ctpop(arguments[0])

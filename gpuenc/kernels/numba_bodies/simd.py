"""Short vectors for Numba code, which keep the inner loops in registers.

They are LLVM's generic vectors of 32-bit lanes, so the same code compiles for AVX2, AVX-512 and NEON.
Arithmetic operators work lane by lane, and take a number for the right operand too. Arrays are
C-contiguous, addressed by flat index, and never checked for bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, overload, register_model

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 16 if "+avx512bw" in _FEATURES else 8  # one x86 register, or two of NEON's
STEP = 16  # rows are padded to a multiple of this, which is one cache line

_INT16, _INT32, _INT64, _FLOAT = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
_COMPRESS = "llvm.x86.avx512.mask.compress.v16i32"
# For each byte, the places of its set bits, one in each byte.
_BYTE_PLACES = [int.from_bytes([i for i in range(8) if n >> i & 1], "little") for n in range(256)]


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(manager[kind.dtype].get_value_type(), kind.lanes))


def _pick(builder: Any, vector: Any, lanes: Any, sequel: Any = None) -> Any:
    lanes = list(lanes)
    return builder.shuffle_vector(vector, sequel or vector, ir.VectorType(_INT32, len(lanes))(lanes))


def _spread(context: Any, builder: Any, value: Any, given: Any, kind: Vector) -> Any:
    if given == kind:
        return value
    empty = ir.Constant(context.get_value_type(kind), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, given, kind.dtype), _INT32(0))
    return _pick(builder, first, [0] * kind.lanes)


def _call(builder: Any, name: str, *vectors: Any) -> Any:
    kind = vectors[0].type
    signature = ir.FunctionType(kind, [kind] * len(vectors))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{kind.count}f32")
    return builder.call(function, vectors)


def _address(context: Any, builder: Any, signature: Any, arguments: Any, kind: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    index = context.cast(builder, arguments[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(data, [index], inbounds=True), kind.as_pointer())


@intrinsic(prefer_literal=True)
def load(typing: Any, array: Any, index: Any, lanes: Any) -> Any:
    """`array.flat[index : index + lanes]`, where `lanes` is a constant."""
    kind = Vector(array.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments, context.get_value_type(kind))
        return builder.load(address, align=4)

    return kind(array, index, lanes), emit


@intrinsic
def item(typing: Any, array: Any, index: Any) -> Any:
    """`array.flat[index]`, without the cost of allowing a negative index."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = context.get_value_type(array.dtype)
        return builder.load(_address(context, builder, signature, arguments, kind))

    return array.dtype(array, index), emit


@intrinsic
def store(typing: Any, array: Any, index: Any, value: Any) -> Any:
    """Write a vector, or one number of the array's type, from `array.flat[index]` on."""
    kind = value if isinstance(value, Vector) else array.dtype

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments, arguments[2].type)
        builder.store(arguments[2], address, align=4)

    return types.void(array, index, kind), emit


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start to bring the cache line of `array.flat[index]` in."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments, cgutils.int8_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _INT32(0), _INT32(3), _INT32(1)])

    return types.void(array, index), emit


@intrinsic(prefer_literal=True)
def zeros(typing: Any, array: Any, lanes: Any) -> Any:
    """A vector of zeros of the array's type."""
    kind = Vector(array.dtype, lanes.literal_value)
    return kind(array, lanes), lambda context, *_: context.get_constant_null(kind)


def _lanewise(operation: Callable[..., Any], result: Callable[[Vector], Any] = lambda kind: kind) -> Any:
    """An intrinsic of a vector and, if `operation` takes one more, another vector or a number."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given = zip(arguments, signature.args, strict=True)
        return operation(builder, *(_spread(context, builder, *pair, signature.args[0]) for pair in given))

    if operation.__code__.co_argcount == 2:
        return intrinsic(lambda typing, a: (result(a)(a), emit))
    return intrinsic(lambda typing, a, b: (result(a)(a, b), emit))


def _fold_to(builder: Any, vector: Any, combine: Callable[..., Any], lanes: int) -> Any:
    while (half := vector.type.count // 2) >= lanes:
        halves = _pick(builder, vector, range(half)), _pick(builder, vector, range(half, 2 * half))
        vector = combine(builder, *halves)
    return vector


def _fold(builder: Any, vector: Any, combine: Callable[..., Any]) -> Any:
    return builder.extract_element(_fold_to(builder, vector, combine, 1), _INT32(0))


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _bits_at_least(builder: Any, a: Any, b: Any) -> Any:
    mask = builder.fcmp_unordered(">=", a, b)
    return builder.zext(builder.bitcast(mask, ir.IntType(a.type.count)), _INT64)


def _int16_pairs(builder: Any, low: Any, high: Any) -> Any:
    kind = ir.VectorType(_INT32, low.type.count)
    low, high = (builder.fptosi(_call(builder, "rint", half), kind) for half in (low, high))
    return builder.or_(builder.and_(low, kind(0xFFFF)), builder.shl(high, kind(16)))


def _power_of_two(builder: Any, a: Any) -> Any:
    kind = ir.VectorType(_INT32, a.type.count)
    return builder.bitcast(builder.shl(builder.add(builder.fptosi(a, kind), kind(127)), kind(23)), a.type)


sqrt = _lanewise(lambda builder, a: _call(builder, "sqrt", a))
absolute = _lanewise(lambda builder, a: _call(builder, "fabs", a))
rounded = _lanewise(lambda builder, a: _call(builder, "rint", a))
power_of_two = _lanewise(_power_of_two)  # of whole numbers in [-126, 127]
maximum = _lanewise(_larger)
minimum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
total = _lanewise(lambda builder, a: _fold(builder, a, ir.IRBuilder.fadd), lambda kind: kind.dtype)
largest = _lanewise(lambda builder, a: _fold(builder, a, _larger), lambda kind: kind.dtype)
bits_at_least = _lanewise(_bits_at_least, lambda kind: types.int64)  # bit i is set unless a[i] < b[i]
int16_pairs = _lanewise(_int16_pairs, lambda kind: Vector(types.int32, kind.lanes))
to_float = _lanewise(
    lambda builder, a: builder.sitofp(a, ir.VectorType(_FLOAT, a.type.count)),
    lambda kind: Vector(types.float32, kind.lanes),
)


@intrinsic
def multiply_add(typing: Any, vector: Any, number: Any, sums: Any) -> Any:
    """`vector * number + sums`. An int32 holds two int16 here, and the product is their dot product."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        factors = arguments[0], _spread(context, builder, arguments[1], number, vector)
        if vector.dtype == types.float32:
            return _call(builder, "fmuladd", *factors, arguments[2])
        # LLVM turns this pattern into one pmaddwd or vpdpwssd.
        count = 2 * vector.lanes
        halves = (builder.bitcast(factor, ir.VectorType(_INT16, count)) for factor in factors)
        products = builder.mul(*(builder.sext(half, ir.VectorType(_INT32, count)) for half in halves))
        even, odd = (_pick(builder, products, range(first, count, 2)) for first in (0, 1))
        return builder.add(builder.add(even, odd), arguments[2])

    return vector(vector, number, sums), emit


@intrinsic
def where_less(typing: Any, a: Any, b: Any, chosen: Any, other: Any) -> Any:
    """`chosen` in the lanes where `a < b`, and `other` in the rest."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = [
            _spread(context, builder, *pair, a) for pair in zip(arguments, signature.args, strict=True)
        ]
        return builder.select(builder.fcmp_ordered("<", *vectors[:2]), *vectors[2:])

    return a(a, b, chosen, other), emit


@intrinsic
def vector_of(typing: Any, numbers: Any) -> Any:
    """A tuple's numbers as lanes."""
    kind = Vector(numbers.dtype, numbers.count)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = context.get_constant_null(kind)
        for lane, number in enumerate(cgutils.unpack_tuple(builder, arguments[0])):
            vector = builder.insert_element(vector, number, _INT32(lane))
        return vector

    return kind(numbers), emit


@intrinsic
def totals(typing: Any, vectors: Any) -> Any:
    """The `total` of each of four vectors as lanes, with a third of the shuffles."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def fold(a: Any, b: Any, picks: list[int], apart: int) -> Any:
            lanes = [4 * group + pick for group in range(a.type.count // 4) for pick in picks]
            first, second = (_pick(builder, a, [lane + shift for lane in lanes], b) for shift in (0, apart))
            return builder.fadd(first, second)

        (a, b, c, d), n = cgutils.unpack_tuple(builder, arguments[0]), vectors.dtype.lanes
        pairs = fold(a, b, [0, n, 1, n + 1], 2), fold(c, d, [0, n, 1, n + 1], 2)
        return _fold_to(builder, fold(*pairs, [0, 1, n, n + 1], 2), ir.IRBuilder.fadd, 4)

    return Vector(vectors.dtype.dtype, 4)(vectors), emit


@intrinsic
def places_of_bits(typing: Any, bits: Any, first: Any) -> Any:
    """`first` plus the place of each set bit among the lowest LANES, in order. Other lanes hold `first`."""
    kind = Vector(types.int32, LANES)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes, low = context.get_value_type(kind), builder.trunc(arguments[0], ir.IntType(LANES))
        if LANES == 16:
            mask = builder.bitcast(low, ir.VectorType(ir.IntType(1), LANES))
            form = ir.FunctionType(lanes, [lanes, lanes, mask.type])
            pack = cgutils.get_or_insert_function(builder.module, form, _COMPRESS)
            places = builder.call(pack, [lanes(list(range(LANES))), lanes(None), mask])
        else:
            entries = ir.ArrayType(_INT64, len(_BYTE_PLACES))(_BYTE_PLACES)
            table = context.insert_unique_const(builder.module, "byte_places", entries)
            entry = builder.load(builder.gep(table, [_INT32(0), builder.zext(low, _INT32)]))
            places = builder.zext(builder.bitcast(entry, ir.VectorType(ir.IntType(8), LANES)), lanes)
        return builder.add(places, _spread(context, builder, arguments[1], first, kind))

    return kind(types.int64, first), emit


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    """The place of the lowest set bit."""
    return bits(bits), lambda context, builder, _, arguments: builder.cttz(arguments[0], cgutils.true_bit)


@intrinsic
def count_bits(typing: Any, bits: Any) -> Any:
    return bits(bits), lambda context, builder, _, arguments: builder.ctpop(arguments[0])


def _define_operator(symbols: tuple[Any, ...], instruction: str) -> None:
    apply = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))
    for symbol in symbols:
        lower = overload(symbol, inline="always")
        lower(lambda a, b: (lambda a, b: apply(a, b)) if isinstance(a, Vector) else None)


_define_operator((operator.add, operator.iadd), "fadd")
_define_operator((operator.sub, operator.isub), "fsub")
_define_operator((operator.mul, operator.imul), "fmul")
_define_operator((operator.truediv,), "fdiv")

"""Short vectors for Numba code, which keep the inner loops in registers.

They are LLVM's generic vectors, so the same code compiles for AVX2, AVX-512 and NEON, and for float64.
Arithmetic operators work lane by lane, and take a number for the right operand too. Arrays are
C-contiguous, addressed by flat index, and never checked for bounds.
"""

import operator
from collections.abc import Callable
from itertools import product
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
_COMPRESS = "x86.avx512.mask.compress.v16i32"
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
    return _llvm(builder, f"{name}.{_suffix(kind)}", kind, *vectors)


def _suffix(kind: Any) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"


def _llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), arguments)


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


def _lanes_under(builder: Any, count: Any) -> Any:
    kind = ir.VectorType(_INT32, STEP)
    count = builder.select(builder.icmp_signed("<", count, _INT64(STEP)), count, _INT64(STEP))
    first = builder.insert_element(kind(None), builder.trunc(count, _INT32), _INT32(0))
    return builder.icmp_signed("<", kind(list(range(STEP))), _pick(builder, first, [0] * STEP))


@intrinsic
def load_part(typing: Any, array: Any, index: Any, count: Any) -> Any:
    """STEP lanes, of which only the first `count` are read. The others hold zeros."""
    result = Vector(array.dtype, STEP)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind, mask = context.get_value_type(result), _lanes_under(builder, arguments[2])
        address = _address(context, builder, signature, arguments, kind)
        return _llvm(builder, f"masked.load.{_suffix(kind)}.p0", kind, address, _INT32(4), mask, kind(None))

    return result(array, index, types.int64), emit


@intrinsic
def store_part(typing: Any, array: Any, index: Any, value: Any, count: Any) -> Any:
    """Write the first `count` of STEP lanes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector, count = arguments[2:]
        address = _address(context, builder, signature, arguments, vector.type)
        with builder.if_else(builder.icmp_signed("<", count, _INT64(STEP))) as (some, every):
            with some:  # before AVX-512, AMD's masked stores are slow
                name, mask = f"masked.store.{_suffix(vector.type)}.p0", _lanes_under(builder, count)
                _llvm(builder, name, ir.VoidType(), vector, address, _INT32(4), mask)
            with every:
                builder.store(vector, address, align=4)

    return types.void(array, index, value, types.int64), emit


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start to bring the cache line of `array.flat[index]` in."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments, cgutils.int8_t)
        _llvm(builder, "prefetch.p0", ir.VoidType(), address, _INT32(0), _INT32(3), _INT32(1))

    return types.void(array, index), emit


@intrinsic
def transpose_tile(
    typing: Any, source: Any, at: Any, stride: Any, target: Any, to: Any, target_stride: Any
) -> Any:
    """Copy STEP × STEP values between flat places, of matrices with these strides, and swap the axes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        side = LANES * 32 // source.dtype.bitwidth  # a register's worth, so that all rows stay in registers
        kind, half = context.get_value_type(Vector(source.dtype, side)), side // 2
        zips = [[lane // 2 + first + lane % 2 * side for lane in range(side)] for first in (0, half)]

        def address(matrix: int, row: int, column: int) -> Any:
            array, start, step = arguments[matrix : matrix + 3]
            index = builder.add(builder.add(start, _INT64(column)), builder.mul(step, _INT64(row)))
            return _address(context, builder, types.void(*signature.args[matrix:]), (array, index), kind)

        for top, left in product(range(0, STEP, side), repeat=2):
            rows = [builder.load(address(0, top + row, left), align=4) for row in range(side)]
            for _ in range(side.bit_length() - 1):
                rows = [_pick(builder, rows[i], lanes, rows[half + i]) for i in range(half) for lanes in zips]
            for row, vector in enumerate(rows):
                builder.store(vector, address(3, left + row, top), align=4)

    return types.void(source, types.int64, types.int64, target, types.int64, types.int64), emit


@intrinsic(prefer_literal=True)
def lanes_in(typing: Any, array: Any, registers: Any) -> Any:
    """How many of the array's values fill so many registers, as a constant."""
    lanes = registers.literal_value * LANES * 32 // array.dtype.bitwidth
    return types.literal(lanes)(array, registers), lambda *_: _INT64(lanes)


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
    whole, bias, shift = (_INT32, 127, 23) if a.type.element == _FLOAT else (_INT64, 1023, 52)
    kind = ir.VectorType(whole, a.type.count)
    exponents = builder.sext(builder.fptosi(a, ir.VectorType(_INT32, a.type.count)), kind)
    return builder.bitcast(builder.shl(builder.add(exponents, kind(bias)), kind(shift)), a.type)


sqrt = _lanewise(lambda builder, a: _call(builder, "sqrt", a))
absolute = _lanewise(lambda builder, a: _call(builder, "fabs", a))
rounded = _lanewise(lambda builder, a: _call(builder, "rint", a))
power_of_two = _lanewise(_power_of_two)  # of whole numbers in [-126, 127]
with_sign_of = _lanewise(lambda builder, a, b: _call(builder, "copysign", a, b))
maximum = _lanewise(_larger)
minimum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
total = _lanewise(lambda builder, a: _fold(builder, a, ir.IRBuilder.fadd), lambda kind: kind.dtype)
largest = _lanewise(lambda builder, a: _fold(builder, a, _larger), lambda kind: kind.dtype)
bits_at_least = _lanewise(_bits_at_least, lambda kind: types.int64)  # bit i is set unless a[i] < b[i]
int16_pairs = _lanewise(_int16_pairs, lambda kind: Vector(types.int32, kind.lanes))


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
        factors = arguments[0], _spread(context, builder, arguments[1], number, vector)
        if vector.dtype != types.int32:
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
            places = _llvm(builder, _COMPRESS, lanes, lanes(list(range(LANES))), lanes(None), mask)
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
def bits_up_to(typing: Any, number: Any) -> Any:
    """Ones from the lowest bit to the highest that is set in a positive int64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.lshr(_INT64(-1), builder.ctlz(arguments[0], cgutils.true_bit))

    return types.int64(types.int64), emit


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

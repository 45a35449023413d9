"""Reading and writing C-contiguous arrays, by flat indices that are never checked for bounds."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpuenc.kernels.numba_bodies.simd.vector import INT32, INT64, LANES, STEP, Vector, call_llvm, pick, suffix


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


@intrinsic(prefer_literal=True)
def load_grid(typing: Any, array: Any, index: Any, across: Any, down: Any, side: Any, lanes: Any) -> Any:
    """`side` × `side` runs of `lanes` values, so far apart, as one vector. Both must be powers of two."""
    count, run = side.literal_value, Vector(array.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        parts, (data, first, across, down) = [], arguments[:4]
        for y, x in product(map(INT64, range(count)), repeat=2):
            at = builder.add(first, builder.add(builder.mul(y, down), builder.mul(x, across)))
            address = _address(context, builder, signature, (data, at), context.get_value_type(run))
            parts.append(builder.load(address, align=4))
        while len(parts) > 1:
            parts = [
                pick(builder, a, range(2 * a.type.count), b)
                for a, b in zip(parts[::2], parts[1::2], strict=True)
            ]
        return parts[0]

    return Vector(run.dtype, count**2 * run.lanes)(array, *[types.int64] * 3, side, lanes), emit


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


def _masked_if_short(
    builder: Any, count: Any, masked: Callable[[Any], Any], whole: Callable[[], Any]
) -> None:
    """Emit `masked(mask)` for a count under STEP, and else `whole()`: only AVX-512 has masks for free."""
    with builder.if_else(builder.icmp_signed("<", count, INT64(STEP))) as (short, full):
        with short:
            kind = ir.VectorType(INT32, STEP)
            first = builder.insert_element(kind(None), builder.trunc(count, INT32), INT32(0))
            masked(builder.icmp_signed("<", kind(list(range(STEP))), pick(builder, first, [0] * STEP)))
        with full:
            whole()


@intrinsic
def load_part(typing: Any, array: Any, index: Any, count: Any) -> Any:
    """STEP lanes, of which only the first `count` are read. The others hold zeros."""
    result = Vector(array.dtype, STEP)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = context.get_value_type(result)
        address, slot = (
            _address(context, builder, signature, arguments, kind),
            cgutils.alloca_once(builder, kind),
        )
        read = partial(call_llvm, builder, f"masked.load.{suffix(kind)}.p0", kind, address, INT32(4))
        _masked_if_short(
            builder,
            arguments[2],
            lambda mask: builder.store(read(mask, kind(None)), slot),
            lambda: builder.store(builder.load(address, align=4), slot),
        )
        return builder.load(slot)

    return result(array, index, types.int64), emit


@intrinsic
def store_part(typing: Any, array: Any, index: Any, value: Any, count: Any) -> Any:
    """Write the first `count` of STEP lanes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector, count = arguments[2:]
        address, name = _address(context, builder, signature, arguments, vector.type), suffix(vector.type)
        write = partial(
            call_llvm, builder, f"masked.store.{name}.p0", ir.VoidType(), vector, address, INT32(4)
        )
        _masked_if_short(builder, count, write, lambda: builder.store(vector, address, align=4))

    return types.void(array, index, value, types.int64), emit


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start to bring the cache line of `array.flat[index]` in."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments, cgutils.int8_t)
        call_llvm(builder, "prefetch.p0", ir.VoidType(), address, INT32(0), INT32(3), INT32(1))

    return types.void(array, index), emit


@intrinsic
def transpose_tile(
    typing: Any, source: Any, at: Any, stride: Any, target: Any, to: Any, target_stride: Any
) -> Any:
    """Copy a square, one register wide, between flat places of matrices with these strides. Its axes swap."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        side = LANES * 32 // source.dtype.bitwidth
        kind, half = context.get_value_type(Vector(source.dtype, side)), side // 2
        zips = [[lane // 2 + first + lane % 2 * side for lane in range(side)] for first in (0, half)]

        def address(matrix: int, row: int) -> Any:
            array, start, step = arguments[matrix : matrix + 3]
            index = builder.add(start, builder.mul(step, INT64(row)))
            return _address(context, builder, types.void(*signature.args[matrix:]), (array, index), kind)

        rows = [builder.load(address(0, row), align=4) for row in range(side)]
        for _ in range(side.bit_length() - 1):
            rows = [pick(builder, rows[i], lanes, rows[half + i]) for i in range(half) for lanes in zips]
        for row, vector in enumerate(rows):
            builder.store(vector, address(3, row), align=4)

    return types.void(source, types.int64, types.int64, target, types.int64, types.int64), emit

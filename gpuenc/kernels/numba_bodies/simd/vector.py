"""The vector type, ways to make one, and what the other intrinsics are built from."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 16 if "+avx512bw" in _FEATURES else 8  # one x86 register, or two of NEON's
STEP = 16  # rows are padded to a multiple of this, which is one cache line

INT16, INT32, INT64, FLOAT = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(manager[kind.dtype].get_value_type(), kind.lanes))


def pick(builder: Any, vector: Any, lanes: Any, sequel: Any = None) -> Any:
    lanes = list(lanes)
    return builder.shuffle_vector(vector, sequel or vector, ir.VectorType(INT32, len(lanes))(lanes))


def as_vector(context: Any, builder: Any, value: Any, given: Any, kind: Vector) -> Any:
    if given == kind:
        return value
    empty = ir.Constant(context.get_value_type(kind), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, given, kind.dtype), INT32(0))
    return pick(builder, first, [0] * kind.lanes)


def call_lanewise(builder: Any, name: str, *vectors: Any) -> Any:
    kind = vectors[0].type
    return call_llvm(builder, f"{name}.{suffix(kind)}", kind, *vectors)


def suffix(kind: Any) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), arguments)


def lanewise(operation: Callable[..., Any], result: Callable[[Vector], Any] = lambda kind: kind) -> Any:
    """An intrinsic of a vector and, if `operation` takes one more, another vector or a number."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given = zip(arguments, signature.args, strict=True)
        return operation(builder, *(as_vector(context, builder, *pair, signature.args[0]) for pair in given))

    if operation.__code__.co_argcount == 2:
        return intrinsic(lambda typing, a: (result(a)(a), emit))
    return intrinsic(lambda typing, a, b: (result(a)(a, b), emit))


@intrinsic(prefer_literal=True)
def lanes_in(typing: Any, array: Any, registers: Any) -> Any:
    """How many of the array's values fill so many registers, as a constant."""
    lanes = registers.literal_value * LANES * 32 // array.dtype.bitwidth
    return types.literal(lanes)(array, registers), lambda *_: INT64(lanes)


@intrinsic(prefer_literal=True)
def zeros(typing: Any, array: Any, lanes: Any) -> Any:
    """A vector of zeros of the array's type."""
    kind = Vector(array.dtype, lanes.literal_value)
    return kind(array, lanes), lambda context, *_: context.get_constant_null(kind)


@intrinsic(prefer_literal=True)
def spread(typing: Any, array: Any, number: Any, lanes: Any) -> Any:
    """A vector of the array's type with the number in every lane."""
    kind = Vector(array.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return as_vector(context, builder, arguments[1], number, kind)

    return kind(array, number, lanes), emit


@intrinsic
def vector_of(typing: Any, numbers: Any) -> Any:
    """A tuple's numbers as lanes."""
    kind = Vector(numbers.dtype, numbers.count)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = context.get_constant_null(kind)
        for lane, number in enumerate(cgutils.unpack_tuple(builder, arguments[0])):
            vector = builder.insert_element(vector, number, INT32(lane))
        return vector

    return kind(numbers), emit

"""Arithmetic on `WIDTH` adjacent entries of a matrix row, for loops over short rows.

A row slice costs Numba two atomic reference counts, and a loop over it costs LLVM an aliasing
check and a scalar tail. On rows of tens of entries those exceed the arithmetic.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from polyadic.kernels.compiled.simd import Lanes, emit_broadcast, intrinsic

#: Two AVX2 registers, which hide the latency of a chain of additions better than one.
WIDTH = 8
_TYPE, _VECTOR = Lanes(WIDTH), ir.VectorType(ir.DoubleType(), WIDTH)
_INDICES = ir.VectorType(ir.IntType(64), WIDTH)


@intrinsic
def to_vector(_typing: Any, value: Any) -> Any:
    """Return a number in every lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_broadcast(builder, arguments[0], _VECTOR)

    return _TYPE(types.float64), emit


@intrinsic
def load_vector(_typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Return ``matrix[row, column:column + WIDTH]``, padded with zeros."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, count = _emit_address(context, builder, signature, arguments)
        result = cgutils.alloca_once(builder, _VECTOR)
        with builder.if_else(builder.icmp_signed(">=", count, count.type(WIDTH)), True) as branches:
            with branches[0]:
                builder.store(builder.load(address, align=8), result)
            with branches[1]:
                operands = [address, ir.IntType(32)(8), _emit_mask(builder, count), _VECTOR(None)]
                builder.store(
                    _emit_call(builder, f"masked.load.v{WIDTH}f64.p0", _VECTOR, operands), result
                )
        return builder.load(result)

    return _TYPE(matrix, types.intp, types.intp), emit


@intrinsic
def store_vector(_typing: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    """Write ``vector`` to ``matrix[row, column:column + WIDTH]``, as far as the row goes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, count = _emit_address(context, builder, signature, arguments)
        with builder.if_else(builder.icmp_signed(">=", count, count.type(WIDTH)), True) as branches:
            with branches[0]:
                builder.store(arguments[3], address, align=8)
            with branches[1]:
                operands = [arguments[3], address, ir.IntType(32)(8), _emit_mask(builder, count)]
                _emit_call(builder, f"masked.store.v{WIDTH}f64.p0", ir.VoidType(), operands)

    return types.void(matrix, types.intp, types.intp, _TYPE), emit


@intrinsic
def sum_vector(_typing: Any, vector: Any) -> Any:
    """Return the sum of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        terms = [builder.extract_element(arguments[0], ir.IntType(32)(k)) for k in range(WIDTH)]
        while half := len(terms) // 2:
            terms = list(map(builder.fadd, terms[:half], terms[half:], strict=True))
        return terms[0]

    return types.float64(_TYPE), emit


@intrinsic
def select_greater(_typing: Any, left: Any, right: Any, if_true: Any, if_false: Any) -> Any:
    """Return ``np.where(left > right, if_true, if_false)``."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments[:2]), *arguments[2:])

    return _TYPE(_TYPE, _TYPE, _TYPE, _TYPE), emit


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    """Define ``function`` for two vectors, and for a vector and a number."""

    def infer_type(left, right):  # type: ignore[no-untyped-def]
        return _TYPE if _TYPE in (left, right) else None

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, signature.args, strict=True)
        operands = (_emit_vector(context, builder, *pair) for pair in pairs)
        return getattr(builder, instruction)(*operands, flags=("contract",))

    type_callable(function)(lambda _: infer_type)
    for operand_types in (Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes):
        lower_builtin(function, *operand_types)(emit)


def _emit_vector(context: Any, builder: Any, value: Any, value_type: Any) -> Any:
    if value_type == _TYPE:
        return value
    return emit_broadcast(builder, context.cast(builder, value, value_type, types.float64), _VECTOR)


def _emit_address(context: Any, builder: Any, signature: Any, arguments: Any) -> tuple[Any, Any]:
    """Return the address of ``matrix[row, column]``, and the number of entries from there on."""
    matrix_type, (matrix, row, column, *_) = signature.args[0], arguments
    assert (matrix_type.ndim, matrix_type.layout, matrix_type.dtype) == (2, "C", types.float64)
    array = context.make_array(matrix_type)(context, builder, matrix)
    length = builder.extract_value(array.shape, 1)
    address = builder.gep(array.data, [builder.add(builder.mul(row, length), column)])
    return builder.bitcast(address, _VECTOR.as_pointer()), builder.sub(length, column)


def _emit_mask(builder: Any, count: Any) -> Any:
    return builder.icmp_signed(
        "<", _INDICES(list(range(WIDTH))), emit_broadcast(builder, count, _INDICES)
    )


def _emit_call(builder: Any, name: str, result_type: Any, operands: list[Any]) -> Any:
    function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}")
    return builder.call(function, operands)


for _function, _instruction in {
    "add": "fadd",
    "sub": "fsub",
    "mul": "fmul",
    "truediv": "fdiv",
}.items():
    _define_operator(getattr(operator, _function), _instruction)

"""Matrix rows held in SIMD registers, for use inside compiled kernels.

LLVM cannot keep a row of unknown length in registers, and checks each short loop over one for
aliasing. A value of type `Lanes` has its width in its type, so neither cost arises.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, register_model

from polyadic.kernels.arrays import HostArray

#: Numba's decorator, with a type.
intrinsic: Callable[[Callable[..., Any]], Any] = extending.intrinsic
_FLAGS = ("contract",)
_INT32, _BYTE_POINTER = ir.IntType(32), ir.IntType(8).as_pointer()


def allocate_aligned(row_count: int, width: int, dtype: Any = np.float64) -> HostArray:
    """Return a matrix of zeros that starts on a cache line, so that no load straddles two."""
    buffer = np.zeros(row_count * width + 15, dtype)
    start = -buffer.ctypes.data % 64 // buffer.itemsize
    return buffer[start : start + row_count * width].reshape(row_count, width)


class Lanes(types.Type):  # type: ignore[misc]
    """The Numba type of ``width`` floating-point values."""

    def __init__(self, width: int, scalar: Any = types.float64) -> None:
        self.width, self.scalar = width, scalar
        super().__init__(f"Lanes({width}, {scalar})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        scalar = manager.lookup(lanes.scalar).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(scalar, lanes.width))


@intrinsic
def broadcast_lanes(_typing: Any, value: Any, width: Any) -> Any:
    """Return ``value`` in one lane per item of the tuple ``width``: as float32 if they are."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_broadcast(builder, arguments[0], context.get_value_type(signature.return_type))

    scalar = types.float32 if width.dtype == types.float32 else types.float64
    return Lanes(width.count, scalar)(scalar, width), emit


@intrinsic
def sum_lanes(_typing: Any, lanes: Any) -> Any:
    """Return the sum of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total = arguments[0]
        while (count := total.type.count) > 1:
            width = count // 2 if count.bit_count() == 1 else count & -count
            indices = ir.VectorType(_INT32, width)
            masks = (indices(list(range(k, k + width))) for k in range(0, count, width))
            total = reduce(builder.fadd, [builder.shuffle_vector(total, total, m) for m in masks])
        return builder.extract_element(total, _INT32(0))

    return lanes.scalar(lanes), emit


@intrinsic
def multiply_lanes(_typing: Any, left: Any, right: Any) -> Any:
    """Return ``left * right``, lane by lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fmul(*arguments, flags=_FLAGS)

    return left(left, right), emit


@intrinsic
def multiply_row(_typing: Any, lanes: Any, matrix: Any, row: Any) -> Any:
    """Return ``lanes * matrix[row]``; the widths must agree."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _emit_row_address(context, builder, signature, arguments)
        return builder.fmul(arguments[0], builder.load(address, align=8), flags=_FLAGS)

    return lanes(lanes, matrix, types.intp), emit


@intrinsic
def add_lanes(_typing: Any, left: Any, right: Any) -> Any:
    """Return ``left + right``, lane by lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fadd(*arguments, flags=_FLAGS)

    return left(left, right), emit


@intrinsic
def add_to_row(_typing: Any, lanes: Any, matrix: Any, row: Any) -> Any:
    """Do ``matrix[row] += lanes``; the widths must agree."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _emit_row_address(context, builder, signature, arguments)
        total = builder.fadd(builder.load(address, align=8), arguments[0], flags=_FLAGS)
        builder.store(total, address, align=8)

    return types.void(lanes, matrix, types.intp), emit


@intrinsic
def set_row(_typing: Any, lanes: Any, matrix: Any, row: Any) -> Any:
    """Do ``matrix[row] = lanes``; the widths must agree."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(
            arguments[0], _emit_row_address(context, builder, signature, arguments), align=8
        )

    return types.void(lanes, matrix, types.intp), emit


@intrinsic
def prefetch_row(_typing: Any, lanes: Any, matrix: Any, row: Any) -> Any:
    """Prefetch ``matrix[row]``, which is as wide as ``lanes``."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.bitcast(
            _emit_row_address(context, builder, signature, arguments), _BYTE_POINTER
        )
        for offset in range(0, 8 * lanes.width, 64):
            emit_prefetch(builder, builder.gep(address, [_INT32(offset)]))

    return types.void(lanes, matrix, types.intp), emit


def emit_broadcast(builder: Any, value: Any, vector: Any) -> Any:
    """Return the LLVM value of type ``vector`` that has ``value`` in every lane."""
    single = builder.insert_element(vector(None), value, _INT32(0))
    return builder.shuffle_vector(single, single, ir.VectorType(_INT32, vector.count)(None))


def emit_prefetch(builder: Any, address: Any) -> None:
    """Emit a hint that the cache line at ``address`` is about to be read."""
    function_type = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, _INT32, _INT32, _INT32])
    prefetch = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    builder.call(
        prefetch, [builder.bitcast(address, _BYTE_POINTER), _INT32(0), _INT32(3), _INT32(1)]
    )


def _emit_row_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    lanes, matrix, row = arguments
    data = context.make_array(signature.args[1])(context, builder, matrix).data
    first = builder.gep(data, [builder.mul(row, row.type(signature.args[0].width))])
    return builder.bitcast(first, lanes.type.as_pointer())

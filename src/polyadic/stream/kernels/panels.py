"""Products of a few rows with a matrix, computed one panel of four matrix rows at a time.

Unlike BLAS and `polyadic.kernels.compiled.thin`, these kernels pack neither operand, since packing
does not pay on one slice. A tile is a panel times up to three rows: the most whose twelve
accumulators fit in SIMD registers. All arrays are C-contiguous. The few rows, ``left``, are
conjugated; complex tiles are plain loops.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.arrays import allocate_empty, allocate_zeros
from polyadic.kernels.compiled.jit import compile_kernel
from polyadic.kernels.compiled.simd import emit_broadcast, emit_prefetch, intrinsic
from polyadic.kernels.compiled.thin import VECTOR_BYTES

PANEL_HEIGHT = 4
_CACHE_LINE_LENGTH = 8
#: A vector to prefetch, the index to start at, and the number of cache lines per tile.
type Prefetch = tuple[HostArray, int, int]


@compile_kernel
def multiply_by_panels(left: HostArray, matrix: HostArray) -> HostArray:
    """Return ``conj(left) @ matrix``."""
    out = allocate_zeros((len(left), matrix.shape[1]), left.dtype)
    for top in range(0, len(matrix), PANEL_HEIGHT):
        add_panel_product(out, left, matrix, top, (matrix[0], 0, 0))
    return out


@compile_kernel
def compute_row_dots(left: HostArray, matrix: HostArray) -> HostArray:
    """Return ``conj(left) @ matrix.T``."""
    out = allocate_empty((len(left), len(matrix)), left.dtype)
    for top in range(0, len(matrix), PANEL_HEIGHT):
        write_panel_dots(out, left, matrix, top, (matrix[0], 0, 0))
    return out


@compile_kernel
def copy_vector(target: HostArray, source: HostArray) -> None:
    """Do ``target[:] = source``, which Numba is slow both to compile and to run."""
    for i in range(len(target)):
        target[i] = source[i]


@compile_kernel
def is_narrow(row_count: int, column_count: int) -> bool:
    """Return whether a matrix should be transposed because its rows leave SIMD lanes empty."""
    return column_count < 16 and row_count >= 4 * column_count


@compile_kernel
def transpose_matrix(matrix: HostArray) -> HostArray:
    """Return a C-contiguous copy of ``matrix.T``; the inner loop runs over the longer axis."""
    row_count, column_count = matrix.shape
    out = allocate_empty((column_count, row_count), matrix.dtype)
    if row_count > column_count:
        for j in range(column_count):
            for i in range(row_count):
                out[j, i] = matrix[i, j]
    else:
        for i in range(row_count):
            for j in range(column_count):
                out[j, i] = matrix[i, j]
    return out


@compile_kernel
def write_panel_dots(
    out: HostArray, left: HostArray, matrix: HostArray, top: int, prefetch: Prefetch
) -> None:
    """Write the columns of ``conj(left) @ matrix.T`` that come from the panel at row ``top``."""
    r, (array, index, line_count) = 0, prefetch
    while r < len(out):
        index, height = _prefetch_lines(array, index, line_count), _get_tile_height(len(out) - r)
        if height == 3:
            _write_dot_tile(out, left, matrix, r, top, (0, 0, 0))
        elif height == 2:
            _write_dot_tile(out, left, matrix, r, top, (0, 0))
        else:
            _write_dot_tile(out, left, matrix, r, top, (0,))
        r += height


@compile_kernel
def add_panel_product(
    out: HostArray, left: HostArray, matrix: HostArray, top: int, prefetch: Prefetch
) -> None:
    """Add the terms of ``conj(left) @ matrix`` that come from the panel at row ``top``."""
    r, (array, index, line_count) = 0, prefetch
    while r < len(out):
        index, height = _prefetch_lines(array, index, line_count), _get_tile_height(len(out) - r)
        if height == 3:
            _add_product_tile(out, left, matrix, r, top, (0, 0, 0))
        elif height == 2:
            _add_product_tile(out, left, matrix, r, top, (0, 0))
        else:
            _add_product_tile(out, left, matrix, r, top, (0,))
        r += height


@compile_kernel
def _get_tile_height(remaining_rows: int) -> int:
    """Return the height of the next tile; 2 + 2 rows use the FMA units better than 3 + 1."""
    return 2 if remaining_rows == 4 else min(remaining_rows, 3)


@intrinsic
def _prefetch_lines(_: Any, array: Any, index: Any, line_count: Any) -> Any:
    """Prefetch ``line_count`` lines from ``index``, even out of bounds; return the next index."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data, start = context.make_array(array)(context, builder, arguments[0]).data, arguments[1]
        stride = start.type(_CACHE_LINE_LENGTH)
        stop = builder.add(start, builder.mul(arguments[2], stride))
        with cgutils.for_range_slice(builder, start, stop, stride) as (offset, _):
            emit_prefetch(builder, builder.gep(data, [offset]))
        return stop

    return types.intp(array, types.intp, types.intp), emit


@intrinsic
def _write_dot_tile(_: Any, out: Any, left: Any, matrix: Any, r: Any, top: Any, rows: Any) -> Any:
    """Write a tile from row ``r`` of ``out``, with ``len(rows)`` rows."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if out.dtype in types.complex_domain:
            context.compile_internal(builder, _write_complex_tile, signature, arguments)
            return
        tile = _Tile(context, builder, signature, arguments)
        totals = dict.fromkeys(product(tile.rows, tile.panel), ir.DoubleType()(0))
        for vector, start, stop in tile.iterate_spans():
            sums = {pair: cgutils.alloca_once_value(builder, vector(None)) for pair in totals}
            with cgutils.for_range_slice(builder, start, stop, stop.type(vector.count)) as (j, _):
                factors = {r: tile.emit_load(tile.left, r, j, vector) for r in tile.rows}
                for i in tile.panel:
                    values = tile.emit_load(tile.matrix, i, j, vector)
                    for r in tile.rows:
                        total = builder.load(sums[r, i])
                        builder.store(tile.emit_multiply_add(total, factors[r], values), sums[r, i])
            totals = {p: tile.emit_lane_sum(totals[p], builder.load(sums[p])) for p in totals}
        for (r, i), total in totals.items():
            builder.store(total, tile.emit_address(tile.out, r, i))

    return types.void(out, left, matrix, types.intp, types.intp, rows), emit


@intrinsic
def _add_product_tile(_: Any, out: Any, left: Any, matrix: Any, r: Any, top: Any, rows: Any) -> Any:
    """Add a tile from row ``r`` of ``out``, with ``len(rows)`` rows."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if out.dtype in types.complex_domain:
            context.compile_internal(builder, _add_complex_tile, signature, arguments)
            return
        tile, zero = _Tile(context, builder, signature, arguments), ir.DoubleType()(0)
        weights = {
            (r, i): builder.select(is_valid, builder.load(tile.emit_address(tile.left, r, i)), zero)
            for r, (i, is_valid) in product(tile.rows, tile.panel.items())
        }
        for vector, start, stop in tile.iterate_spans():
            broadcasts = {pair: emit_broadcast(builder, w, vector) for pair, w in weights.items()}
            with cgutils.for_range_slice(builder, start, stop, stop.type(vector.count)) as (j, _):
                sums = {r: tile.emit_load(tile.out, r, j, vector) for r in tile.rows}
                for i in tile.panel:
                    values = tile.emit_load(tile.matrix, i, j, vector)
                    sums = {
                        r: tile.emit_multiply_add(sums[r], broadcasts[r, i], values) for r in sums
                    }
                for r, total in sums.items():
                    target = builder.bitcast(tile.emit_address(tile.out, r, j), vector.as_pointer())
                    builder.store(total, target, align=8)

    return types.void(out, left, matrix, types.intp, types.intp, rows), emit


def _write_complex_tile(out: Any, left: Any, matrix: Any, first: int, top: int, rows: Any) -> None:
    for r in range(first, first + len(rows)):
        for i in range(top, min(top + PANEL_HEIGHT, len(matrix))):
            total = 0j
            for j in range(matrix.shape[1]):
                total += left[r, j].conjugate() * matrix[i, j]
            out[r, i] = total


def _add_complex_tile(out: Any, left: Any, matrix: Any, first: int, top: int, rows: Any) -> None:
    for r in range(first, first + len(rows)):
        for i in range(top, min(top + PANEL_HEIGHT, len(matrix))):
            weight = left[r, i].conjugate()
            for j in range(matrix.shape[1]):
                out[r, j] += weight * matrix[i, j]


class _Tile:
    """The LLVM operands and instructions that both tile kernels share.

    ``panel`` maps each row index to whether it is valid; an index past the end is set to ``top``.
    """

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if any(
            array_type.layout != "C" or array_type.dtype != types.float64
            for array_type in signature.args[:3]
        ):
            raise TypeError("a tile needs C-ordered float64 arrays")
        self.builder, (r, top) = builder, arguments[3:5]
        self.out, self.left, self.matrix = (
            context.make_array(array_type)(context, builder, value)
            for array_type, value in zip(signature.args[:3], arguments, strict=False)
        )
        row_count, self.columns = cgutils.unpack_tuple(builder, self.matrix.shape)
        self.rows = [builder.add(r, r.type(k)) for k in range(signature.args[5].count)]
        self.panel = {}
        for row in (builder.add(top, top.type(k)) for k in range(PANEL_HEIGHT)):
            is_valid = builder.icmp_signed("<", row, row_count)
            self.panel[builder.select(is_valid, row, top)] = is_valid
        self._data_and_widths = {
            array: (array.data, builder.extract_value(array.shape, 1))
            for array in (self.out, self.left, self.matrix)
        }

    def iterate_spans(self) -> Iterator[tuple[Any, Any, Any]]:
        """Yield the vector type, start and stop of the SIMD loop and of its scalar remainder."""
        lanes, index_type = VECTOR_BYTES // 8, self.columns.type
        vector_stop = self.builder.and_(self.columns, index_type(-lanes))
        yield ir.VectorType(ir.DoubleType(), lanes), index_type(0), vector_stop
        yield ir.VectorType(ir.DoubleType(), 1), vector_stop, self.columns

    def emit_address(self, array: Any, row: Any, column: Any) -> Any:
        builder, (first, width) = self.builder, self._data_and_widths[array]
        return builder.gep(builder.gep(first, [builder.mul(row, width)]), [column])

    def emit_load(self, array: Any, row: Any, column: Any, vector: Any) -> Any:
        address = self.builder.bitcast(self.emit_address(array, row, column), vector.as_pointer())
        return self.builder.load(address, align=8)

    def emit_multiply_add(self, total: Any, a: Any, b: Any) -> Any:
        """Return ``total + a b``, as one instruction."""
        flags = ("contract",)
        return self.builder.fadd(total, self.builder.fmul(a, b, flags=flags), flags=flags)

    def emit_lane_sum(self, total: Any, lanes: Any) -> Any:
        """Return ``total`` plus the sum of ``lanes``."""
        signature = ir.FunctionType(total.type, [total.type, lanes.type])
        name = f"llvm.vector.reduce.fadd.v{lanes.type.count}f64"
        reduce = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(reduce, [total, lanes], fastmath=("reassoc",))

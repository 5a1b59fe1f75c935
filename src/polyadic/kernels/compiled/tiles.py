"""The inner loops of `polyadic.kernels.compiled.thin`, written in LLVM IR to fix their registers.

Each multiplies `TILE_VECTORS` SIMD vectors of ``cells`` at a time by ``height`` components, from
component ``first`` on. Each iteration also prefetches, so that memory is read at a steady rate.
With a ``cursor`` of ``(origin, position, pace, inverse, gap)``, iteration ``k`` prefetches byte
``position + k * pace`` of a panel that starts at byte ``origin`` of ``cells``. The contiguous runs
of that panel are ``2**32 / inverse`` bytes long and ``gap`` bytes apart.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from polyadic.kernels.compiled.simd import emit_broadcast, emit_prefetch, intrinsic

_AVX512 = binding.get_host_cpu_features().get("avx512f", False)
#: The bytes in a register, or in two on Arm.
VECTOR_BYTES = 64 if _AVX512 else 32
#: The sums that fill the register file are this many vectors for each of this many components.
TILE_VECTORS, GROUP_HEIGHT = 4, 6 if _AVX512 else 3
#: The rows of the output are too many for the hardware to prefetch.
_OUTPUT_PREFETCH_ITEMS = 32
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


@intrinsic
def pack_and_add_tile(
    _typing: Any, cells: Any, scratch: Any, rows: Any, tile: Any, results: Any, cursor: Any
) -> Any:
    """Add ``rows[:, top : top + length]`` times a tile to running sums, and pack the tile.

    ``tile`` is ``(height, first, top, length, origin, stride)``. It is read from index ``origin``
    of ``cells``, and copied to the start of ``scratch``. ``results`` is ``(sums, sums_stride,
    is_first)``: the sums are at index ``sums`` of ``scratch``, and are zero if ``is_first``.
    """
    signature = types.void(cells, scratch, rows, tile, results, cursor)
    return signature, partial(_emit_tile_product, is_packed=False)


@intrinsic
def add_packed_tile(
    _typing: Any, cells: Any, scratch: Any, rows: Any, tile: Any, results: Any, cursor: Any
) -> Any:
    """Do what `pack_and_add_tile` does, with a tile that is already in ``scratch``."""
    signature = types.void(cells, scratch, rows, tile, results, cursor)
    return signature, partial(_emit_tile_product, is_packed=True)


@intrinsic
def add_dot_products(
    _typing: Any, cells: Any, scratch: Any, out: Any, tile: Any, results: Any, cursor: Any
) -> Any:
    """Add to ``out`` the dot products of fibres of ``cells`` with rows that are in ``scratch``.

    ``tile`` is ``(height, first, top, row_stride, length, origin, fiber_stride, slab_count,
    slab_stride)``. Each dot product sums ``length`` cells of each slab, and ``scratch`` has a row
    per component and slab. ``results`` is ``(target, count, is_first)``: the ``count`` fibres are
    for the columns of ``out`` from ``target`` on, which are taken as zero if ``is_first``.
    """
    return types.void(cells, scratch, out, tile, results, cursor), _emit_dot_products


class _Emitter:
    """Helpers for an intrinsic whose arguments are arrays, then ``tile, results, cursor``."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self.builder, dtype = builder, signature.args[0].dtype
        self.arrays = [
            context.make_array(array_type)(context, builder, value)
            for array_type, value in zip(signature.args[:-3], arguments, strict=False)
        ]
        self.tile, self.results, self._cursor = (
            cgutils.unpack_tuple(builder, value) for value in arguments[-3:]
        )
        self.lanes = VECTOR_BYTES * 8 // dtype.bitwidth
        self.vector = ir.VectorType(context.get_value_type(dtype), self.lanes)

    def offset(self, base: Any, *terms: Any) -> Any:
        """Return the pointer ``base`` advanced by each term: an index, or a pair to multiply."""
        for term in terms:
            pair = term if isinstance(term, tuple) else (term, 1)
            factors = (_INT64(x) if isinstance(x, int) else x for x in pair)
            base = self.builder.gep(base, [self.builder.mul(*factors)])
        return base

    def load(self, address: Any, vector: Any = None) -> Any:
        """Return the vector at ``address``, which need not be aligned."""
        pointer = self.builder.bitcast(address, (vector or self.vector).as_pointer())
        return self.builder.load(pointer, align=1)

    def load_prefix(self, address: Any, count: Any) -> Any:
        """Return a vector of ``count`` values and then zeros, reading only those values."""
        indices = ir.VectorType(_INT64, self.lanes)
        limit = emit_broadcast(self.builder, count, indices)
        mask = self.builder.icmp_signed("<", indices(list(range(self.lanes))), limit)
        operands = [address, _INT32(1), mask, self.vector(None)]
        function = cgutils.get_or_insert_function(
            self.builder.module,
            ir.FunctionType(self.vector, [operand.type for operand in operands]),
            f"llvm.masked.load.v{self.lanes}{self.vector.element.intrinsic_name}.p0",
        )
        return self.builder.call(function, operands)

    def store(self, value: Any, address: Any) -> None:
        """Store a vector at ``address``, which need not be aligned."""
        self.builder.store(value, self.builder.bitcast(address, value.type.as_pointer()), align=1)

    def add_products(self, totals: Sequence[Any], vector: Any, factors: Sequence[Any]) -> None:
        """Add ``vector`` times each of ``factors`` to the corresponding variable of ``totals``."""
        for total, factor in zip(totals, factors, strict=True):
            term = self.builder.fmul(vector, factor, flags=("contract",))
            value = self.builder.fadd(self.builder.load(total), term, flags=("contract",))
            self.builder.store(value, total)

    def shuffle(self, left: Any, right: Any, indices: Sequence[int]) -> Any:
        """Return the lanes at ``indices`` of the concatenation of two vectors."""
        mask = ir.VectorType(_INT32, len(indices))(list(indices))
        return self.builder.shuffle_vector(left, right, mask)

    def iterate_heights(self) -> Iterator[list[list[Any]]]:
        """Emit a branch per height, and yield in it a zero variable per vector and component."""
        for height in range(1, GROUP_HEIGHT + 1):
            with self.builder.if_then(self.builder.icmp_signed("==", self.tile[0], _INT64(height))):
                yield [
                    [
                        cgutils.alloca_once_value(self.builder, self.vector(None))
                        for _ in range(height)
                    ]
                    for _ in range(TILE_VECTORS)
                ]

    @contextmanager
    def loop(self, count: Any, cells: Any = None, lines: int = 1) -> Iterator[Any]:
        """Emit a loop that prefetches ``lines`` cache lines from the pointer ``cells``, if given.

        LLVM must not unroll it, since it would then spill the sums.
        """
        builder, (origin, position, pace, inverse, gap) = self.builder, self._cursor
        with cgutils.for_range(builder, count) as loop:
            if cells is not None:
                byte = builder.add(position, builder.mul(loop.index, pace))
                run = builder.lshr(builder.mul(byte, inverse), _INT64(32))
                base = self.offset(
                    builder.bitcast(cells, cgutils.voidptr_t), origin, byte, (run, gap)
                )
                for line in range(lines):
                    emit_prefetch(builder, self.offset(base, 64 * line))
            yield loop.index
            last_block = builder.block
        module = builder.module
        option = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
        node = ir.MDValue(module, [], name=str(len(module.metadata)))
        node.operands = (node, option)
        last_block.terminator.set_metadata("llvm.loop", node)

    def get_row_stride(self, matrix: Any) -> Any:
        """Return the number of items from one row of ``matrix`` to the next."""
        itemsize = _INT64(VECTOR_BYTES // self.lanes)
        return self.builder.sdiv(self.builder.extract_value(matrix.strides, 0), itemsize)


def _emit_tile_product(*call: Any, is_packed: bool) -> None:
    emit = _Emitter(*call)
    builder, lanes, (cells, scratch, rows) = emit.builder, emit.lanes, emit.arrays
    _, first, top, length, origin, stride = emit.tile
    sums, sums_stride, is_first = emit.results
    rows_stride = emit.get_row_stride(rows)
    factors = emit.offset(rows.data, (first, rows_stride), top)
    source = emit.offset(scratch.data, sums)
    for totals in emit.iterate_heights():
        slots = [(r, j * lanes, t) for j, row in enumerate(totals) for r, t in enumerate(row)]
        with builder.if_then(cgutils.is_null(builder, is_first)):
            for r, column, total in slots:
                builder.store(emit.load(emit.offset(source, (r, sums_stride), column)), total)
        with emit.loop(length, cells.data, 1 if is_packed else VECTOR_BYTES // 16) as k:
            addresses = (emit.offset(factors, (r, rows_stride), k) for r in range(len(totals[0])))
            scales = [emit_broadcast(builder, builder.load(a), emit.vector) for a in addresses]
            for j, row in enumerate(totals):
                packed = emit.offset(scratch.data, (k, TILE_VECTORS * lanes), j * lanes)
                in_place = emit.offset(cells.data, origin, (k, stride), j * lanes)
                emit.add_products(
                    row, vector := emit.load(packed if is_packed else in_place), scales
                )
                if not is_packed:
                    emit.store(vector, packed)
        for r, column, total in slots:
            emit.store(builder.load(total), emit.offset(source, (r, sums_stride), column))


def _emit_dot_products(*call: Any) -> None:
    emit = _Emitter(*call)
    builder, lanes, (cells, scratch, out) = emit.builder, emit.lanes, emit.arrays
    _, first, top, row_stride, length, origin, fiber_stride, slab_count, slab_stride = emit.tile
    target, count, is_first = emit.results
    component_stride, out_stride = builder.mul(row_stride, slab_count), emit.get_row_stride(out)
    result, is_first = (
        emit.offset(out.data, (first, out_stride), target),
        cgutils.is_true(builder, is_first),
    )
    vector_count, tail = builder.udiv(length, _INT64(lanes)), builder.urem(length, _INT64(lanes))
    # Fibres past ``count`` reread fibre 0, and their results are dropped.
    fibers = [_INT64(j) for j in range(TILE_VECTORS)]
    fibers = [builder.select(builder.icmp_signed("<", j, count), j, _INT64(0)) for j in fibers]

    def emit_step(totals: list[list[Any]], slab: Any, k: Any, load: Callable[[Any], Any]) -> None:
        rows = emit.offset(
            scratch.data, (first, component_stride), (slab, row_stride), top, (k, lanes)
        )
        factors = [
            emit.load(emit.offset(rows, (r, component_stride))) for r in range(len(totals[0]))
        ]
        corner = emit.offset(cells.data, origin, (slab, slab_stride), (k, lanes))
        for fiber, row in zip(fibers, totals, strict=True):
            emit.add_products(row, load(emit.offset(corner, (fiber, fiber_stride))), factors)

    for totals in emit.iterate_heights():
        with emit.loop(slab_count) as slab:
            with emit.loop(vector_count, emit.offset(cells.data, (slab, slab_stride)), 2) as k:
                emit_step(totals, slab, k, emit.load)
            with builder.if_then(cgutils.is_true(builder, tail)):
                emit_step(totals, slab, vector_count, partial(emit.load_prefix, count=tail))
        sums = [
            _emit_lane_sums(emit, list(map(builder.load, r))) for r in zip(*totals, strict=True)
        ]
        is_whole = builder.icmp_signed("==", count, _INT64(TILE_VECTORS))
        with builder.if_else(is_whole) as (whole, partial_tile):
            with whole:
                for r, value in enumerate(sums):
                    address = emit.offset(result, (r, out_stride))
                    emit_prefetch(builder, emit.offset(address, _OUTPUT_PREFETCH_ITEMS))
                    with builder.if_else(is_first) as (assign, add):
                        with assign:
                            emit.store(value, address)
                        with add:
                            emit.store(builder.fadd(emit.load(address, value.type), value), address)
            with partial_tile, emit.loop(count) as j:
                for r, vector in enumerate(sums):
                    address = emit.offset(result, (r, out_stride), j)
                    value = builder.extract_element(vector, j)
                    total = builder.fadd(builder.load(address), value)
                    builder.store(builder.select(is_first, value, total), address)


def _emit_lane_sums(emit: _Emitter, vectors: list[Any]) -> Any:
    """Return a vector of the sums of the lanes of each of four ``vectors``."""

    def add_shuffles(left: Any, right: Any, *masks: Sequence[int]) -> Any:
        return emit.builder.fadd(*(emit.shuffle(left, right, mask) for mask in masks))

    while (width := vectors[0].type.count) > 4:
        vectors = [add_shuffles(v, v, range(width // 2), range(width // 2, width)) for v in vectors]
    pairs = [add_shuffles(*vectors[k : k + 2], (0, 4, 2, 6), (1, 5, 3, 7)) for k in (0, 2)]
    return add_shuffles(*pairs, (0, 1, 4, 5), (2, 3, 6, 7))

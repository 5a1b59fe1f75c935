"""A thin matrix times a large array, in one pass that overlaps arithmetic with memory reads.

BLAS copies a large block of each operand into its own layout, and waits for memory while it does.
When one operand has only a few rows, that wait is as long as the arithmetic. Here the array is
read in place, a panel at a time, while the next panel is prefetched.
"""

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.jit import compile_kernel
from polyadic.kernels.compiled.tiles import (
    GROUP_HEIGHT,
    TILE_VECTORS,
    add_dot_products,
    add_packed_tile,
    pack_and_add_tile,
)
from polyadic.kernels.compiled.tiles import VECTOR_BYTES as VECTOR_BYTES
from polyadic.kernels.threads import count_useful_threads, map_parallel, split_evenly

# The sizes were tuned on Zen 3, and suit first- and second-level caches of 32 and 512 KB or more.
#: The bytes of a tile, which is read once per group of components.
TILE_BYTES = 1 << 13
#: The most bytes of a panel of the array, and of the packed columns of the thin matrix.
CACHE_BYTES = 1 << 17
#: A panel has whole rows of up to this many bytes, or else a run of bytes from each of a few rows.
MAX_ROW_BYTES, RUN_BYTES, RUN_COUNT = 1 << 13, 1 << 11, 32
#: The fewest cells for which another thread repays its dispatch.
MIN_THREAD_CELLS = 1 << 18


def compute_thin_product(
    rows: HostArray, array: HostArray, buffer: HostArray | None = None
) -> HostArray:
    """Contract the middle axis of a C-ordered B x K x A array with R x K ``rows``: R x (B A).

    An (S B) x K x 1 array may also be contracted over S and K, with R x (S K) ``rows``.

    ``buffer`` is a vector of the result's size that may be overwritten. If B is 1, it may be some
    rows of the array itself, because each column is read in full before it is written.
    """
    _, depth, column_count = array.shape
    sizes = (batch_count := len(array) * depth // rows.shape[1], depth, column_count)
    rows, array = np.require(rows, None, ["C", "W"]), array.view()
    array.flags.writeable = False  # So that one compiled signature serves all arrays.
    part_count = count_useful_threads(array.size, MIN_THREAD_CELLS)
    axis = 0 if batch_count >= 8 * part_count else 2 if column_count >= 256 * part_count else 1
    spans = split_evenly(sizes[axis], min(part_count, sizes[axis]))
    shape = (len(spans) if axis == 1 else 1, len(rows), batch_count * column_count)
    outputs = np.empty(shape, array.dtype) if buffer is None or axis == 1 else buffer.reshape(shape)
    multiply_range = _multiply_fibers if column_count == 1 else multiply_thin_range

    def multiply_part(part: int) -> None:
        low, high = [0, 0, 0], list(sizes)
        low[axis], high[axis] = spans[part].start, spans[part].stop
        multiply_range(rows, array, tuple(low), tuple(high), outputs[part % len(outputs)])

    map_parallel(multiply_part, range(len(spans)))
    return np.asarray(outputs.sum(axis=0) if len(outputs) > 1 else outputs[0])


@compile_kernel
def multiply_thin_range(
    rows: HostArray, array: HostArray, low: tuple[int, ...], high: tuple[int, ...], out: HostArray
) -> None:
    """Write into ``out`` the part of `compute_thin_product` from indices ``low`` up to ``high``.

    A panel is ``length`` rows of ``count`` columns, and a tile is ``width`` of those columns.
    """
    rank, (_, depth, stride), itemsize = len(rows), array.shape, array.itemsize
    width, cells = TILE_VECTORS * VECTOR_BYTES // itemsize, array.reshape(-1)
    block_size, max_length = RUN_BYTES // itemsize, RUN_COUNT
    if stride * itemsize <= MAX_ROW_BYTES:
        block_size, max_length = stride, min(TILE_BYTES // width, CACHE_BYTES // stride) // itemsize
    step = _balance_step(high[1] - low[1], max_length)
    group_count = _divide_up(rank, GROUP_HEIGHT)
    min_height, taller_count = divmod(rank, group_count)
    # The packed tile is followed by the running sums. Their padding avoids cache set conflicts.
    sums, sums_stride = TILE_BYTES // itemsize, _divide_up(block_size, width) * width + width // 2
    scratch = _allocate_scratch(sums + rank * sums_stride, array)
    for batch in range(low[0], high[0]):
        for start in range(low[2], high[2], block_size):
            count, target = min(block_size, high[2] - start), batch * stride + start
            next_block = count if start + count < high[2] else depth * stride + low[2] - start
            pace = _divide_up(count * itemsize, _divide_up(count, width) * group_count)
            runs = ((1 << 32) // (count * itemsize), (stride - count) * itemsize)
            for top in range(low[1], high[1], step):
                length, origin = min(step, high[1] - top), (batch * depth + top) * stride + start
                is_last, position = top + length == high[1], 0
                ahead = (low[1] - top) * stride + next_block if is_last else length * stride
                for i in range(0, count, width):
                    # A tile may be read past the end of its rows, but not past that of the array.
                    is_packed = origin + i + (length - 1) * stride + width > len(cells)
                    for k in range(length if is_packed else 0):
                        for j in range(count - i):
                            scratch[k * width + j] = cells[origin + i + k * stride + j]
                    first = 0
                    for group in range(group_count):
                        height = min_height + (group < taller_count)
                        tile = (height, first, top, length, origin + i, stride)
                        results = (sums + first * sums_stride + i, sums_stride, int(top == low[1]))
                        cursor = ((origin + ahead) * itemsize, position, pace, *runs)
                        if is_packed or group:
                            add_packed_tile(cells, scratch, rows, tile, results, cursor)
                        else:
                            pack_and_add_tile(cells, scratch, rows, tile, results, cursor)
                        first, position = first + height, position + pace * length
            for r in range(rank):
                for i in range(count):
                    out[r, np.uint64(target + i)] = scratch[np.uint64(sums + r * sums_stride + i)]


@compile_kernel
def _multiply_fibers(
    rows: HostArray, array: HostArray, low: tuple[int, ...], high: tuple[int, ...], out: HostArray
) -> None:
    """Do what `multiply_thin_range` does if A is 1, when each result is a contiguous dot product.

    A panel is ``count`` cells of `TILE_VECTORS` fibres, and a tile is ``length`` of those cells.
    """
    rank, depth, itemsize = len(rows), array.shape[1], array.itemsize
    lanes, slab_count = VECTOR_BYTES // itemsize, rows.shape[1] // depth
    slabs = (slab_count, array.size // slab_count)
    max_bytes = max(CACHE_BYTES // max(rank * slab_count, TILE_VECTORS), RUN_BYTES)
    block_size = _balance_step(high[1] - low[1], max_bytes // itemsize)
    tile_count = _divide_up(block_size * TILE_VECTORS * itemsize, TILE_BYTES * 3 // 2)
    step = _divide_up(block_size, tile_count * lanes) * lanes
    group_count, stride = _divide_up(rank, GROUP_HEIGHT), step * tile_count
    min_height, taller_count = divmod(rank, group_count)
    scratch = _allocate_scratch(rank * slab_count * stride, array)
    pace = _divide_up(TILE_VECTORS * VECTOR_BYTES, group_count)
    for start in range(low[1], high[1], block_size):
        count = min(block_size, high[1] - start)
        runs = ((1 << 32) // (count * itemsize), (depth - count) * itemsize)
        ahead = _divide_up(TILE_BYTES // TILE_VECTORS, count * itemsize) * TILE_VECTORS * depth
        for r in range(rank):
            for slab in range(slab_count):
                source, offset = slab * depth + start, (r * slab_count + slab) * stride
                for k in range(count):
                    scratch[np.uint64(offset + k)] = rows[r, np.uint64(source + k)]
        for i in range(low[0], high[0], TILE_VECTORS):
            origin, position = i * depth + start, 0
            for top in range(0, count, step):
                first, length = 0, min(step, count - top)
                results = (i, min(TILE_VECTORS, high[0] - i), int(start + top == low[1]))
                for group in range(group_count):
                    height = min_height + (group < taller_count)
                    tile = (height, first, top, stride, length, origin + top, depth, *slabs)
                    cursor = ((origin + ahead) * itemsize, position, pace, *runs)
                    add_dot_products(array, scratch, out, tile, results, cursor)
                    first, position = first + height, position + pace * length // lanes


@compile_kernel
def _allocate_scratch(size: int, array: HostArray) -> HostArray:
    """Return at least ``size`` zeros of the type of ``array``, from the start of a cache line."""
    buffer = np.zeros(size + 64, array.dtype)
    return buffer[(64 - buffer.ctypes.data % 64) // array.itemsize :]


@compile_kernel
def _balance_step(size: int, max_step: int) -> int:
    """Return the smallest step that covers ``size`` in as few steps as ``max_step`` does."""
    return _divide_up(size, _divide_up(size, max_step))


@compile_kernel
def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)

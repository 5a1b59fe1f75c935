"""The block store protocol, and the store for a file on disk."""

import math
from collections.abc import Callable, Sequence
from threading import Event, Lock
from typing import Any, Protocol

import numpy as np

from polyadic.checks import get_memory_limit, require_memory
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.contract import iterate_tiles
from polyadic.kernels.threads import get_thread_count, map_ordered, single_blas_thread
from polyadic.tensors.blocks import (
    BlockOperation,
    ModeMatrices,
    PartialResult,
    Region,
    TensorBlock,
    combine_results,
)

#: The total cells of the blocks that are processed concurrently.
CELLS_IN_FLIGHT = 1 << 23
#: The bytes of partial products that a file's blocks may cache, to save passes.
CACHE_BYTES = 400e6
#: The fraction of the free memory that may keep a file's cells after their first read.
CELL_CACHE_FRACTION = 1 / 3
#: A cache for less than this fraction of a file would save too little to be worth its memory.
_MIN_CACHED_FRACTION = 0.25
_MAX_THREADS = 8

type BlockMapper = Callable[[TensorBlock], TensorBlock]


class BlockStore(Protocol):
    """Blocks that together make up a tensor of ``shape``."""

    shape: tuple[int, ...]

    def reduce_blocks(
        self, operation: BlockOperation, matrices: ModeMatrices
    ) -> list[PartialResult]:
        """Return the combined results of ``operation``, from at most one pass over the blocks."""

    def map_blocks(self, function: BlockMapper, shape: tuple[int, ...]) -> BlockStore:
        """Return a store of ``shape`` over the same cells, with ``function(block)`` as blocks."""


class FileStore:
    """Blocks that ``read(block.key)`` loads while other threads process earlier ones.

    ``is_sequential`` serialises the reads in block order, which plain files and videos need.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        blocks: Sequence[TensorBlock],
        read: Callable[[Any], HostArray],
        is_sequential: bool,
    ) -> None:
        self.shape, self._read, self._is_sequential = shape, read, is_sequential
        self._blocks = [block for block in blocks if 0 not in block.shape]

    def reduce_blocks(
        self, operation: BlockOperation, matrices: ModeMatrices
    ) -> list[PartialResult]:
        may_read = [Event() for _ in range(len(self._blocks) + 1)]
        for event in may_read[:1] if self._is_sequential else may_read:
            event.set()
        cache_bytes_per_cell = CACHE_BYTES / math.prod(self.shape)

        def process_block(index: int) -> tuple[Region, list[PartialResult]]:
            block = self._blocks[index]

            def read() -> HostArray:
                may_read[index].wait()
                cells = self._read(block.key)
                may_read[index + 1].set()
                return cells

            try:
                return block.apply_operation(operation, read, matrices, cache_bytes_per_cell)
            finally:  # Unblock the next read, even if this block needed none or failed.
                may_read[index].wait()
                may_read[index + 1].set()

        with single_blas_thread:
            results = map_ordered(process_block, range(len(self._blocks)), _get_reader_count())
            return combine_results(self.shape, results)

    def map_blocks(self, function: BlockMapper, shape: tuple[int, ...]) -> FileStore:
        return FileStore(shape, list(map(function, self._blocks)), self._read, self._is_sequential)


def create_file_store(
    read: Callable[[tuple[slice, ...]], HostArray],
    shape: tuple[int, ...],
    chunk_shape: Sequence[int] | None,
    modes: Sequence[int],
) -> FileStore:
    """Split a file into blocks of whole chunks; ``modes`` is its storage order, slowest first."""
    max_cells = min(CELLS_IN_FLIGHT // 2, CELLS_IN_FLIGHT * 2 // _get_reader_count())
    steps = choose_block_shape(shape, chunk_shape, modes, max_cells)
    count = math.prod(math.ceil(size / step) for size, step in zip(shape, steps, strict=True))
    require_memory(5000 * count, f"the list of blocks of shape {shape}", "fit a part of it")
    tiles = iterate_tiles([shape[mode] for mode in modes], [steps[mode] for mode in modes])
    regions = [tuple(tile[axis] for axis in np.argsort(modes)) for tile in tiles]
    blocks = [TensorBlock(region, region) for region in regions]
    cache = _CellCache(read, math.prod(shape))
    return FileStore(shape, blocks, cache.read_cells, is_sequential=not chunk_shape)


class _CellCache:
    """Keeps the blocks that are read first, as stored, so that later passes do not decode them.

    Every pass reads the blocks in the same order, so evicting one would never gain a hit.
    """

    def __init__(self, read: Callable[[tuple[slice, ...]], HostArray], cell_count: int) -> None:
        import psutil

        self._read, self._cell_count, self._lock = read, cell_count, Lock()
        self._blocks: dict[tuple[slice, ...], HostArray] = {}
        free_bytes = min(get_memory_limit(), psutil.virtual_memory().available)
        self._capacity = self._free_bytes = CELL_CACHE_FRACTION * free_bytes

    def read_cells(self, region: tuple[slice, ...]) -> HostArray:
        if (cells := self._blocks.get(region)) is not None:
            return cells
        cells = self._read(region)
        cell_bytes = cells.itemsize + np.ma.isMaskedArray(cells)
        if self._capacity >= _MIN_CACHED_FRACTION * cell_bytes * self._cell_count:
            with self._lock:
                self._free_bytes -= cell_bytes * cells.size
                if self._free_bytes >= 0:
                    self._blocks[region] = cells
        return cells


def choose_block_shape(
    shape: Sequence[int], chunk_shape: Sequence[int] | None, modes: Sequence[int], max_cells: int
) -> list[int]:
    """Grow a chunk by whole chunks, the last of ``modes`` first, to at most ``max_cells``."""
    steps = list(map(min, chunk_shape or [1] * len(shape), shape, strict=False))
    for mode in reversed(modes):
        steps[mode] = min(shape[mode], steps[mode] * max(1, max_cells // math.prod(steps)))
    return steps


def _get_reader_count() -> int:
    return min(get_thread_count(), _MAX_THREADS)

"""The MTTKRP of a 0/1 array by table lookup: the method of four Russians (Arlazarov et al., 1970).

Each run of `GROUP_BITS` cells along one mode is a code, which selects a precomputed sum of that
mode's rows. One addition thus replaces six multiplications, and no partial product is stored.
"""

from typing import Any

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.jit import compile_kernel
from polyadic.kernels.compiled.simd import (
    add_lanes,
    add_to_row,
    allocate_aligned,
    broadcast_lanes,
    multiply_row,
    set_row,
)
from polyadic.kernels.products import MIN_THREAD_WORK
from polyadic.kernels.threads import get_thread_count, map_parallel, split_evenly

#: The tables of one block of groups, for one panel of columns, fill 24 kB of the L1 cache.
GROUP_BITS, BLOCK_GROUPS, PANEL_BYTES = 6, 6, 64
BLOCK_CELLS, TABLE_ROWS = GROUP_BITS * BLOCK_GROUPS, BLOCK_GROUPS << GROUP_BITS


def encode_pattern(pattern: HostArray) -> HostArray:
    """Return the codes of an I x ... x K boolean array: blocks of K x I x (fibres x groups)."""
    length, block_count = pattern.shape[-1], -(-pattern.shape[-1] // BLOCK_CELLS)
    bits = np.zeros((*pattern.shape[:-1], block_count * BLOCK_CELLS), np.uint8)
    bits[..., :length] = pattern
    bits = bits.reshape(len(pattern), -1, block_count, BLOCK_GROUPS, GROUP_BITS)
    codes = np.asarray(sum(bits[..., bit] << bit for bit in range(GROUP_BITS)))
    return np.ascontiguousarray(np.moveaxis(codes, 2, 0)).reshape(block_count, len(pattern), -1)


def count_lookups(length: int, fiber_count: int) -> int:
    """Return the additions per column, if the encoded mode has ``length`` cells."""
    return -(-length // BLOCK_CELLS) * (2 * TABLE_ROWS + fiber_count * (BLOCK_GROUPS + 1))


def compute_lookup_mttkrp(
    codes: HostArray, encoded: HostArray, others: HostArray, dtype: np.dtype[Any]
) -> HostArray:
    """Return the R x I MTTKRP, from the R x K encoded factor and the others' Khatri-Rao product.

    The sums are taken in ``dtype``. The result is float64.
    """
    width = (dtype.type(0),) * (PANEL_BYTES // dtype.itemsize)
    encoded, others = (np.require(rows, np.float64, ["C", "W"]) for rows in (encoded, others))
    out, panel_count = np.empty((len(encoded), codes.shape[1])), -(-len(encoded) // len(width))
    bounds = np.cumsum([TABLE_ROWS, BLOCK_CELLS, others.shape[1], out.shape[1]]).tolist()

    def multiply_panels(panels: slice) -> None:
        columns = slice(panels.start * len(width), panels.stop * len(width))
        scratch = allocate_aligned(bounds[-1], len(width), dtype)
        buffers = tuple(scratch[a:b] for a, b in zip([0, *bounds], bounds, strict=False))
        _sum_lookups(codes, encoded[columns], others[columns], out[columns], buffers, width)

    part_count = min(get_thread_count(), panel_count, 1 + codes.size * len(out) // MIN_THREAD_WORK)
    map_parallel(multiply_panels, split_evenly(panel_count, part_count))
    return out


@compile_kernel
def _sum_lookups(
    codes: HostArray,
    encoded: HostArray,
    others: HostArray,
    out: HostArray,
    buffers: tuple[HostArray, ...],
    width: tuple[float, ...],
) -> None:
    """The buffers hold the tables, and a panel each of ``encoded``, ``others`` and ``out``."""
    table, encoded_panel, other_panel, out_panel = buffers
    one = broadcast_lanes(1.0, width)
    for first in range(0, len(out), len(width)):
        _load_panel(others, first, 0, other_panel)
        for block in range(len(codes)):
            _load_panel(encoded, first, block * BLOCK_CELLS, encoded_panel)
            for group in range(BLOCK_GROUPS):
                origin = group << GROUP_BITS
                for bit in range(GROUP_BITS):
                    row = multiply_row(one, encoded_panel, group * GROUP_BITS + bit)
                    for code in range(origin, origin + (1 << bit)):
                        total = add_lanes(row, multiply_row(one, table, code))
                        set_row(total, table, code + (1 << bit))
            for i in range(len(out_panel)):
                total = broadcast_lanes(0.0, width)
                for fiber in range(np.uint64(len(other_panel))):
                    term = broadcast_lanes(0.0, width)
                    for group in range(BLOCK_GROUPS):
                        index = fiber * np.uint64(BLOCK_GROUPS) + np.uint64(group)
                        entry = np.uint64(group << GROUP_BITS) + codes[block, i, index]
                        term = add_lanes(term, multiply_row(one, table, entry))
                    total = add_lanes(total, multiply_row(term, other_panel, fiber))
                if block:
                    add_to_row(total, out_panel, i)
                else:
                    set_row(total, out_panel, i)
        for column in range(min(len(width), len(out) - first)):
            for i in range(len(out_panel)):
                out[first + column, i] = out_panel[i, column]


@compile_kernel
def _load_panel(matrix: HostArray, first_row: int, first_column: int, panel: HostArray) -> None:
    """Transpose a part of ``matrix`` into ``panel``; what lies beyond the matrix is never used."""
    for lane in range(min(panel.shape[1], len(matrix) - first_row)):
        for index in range(min(len(panel), matrix.shape[1] - first_column)):
            panel[index, lane] = matrix[first_row + lane, first_column + index]

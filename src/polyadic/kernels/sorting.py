"""Lexicographic sorting of coordinates, without compiled code."""

from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np

from polyadic.kernels.arrays import HostArray

#: The entries processed at a time, so that temporary arrays stay in the cache.
CHUNK_ENTRIES = 1 << 16


def split_entries(entry_count: int) -> list[slice]:
    """Split ``range(entry_count)`` into consecutive slices of at most `CHUNK_ENTRIES` entries."""
    return [
        slice(start, min(start + CHUNK_ENTRIES, entry_count))
        for start in range(0, entry_count, CHUNK_ENTRIES)
    ]


def find_run_starts(rows: Iterable[HostArray]) -> HostArray:
    """Return whether each column of sorted coordinates differs from the previous one."""
    changes = (np.append(np.ones(len(row[:1]), bool), row[1:] != row[:-1]) for row in rows)
    return reduce(np.logical_or, changes)


def compute_sort_order(rows: Sequence[HostArray], shape: Sequence[int]) -> HostArray | None:
    """Return ``np.lexsort(rows[::-1])``, or None if the columns are already sorted.

    This is a least-significant-digit radix sort. Each round packs as many modes as fit above the
    entry's index in a 64-bit key, which NumPy's SIMD sort orders ten times faster than lexsort.
    """
    entry_count = len(rows[0])
    is_descent = np.zeros(max(entry_count - 1, 0), bool)
    for row in reversed(rows):
        is_descent = (row[1:] < row[:-1]) | (is_descent & (row[1:] == row[:-1]))
    if not is_descent.any():
        return None
    index_bits, mode_bits = entry_count.bit_length(), [(size - 1).bit_length() for size in shape]
    if max(mode_bits) + index_bits > 64:
        return np.lexsort(rows[::-1])
    order, spans = None, split_entries(entry_count)
    while mode_bits:
        keys, shift = np.arange(entry_count, dtype=np.uint64), index_bits
        while mode_bits and shift + mode_bits[-1] <= 64:
            row = rows[len(mode_bits) - 1]
            for span in spans:
                keys[span] |= row[span if order is None else order[span]].astype(np.uint64) << shift
            shift += mode_bits.pop()
        keys.sort()
        keys &= (1 << index_bits) - 1
        order = keys.view(np.int64) if order is None else order[keys.view(np.int64)]
    return order

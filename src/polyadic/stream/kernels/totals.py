"""The totals of a slice: the square roots of the sums of ``|x|``, in all and in each row."""

import math

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.arrays import allocate_empty, allocate_zeros, view_items
from polyadic.kernels.compiled.jit import compile_kernel, compile_shared_kernel

#: A row needs this fraction of the slice's observed share, and a slice that share of its cells.
_MIN_ROW_COVERAGE, _MIN_COVERAGE = 0.5, 0.1


@compile_shared_kernel
def compute_totals(cells: HostArray, shape: HostArray, width: int) -> HostArray:
    """Return the first ``width`` totals of a flat slice: the volume alone, or all of them."""
    stop = 1
    for mode in range(len(shape)):
        stop += shape[mode]
    totals = allocate_zeros(stop)
    for mode in range(len(shape) - 1, -1, -1):
        size, stop = shape[mode], stop - shape[mode]
        columns, matrix = (
            totals[stop : stop + size],
            view_items(cells, 0, (len(cells) // size, size)),
        )
        cells, split = allocate_empty(len(matrix)), len(matrix) // 4 * 4
        for i in range(0, split, 4):  # Four rows share one pass over ``columns``.
            first = second = third = fourth = 0.0
            for j in range(size):
                a, b = abs(matrix[i, j]), abs(matrix[i + 1, j])
                c, d = abs(matrix[i + 2, j]), abs(matrix[i + 3, j])
                columns[j] += a + b + c + d
                first, second, third, fourth = first + a, second + b, third + c, fourth + d
            cells[i], cells[i + 1], cells[i + 2], cells[i + 3] = first, second, third, fourth
        for i in range(split, len(matrix)):
            total = 0.0
            for j in range(size):
                value = abs(matrix[i, j])
                columns[j] += value
                total += value
            cells[i] = total
    totals[0] = cells[0]
    for k in range(width):
        totals[k] = math.sqrt(totals[k])
    return totals[:width]


@compile_kernel
def discard_uncovered_totals(totals: HostArray, missing_mask: HostArray, shape: HostArray) -> None:
    """Set to infinity the ``totals`` that have too few observed cells."""
    is_observed = allocate_empty(len(missing_mask))
    for c in range(len(missing_mask)):
        is_observed[c] = 0.0 if missing_mask[c] else 1.0
    roots, k = compute_totals(is_observed, shape, len(totals)), 1
    count = roots[0] ** 2.0
    is_covered = count >= _MIN_COVERAGE * len(missing_mask)
    totals[0] = totals[0] if is_covered else np.inf
    for mode in range(len(shape) if len(totals) > 1 else 0):
        for _ in range(shape[mode]):
            if not is_covered or roots[k] ** 2.0 * shape[mode] < _MIN_ROW_COVERAGE * count:
                totals[k] = np.inf
            k += 1


@compile_kernel
def compute_sparse_totals(
    coords: HostArray,
    values: HostArray,
    index: int,
    shape: HostArray,
    totals: HostArray,
    cells: HostArray,
) -> None:
    """Write the ``totals`` of slice ``index`` of a sparse block, and its ``cells`` unless empty."""
    entry, stop = 0, len(values)
    while entry < stop:  # A binary search for the first entry of the slice.
        middle = (entry + stop) // 2
        entry, stop = (middle + 1, stop) if coords[0, middle] < index else (entry, middle)
    while entry < len(values) and coords[0, entry] == index:
        magnitude, start, cell = abs(values[entry]), 1, 0
        totals[0] += magnitude
        for mode in range(len(shape)):
            if len(totals) > 1:
                totals[start + coords[mode + 1, entry]] += magnitude
            start, cell = start + shape[mode], cell * shape[mode] + coords[mode + 1, entry]
        if len(cells):
            cells[cell] = values[entry]
        entry += 1
    for k in range(len(totals)):
        totals[k] = math.sqrt(totals[k])

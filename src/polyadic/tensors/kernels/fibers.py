"""Loops over sparse entries that are grouped into the rows of a CSR matrix.

A row is a distinct tuple of leading indices, whose rows in the stacked factors ``left`` are
``rows[run]``. A column is a row of ``right``, the Khatri-Rao product of the other factors.
"""

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.jit import compile_kernel
from polyadic.kernels.compiled.simd import (
    add_lanes,
    add_to_row,
    broadcast_lanes,
    multiply_lanes,
    multiply_row,
    sum_lanes,
)


@compile_kernel
def add_model_values(
    out: HostArray,
    starts: HostArray,
    rows: HostArray,
    columns: HostArray,
    left: HostArray,
    right: HostArray,
    width: tuple[int, ...],
) -> None:
    """Add the model's value at each entry to ``out``."""
    for run in range(len(rows)):
        product = broadcast_lanes(1.0, width)
        for mode in range(rows.shape[1]):
            product = multiply_row(product, left, rows[run, mode])
        for entry in range(np.uint64(starts[run]), np.uint64(starts[run + 1])):
            out[entry] += sum_lanes(multiply_row(product, right, columns[entry]))


@compile_kernel
def add_mttkrps(
    values: HostArray,
    starts: HostArray,
    rows: HostArray,
    columns: HostArray,
    left: HostArray,
    right: HostArray,
    left_out: HostArray,
    right_out: HostArray,
    width: tuple[int, ...],
) -> None:
    """Add the MTTKRPs of ``values`` with respect to ``left`` and ``right`` to the outputs."""
    for run in range(len(rows)):
        product, total = broadcast_lanes(1.0, width), broadcast_lanes(0.0, width)
        for mode in range(rows.shape[1]):
            product = multiply_row(product, left, rows[run, mode])
        for entry in range(np.uint64(starts[run]), np.uint64(starts[run + 1])):
            value, column = broadcast_lanes(values[entry], width), columns[entry]
            total = add_lanes(total, multiply_row(value, right, column))
            add_to_row(multiply_lanes(product, value), right_out, column)
        for mode in range(rows.shape[1]):
            term = total
            for other in range(mode + 1, rows.shape[1]):
                term = multiply_row(term, left, rows[run, other])
            add_to_row(term, left_out, rows[run, mode])
            total = multiply_row(total, left, rows[run, mode])

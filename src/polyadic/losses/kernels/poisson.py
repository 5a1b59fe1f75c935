"""The compiled E-step of the Poisson loss, in float32."""

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.jit import compile_kernel
from polyadic.kernels.compiled.simd import (
    add_lanes,
    add_to_row,
    broadcast_lanes,
    multiply_lanes,
    multiply_row,
    set_row,
    sum_lanes,
)

#: Runs are processed in groups of about this many entries, which stay in the first-level cache.
_GROUP_ENTRIES = 1024
_ONE, _LOG_2, _MIN_MODEL = np.float32(1), np.float32(np.log(2)), np.float32(1e-25)
_C1, _C3, _C5, _C7, _C9 = (np.float32(2 / k) for k in (1, 3, 5, 7, 9))
_SQRT_HALF_BITS = np.float32(0.5**0.5).view(np.int32)


@compile_kernel
def add_expected_counts(
    counts: HostArray,
    factors: HostArray,
    data: HostArray,
    starts: HostArray,
    rows: HostArray,
    columns: HostArray,
    column_rows: HostArray,
    tables: HostArray,
    width: tuple[np.float32, ...],
) -> float:
    """Divide each entry among the components, and return ``sum(data log(data / model))``.

    ``factors`` has all modes' rows, stacked, and ``counts`` receives their shares of the data. The
    entries form a CSR matrix. Its row ``i`` is the product of ``factors[rows[i]]``, and its column
    ``j`` that of ``factors[column_rows[j]]``. ``tables`` is zeroed scratch space of two rows per
    column.
    """
    right, gradient = tables[: len(column_rows)], tables[len(column_rows) :]
    one, zero = broadcast_lanes(1.0, width), broadcast_lanes(0.0, width)
    for column in range(len(column_rows)):
        product = one
        for mode in range(column_rows.shape[1]):
            product = multiply_row(product, factors, column_rows[column, mode])
        set_row(product, right, column)
    ratios = np.empty(_GROUP_ENTRIES + len(column_rows), np.float32)
    log_ratio, last = 0.0, 0
    while last < len(rows):
        first, origin = last, np.uint64(starts[last])
        while last < len(rows) and starts[last] < starts[first] + _GROUP_ENTRIES:
            product = one
            for mode in range(rows.shape[1]):
                product = multiply_row(product, factors, rows[last, mode])
            for entry in range(np.uint64(starts[last]), np.uint64(starts[last + 1])):
                ratios[entry - origin] = sum_lanes(multiply_row(product, right, columns[entry]))
            last += 1
        log_ratio += _divide_and_sum_logarithms(data[starts[first] : starts[last]], ratios)
        for run in range(first, last):
            product, total = one, zero
            for mode in range(rows.shape[1]):
                product = multiply_row(product, factors, rows[run, mode])
            for entry in range(np.uint64(starts[run]), np.uint64(starts[run + 1])):
                ratio, column = broadcast_lanes(ratios[entry - origin], width), columns[entry]
                total = add_lanes(total, multiply_row(ratio, right, column))
                add_to_row(multiply_lanes(product, ratio), gradient, column)
            for mode in range(rows.shape[1]):
                add_to_row(multiply_lanes(product, total), counts, rows[run, mode])
    _add_column_counts(counts, right, gradient, column_rows, width)
    return log_ratio


@compile_kernel
def _add_column_counts(
    counts: HostArray,
    right: HostArray,
    gradient: HostArray,
    column_rows: HostArray,
    width: tuple[np.float32, ...],
) -> None:
    for column in range(len(column_rows)):
        product = multiply_row(broadcast_lanes(1.0, width), right, column)
        product = multiply_row(product, gradient, column)
        for mode in range(column_rows.shape[1]):
            add_to_row(product, counts, column_rows[column, mode])


@compile_kernel
def _divide_and_sum_logarithms(data: HostArray, model: HostArray) -> float:
    """Overwrite ``model`` with ``data / model``, and return ``sum(data log(data / model))``.

    The C library's logarithm is scalar. This one splits the ratio into ``2^k f`` with ``f`` within
    a factor ``sqrt(2)`` of 1, and sums the series of ``2 artanh((f - 1) / (f + 1))``.
    """
    total = np.float32(0)
    for i in range(len(data)):
        model[i] = ratio = np.float32(data[i] / max(model[i], _MIN_MODEL))
        bits = ratio.view(np.int32)
        exponent = np.int32(np.int32(bits - _SQRT_HALF_BITS) >> 23)
        fraction = np.int32(bits - (exponent << 23)).view(np.float32)
        t = (fraction - _ONE) / (fraction + _ONE)
        square = t * t
        series = t * (_C1 + square * (_C3 + square * (_C5 + square * (_C7 + square * _C9))))
        total += data[i] * (series + np.float32(exponent) * _LOG_2)
    return float(total)


@compile_kernel
def sum_columns(stacked: HostArray, bounds: HostArray) -> HostArray:
    """Return modes x components: the sums of the rows ``bounds[mode] : bounds[mode + 1]``."""
    sums = np.zeros((len(bounds) - 1, stacked.shape[1]))
    for mode in range(len(sums)):
        for i in range(np.uint64(bounds[mode]), np.uint64(bounds[mode + 1])):
            for r in range(stacked.shape[1]):
                sums[mode, r] += stacked[i, r]
    return sums


@compile_kernel
def scale_columns(
    stacked: HostArray, bounds: HostArray, scales: HostArray, floor: float, out: HostArray
) -> None:
    """Write ``stacked`` times each mode's row of ``scales`` to ``out``, raised to ``floor``."""
    for mode in range(len(scales)):
        for i in range(np.uint64(bounds[mode]), np.uint64(bounds[mode + 1])):
            for r in range(stacked.shape[1]):
                out[i, r] = max(stacked[i, r] * scales[mode, r], floor)

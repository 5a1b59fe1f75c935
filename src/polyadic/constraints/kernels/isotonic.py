"""Least-squares regression onto sequences that rise and then fall."""

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.jit import compile_kernel


@compile_kernel
def project_unimodal_rows(rows: HostArray) -> HostArray:
    """Return the nearest unimodal sequence to each row, in linear time."""
    result = np.empty_like(rows)
    size = rows.shape[1]
    for r in range(len(rows)):
        rising, falling = _fit_prefixes(rows[r]), _fit_prefixes(rows[r, ::-1].copy())
        split = 0
        for k in range(size + 1):
            if rising[2][k] + falling[2][size - k] > rising[2][split] + falling[2][size - split]:
                split = k
        for (levels, starts, _), stop, backward in (
            (rising, split, False),
            (falling, size - split, True),
        ):
            while stop:
                for i in range(starts[stop], stop):
                    result[r, size - 1 - i if backward else i] = levels[stop]
                stop = starts[stop]
    return result


@compile_kernel
def _fit_prefixes(values: HostArray) -> tuple[HostArray, HostArray, HostArray]:
    """Pool adjacent violators, keeping the isotonic fit of every prefix.

    For each length: the last pool's level and start, and the fit's squared norm.
    """
    levels, squares = np.zeros(len(values) + 1), np.zeros(len(values) + 1)
    starts = np.zeros(len(values) + 1, np.int64)
    for stop in range(1, len(values) + 1):
        start, total = stop - 1, values[stop - 1]
        while start and levels[start] >= total / (stop - start):
            total += levels[start] * (start - starts[start])
            start = starts[start]
        levels[stop], starts[stop] = total / (stop - start), start
        squares[stop] = squares[start] + total * levels[stop]
    return levels, starts, squares

"""Solving the normal equations of many rows, each with a Gram matrix of its own."""

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.jit import compile_kernel
from polyadic.kernels.compiled.solvers import factorize_cholesky
from polyadic.kernels.threads import get_thread_count, map_parallel


def solve_rows(grams: HostArray, rhs: HostArray, ridge: float) -> HostArray:
    """Return the rows ``a`` with ``(gram + ridge diag(gram)) a = rhs``, or 0 for no data."""
    grams, out = np.require(grams, np.float64, ["C", "W"]), np.array(rhs, np.float64, order="C")
    part_count = 2 * get_thread_count()
    chunks = zip(np.array_split(grams, part_count), np.array_split(out, part_count), strict=True)
    map_parallel(lambda chunk: _solve_each_row(*chunk, ridge), list(chunks))
    return out


@compile_kernel
def _solve_each_row(grams: HostArray, rows: HostArray, ridge: float) -> None:
    rank = rows.shape[1]
    for i in range(len(rows)):
        gram, row = grams[i].copy(), rows[i]
        for r in range(rank):
            gram[r, r] *= 1 + ridge
        lower = factorize_cholesky(gram)
        for r in range(rank):
            value = row[r]
            for s in range(r):
                value -= lower[r, s] * row[s]
            row[r] = value / lower[r, r] if lower[r, r] > 0 else 0.0
        for r in range(rank - 1, -1, -1):
            row[r] = value = row[r] / lower[r, r] if lower[r, r] > 0 else 0.0
            for s in range(r):
                row[s] -= lower[r, s] * value

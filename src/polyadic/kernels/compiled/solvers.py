"""Compiled solves for one factor. Factors and right-hand sides are transposed: R x I."""

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.arrays import allocate_zeros
from polyadic.kernels.compiled.jit import compile_kernel
from polyadic.kernels.compiled.vectors import (
    WIDTH,
    load_vector,
    select_greater,
    store_vector,
    sum_vector,
    to_vector,
)

#: A component is dependent on earlier ones if its pivot is below this fraction of its diagonal.
MIN_PIVOT = 1e-13
#: Rows are solved this many at a time, so that they stay in the first-level cache.
HALS_BLOCK_ROWS = 128
HALS_MAX_PASSES = 8
#: HALS stops once a pass has this fraction of the first one's squared change.
HALS_TOLERANCE = 1e-2


@compile_kernel
def factorize_cholesky(gram: HostArray) -> HostArray:
    """Return the lower Cholesky factor, with a zero column for each dependent component."""
    rank = len(gram)
    lower = allocate_zeros((rank, rank))
    # The entries of a column do not wait for each other, as those of a row would.
    for s in range(rank):
        pivot = gram[s, s]
        for k in range(s):
            pivot -= lower[s, k] * lower[s, k]
        if not pivot > max(MIN_PIVOT * gram[s, s], 0.0):
            continue
        lower[s, s] = root = np.sqrt(pivot)
        for r in range(np.uint64(s + 1), np.uint64(rank)):
            value = gram[r, s]
            for k in range(s):
                value -= lower[r, k] * lower[s, k]
            lower[r, s] = value / root
    return lower


@compile_kernel
def add_multiple(target: HostArray, scale: float, source: HostArray) -> None:
    """``target += scale * source`` for vectors, with no temporary."""
    for i in range(len(target)):
        target[i] += scale * source[i]


@compile_kernel
def solve_cholesky(gram: HostArray, rhs: HostArray, factor: HostArray) -> None:
    """Solve ``gram factor = rhs`` in place. A dependent component keeps its row of ``factor``."""
    lower, rank = factorize_cholesky(gram), len(gram)
    # Row r has the coefficients of the known terms in the forward and the backward substitution.
    forward, backward, end = allocate_zeros((rank, rank)), allocate_zeros((rank, rank)), 0
    for r in range(rank):
        end = end if lower[r, r] else r + 1
        for s in range(rank):
            if not lower[s, s]:
                forward[r, s] = gram[r, s]
            elif s != r:
                forward[r, s], backward[r, s] = lower[r, s], lower[s, r]
    for r in range(rank):
        _substitute(forward, lower[r, r], r, 0, max(r, end), rhs, factor)
    for r in range(rank - 1, -1, -1):
        _substitute(backward, lower[r, r], r, r + 1, rank, factor, factor)


@compile_kernel
def _substitute(
    terms: HostArray, pivot: float, r: int, start: int, stop: int, rhs: HostArray, factor: HostArray
) -> None:
    """Set ``factor[r] = (rhs[r] - terms[r, start:stop] @ factor[start:stop]) / pivot``."""
    for i in range(0, factor.shape[1] if pivot else 0, WIDTH):
        value = load_vector(rhs, r, i)
        for s in range(start, stop):
            value = value - terms[np.uint64(r), np.uint64(s)] * load_vector(factor, s, i)
        store_vector(factor, r, i, value * (1 / pivot))


@compile_kernel
def run_hals(
    grams: HostArray, rhs: HostArray, factor: HostArray, costs: HostArray, floor: float
) -> None:
    """Improve ``factor`` in place by coordinate descent (HALS).

    Each column ``a`` minimises ``a' G a / 2 - rhs' a + costs' |a|`` over ``a >= floor``, which
    is 0 or minus infinity. ``grams`` is R^2 x 1, or R^2 x I with one ``G`` per column.
    """
    rank, size = factor.shape
    is_shared, zero, lowest = grams.shape[1] == 1, to_vector(0.0), to_vector(floor)
    for start in range(0, size, HALS_BLOCK_ROWS):
        first_change = 0.0
        for _ in range(HALS_MAX_PASSES):
            squares = zero
            for r in range(rank):
                high, low, diagonal = to_vector(costs[r]), to_vector(-costs[r]), r * rank + r
                inverse = to_vector(1 / grams[diagonal, 0] if grams[diagonal, 0] > 0 else 0.0)
                for i in range(start, min(start + HALS_BLOCK_ROWS, size), WIDTH):
                    old, value = load_vector(factor, r, i), load_vector(rhs, r, i)
                    store_vector(factor, r, i, zero)
                    if is_shared:
                        for s in range(rank):
                            value = value - grams[np.uint64(r * rank + s), 0] * load_vector(
                                factor, s, i
                            )
                    else:
                        for s in range(rank):
                            value = value - load_vector(grams, r * rank + s, i) * load_vector(
                                factor, s, i
                            )
                        pivot = load_vector(grams, diagonal, i)
                        inverse = select_greater(pivot, zero, 1.0 / pivot, zero)
                    clipped = select_greater(
                        value, high, high, select_greater(value, low, value, low)
                    )
                    value = (value - clipped) * inverse
                    value = select_greater(value, lowest, value, lowest)
                    squares = squares + (value - old) * (value - old)
                    store_vector(factor, r, i, value)
            change = sum_vector(squares)
            first_change = first_change or change
            if change <= HALS_TOLERANCE * first_change:
                break


@compile_kernel
def scale_vector(row: HostArray, scale: float) -> None:
    """``row *= scale`` for a vector."""
    for i in range(len(row)):
        row[i] *= scale

"""The Gaussian posterior of each row of a factor, with the rows as vector lanes.

Factors are R x I. Symmetric matrices are packed as P x I, in the order of ``np.triu_indices``.
"""

from typing import Any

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
)

#: A pivot is kept above this fraction of its diagonal entry.
MIN_PIVOT = 1e-12
#: Rows are inverted this many at a time, one in each vector lane.
LANE_COUNT = 8
_WIDTH = (0,) * LANE_COUNT
_DELAY = 4
#: A prior's variance is at least this multiple of its squared mean, divided by the row count.
MIN_PRIOR_VARIANCE = 1e-2


@compile_kernel
def invert_packed(matrices: HostArray, rank: int, count: int) -> float:
    """Invert P x `LANE_COUNT` matrices in place by Gauss-Jordan sweeps.

    The rank-1 updates of `_DELAY` pivots are kept in ``columns`` and applied in one pass. Returns
    the sum of the log determinants of the first ``count`` matrices.
    """
    floors, scaled = np.empty((rank, LANE_COUNT)), np.empty((_DELAY, LANE_COUNT))
    columns = np.empty((rank * _DELAY, LANE_COUNT))
    zero, one, log_determinant = broadcast_lanes(0.0, _WIDTH), broadcast_lanes(1.0, _WIDTH), 0.0
    for k in range(rank):
        for i in range(LANE_COUNT):
            floors[k, i] = max(MIN_PIVOT * matrices[_get_pair_index(k, k, rank), i], 1e-290)
    for first in range(0, rank, _DELAY):
        columns[:] = scaled[:] = 0
        for j in range(min(_DELAY, rank - first)):
            k = first + j
            multipliers = _get_multipliers(columns, scaled, k)
            for r in range(rank):
                pair = _get_pair_index(r, k, rank)
                entry = multiply_row(one, matrices, pair)
                set_row(_add_updates(entry, multipliers, columns, r), columns, r * _DELAY + j)
                set_row(zero, matrices, pair)
            for i in range(LANE_COUNT):
                pivot = max(columns[k * _DELAY + j, i], floors[k, i])
                scaled[j, i] = -1 / pivot
                log_determinant += np.log(pivot) if i < count else 0.0
            for earlier in range(j):
                set_row(zero, columns, k * _DELAY + earlier)
            set_row(broadcast_lanes(-1.0, _WIDTH), columns, k * _DELAY + j)
        pair = np.uint64(0)
        for r in range(rank):
            multipliers = _get_multipliers(columns, scaled, r)
            for s in range(r, rank):
                entry = multiply_row(one, matrices, pair)
                set_row(_add_updates(entry, multipliers, columns, s), matrices, pair)
                pair += np.uint64(1)
    for k in range(len(matrices)):
        set_row(multiply_row(broadcast_lanes(-1.0, _WIDTH), matrices, k), matrices, k)
    return log_determinant


@compile_kernel
def estimate_prior(
    means: HostArray, covariances: HostArray, min_variance: float
) -> tuple[HostArray, HostArray, float]:
    """Return the prior's mean and packed precision, and ``I log det S``.

    ``S`` is the covariance of the rows, with its correlations scaled by ``I / (I + R)``. The
    precision is the gradient of ``log det S``, so the next update does not raise the objective.
    """
    rank, size = means.shape
    center, precision = np.empty(rank), np.empty((len(covariances), LANE_COUNT))
    for r in range(rank):
        center[r] = means[r].sum() / size
    for r in range(rank):
        for s in range(r, rank):
            pair, total = _get_pair_index(r, s, rank), 0.0
            for i in range(size):
                total += (means[r, i] - center[r]) * (means[s, i] - center[s])
                total += covariances[pair, i]
            if r == s:
                total = (total + MIN_PRIOR_VARIANCE * center[r] ** 2) / size + min_variance
            value = total if r == s else total / (size + rank)
            set_row(broadcast_lanes(value, _WIDTH), precision, pair)
    log_determinant = invert_packed(precision, rank, 1)
    for r in range(rank):
        for s in range(r + 1, rank):
            precision[_get_pair_index(r, s, rank), 0] *= size / (size + rank)
    return center, precision[:, :1].copy(), size * log_determinant


@compile_kernel
def solve_posterior(
    grams: HostArray,
    rhs: HostArray,
    previous: HostArray,
    center: HostArray,
    ridge: HostArray,
    noise: float,
) -> tuple[HostArray, HostArray, float, float]:
    """Return the rows' means and covariances ``C``, ``sum log det C`` and ``sum trace(G C)``.

    ``C = noise (G + ridge)^-1``. The mean is a correction to ``previous``, so that the rounding
    error of the inverse vanishes as the iteration converges.
    """
    rank, size = rhs.shape
    means, covariances = np.empty_like(previous), np.empty_like(grams)
    log_determinant, trace = size * rank * np.log(noise), 0.0
    block, one = np.empty((len(grams), LANE_COUNT)), broadcast_lanes(1.0, _WIDTH)
    rows, gradient = np.empty((rank, LANE_COUNT)), np.empty((rank, LANE_COUNT))
    for start in range(0, size, LANE_COUNT):
        first, count = np.uint64(start), np.uint64(min(LANE_COUNT, size - start))
        _load_lanes(grams, first, block)
        _load_lanes(previous, first, rows)
        _load_lanes(rhs, first, gradient)
        for r in range(rank):
            total = broadcast_lanes(0.0, _WIDTH)
            for s in range(rank):
                pair = _get_pair_index(r, s, rank)
                if s >= r:
                    add_to_row(broadcast_lanes(ridge[pair, 0], _WIDTH), block, pair)
                total = add_lanes(total, multiply_row(multiply_row(one, block, pair), rows, s))
                add_to_row(broadcast_lanes(ridge[pair, 0] * center[s], _WIDTH), gradient, r)
            pair = _get_pair_index(r, r, rank)
            set_row(multiply_row(broadcast_lanes(1 + MIN_PIVOT, _WIDTH), block, pair), block, pair)
            add_to_row(multiply_lanes(broadcast_lanes(-1.0, _WIDTH), total), gradient, r)
        log_determinant -= invert_packed(block, rank, min(LANE_COUNT, size - start))
        for r in range(rank):
            for s in range(rank):
                pair = _get_pair_index(r, s, rank)
                add_to_row(multiply_row(multiply_row(one, block, pair), gradient, s), rows, r)
                if s >= r:
                    for i in range(count):
                        covariances[pair, first + i] = noise * block[pair, i]
                        trace += (1 + (s > r)) * block[pair, i] * grams[pair, first + i]
            for i in range(count):
                means[r, first + i] = rows[r, i]
    return means, covariances, log_determinant, noise * trace


@compile_kernel
def compute_moments(means: HostArray, covariances: HostArray) -> HostArray:
    """Return each row's packed second moment ``a a' + C``."""
    (rank, size), moments = means.shape, np.empty_like(covariances)
    for r in range(rank):
        for s in range(r, rank):
            pair = _get_pair_index(r, s, rank)
            for i in range(size):
                moments[pair, i] = means[r, i] * means[s, i] + covariances[pair, i]
    return moments


@compile_kernel
def scale_rows(
    means: HostArray, covariances: HostArray, scales: HostArray
) -> tuple[HostArray, HostArray]:
    """Return the posterior with each component multiplied by its entry of ``scales``."""
    rank, size = means.shape
    new_means, new_covariances = np.empty_like(means), np.empty_like(covariances)
    for r in range(rank):
        for i in range(size):
            new_means[r, i] = means[r, i] * scales[r]
        for s in range(r, rank):
            pair = _get_pair_index(r, s, rank)
            for i in range(size):
                new_covariances[pair, i] = covariances[pair, i] * scales[r] * scales[s]
    return new_means, new_covariances


@compile_kernel
def compute_expected_norms(means: HostArray, covariances: HostArray) -> HostArray:
    """Return the root of each component's expected squared norm."""
    rank, size = means.shape
    norms = np.empty(rank)
    for r in range(rank):
        pair, total = _get_pair_index(r, r, rank), 1e-200
        for i in range(size):
            total += means[r, i] ** 2 + abs(covariances[pair, i])
        norms[r] = np.sqrt(total)
    return norms


@compile_kernel
def _get_multipliers(columns: HostArray, scaled: HostArray, row: int) -> tuple[Any, ...]:
    """Return the multiple of each delayed column that is to be added to ``row``."""
    one, first = broadcast_lanes(1.0, _WIDTH), row * _DELAY
    return (
        multiply_row(multiply_row(one, scaled, 0), columns, first),
        multiply_row(multiply_row(one, scaled, 1), columns, first + 1),
        multiply_row(multiply_row(one, scaled, 2), columns, first + 2),
        multiply_row(multiply_row(one, scaled, 3), columns, first + 3),
    )


@compile_kernel
def _add_updates(entry: Any, multipliers: tuple[Any, ...], columns: HostArray, index: int) -> Any:
    for j in range(_DELAY):
        entry = add_lanes(entry, multiply_row(multipliers[j], columns, index * _DELAY + j))
    return entry


@compile_kernel
def _load_lanes(matrix: HostArray, first: np.uint64, lanes: HostArray) -> None:
    """Copy the columns of ``matrix`` from ``first`` into ``lanes``; the last fills any excess."""
    last = np.uint64(matrix.shape[1] - 1)
    for k in range(len(matrix)):
        for i in range(LANE_COUNT):
            lanes[k, i] = matrix[k, min(first + np.uint64(i), last)]


@compile_kernel
def _get_pair_index(r: int, s: int, rank: int) -> np.uint64:
    low, high = min(r, s), max(r, s)
    return np.uint64(low * (2 * rank - low - 1) // 2 + high)

"""Updates of a smooth R x I factor, whose penalty is a symmetric pentadiagonal matrix."""

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.arrays import allocate_empty, allocate_zeros
from polyadic.kernels.compiled.jit import compile_kernel
from polyadic.kernels.compiled.packed import multiply_small
from polyadic.kernels.compiled.solvers import HALS_MAX_PASSES

#: Each step lowers the cost, so the next update continues where this limit stops a column.
MAX_ACTIVE_SET_STEPS = 200
#: Jacobi's method converges quadratically, so it needs far fewer sweeps than this.
MAX_JACOBI_SWEEPS = 30


@compile_kernel
def diagonalize_gram(gram: HostArray, scales: HostArray) -> tuple[HostArray, HostArray]:
    """Return ``values, V`` with ``V gram V' = diag(values)`` and ``V diag(scales) V' = I``."""
    rank = len(gram)
    matrix, rotation, values = (
        allocate_empty((rank, rank)),
        allocate_zeros((rank, rank)),
        allocate_empty(rank),
    )
    for r in range(rank):
        rotation[r, r] = 1 / np.sqrt(scales[r])
        for s in range(rank):
            matrix[r, s] = gram[r, s] / np.sqrt(scales[r]) / np.sqrt(scales[s])
    _diagonalize(matrix, rotation)
    for r in range(rank):
        values[r] = max(matrix[r, r], 0.0)
    return values, rotation


@compile_kernel
def solve_smooth(
    values: HostArray, rotation: HostArray, rhs: HostArray, bands: HostArray
) -> HostArray:
    """Return the solution of the problem of `run_smooth_hals` without its bound.

    In the basis of `diagonalize_gram`, each component is a separate pentadiagonal system.
    """
    rank, size = rhs.shape
    rotated, transposed = multiply_small(rotation, rhs, size), allocate_empty((rank, rank))
    system, is_free = allocate_empty((3, size)), np.empty(size, np.bool_)
    for r in range(rank):
        for i in range(size):
            system[0, i], is_free[i] = bands[0, i] + values[r], True
            system[1, i], system[2, i] = bands[1, i], bands[2, i]
        solution = _solve_free_entries(system, rotated[r], is_free)
        for i in range(size):
            rotated[r, i] = solution[i]
        for s in range(rank):
            transposed[r, s] = rotation[s, r]
    return multiply_small(transposed, rotated, size)


@compile_kernel
def _diagonalize(matrix: HostArray, rows: HostArray) -> None:
    """Diagonalise ``matrix``, of entries near 1, by Jacobi rotations, and rotate ``rows`` too."""
    for _ in range(MAX_JACOBI_SWEEPS):
        is_diagonal = True
        for p in range(len(matrix)):
            for q in range(p):
                if not abs(matrix[p, q]) > 1e-17:
                    continue
                is_diagonal, ratio = False, (matrix[q, q] - matrix[p, p]) / (2 * matrix[p, q])
                tangent = (1.0 if ratio >= 0 else -1.0) / (abs(ratio) + np.sqrt(ratio * ratio + 1))
                cosine = 1 / np.sqrt(tangent * tangent + 1)
                sine, shift = tangent * cosine, tangent * matrix[p, q]
                first, second = matrix[p, p] - shift, matrix[q, q] + shift
                for k in range(len(matrix)):
                    x, y, u, v = matrix[p, k], matrix[q, k], rows[p, k], rows[q, k]
                    matrix[p, k] = matrix[k, p] = cosine * x - sine * y
                    matrix[q, k] = matrix[k, q] = sine * x + cosine * y
                    rows[p, k], rows[q, k] = cosine * u - sine * v, sine * u + cosine * v
                matrix[p, p], matrix[q, q], matrix[p, q], matrix[q, p] = first, second, 0.0, 0.0
        if is_diagonal:
            return


@compile_kernel
def run_smooth_hals(
    grams: HostArray, rhs: HostArray, factor: HostArray, bands: HostArray, scales: HostArray
) -> None:
    """Clip ``factor`` at 0 and improve it in place, one component at a time.

    ``grams`` is as in `run_hals`. Component ``r`` is penalised by ``scales[r]`` times the symmetric
    pentadiagonal matrix whose diagonal and subdiagonals are the rows of ``bands``.
    """
    rank, size = factor.shape
    system, target = allocate_empty((3, size)), allocate_empty(size)
    for r in range(rank):
        for i in range(size):
            factor[r, i] = max(factor[r, i], 0.0)
    for _ in range(min(HALS_MAX_PASSES, rank)):
        for r in range(rank):
            for i in range(size):
                row, target[i] = min(i, grams.shape[1] - 1), rhs[r, i]
                for s in range(rank):
                    target[i] -= grams[r * rank + s, row] * factor[s, i] if s != r else 0.0
                for k in range(3):
                    system[k, i] = scales[r] * bands[k, i]
                system[0, i] += grams[r * rank + r, row]
            _run_active_set(system, target, factor[r])


@compile_kernel
def _run_active_set(system: HostArray, target: HostArray, x: HostArray) -> None:
    """Minimise ``x' system x / 2 - target' x`` over ``x >= 0``, in place (Lawson and Hanson)."""
    size, is_free = len(x), x > 0
    for _ in range(MAX_ACTIVE_SET_STEPS):
        trial, step = _solve_free_entries(system, target, is_free), 1.0
        for i in range(size):
            step = min(step, x[i] / (x[i] - trial[i])) if trial[i] < 0 else step
        for i in range(size):
            is_free[i] &= not (trial[i] < 0 and x[i] / (x[i] - trial[i]) <= step)
            x[i] = max(x[i] + step * (trial[i] - x[i]), 0.0) if is_free[i] else 0.0
        is_optimal = step == 1
        for i in range(size if step == 1 else 0):
            product = 0.0
            for j in range(max(i - 2, 0), min(i + 3, size)):
                product += system[abs(i - j), min(i, j)] * x[j]
            if not is_free[i] and target[i] - product > 1e-9 * abs(target[i]):
                is_free[i], is_optimal = True, False
        if is_optimal:
            return


@compile_kernel
def _solve_free_entries(system: HostArray, target: HostArray, is_free: HostArray) -> HostArray:
    """Solve ``system x = target`` by ``L D L'``, with the entries that are not free held at 0."""
    size = len(target)
    # Two entries of padding make the indices -2, -1, size and size + 1 read zeros.
    first, second, pivots, x = (
        allocate_zeros(size + 2),
        allocate_zeros(size + 2),
        allocate_zeros(size + 2),
        allocate_zeros(size + 2),
    )
    for i in range(size):
        if is_free[i]:
            pivots[i] = (
                system[0, i]
                - first[i - 1] ** 2.0 * pivots[i - 1]
                - second[i - 2] ** 2.0 * pivots[i - 2]
            )
            first[i] = (system[1, i] - second[i - 1] * first[i - 1] * pivots[i - 1]) / pivots[i]
            second[i] = system[2, i] / pivots[i]
            x[i] = target[i] - first[i - 1] * x[i - 1] - second[i - 2] * x[i - 2]
    for i in range(size - 1, -1, -1):
        if is_free[i]:
            x[i] = x[i] / pivots[i] - first[i] * x[i + 1] - second[i] * x[i + 2]
    return x[:size]

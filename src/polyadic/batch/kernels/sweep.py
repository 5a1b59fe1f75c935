"""Whole ALS sweeps in one call, for tensors so small that NumPy's call overhead would dominate."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from polyadic.batch.kernels import iteration
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.arrays import allocate_empty, allocate_zeros, view_items
from polyadic.kernels.compiled.jit import compile_kernel, compile_shared_kernel
from polyadic.kernels.compiled.packed import (
    compute_gram,
    compute_packed_khatri_rao,
    compute_row_dot,
    finish_mttkrp,
    get_packed_factor,
    multiply_grams,
    multiply_small,
)
from polyadic.kernels.compiled.smooth import diagonalize_gram, run_smooth_hals, solve_smooth
from polyadic.kernels.compiled.solvers import run_hals, solve_cholesky
from polyadic.kernels.compiled.vectors import WIDTH, load_vector, store_vector
from polyadic.kernels.contract import find_balanced_split

#: The result of `prepare_sweep_data`.
type SweepData = tuple[Any, ...]

_classify_progress = compile_kernel(iteration.classify_progress)
_compute_momentum = compile_kernel(iteration.compute_momentum)
_estimate_resolution = compile_kernel(iteration.estimate_resolution)


def prepare_sweep_data(
    core: HostArray,
    bases: Sequence[HostArray],
    shape: Sequence[int],
    floors: HostArray,
    bands: HostArray | None = None,
) -> SweepData:
    """Return a Tucker tensor of ``shape`` in the layout of the kernels.

    ``bases`` has an I x K matrix for each mode in which ``core`` is shorter than ``shape``.
    ``floors`` has each mode's lower bound, or NaN if the mode is fixed. ``bands`` has each mode's
    three packed diagonals of a smoothness penalty, or zeros. Every matrix is also stored
    transposed, because a product is fastest along contiguous rows.
    """
    split = find_balanced_split(core.shape)
    matrix = core.reshape(math.prod(core.shape[:split]), -1)
    matrices = _pad_rows(matrix, matrix.T)
    flat = [np.concatenate([[], *part], axis=None) for part in (bases, [b.T for b in bases])]
    return *matrices, np.array(core.shape), split, *flat, np.array(shape), floors, bands


def _pad_rows(*matrices: HostArray) -> list[HostArray]:
    """Return copies with an odd number of vectors per row, so that rows share no cache set.

    They share one allocation, because glibc returns two of half the size to the system after each
    fit, and the page faults then take longer than the copy.
    """
    shapes = [(len(matrix), (-(-matrix.shape[1] // WIDTH) | 1) * WIDTH) for matrix in matrices]
    buffer, copies = np.empty(sum(map(math.prod, shapes))), []
    for matrix, shape in zip(matrices, shapes, strict=True):
        padded, buffer = buffer[: math.prod(shape)].reshape(shape), buffer[math.prod(shape) :]
        padded[:, : matrix.shape[1]], padded[:, matrix.shape[1] :] = matrix, 0
        copies.append(padded)
    return copies


@compile_kernel
def iterate_start(
    data: SweepData,
    squared_norm: float,
    points: HostArray,
    step_count: int,
    resolution: float,
    objectives: Any,
    count: int,
    history: HostArray,
    limits: tuple[float, float, float, bool],
) -> tuple[int, float, int, int]:
    """Do what `Solver.advance` does, for at most ``len(history)`` sweeps and with no penalty.

    ``points`` has the current and the previous parameters.
    ``objectives`` has ``count`` entries so far. ``limits`` is the tolerance,
    ``slow_stop_sweeps``, the machine epsilon and whether to extrapolate. It returns early, before
    a sweep whose error needs an exact residual.

    Returns the new ``step_count``, ``resolution`` and ``count``, and the number of sweeps made.
    """
    tol, slow_stop_sweeps, epsilon, is_accelerated = limits
    trial = allocate_empty((1, points.shape[1]))
    for sweep in range(len(history)):
        if _classify_progress(objectives, count, resolution, tol, slow_stop_sweeps):
            return step_count, resolution, count, sweep
        momentum = _compute_momentum(step_count) if is_accelerated else 0.0
        for i in range(points.shape[1]):
            trial[0, i] = points[0, i] + momentum * (points[0, i] - points[1, i])
        squares = sweep_starts(data, squared_norm, trial)
        squared_error = squares[0] / (squared_norm or 1.0)
        trial_resolution = _estimate_resolution(squared_error, epsilon)
        if not trial_resolution:
            return step_count, resolution, count, sweep
        error = np.sqrt(squared_error)
        if not momentum or error <= objectives[count - 1] + trial_resolution:
            for i in range(points.shape[1]):
                points[1, i], points[0, i] = points[0, i], trial[0, i]
            objectives[count], resolution = error, trial_resolution
            step_count, count = step_count + 1, count + 1
        else:
            step_count = 0
        history[sweep] = objectives[count - 1]
    return step_count, resolution, count, len(history)


@compile_shared_kernel
def sweep_starts(data: SweepData, squared_norm: float, starts: HostArray) -> HostArray:
    """Sweep each row of ``starts`` (packed factors, then weights) once, in place.

    Returns each start's squared residual.
    """
    matrix, transposed, core_shape, split, bases, transposed_bases, shape, floors, bands = data
    order, row_count = len(shape), 1
    for size in shape:
        row_count += size
    rank = starts.shape[1] // row_count
    grams, reduced = allocate_empty((order, rank, rank)), allocate_empty(starts.shape[1])
    squares = allocate_empty(len(starts))
    for index in range(len(starts)):
        packed = starts[index]
        weights = packed[len(packed) - rank :]
        for mode in range(order):
            factor, basis = (
                get_packed_factor(packed, shape, rank, mode),
                _get_basis(bases, shape, core_shape, mode),
            )
            if mode or np.isnan(floors[0]):  # The first update does not read these.
                _summarize(
                    factor, basis, grams[mode], get_packed_factor(reduced, core_shape, rank, mode)
                )
        for start, stop, other, end in ((0, split, split, order), (split, order, 0, split)):
            rows = compute_packed_khatri_rao(reduced, core_shape, rank, other, end)
            partial = multiply_small(
                rows, transposed if other else matrix, len(matrix if other else transposed)
            )
            for mode in range(start, stop):
                if np.isnan(floors[mode]):
                    continue
                factor, gram = (
                    get_packed_factor(packed, shape, rank, mode),
                    multiply_grams(grams, mode),
                )
                basis = _get_basis(bases, shape, core_shape, mode)
                rhs = finish_mttkrp(partial, reduced, core_shape, start, stop, mode)
                if len(basis):
                    flat = _get_basis(transposed_bases, shape, core_shape, mode)
                    rhs = multiply_small(
                        rhs, view_items(flat, 0, (core_shape[mode], shape[mode])), shape[mode]
                    )
                _update_factor(gram, rhs, factor, weights, floors[mode], bands, shape, mode)
                _summarize(
                    factor, basis, grams[mode], get_packed_factor(reduced, core_shape, rank, mode)
                )
                squares[index] = squared_norm + _compute_cost(
                    gram, rhs, factor, grams[mode], weights
                )
    return squares


@compile_kernel
def _get_basis(bases: HostArray, shape: HostArray, core_shape: HostArray, mode: int) -> HostArray:
    """Return the basis of ``mode``; it has no rows if the core has that mode at full length."""
    start = stop = 0
    for k in range(mode + 1):
        start, stop = stop, stop + (shape[k] * core_shape[k] if shape[k] != core_shape[k] else 0)
    return view_items(bases, start, ((stop - start) // core_shape[mode], core_shape[mode]))


@compile_kernel
def _summarize(factor: HostArray, basis: HostArray, gram: HostArray, reduced: HostArray) -> None:
    """Write the Gram matrix of ``factor``, and its coordinates in ``basis``."""
    compute_gram(factor, gram)
    source = multiply_small(factor, basis, basis.shape[1]) if len(basis) else factor
    for r in range(len(reduced)):
        _scale_row(source, r, 1.0, reduced)


@compile_kernel
def _compute_cost(
    gram: HostArray, rhs: HostArray, factor: HostArray, factor_gram: HostArray, weights: HostArray
) -> float:
    """Return ``|model|^2 - 2 <X, model>``."""
    cost = 0.0
    for r in range(len(factor)):
        cost -= 2 * weights[r] * compute_row_dot(factor, r, rhs, r)
        for s in range(len(factor)):
            cost += weights[r] * weights[s] * gram[r, s] * factor_gram[r, s]
    return cost


@compile_kernel
def _update_factor(
    gram: HostArray,
    rhs: HostArray,
    factor: HostArray,
    weights: HostArray,
    floor: float,
    bands: HostArray | None,
    shape: HostArray,
    mode: int,
) -> None:
    rank, size = factor.shape
    scaled = allocate_empty((rank, size))
    for r in range(rank):
        _scale_row(factor, r, weights[r], scaled)
    # Numba does not compile this branch if ``bands`` is None.
    if bands is not None and get_packed_factor(bands, shape, 3, mode)[0, 0]:
        scaled = _update_smooth(gram, rhs, scaled, floor, get_packed_factor(bands, shape, 3, mode))
    elif floor == 0:
        run_hals(view_items(gram, 0, (rank * rank, 1)), rhs, scaled, allocate_zeros(rank), floor)
    else:
        solve_cholesky(gram, rhs, scaled)
    for r in range(rank):
        weights[r] = np.sqrt(compute_row_dot(scaled, r, scaled, r))
        if not weights[r]:  # The component keeps a direction, so that later sweeps can revive it.
            for i in range(size):
                scaled[r, i] = abs(factor[r, i])
        norm = weights[r] or np.sqrt(compute_row_dot(scaled, r, scaled, r))
        _scale_row(scaled, r, 1 / norm if norm else 0.0, factor)


@compile_kernel
def _update_smooth(
    gram: HostArray, rhs: HostArray, factor: HostArray, floor: float, bands: HostArray
) -> HostArray:
    """Return the update of `Smooth`, which is non-negative if ``floor`` is 0."""
    rank, scales = len(gram), allocate_empty(len(gram))
    for r in range(rank):
        scales[r] = gram[r, r] if gram[r, r] > 0 else 1.0
    if floor == 0:
        run_smooth_hals(view_items(gram, 0, (rank * rank, 1)), rhs, factor, bands, scales)
        return factor
    values, rotation = diagonalize_gram(gram, scales)
    return solve_smooth(values, rotation, rhs, bands)


@compile_kernel
def _scale_row(source: HostArray, row: int, scale: float, target: HostArray) -> None:
    for i in range(0, source.shape[1], WIDTH):
        store_vector(target, row, i, scale * load_vector(source, row, i))

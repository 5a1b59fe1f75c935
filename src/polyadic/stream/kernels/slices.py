"""Projection of dense slices on packed factors (see `polyadic.kernels.compiled.packed`).

A slice is unfolded to a matrix ``X`` whose rows span its leading modes. ``left`` and ``right`` are
the transposed Khatri-Rao products of the row and column modes. The MTTKRP *partials* are
``conj(right) @ X.T`` and ``conj(left) @ X``, scaled by the conjugate scores and summed over the
slices. All arrays of one call are real, or all are complex.
"""

from functools import partial
from typing import Any

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.arrays import allocate_empty, allocate_zeros, view_items
from polyadic.kernels.compiled.jit import compile_kernel, compile_shared_kernel
from polyadic.kernels.compiled.packed import get_packed_factor
from polyadic.kernels.compiled.solvers import add_multiple
from polyadic.kernels.threads import map_parallel, split_work
from polyadic.stream.kernels.algebra import compute_inner_product, multiply_modes, solve_vector
from polyadic.stream.kernels.panels import (
    PANEL_HEIGHT,
    add_panel_product,
    is_narrow,
    multiply_by_panels,
    transpose_matrix,
    write_panel_dots,
)

#: The columns of `SliceFit.statistics`.
SQUARED_NORM, SQUARED_RESIDUAL, ANOMALY, OUTLIER_WEIGHT = range(STATISTIC_COUNT := 4)
#: A larger squared norm could overflow the sums that a tracker accumulates.
MAX_SQUARED_NORM = 1e280
#: The cells times components that amortise the dispatch to one thread.
WORK_PER_THREAD = 1 << 21
#: Below this fraction of the squared norm, ``|x|^2 - 2 <x, model> + |model|^2`` has cancelled.
_CANCELLATION_THRESHOLD = 1e-10
type ArrayPair = tuple[HostArray, HostArray]


@compile_shared_kernel
def project_slices(
    source: HostArray,
    copy: bool,
    factors: HostArray,
    shape: HostArray,
    grams: HostArray,
    scores: HostArray,
    statistics: HostArray,
    solve: bool,
    partials: HostArray,
) -> tuple[bool, HostArray]:
    """Write the squared norms and residuals of b x cells slices, after their scores if ``solve``.

    The same pass adds to ``partials`` unless it is empty. Returns False if a cell is NaN, infinite
    or too large, and returns ``source`` or, if ``copy``, a copy made in that pass.
    """
    rank, total, data = (
        scores.shape[1],
        0.0,
        allocate_empty(source.shape, source.dtype) if copy else source,
    )
    if not grams[-1, 0, 0]:  # Writing them here saves a call from Python.
        write_grams(factors, shape, grams)
    left, right = sides = compute_sides(factors, shape, rank)
    height, width = left.shape[1], right.shape[1]
    for t in range(len(data)):
        rows = source[t], data[t]
        by_column = allocate_zeros((rank if len(partials) else 0, width), source.dtype)
        if is_narrow(height, width):
            by_row = allocate_zeros((rank, height), source.dtype)
            matrix = transpose_matrix(view_items(rows[0], 0, (height, width)))
            norm = _contract_rows(rows, matrix, (right, left), (by_column, by_row), 0, width)
        else:
            by_row, matrix = (
                allocate_empty((rank, height), source.dtype),
                view_items(rows[1], 0, (height, width)),
            )
            norm = _contract_rows(rows, matrix, sides, (by_row, by_column), 0, height)
        statistics[t, SQUARED_NORM], total = norm, total + norm
        statistics[t, SQUARED_RESIDUAL] = _finish_slice(
            rows[1], norm, sides, (by_row, by_column), grams[-1], scores[t], solve, partials
        )
    return total < MAX_SQUARED_NORM, data


def project_slices_in_parallel(*arguments: Any) -> tuple[bool, HostArray]:
    """Run `project_slices` with the rows of each slice divided among threads."""
    source, copy, factors, shape, grams, scores, statistics, solve, partials = arguments
    if not grams[-1, 0, 0]:
        write_grams(factors, shape, grams)
    sides = compute_sides(factors, shape, rank := scores.shape[1])
    height, width = (side.shape[1] for side in sides)
    splits = split_work(height, rank * height * width, WORK_PER_THREAD)
    bounds = [split.start // PANEL_HEIGHT * PANEL_HEIGHT for split in splits]
    by_row = np.empty((rank, height), source.dtype)
    data = _allocate_matrix(len(source), height * width, source) if copy else source

    def contract_part(t: int, span: tuple[int, int]) -> tuple[float, HostArray]:
        by_column = _allocate_matrix(rank if len(partials) else 0, width, source)
        by_column[:], matrix = 0, data[t].reshape(height, width)
        norm = _contract_rows((source[t], data[t]), matrix, sides, (by_row, by_column), *span)
        return norm, by_column

    spans = list(zip(bounds, [*bounds[1:], height], strict=True))
    for t in range(len(data)):
        norms, parts = zip(*map_parallel(partial(contract_part, t), spans), strict=True)
        statistics[t, SQUARED_NORM] = norm = sum(norms)
        if not norm < MAX_SQUARED_NORM:
            return False, data
        by_column = sum(parts[1:], parts[0])
        statistics[t, SQUARED_RESIDUAL] = _finish_slice(
            data[t], norm, sides, (by_row, by_column), grams[-1], scores[t], solve, partials
        )
    return True, data


@compile_kernel
def _allocate_matrix(row_count: int, column_count: int, like: HostArray) -> HostArray:
    """Return an uninitialised matrix; unlike NumPy, Numba aligns it for SIMD loads."""
    return allocate_empty((row_count, column_count), like.dtype)


@compile_kernel
def choose_unfolding(shape: HostArray) -> tuple[int, int, int]:
    """Return the number of row modes, the height and the width of a square or wide unfolding."""
    height, width, split = 1, 1, 0
    for mode in range(len(shape)):
        width *= shape[mode]
    while split < len(shape) - 1 and (split == 0 or height * shape[split] < width):
        height, width, split = height * shape[split], width // shape[split], split + 1
    return split, height, width


@compile_shared_kernel
def compute_sides(factors: HostArray, shape: HostArray, rank: int) -> ArrayPair:
    """Return ``left`` and ``right``."""
    split = choose_unfolding(shape)[0]
    left = multiply_modes(factors, shape, rank, 0, split)
    return left, multiply_modes(factors, shape, rank, split, len(shape))


@compile_kernel
def write_grams(factors: HostArray, shape: HostArray, grams: HostArray) -> None:
    """Write the Gram matrix of each mode, followed by their Hadamard product."""
    rank, product = grams.shape[1], grams[-1]
    for mode in range(len(shape)):
        factor, gram = get_packed_factor(factors, shape, rank, mode), grams[mode]
        for top in range(0, rank, PANEL_HEIGHT):
            write_panel_dots(gram[top:], factor[top:], factor, top, (factors, 0, 0))
        for r in range(rank):
            for s in range(r + 1):
                product[r, s] = gram[r, s] * product[r, s] if mode else gram[r, s]
                gram[s, r], product[s, r] = gram[r, s].conjugate(), product[r, s].conjugate()


@compile_shared_kernel
def reconstruct_slice(sides: ArrayPair, scores: HostArray) -> HostArray:
    """Return ``left.T @ diag(scores) @ right``, flattened."""
    transpose = is_narrow(sides[0].shape[1], sides[1].shape[1])
    left, right = (sides[1], sides[0]) if transpose else sides
    weights = allocate_empty((left.shape[1], len(scores)), left.dtype)
    for i in range(len(weights)):
        for r in range(len(scores)):
            weights[i, r] = (scores[r] * left[r, i]).conjugate()
    model = multiply_by_panels(weights, right)
    return view_items(transpose_matrix(model) if transpose else model, 0, (model.size,))


@compile_kernel
def _contract_rows(
    cells: ArrayPair, matrix: HostArray, sides: ArrayPair, out: ArrayPair, start: int, stop: int
) -> float:
    """Write ``right @ matrix.T`` and add ``left @ matrix`` to ``out``, for rows ``start:stop``.

    ``cells`` is the flat source and its destination, and ``matrix`` is a view of the destination
    or a transpose of the source. Each panel is processed while the next is prefetched. Returns the
    squared norm of the rows.
    """
    (source, target), (left, right), (by_row, by_column) = cells, sides, out
    width, norm = matrix.shape[1], 0.0
    copy = source.ctypes.data != target.ctypes.data
    line_count = width // ((4 if len(by_column) else 2) * ((len(left) + 2) // 3)) + 1
    for top in range(start, stop, PANEL_HEIGHT):
        end = min(top + PANEL_HEIGHT, stop) * width
        for c in range(np.uint64(top * width), np.uint64(end)):
            norm += (source[c].conjugate() * source[c]).real
            if copy:
                target[c] = source[c]
        write_panel_dots(by_row, right, matrix, top, (source, end, line_count))
        add_panel_product(by_column, left, matrix, top, (source, end + 2 * width, line_count))
    return norm


@compile_kernel
def _finish_slice(
    cells: HostArray,
    norm: float,
    sides: ArrayPair,
    contractions: ArrayPair,
    gram: HostArray,
    scores: HostArray,
    solve: bool,
    partials: HostArray,
) -> float:
    """Derive the scores and partials from `_contract_rows`, and return the squared residual."""
    (rank, height), width, (by_row, by_column) = sides[0].shape, sides[1].shape[1], contractions
    rhs, residual = allocate_empty(rank, scores.dtype), norm
    for r in range(rank):
        rhs[r] = compute_inner_product(sides[0][r], by_row[r])
        scores[r] = rhs[r] if solve else scores[r]
    if solve:
        solve_vector(gram, scores)
    for r in range(rank):
        difference = -2 * rhs[r]
        for s in range(rank):
            difference += gram[r, s] * scores[s]
        residual += (scores[r].conjugate() * difference).real
    for r in range(len(by_column)):
        add_multiple(view_items(partials, r * height, (height,)), scores[r].conjugate(), by_row[r])
        start = rank * height + r * width
        add_multiple(view_items(partials, start, (width,)), scores[r].conjugate(), by_column[r])
    if residual < _CANCELLATION_THRESHOLD * norm:
        errors = reconstruct_slice(sides, scores)
        add_multiple(errors, -1.0, cells)
        return compute_inner_product(errors, errors).real
    return residual

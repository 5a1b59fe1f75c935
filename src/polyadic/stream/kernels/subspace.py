"""The compiled steps of SDT and RLST, on packed factors (see `polyadic.kernels.compiled.packed`).

Both track ``x_t ~ H c_t`` by recursive least squares. With ``P`` the weighted sum of ``c c'`` over
the window, each slice gives ``H <- H + (x - H c) (P^-1 c)'``. One power iteration on each column
of ``H``, reshaped to I x J, then gives the factors ``A`` and ``B``. For complex data, a prime on
``c``, ``H`` or ``P^-1 c`` is the conjugate transpose.

``window`` is ``(P, ring, position, forgetting)``: ``ring`` holds the scores of a truncated window,
and ``position`` counts the updates. A blank slice is skipped, since many would make ``P``
singular. Both kernels return the new factors and position.
"""

import math

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.jit import compile_kernel
from polyadic.kernels.compiled.solvers import add_multiple, scale_vector
from polyadic.stream.kernels.algebra import compute_inner_product, solve_vector
from polyadic.stream.kernels.panels import (
    compute_row_dots,
    copy_vector,
    is_narrow,
    multiply_by_panels,
    transpose_matrix,
)
from polyadic.stream.kernels.slices import SQUARED_NORM, ArrayPair, compute_sides

#: The stable form adds this fraction of its diagonal to ``P``. With nearly collinear scores,
#: ``P^-1 c`` has large terms that cancel in ``H c``, but not after the rank-one truncation.
DAMPING = 0.5
type _Window = tuple[HostArray, HostArray, int, float]


@compile_kernel
def update_stable(
    data: HostArray,
    scores: HostArray,
    statistics: HostArray,
    factors: HostArray,
    shape: HostArray,
    window: _Window,
    rescore: bool,
) -> tuple[HostArray, int]:
    """Update with ``H`` reset to the Khatri-Rao product of the factors after every slice.

    Column ``r`` of the updated ``H`` is then ``a b' + gain[r] E`` for the residual ``E``, so the
    power iteration needs only ``X' A`` and ``X B``. ``rescore`` solves again on the new factors.
    """
    (gram, ring, position, forgetting), rank = window, scores.shape[1]
    for t in range(len(data)):
        if not statistics[t, SQUARED_NORM]:
            continue
        a, b = compute_sides(factors, shape, rank)
        matrix, is_transposed = _unfold_slice(data[t], shape)
        by_column, a_gram = _multiply(a, matrix, is_transposed), compute_row_dots(a, a)
        row = _solve_scores(a_gram, b, by_column)
        _advance_window((gram, ring, position, forgetting), row)
        position, gain = position + 1, _solve_damped(gram, row, DAMPING)

        factors = np.zeros(len(factors), factors.dtype)
        new_a, new_b = compute_sides(factors, shape, rank)
        _add_power_product(new_b, b, by_column, a_gram, (row, gain))
        by_row = _multiply(new_b, matrix, not is_transposed)
        _add_power_product(new_a, a, by_row, compute_row_dots(new_b, b), (row, gain))
        for r in range(rank):
            norm = _normalize_vector(new_b[r], b[r])
            _normalize_vector(new_a[r], a[r])
            scale_vector(by_row[r], 1 / norm if norm else 0.0)
            row[r] *= norm
        if rescore:
            row = _solve_scores(compute_row_dots(new_b, new_b), new_a, by_row)
        copy_vector(scores[t], row)
    return factors, position


@compile_kernel
def update_published(
    data: HostArray,
    scores: HostArray,
    statistics: HostArray,
    factors: HostArray,
    shape: HostArray,
    window: _Window,
    rescore: bool,
    basis: HostArray,
    basis_gram: HostArray,
    slice_ring: HostArray,
) -> tuple[HostArray, int]:
    """Update as the authors' SDT does or, if ``rescore``, their RLST with one inner iteration.

    ``basis`` is ``H'`` and ``basis_gram`` is ``H'H``. SDT's tracked SVD reduces exactly to this
    recursion. As published, RLST subtracts the oldest slice and then adds it back at weight 1.
    """
    gram, ring, position, forgetting = window
    for t in range(len(data)):
        if not statistics[t, SQUARED_NORM]:
            continue
        row, slot = _project_on_basis(basis, basis_gram, data[t]), position % max(len(ring), 1)
        if rescore:
            scale_vector(gram.ravel(), forgetting)
            for weight in (-(forgetting ** float(len(ring))), 1.0):
                _add_outer(gram, 1.0, row, row)
                _correct_basis(basis, basis_gram, gram, 1.0, (data[t], row))
                if len(ring):
                    _add_outer(gram, weight, ring[slot], ring[slot])
                    _correct_basis(basis, basis_gram, gram, weight, (slice_ring[slot], ring[slot]))
                row = _project_on_basis(basis, basis_gram, data[t])
            if len(ring):
                copy_vector(ring[slot], row)
                copy_vector(slice_ring[slot], data[t])
        else:
            _advance_window((gram, ring, position, forgetting), row)
            _correct_basis(basis, basis_gram, gram, 1.0, (data[t], row))
        copy_vector(scores[t], row)
        factors, position = _run_power_iteration(basis, factors, shape), position + 1
    return factors, position


@compile_kernel
def _advance_window(window: _Window, row: HostArray) -> None:
    """Decay ``P`` by one slice and add ``row``; a truncated window removes its oldest row."""
    gram, ring, position, forgetting = window
    scale_vector(gram.ravel(), forgetting)
    _add_outer(gram, 1.0, row, row)
    if not len(ring):
        return
    slot = position % len(ring)
    _add_outer(gram, -(forgetting ** float(len(ring))), ring[slot], ring[slot])
    copy_vector(ring[slot], row)
    if slot == len(ring) - 1:  # Recompute P once per cycle, since downdates accumulate rounding.
        scale_vector(gram.ravel(), 0.0)
        for k in range(len(ring)):
            _add_outer(gram, forgetting ** float(slot - k), ring[k], ring[k])


@compile_kernel
def _add_power_product(
    out: HostArray, old: HostArray, contraction: HostArray, dots: HostArray, update: ArrayPair
) -> None:
    """Add ``(a b' + gain[r] E) v_r`` to ``out[r]``, where ``contraction[r]`` is ``X v_r``.

    ``dots[r, s]`` is the product of ``v_r`` with the old column ``s`` of its mode.
    """
    row, gain = update
    for r in range(len(old)):
        weight = gain[r].conjugate()
        add_multiple(out[r], weight, contraction[r])
        for s in range(len(old)):
            add_multiple(out[r], dots[r, s] * ((r == s) - weight * row[s]), old[s])


@compile_kernel
def _run_power_iteration(basis: HostArray, factors: HostArray, shape: HostArray) -> HostArray:
    """Return ``b = H_r' a`` and the normalised ``H_r b``, for each column of ``H``."""
    out = np.zeros(len(factors), factors.dtype)
    old, (a, b) = (
        compute_sides(factors, shape, len(basis))[0],
        compute_sides(out, shape, len(basis)),
    )
    for r in range(len(basis)):
        matrix, is_transposed = _unfold_slice(basis[r], shape)
        copy_vector(b[r], _multiply(old[r : r + 1], matrix, is_transposed)[0])
        copy_vector(a[r], _multiply(b[r : r + 1], matrix, not is_transposed)[0])
        _normalize_vector(a[r], old[r])
    return out


@compile_kernel
def _unfold_slice(cells: HostArray, shape: HostArray) -> tuple[HostArray, bool]:
    """Return ``cells`` as a matrix, transposed if it is narrow, and whether it is transposed."""
    matrix, transpose = cells.reshape(shape[0], shape[1]), is_narrow(shape[0], shape[1])
    return (transpose_matrix(matrix) if transpose else matrix), transpose


@compile_kernel
def _correct_basis(
    basis: HostArray, basis_gram: HostArray, gram: HostArray, weight: float, sample: ArrayPair
) -> None:
    """Add ``weight (x - H c) (P^-1 c)'`` to ``H`` in cache-sized blocks, and update ``H'H``."""
    (cells, row), rank, squared_residual = sample, len(basis), 0.0
    gain = _solve_damped(gram, row, 0.0)
    scale_vector(gain, weight)
    projection, workspace = np.zeros(rank, row.dtype), np.empty(min(len(cells), 512), row.dtype)
    for start in range(0, len(cells), len(workspace)):
        stop = min(start + len(workspace), len(cells))
        residual = workspace[: stop - start]
        copy_vector(residual, cells[start:stop])
        for r in range(rank):
            add_multiple(residual, -row[r], basis[r, start:stop])
        squared_residual += compute_inner_product(residual, residual).real
        for r in range(rank):
            block, step, total = basis[r, start:stop], gain[r].conjugate(), 0.0
            for i in range(len(block)):
                total += block[i].conjugate() * residual[i]
                block[i] += step * residual[i]
            projection[r] += total
    _add_outer(basis_gram, 1.0, projection, gain)
    _add_outer(basis_gram, 1.0, gain, projection)
    _add_outer(basis_gram, squared_residual, gain, gain)


@compile_kernel
def _project_on_basis(basis: HostArray, basis_gram: HostArray, cells: HostArray) -> HostArray:
    """Return ``H^+ cells``."""
    rhs: HostArray = compute_row_dots(cells.reshape((1, len(cells))), basis)[0]
    for r in range(len(rhs)):
        rhs[r] = rhs[r].conjugate()
    solve_vector(basis_gram, rhs)
    return rhs


@compile_kernel
def _solve_scores(other_gram: HostArray, factor: HostArray, contraction: HostArray) -> HostArray:
    """Return the least-squares scores of a slice, given its contraction with the other mode."""
    gram, rhs = compute_row_dots(factor, factor), np.empty(len(factor), factor.dtype)
    for r in range(len(rhs)):
        rhs[r] = compute_inner_product(factor[r], contraction[r])
        for s in range(len(rhs)):
            gram[r, s] *= other_gram[r, s]
    solve_vector(gram, rhs)
    return rhs


@compile_kernel
def _solve_damped(gram: HostArray, rhs: HostArray, damping: float) -> HostArray:
    """Solve ``(gram + damping diag(gram)) x = rhs``; a dependent component gets zero."""
    rank, damped, out = len(rhs), gram.copy(), rhs.copy()
    for r in range(rank):
        damped[r, r] *= 1 + damping
    solve_vector(damped, out)
    return out


@compile_kernel
def _multiply(left: HostArray, matrix: HostArray, transpose: bool) -> HostArray:
    return compute_row_dots(left, matrix) if transpose else multiply_by_panels(left, matrix)


@compile_kernel
def _normalize_vector(vector: HostArray, fallback: HostArray) -> float:
    """Scale ``vector`` to unit norm, or set it to ``fallback`` if it is zero; return its norm."""
    norm = math.sqrt(compute_inner_product(vector, vector).real)
    if norm:
        scale_vector(vector, 1 / norm)
    else:
        copy_vector(vector, fallback)
    return norm


@compile_kernel
def _add_outer(matrix: HostArray, weight: float, left: HostArray, right: HostArray) -> None:
    for r in range(len(left)):
        for s in range(len(right)):
            matrix[r, s] += weight * left[r] * right[s].conjugate()

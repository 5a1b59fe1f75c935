"""The compiled steps of OnlineCP, on packed factors (see `polyadic.kernels.compiled.packed`).

``rhs`` holds each mode's P, packed like the factors, and ``grams`` each mode's Q.
"""

import math

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.arrays import allocate_empty, allocate_zeros, view_items
from polyadic.kernels.compiled.jit import compile_kernel, compile_shared_kernel
from polyadic.kernels.compiled.packed import (
    get_packed_factor,
)
from polyadic.kernels.compiled.solvers import (
    add_multiple,
    scale_vector,
)
from polyadic.stream.kernels.algebra import compute_inner_product, factorize_gram, multiply_modes
from polyadic.stream.kernels.panels import PANEL_HEIGHT, add_panel_product, copy_vector
from polyadic.stream.kernels.slices import choose_unfolding


@compile_shared_kernel
def update_normal_equations(
    rhs: HostArray,
    grams: HostArray,
    factors: HostArray,
    shape: HostArray,
    factor_grams: HostArray,
    partials: HostArray,
    scores: HostArray,
    weighted_scores: HostArray,
    decay: float,
    solve: bool,
    rescale: bool,
) -> HostArray:
    """Multiply P and Q by ``decay`` and add a batch; return ``P Q^-1`` if ``solve``.

    ``partials`` come from `project_slices`; if it is empty, the caller adds the batch to P. A
    component that Q leaves undetermined keeps its column of ``factors``. ``rescale`` also runs
    `rescale_columns`.
    """
    rank, (split, height, width) = scores.shape[1], choose_unfolding(shape)
    result = allocate_empty(len(factors) if solve else 0, factors.dtype)
    if decay < 1:
        scale_vector(rhs, decay)
    for mode in range(len(shape)):
        mode_rhs, gram = get_packed_factor(rhs, shape, rank, mode), grams[mode]
        if len(partials):
            start, stop, offset, size = 0, split, 0, height
            if mode >= split:
                start, stop, offset, size = split, len(shape), rank * height, width
            partial = partials[offset : offset + rank * size]
            if stop - start == 1:
                add_multiple(view_items(mode_rhs, 0, (rank * size,)), 1.0, partial)
            else:
                before = multiply_modes(factors, shape, rank, start, mode)
                after = multiply_modes(factors, shape, rank, mode + 1, stop)
                _add_contraction(mode_rhs, partial, before, after)
        for r in range(rank):
            for s in range(r + 1):
                product = 0.0
                for t in range(len(scores)):
                    product += weighted_scores[t, r].conjugate() * scores[t, s]
                for other in range(len(shape)):
                    product *= factor_grams[other, r, s] if other != mode else 1.0
                gram[r, s] = decay * gram[r, s] + product
                gram[s, r] = gram[r, s].conjugate()
        if solve:
            old = get_packed_factor(factors, shape, rank, mode)
            _solve_by_panels(gram, mode_rhs, old, get_packed_factor(result, shape, rank, mode))
    if rescale:
        rescale_columns(result, rhs, grams, scores, shape)
    return result


@compile_kernel
def _add_contraction(
    out: HostArray, partial: HostArray, before: HostArray, after: HostArray
) -> None:
    """Add ``einsum("rjik,rj,rk->ri", partial, conj(before), conj(after))`` for flat ``partial``."""
    size, width, index = np.uint64(out.shape[1]), np.uint64(after.shape[1]), np.uint64(0)
    for r in range(len(out)):
        for j in range(before.shape[1]):
            weight = before[r, j].conjugate()
            if width == 1:
                weight *= after[r, 0].conjugate()
                for i in range(size):
                    out[r, i] += weight * partial[index + i]
            else:
                for i in range(size):
                    total = 0.0
                    for k in range(width):
                        total += after[r, k].conjugate() * partial[index + i * width + k]
                    out[r, i] += weight * total
            index += size * width


@compile_kernel
def _solve_by_panels(gram: HostArray, rhs: HostArray, old: HostArray, factor: HostArray) -> None:
    """Solve ``gram @ factor = rhs`` by blocked substitution; a dependent row is that of ``old``."""
    rank, multipliers, prefetch = len(factor), factorize_gram(gram), (factor[0], 0, 0)
    copy_vector(view_items(factor, 0, (rhs.size,)), view_items(rhs, 0, (rhs.size,)))
    for s in range(rank):
        for r in range(0 if multipliers[s, s] else rank):
            add_multiple(factor[r], -gram[r, s], old[s])
    for top in range(0, rank, PANEL_HEIGHT):
        stop = min(top + PANEL_HEIGHT, rank)
        for r in range(top + 1, stop):
            for s in range(top, r):
                add_multiple(factor[r], multipliers[r, s].conjugate(), factor[s])
        add_panel_product(factor[stop:], multipliers[stop:], factor, top, prefetch)
    for r in range(rank):
        if multipliers[r, r]:
            scale_vector(factor[r], multipliers[r, r].real)
        else:
            copy_vector(factor[r], old[r])
    for top in range((rank - 1) // PANEL_HEIGHT * PANEL_HEIGHT, -1, -PANEL_HEIGHT):
        stop = min(top + PANEL_HEIGHT, rank)
        for r in range(stop - 2, top - 1, -1):
            for s in range(r + 1, stop):
                add_multiple(factor[r], multipliers[r, s].conjugate(), factor[s])
        add_panel_product(factor[:top], multipliers[:top], factor, top, prefetch)


@compile_kernel
def rescale_columns(
    factors: HostArray, rhs: HostArray, grams: HostArray, scores: HostArray, shape: HostArray
) -> HostArray:
    """Move the column norms into ``scores``, P and Q, and return them as modes x R.

    This changes no later result. Under forgetting, the norms would otherwise drift without bound.
    """
    rank = scores.shape[1]
    norms = allocate_zeros((len(shape), rank))
    for mode in range(len(shape)):
        factor = get_packed_factor(factors, shape, rank, mode)
        mode_rhs = get_packed_factor(rhs, shape, rank, mode)
        for r in range(rank):
            norm = math.sqrt(compute_inner_product(factor[r], factor[r]).real) or 1.0
            norms[mode, r] = norm
            scale_vector(factor[r], 1 / norm)
            scale_vector(mode_rhs[r], norm)
            for s in range(rank):
                grams[mode, r, s] *= norm
                grams[mode, s, r] *= norm
            for t in range(len(scores)):
                scores[t, r] *= norm
    return norms

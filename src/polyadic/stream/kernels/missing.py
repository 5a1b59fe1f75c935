"""The scores and the imputation of b x cells slices in which NaN marks a missing cell."""

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.arrays import allocate_empty, allocate_zeros, view_items
from polyadic.kernels.compiled.jit import compile_kernel, compile_shared_kernel
from polyadic.stream.kernels.algebra import compute_inner_product, solve_vector
from polyadic.stream.kernels.panels import compute_row_dots
from polyadic.stream.kernels.slices import ArrayPair, compute_sides, reconstruct_slice

#: The ridge of a complete slice, relative to the diagonal of its Gram matrix.
MIN_RIDGE = 1e-13
#: The cells whose rows of the Khatri-Rao product are formed at a time.
_BLOCK_LENGTH = 128


@compile_shared_kernel
def solve_observed(
    data: HostArray,
    factors: HostArray,
    shape: HostArray,
    gram: HostArray,
    prior: HostArray,
    ridge: float,
    grams: HostArray,
    scores: HostArray,
    solve: bool,
) -> None:
    """Write each slice's normal equations to ``grams`` and ``scores``, and solve them if ``solve``.

    ``gram`` is that of a complete slice. Its diagonal, times ``ridge`` and the missing fraction,
    weights the ``prior`` scores.
    """
    rank, cell_count = len(gram), data.shape[1]
    left, right = sides = compute_sides(factors, shape, rank)
    observed, indices = (
        allocate_empty(cell_count, data.dtype),
        allocate_empty(cell_count + 1, np.int64),
    )
    for t in range(len(data)):
        missing_count = 0
        for c in range(cell_count):
            observed[c] = data[t, c] if data[t, c] == data[t, c] else 0
            missing_count += data[t, c] != data[t, c]
        # The Gram matrix is summed over the observed cells, or reduced by the missing ones.
        subtracts, count = 2 * missing_count < cell_count, np.uint64(0)
        for c in range(cell_count):
            indices[count] = c
            count += np.uint64((data[t, c] != data[t, c]) == subtracts)
        terms = _sum_outer_products(sides, indices[:count])
        matrix = view_items(observed, 0, (left.shape[1], right.shape[1]))
        by_row = compute_row_dots(right, matrix)
        for r in range(rank):
            for s in range(rank):
                grams[t, r, s] = gram[r, s] - terms[r, s] if subtracts else terms[r, s]
            weight = (ridge * missing_count / cell_count + MIN_RIDGE) * (gram[r, r].real + 1e-290)
            grams[t, r, r] += weight
            scores[t, r] = compute_inner_product(left[r], by_row[r]) + weight * prior[r]
        if solve:
            solve_vector(grams[t], scores[t])


@compile_kernel
def _sum_outer_products(sides: ArrayPair, cells: HostArray) -> HostArray:
    """Return the Gram matrix of the Khatri-Rao product's rows at the ascending ``cells``."""
    (left, right), i = sides, 0
    rank, width = right.shape
    total = allocate_zeros((rank, rank), left.dtype)
    for start in range(0, len(cells), _BLOCK_LENGTH):
        block = allocate_empty((rank, min(_BLOCK_LENGTH, len(cells) - start)), left.dtype)
        for k in range(block.shape[1]):
            while cells[start + k] >= (i + 1) * width:
                i += 1
            j = cells[start + k] - i * width
            for r in range(rank):
                block[r, k] = left[r, np.uint64(i)] * right[r, np.uint64(j)]
        product = compute_row_dots(block, block)
        for r in range(rank):
            for s in range(rank):
                total[r, s] += product[r, s]
    return total


@compile_shared_kernel
def fill_missing(
    data: HostArray,
    factors: HostArray,
    shape: HostArray,
    scores: HostArray,
    filled: HostArray,
    squared_norms: HostArray,
) -> None:
    """Write ``data`` to ``filled``, with the model at ``scores`` in its missing cells.

    Also writes the ``squared_norms`` of the observed cells.
    """
    sides = compute_sides(factors, shape, scores.shape[1])
    for t in range(len(data)):
        model, total = reconstruct_slice(sides, scores[t]), 0.0
        for c in range(data.shape[1]):
            value, estimate = data[t, c], model[c]
            is_missing = value != value
            filled[t, c] = estimate if is_missing else value
            total += 0.0 if is_missing else (value.conjugate() * value).real
        squared_norms[t] = total

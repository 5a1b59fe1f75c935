"""Small linear algebra for real and complex arrays alike.

Numba compiles each kernel for the dtype of its arguments, and ``conjugate`` is free on a real
value. A Gram matrix is ``F^H F``, so its systems read ``gram @ x = rhs``.
"""

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.arrays import allocate_empty, view_items
from polyadic.kernels.compiled.jit import compile_kernel
from polyadic.kernels.compiled.solvers import MIN_PIVOT


@compile_kernel
def compute_inner_product(left: HostArray, right: HostArray) -> complex:
    """Return ``conj(left) @ right``."""
    total = 0.0
    for i in range(len(left)):
        total += left[i].conjugate() * right[i]
    return total


@compile_kernel
def factorize_gram(gram: HostArray) -> HostArray:
    """Return ``gram = L D L^H`` as one matrix: ``-conj(L)`` below ``1 / D``, and ``-L.T`` above.

    ``L`` has a unit diagonal. A dependent component has zeros in its row and its column.
    """
    rank = len(gram)
    result = gram.copy()
    for s in range(rank):
        pivot = result[s, s].real
        inverse = 1 / pivot if pivot > MIN_PIVOT * gram[s, s].real else 0.0
        result[s, s] = inverse
        for r in range(s + 1, rank):
            ratio = result[s, r].conjugate() * inverse
            for k in range(np.uint64(r), np.uint64(rank)):
                result[r, k] -= ratio * result[s, k]
            result[r, s], result[s, r] = -ratio.conjugate(), -ratio
        for k in range(0 if inverse else s):
            result[s, k] = result[k, s] = 0.0
    return result


@compile_kernel
def solve_vector(gram: HostArray, vector: HostArray) -> None:
    """Overwrite ``vector`` with ``gram^-1 vector``; a dependent component gets zero."""
    terms, rank = factorize_gram(gram), len(gram)
    for r in range(rank):
        for s in range(r):
            vector[r] += terms[r, s].conjugate() * vector[s]
    for r in range(rank - 1, -1, -1):
        vector[r] *= terms[r, r]
        for s in range(r + 1, rank):
            vector[r] += terms[r, s].conjugate() * vector[s]


@compile_kernel
def multiply_modes(
    factors: HostArray, shape: HostArray, rank: int, start: int, stop: int
) -> HostArray:
    """Return the transposed Khatri-Rao product of the packed factors ``start:stop``.

    It is a view for one mode, and a column of ones for none.
    """
    offset, length = 0, 1
    for mode in range(stop):
        offset += rank * shape[mode]
        length *= shape[mode] if mode >= start else 1
    if stop == start + 1:
        return view_items(factors, offset - rank * length, (rank, length))
    rows, width = allocate_empty((rank, length), factors.dtype), 1
    for r in range(rank):
        rows[r, 0] = 1
    for mode in range(stop - 1, start - 1, -1):
        offset -= rank * shape[mode]
        for r in range(rank):
            for i in range(shape[mode] - 1, -1, -1):  # Row 0 comes last, as it overwrites the rest.
                value, first = factors[offset + r * shape[mode] + i], np.uint64(i * width)
                for j in range(np.uint64(width)):
                    rows[r, first + j] = value * rows[r, j]
        width *= shape[mode]
    return rows

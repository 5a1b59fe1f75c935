"""The kernels from which whole sweeps and tracker steps are compiled.

Factors are *packed*: transposed to R x I, and laid end to end in one vector. So one compiled
signature serves every order.
"""

from collections.abc import Sequence

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.arrays import allocate_empty, allocate_zeros, view_items
from polyadic.kernels.compiled.jit import compile_kernel
from polyadic.kernels.compiled.vectors import (
    WIDTH,
    load_vector,
    store_vector,
    sum_vector,
    to_vector,
)


def pack_factors(factors: Sequence[HostArray]) -> HostArray:
    """Return the packed vector of I x R factors."""
    dtype = np.result_type(np.float64, *factors)
    return np.concatenate([factor.T.ravel() for factor in factors], dtype=dtype)


def unpack_factors(packed: HostArray, shape: Sequence[int], rank: int) -> list[HostArray]:
    """Return views of a packed vector as I x R factors."""
    factors, start = [], 0
    for size in shape:
        factors.append(packed[start : start + rank * size].reshape(rank, size).T)
        start += rank * size
    return factors


@compile_kernel
def get_packed_factor(packed: HostArray, shape: HostArray, rank: int, mode: int) -> HostArray:
    """Return one R x I factor of a packed vector, as a view."""
    start = 0
    for k in range(mode):
        start += rank * shape[k]
    return view_items(packed, start, (rank, shape[mode]))


@compile_kernel
def compute_gram(factor: HostArray, gram: HostArray) -> None:
    """Write the Gram matrix of an R x I factor into ``gram``."""
    for r in range(len(factor)):
        for s in range(r + 1):
            gram[r, s] = gram[s, r] = compute_row_dot(factor, r, factor, s)


@compile_kernel
def compute_row_dot(left: HostArray, left_row: int, right: HostArray, right_row: int) -> float:
    """Return the inner product of ``left[left_row]`` and ``right[right_row]``."""
    total = to_vector(0.0)
    for i in range(0, left.shape[1], WIDTH):
        total = total + load_vector(left, left_row, i) * load_vector(right, right_row, i)
    return float(sum_vector(total))


@compile_kernel
def multiply_grams(grams: HostArray, skip: int) -> HostArray:
    """Return the entrywise product of a stack of Gram matrices, leaving out ``skip``."""
    result = allocate_empty((grams.shape[1], grams.shape[1]))
    for r in range(len(result)):
        for s in range(r + 1):
            product = 1.0
            for k in range(len(grams)):
                product *= grams[k, r, s] if k != skip else 1.0
            result[r, s] = result[s, r] = product
    return result


@compile_kernel
def compute_dot(left: HostArray, right: HostArray) -> float:
    """Return the inner product of two vectors."""
    total = 0.0
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@compile_kernel
def compute_packed_khatri_rao(
    packed: HostArray, shape: HostArray, rank: int, start: int, stop: int
) -> HostArray:
    """Return the transposed Khatri-Rao product of modes ``start:stop``; ones if there are none.

    For one mode it is a view.
    """
    if start == stop:
        rows = allocate_empty((rank, 1))
        for r in range(rank):
            rows[r, 0] = 1
        return rows
    rows = get_packed_factor(packed, shape, rank, start)
    for mode in range(start + 1, stop):
        factor, size = get_packed_factor(packed, shape, rank, mode), shape[mode]
        wider = allocate_empty((rank, rows.shape[1] * size))
        for r in range(rank):
            for j in range(rows.shape[1]):
                for i in range(0, size, WIDTH):  # The next ``j`` overwrites the padding.
                    store_vector(wider, r, j * size + i, rows[r, j] * load_vector(factor, r, i))
        rows = wider
    return rows


@compile_kernel
def multiply_small(rows: HostArray, matrix: HostArray, width: int) -> HostArray:
    """Return ``rows @ matrix[:, :width]``, for a matrix that fits the cache, without packing."""
    result, last = allocate_empty((len(rows), width)), np.uint64(len(rows) - 1)
    for top in range(0, len(rows), 6):
        # The sums of up to six rows stay in registers. An odd last row is computed twice.
        r0, r2, r4 = np.uint64(top), np.uint64(top + 2), np.uint64(top + 4)
        r1, r3 = min(np.uint64(top + 1), last), min(np.uint64(top + 3), last)
        r5 = min(np.uint64(top + 5), last)
        for i in range(0, width, WIDTH):
            sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = to_vector(0.0)
            for k in range(np.uint64(len(matrix))):
                cells = load_vector(matrix, k, i)
                sum0, sum1 = sum0 + rows[r0, k] * cells, sum1 + rows[r1, k] * cells
                if r2 <= last:
                    sum2, sum3 = sum2 + rows[r2, k] * cells, sum3 + rows[r3, k] * cells
                if r4 <= last:
                    sum4, sum5 = sum4 + rows[r4, k] * cells, sum5 + rows[r5, k] * cells
            # A group that was skipped stores zeros in the last row, which a later store replaces.
            store_vector(result, r5, i, sum5)
            store_vector(result, min(r4, last), i, sum4)
            store_vector(result, r3, i, sum3)
            store_vector(result, min(r2, last), i, sum2)
            store_vector(result, r1, i, sum1)
            store_vector(result, r0, i, sum0)
    return result


@compile_kernel
def finish_mttkrp(
    partial: HostArray, packed: HostArray, shape: HostArray, start: int, stop: int, mode: int
) -> HostArray:
    """Finish the R x I MTTKRP of ``mode`` from ``partial``, which has modes ``start:stop`` left."""
    if stop - start == 1:
        return partial
    rank, size = len(partial), shape[mode]
    before = compute_packed_khatri_rao(packed, shape, rank, start, mode)
    after = compute_packed_khatri_rao(packed, shape, rank, mode + 1, stop)
    width = after.shape[1]
    result = allocate_zeros((rank, size))
    for r in range(rank):
        for i in range(0, size, WIDTH if width == 1 else 1):
            total = to_vector(0.0)
            if width == 1:
                for j in range(before.shape[1]):
                    total = total + before[r, j] * load_vector(partial, r, j * size + i)
                store_vector(result, r, i, total * after[r, 0])
            else:
                for j in range(before.shape[1]):
                    for k in range(0, width, WIDTH):
                        cells = load_vector(partial, r, (j * size + i) * width + k)
                        total = total + cells * (before[r, j] * load_vector(after, r, k))
                result[r, i] = sum_vector(total)
    return result

"""The polar factors of many small matrices. The rows of all samples are stacked in one array."""

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.jit import compile_kernel
from polyadic.kernels.compiled.packed import multiply_small
from polyadic.kernels.compiled.vectors import WIDTH, load_vector, store_vector, to_vector

#: This many samples are diagonalised together, one in each SIMD lane.
BLOCK_SAMPLES = 32
MAX_JACOBI_SWEEPS = 30
#: Eigenvalues below this fraction of their sum are rounding error.
NULL_EIGENVALUE = 1e-14


@compile_kernel
def compute_polar_factors(
    products: HostArray, offsets: HostArray, scores: HostArray, coordinates: HostArray
) -> HostArray:
    """Return the stacked ``P_k = M_k (M_k' M_k)^(-1/2)``, for ``M_k = Z_k diag(a_k) H'``.

    ``Z_k`` is ``products[offsets[k]:offsets[k + 1]]``, ``a_k`` is ``scores[k]`` and ``coordinates``
    is ``H'``. ``P_k`` is zero on the null space of ``M_k``.
    """
    sample_count, rank = scores.shape
    bases, targets = np.empty(products.shape), np.empty(products.shape)
    left, right = np.empty((rank, rank)), np.empty((rank, rank))
    result = np.empty((rank, rank))
    for first in range(0, sample_count, BLOCK_SAMPLES):
        lane_count = min(BLOCK_SAMPLES, sample_count - first)
        grams = np.zeros((rank * rank, -(-lane_count // WIDTH) * WIDTH))
        for lane in range(lane_count):
            start, stop = offsets[first + lane], offsets[first + lane + 1]
            for r in range(rank):
                for s in range(rank):
                    right[r, s] = scores[first + lane, r] * coordinates[r, s]
            _multiply_rows(products, start, stop, right, targets)
            _compute_gram(targets, start, stop, result)
            for r in range(rank):
                for s in range(rank):
                    grams[r * rank + s, lane] = result[r, s]
        vectors = _diagonalize(grams, rank)
        for lane in range(lane_count):
            trace = 0.0
            for r in range(rank):
                trace += grams[r * rank + r, lane]
            for r in range(rank):
                value = grams[r * rank + r, lane]
                scale = 1 / np.sqrt(value) if value > NULL_EIGENVALUE * trace else 0.0
                for s in range(rank):
                    right[r, s] = vectors[r * rank + s, lane]
                    left[s, r] = scale * right[r, s]
            _multiply_rows(left, min(lane, 0), rank, right, result)
            _multiply_rows(targets, offsets[first + lane], offsets[first + lane + 1], result, bases)
    return bases


@compile_kernel
def project_samples(values: HostArray, offsets: HostArray, bases: HostArray) -> HostArray:
    """Return ``P_k' X_k`` for each sample, as a three-way array."""
    rank, width = bases.shape[1], values.shape[1]
    projections = np.empty((len(offsets) - 1, rank, width))
    for k in range(len(projections)):
        start, stop = offsets[k], offsets[k + 1]
        transposed = np.empty((rank, stop - start))
        for r in range(rank):
            for row in range(stop - start):
                transposed[r, row] = bases[start + row, r]
        product = multiply_small(transposed, values[start:stop], width)
        for r in range(rank):
            for i in range(0, width, WIDTH):
                store_vector(projections[k], r, i, load_vector(product, r, i))
    return projections


@compile_kernel
def _multiply_rows(
    left: HostArray, start: int, stop: int, right: HostArray, product: HostArray
) -> None:
    """``product[start:stop] = left[start:stop] @ right``."""
    for i in range(0, right.shape[1], WIDTH):
        for row in range(np.uint64(start), np.uint64(stop)):
            total = to_vector(0.0)
            for s in range(np.uint64(len(right))):
                total = total + left[row, s] * load_vector(right, s, i)
            store_vector(product, row, i, total)


@compile_kernel
def _compute_gram(matrix: HostArray, start: int, stop: int, gram: HostArray) -> None:
    """``gram[:] = matrix[start:stop].T @ matrix[start:stop]``."""
    for r in range(np.uint64(len(gram))):
        for i in range(0, len(gram), WIDTH):
            total = to_vector(0.0)
            for row in range(np.uint64(start), np.uint64(stop)):
                total = total + matrix[row, r] * load_vector(matrix, row, i)
            store_vector(gram, r, i, total)


@compile_kernel
def _diagonalize(grams: HostArray, rank: int) -> HostArray:
    """Run cyclic Jacobi on the upper triangle of the flattened matrix in each column of ``grams``.

    The diagonals become the eigenvalues. The result has the eigenvectors as rows, in that layout.
    """
    lane_count = grams.shape[1]
    vectors, angles = np.zeros(grams.shape), np.empty((2, lane_count))
    for r in range(rank):
        for lane in range(lane_count):
            vectors[r * rank + r, lane] = 1.0
    for _ in range(MAX_JACOBI_SWEEPS):
        large_count = 0
        for p in range(rank):
            for q in range(p + 1, rank):
                large_count += _annihilate(
                    grams[p * rank + p], grams[q * rank + q], grams[p * rank + q], angles
                )
                for s in range(rank):
                    if s != p and s != q:
                        first, second = min(s, p) * rank + max(s, p), min(s, q) * rank + max(s, q)
                        _rotate_rows(grams, first, second, angles)
                    _rotate_rows(vectors, p * rank + s, q * rank + s, angles)
        if not large_count:
            break
    return vectors


@compile_kernel
def _annihilate(first: HostArray, second: HostArray, off: HostArray, angles: HostArray) -> int:
    """Diagonalise the 2 x 2 matrices ``[[first, off], [off, second]]``, and store the rotations.

    Returns how many were too far from diagonal for quadratic convergence to end the iteration.
    """
    large_count = 0
    for lane in range(len(off)):
        gap, value = second[lane] - first[lane], off[lane]
        large_count += value * value > 1e-14 * abs(first[lane] * second[lane]) + 1e-200
        root = np.sqrt(gap * gap + 4 * value * value) + 1e-150
        tangent = 2 * value / (gap + np.copysign(root, gap))
        cosine = 1 / np.sqrt(1 + tangent * tangent)
        angles[0, lane], angles[1, lane] = cosine, tangent * cosine
        first[lane] -= tangent * value
        second[lane] += tangent * value
        off[lane] = 0.0
    return large_count


@compile_kernel
def _rotate_rows(matrix: HostArray, first: int, second: int, angles: HostArray) -> None:
    for i in range(0, matrix.shape[1], WIDTH):
        cosine, sine = load_vector(angles, 0, i), load_vector(angles, 1, i)
        x, y = load_vector(matrix, first, i), load_vector(matrix, second, i)
        store_vector(matrix, first, i, cosine * x - sine * y)
        store_vector(matrix, second, i, sine * x + cosine * y)

"""Leading singular vectors of a tensor's unfoldings."""

from collections.abc import Sequence
from math import prod

import numpy as np

from polyadic.kernels.arrays import HostArray, to_double, to_host
from polyadic.kernels.contract import iterate_chunks
from polyadic.kernels.products import multiply_matrices, sum_in_parallel
from polyadic.kernels.solve import (
    compute_leading_eigenvectors,
    compute_peak_signs,
    normalize_with_gram,
)
from polyadic.tensors.base import Tensor

#: The sketch of a very long mode is made narrower, to about this many cells.
SKETCH_CELLS = 1 << 23


def compute_array_vectors(
    array: HostArray, axis: int, count: int, *, exact: bool = False
) -> HostArray:
    """Return the vectors of a C-ordered array, unfolding only a small chunk at a time."""
    size = array.shape[axis]
    if array.size // size < size and array.size <= 2 * SKETCH_CELLS:
        return _compute_from_transpose(np.moveaxis(array, axis, 0).reshape(size, -1), count, exact)
    view = array.reshape(prod(array.shape[:axis]), size, -1).transpose(0, 2, 1)
    chunks = list(iterate_chunks(view.shape[:2], max((1 << 18) // size, 64)))

    def multiply(vectors: HostArray | None) -> HostArray:
        def multiply_chunk(chunk: tuple[slice, ...]) -> HostArray:
            fibres = to_double(view[chunk].reshape(-1, size))
            adjoint = fibres.conj().T
            return np.asarray((adjoint if vectors is None else vectors.T @ adjoint) @ fibres)

        return np.asarray(sum_in_parallel(multiply_chunk, chunks)).T

    return compute_leading_eigenvectors(multiply, size, count, exact=exact)


def _compute_from_transpose(unfolding: HostArray, count: int, exact: bool) -> HostArray:
    """Return the vectors of a tall matrix from those of its transpose, which cost less."""
    right = compute_array_vectors(np.ascontiguousarray(unfolding), 1, count, exact=exact)
    left, norms, gram = normalize_with_gram(multiply_matrices(to_double(unfolding), right.conj()))
    if not norms.all():
        return np.eye(len(left), 1)
    # These are orthogonal up to rounding, which one Cholesky QR step removes.
    left = multiply_matrices(left, np.linalg.inv(np.linalg.cholesky(gram)).T)
    return np.asarray(left * compute_peak_signs(left))


def compute_sketched_vectors(tensor: Tensor, mode: int, count: int) -> HostArray:
    """Return the vectors of a random projection of the other modes, made in one pass."""
    widths = _choose_sketch_widths(tensor.shape, mode, count)
    sketch = tensor.project(
        {k: _draw_gaussian_basis(k, tensor.shape[k], w) for k, w in widths.items()}
    )
    return compute_array_vectors(np.ascontiguousarray(sketch), mode, count)


def create_sketch_bases(
    shape: Sequence[int], count: int
) -> tuple[dict[int, HostArray], list[dict[int, int]]]:
    """Return a Gaussian matrix for each mode, and how many columns of each a mode's sketch uses."""
    widths = [_choose_sketch_widths(shape, mode, count) for mode in range(len(shape))]
    widest = [max(used.get(k, 0) for used in widths) for k in range(len(shape))]
    return {k: _draw_gaussian_basis(k, size, widest[k]) for k, size in enumerate(shape)}, widths


def _choose_sketch_widths(shape: Sequence[int], mode: int, count: int) -> dict[int, int]:
    others = {k: size for k, size in enumerate(shape) if k != mode}
    columns = min(12 * count, max(count + 4, SKETCH_CELLS // shape[mode]), prod(others.values()))
    width = next(w for w in range(4, columns + 5) if _count_cells(others, w) >= columns)
    return {k: width for k, size in others.items() if size > width}


def _draw_gaussian_basis(mode: int, size: int, width: int) -> HostArray:
    """Return a mode's random matrix; a narrower one is the first columns of a wider one."""
    return np.random.default_rng([mode, 7919]).standard_normal((width, size)).T


def compute_matrix_vectors(matrix: Tensor, mode: int, count: int) -> HostArray:
    """Return the exact vectors of a matrix, through products with it alone."""
    size = matrix.shape[mode]

    def multiply(vectors: HostArray | None) -> HostArray:
        if vectors is None:
            eye = np.eye(size)
            return np.hstack([multiply(eye[:, start : start + 64]) for start in range(0, size, 64)])
        image = matrix.mttkrp(1 - mode, [matrix.to_device(vectors)] * 2)
        return to_host(matrix.mttkrp(mode, [image] * 2))

    return compute_leading_eigenvectors(multiply, size, count, exact=True)


def _count_cells(sizes: dict[int, int], width: int) -> int:
    return prod(min(size, width) for size in sizes.values())

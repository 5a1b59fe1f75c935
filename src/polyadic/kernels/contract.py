"""Contractions of a dense array with factor matrices, without unfolding or copying it."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from math import prod

import numpy as np

from polyadic.kernels.arrays import Array, cast_array, disable_autocast, get_namespace, is_complex
from polyadic.kernels.products import multiply_matrices

#: Scratch space may take this fraction of the array's cells, or MIN_SCRATCH_CELLS if that is more.
SCRATCH_FRACTION = 0.15
MIN_SCRATCH_CELLS = 1_800_000


def compute_hadamard(matrices: Sequence[Array], skip: int | None = None) -> Array:
    """Return the entrywise product of ``matrices``, leaving out the one at ``skip``."""
    result = None
    for index, matrix in enumerate(matrices):
        if index != skip:
            result = matrix if result is None else result * matrix
    return result


def compute_khatri_rao(factors: Sequence[Array]) -> Array:
    """Return the transposed Khatri-Rao product, R x (I_1 ... I_k), last index fastest."""
    rows = factors[0].T
    for factor in factors[1:]:
        left, right = _to_row_major(rows), _to_row_major(factor.T)
        rows = (left[:, :, None] * right[:, None, :]).reshape(rows.shape[0], -1)
    return rows


def reconstruct_array(factors: Sequence[Array]) -> Array:
    """Return the full array ``sum_r a_r o b_r o ...`` of two or more factors."""
    shape = tuple(factor.shape[0] for factor in factors)
    split = find_balanced_split(shape)
    left, right = compute_khatri_rao(factors[:split]), compute_khatri_rao(factors[split:])
    with disable_autocast(left):
        return multiply_matrices(left.T, right).reshape(shape)


def find_balanced_split(shape: Sequence[int]) -> int:
    """Return the axis at which a split makes the array the most nearly square matrix."""
    return min(range(1, max(len(shape), 2)), key=lambda k: prod(shape[:k]) + prod(shape[k:]))


def compute_scratch_size(cell_count: int) -> float:
    """Return how many cells of scratch space a job on ``cell_count`` cells may use."""
    return max(SCRATCH_FRACTION * cell_count, MIN_SCRATCH_CELLS)


def iterate_chunks(shape: Sequence[int], cell_count: int) -> Iterator[tuple[slice, ...]]:
    """Split a C-ordered array into contiguous chunks of at most ``cell_count`` cells."""
    steps = [max(1, cell_count // prod(shape[axis + 1 :])) for axis in range(len(shape))]
    return iterate_tiles(shape, steps)


def iterate_tiles(shape: Sequence[int], steps: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Split an array into tiles of shape ``steps``, in C order."""
    spans = [
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, steps, strict=True)
    ]
    return product(*spans)


def compute_mode_products(array: Array, bases: Mapping[int, Array]) -> Array:
    """Contract each axis in ``bases`` of a C-ordered array with its conjugated I x K basis."""
    shape = tuple(array.shape)
    axes = sorted(bases, key=lambda axis: bases[axis].shape[1] / shape[axis])
    if len(axes) < 2:
        return _multiply_mode(array, axes[0], bases[axes[0]]) if axes else array
    first_result = prod(shape) // shape[axes[0]] * bases[axes[0]].shape[1]
    # Slabs that fit a CPU's cache would cost a GPU thousands of launches.
    is_host = isinstance(array, np.ndarray)
    max_cells = MIN_SCRATCH_CELLS if is_host else int(compute_scratch_size(prod(shape)))
    if first_result <= max_cells or shape[0] == 1:
        for axis in axes:
            array = _multiply_mode(array, axis, bases[axis])
        return array
    inner = {axis: basis for axis, basis in bases.items() if axis}
    step = max(1, max_cells // 2 * shape[0] // prod(shape))
    slabs = [slice(start, start + step) for start in range(0, shape[0], step)]
    if 0 not in bases:
        return get_namespace(array).concat(
            [compute_mode_products(array[rows], inner) for rows in slabs]
        )
    return sum(
        _multiply_mode(compute_mode_products(array[r], inner), 0, bases[0][r]) for r in slabs
    )


def _multiply_mode(array: Array, axis: int, basis: Array) -> Array:
    shape = tuple(array.shape)
    before, after = prod(shape[:axis]), prod(shape[axis + 1 :])
    array = cast_array(array, basis.dtype) if is_complex(basis) > is_complex(array) else array
    basis = cast_array(basis.conj(), array.dtype)
    if after == 1:
        result = multiply_matrices(array.reshape(before, shape[axis]), basis)
    else:
        result = multiply_matrices(basis.T, array.reshape(before, shape[axis], after))
    return result.reshape(*shape[:axis], basis.shape[1], *shape[axis + 1 :])


def _to_row_major(matrix: Array) -> Array:
    return matrix.reshape(-1).reshape(matrix.shape)

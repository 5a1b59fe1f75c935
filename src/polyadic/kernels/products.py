"""Large matrix products, split among our own threads while BLAS is limited to one.

BLAS wakes its threads for each product and lets them spin afterwards, which takes the cores
from compiled kernels. It also runs a batch of products on a single thread.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from polyadic.kernels.arrays import Array
from polyadic.kernels.threads import (
    count_useful_threads,
    map_parallel,
    single_blas_thread,
    split_evenly,
)

#: Another thread pays from this many multiplications, or a tenth as many cells read.
MIN_THREAD_WORK = 2_000_000
#: A smaller array is not worth the call to the compiled kernel.
MIN_COMPILED_CELLS = 1 << 17
#: The compiled kernel is faster than BLAS for a left operand of up to this many rows.
MAX_THIN_HEIGHT = 100
_COMPILED = ContextVar("compiled", default=False)


@contextmanager
def enable_compiled_passes() -> Iterator[None]:
    """In this block and thread, passes over NumPy arrays load Numba, for its faster kernel."""
    token = _COMPILED.set(True)
    try:
        with single_blas_thread:
            yield
    finally:
        _COMPILED.reset(token)


def are_passes_compiled() -> bool:
    """Return whether the caller is inside `enable_compiled_passes`."""
    return _COMPILED.get()


def uses_compiled_pass(array: Array) -> bool:
    """Return whether a pass over ``array`` should use the compiled kernel."""
    is_real_host = isinstance(array, np.ndarray) and array.dtype.char in "fd"
    return is_real_host and array.size >= MIN_COMPILED_CELLS and _COMPILED.get()


def multiply_matrices(left: Array, right: Array) -> Array:
    """Return ``left @ right``, where ``left`` is a matrix and ``right`` one or a stack of them."""
    if not isinstance(right, np.ndarray) or left.size + right.size < MIN_THREAD_WORK // 100:
        return left @ right
    (height, depth), width = left.shape, right.shape[-1]
    is_thin = height <= MAX_THIN_HEIGHT and right.ndim == 2 and left.dtype == right.dtype
    if is_thin and right.flags.forc and uses_compiled_pass(right):
        from polyadic.kernels.compiled.thin import compute_thin_product

        return compute_thin_product(
            left, right[None] if right.flags.c_contiguous else right.T[..., None]
        )
    part_count = _choose_part_count(right.size * height + 10 * (left.size + right.size))
    if part_count == 1:
        return left @ right
    if right.ndim == 2 and depth > 8 * max(height, width):
        return sum_in_parallel(
            lambda span: left[:, span] @ right[span], split_evenly(depth, part_count)
        )
    out = np.empty((*right.shape[:-2], height, width), np.result_type(left, right))
    if right.ndim == 3 and len(right) >= 4 * part_count:
        map_parallel(
            lambda span: np.matmul(left, right[span], out[span]),
            split_evenly(len(right), part_count),
        )
    elif height > width:
        map_parallel(
            lambda span: np.matmul(left[span], right, out[..., span, :]),
            split_evenly(height, part_count),
        )
    else:
        map_parallel(
            lambda span: np.matmul(left, right[..., span], out[..., span]),
            split_evenly(width, part_count),
        )
    return out


def multiply_stacks(left: Array, right: Array) -> Array:
    """Return ``left @ right`` for two stacks of equal length, one of which is of vectors."""
    if not isinstance(left, np.ndarray) or left.size + right.size < MIN_THREAD_WORK // 5:
        return left @ right
    part_count = min(_choose_part_count(10 * (left.size + right.size)), len(left))
    out = np.empty((*left.shape[:2], right.shape[2]), np.result_type(left, right))
    spans = split_evenly(len(left), part_count)
    map_parallel(lambda span: np.matmul(left[span], right[span], out[span]), spans)
    return out


def scale_columns(matrix: Array, scale: Array) -> None:
    """Multiply each column of ``matrix`` by its entry of ``scale``, in place."""
    part_count = _choose_part_count(10 * matrix.size) if isinstance(matrix, np.ndarray) else 1

    def scale_rows(span: slice) -> None:
        part = matrix[span]
        part *= scale

    map_parallel(scale_rows, split_evenly(len(matrix), part_count))


def sum_in_parallel[Item](function: Callable[[Item], Array], items: Sequence[Item]) -> Array:
    """Return the sum of ``function(item)`` over the items, holding one running sum per thread."""
    if len(items) == 1:
        return function(items[0])
    spans = split_evenly(
        len(items), min(len(items), _choose_part_count(len(items) * MIN_THREAD_WORK))
    )
    return sum(map_parallel(lambda span: sum(map(function, items[span])), spans))


def _choose_part_count(work: int) -> int:
    return count_useful_threads(work, MIN_THREAD_WORK) if single_blas_thread.is_active else 1

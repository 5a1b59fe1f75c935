"""The dimension tree: every dense MTTKRP in NumPy, PyTorch or CuPy goes through here.

Partial products keep the component axis first, because BLAS is up to three times faster on
``K' X`` than on ``X' K`` when ``K`` is thin.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import combinations
from math import prod
from operator import is_

import numpy as np

from polyadic.kernels.arrays import Array, cast_array, get_namespace, is_complex, to_double
from polyadic.kernels.contract import compute_khatri_rao, compute_scratch_size
from polyadic.kernels.products import (
    are_passes_compiled,
    multiply_matrices,
    multiply_stacks,
    uses_compiled_pass,
)

#: The axes before a long one join its pass up to this many cells, each of which is a read stream.
MAX_SLAB_COUNT = 16


class DimensionTree:
    """MTTKRPs of one C-ordered array, sharing passes over the data between modes.

    One GEMM contracts a run of adjacent axes with their factors. That partial product then
    serves every other axis until a factor in the run is replaced, in the next sweep too.
    Factors are compared by identity, so callers must not modify one in place.

    ``cycle`` is the order in which the axes will be requested.
    """

    def __init__(self, shape: Sequence[int], cycle: Sequence[int]) -> None:
        self._shape = tuple(shape)
        self._cycle = tuple(cycle)
        self._run = (0, 0)
        self._used: Sequence[Array] = ()
        self._partial: Array = None

    @property
    def nbytes(self) -> int:
        """The size of the partial product that is being kept."""
        return 0 if self._partial is None else int(self._partial.nbytes)

    def mttkrp(self, read: Callable[[], Array], axis: int, factors: Sequence[Array]) -> Array:
        """Return the unfolding along ``axis`` times the others' conjugated Khatri-Rao product.

        For a real array, the factors must be all real or all complex. ``read`` returns the array,
        and is called only if the partial product is out of date.
        """
        start, stop = self._run
        if (
            start == stop
            or start <= axis < stop
            or not all(map(is_, self._used, factors[start:], strict=False))
        ):
            run = _plan_contractions(self._shape, factors[axis - 1].shape[1], self._cycle)[axis]
            array, is_real = read(), not is_complex(factors[axis - 1])
            if self._is_single_use(axis, run) and is_real and uses_compiled_pass(array):
                return _contract_around(array, axis, factors)
            if run is None:
                return self._compute_in_halves(array, axis, factors)
            start, stop = run
            cell_count = prod(self._shape[:start] + self._shape[stop:])
            buffer = self._release_partial(cell_count * factors[axis - 1].shape[1])
            self._partial = _contract_run(array, start, stop, factors, buffer)
            self._run, self._used = run, factors[start:stop]
        partial = self._partial
        if axis < start:
            partial = (
                contract_partial(partial, (), factors[stop:]) if stop < len(factors) else partial
            )
            before, after = factors[:axis], factors[axis + 1 : start]
        else:
            partial = contract_partial(partial, factors[:start], ()) if start else partial
            before, after = factors[stop:axis], factors[axis + 1 :]
        result = contract_partial(partial, before, after).T
        if is_complex(result):
            return to_double(result)
        return cast_array(result, factors[axis - 1].dtype)

    def _is_single_use(self, axis: int, run: tuple[int, int] | None) -> bool:
        """Whether ``axis`` is a long inner one, whose ``run`` would serve no other axis."""
        shape, following = self._shape, (2 * self._cycle)[self._cycle.index(axis) + 1]
        is_unshared = run is None or (run == (axis + 1, len(shape)) and following > axis)
        is_long = prod(shape[:axis]) <= MAX_SLAB_COUNT and shape[axis] > prod(shape[axis + 1 :])
        return is_unshared and is_long and 0 < axis < len(shape) - 1

    def _release_partial(self, cell_count: int) -> Array:
        """Drop the partial product, and return ``cell_count`` cells of its memory if reusable.

        Page faults on new memory are slow, and a Dask worker maps new pages for each large array.
        """
        old, self._run, self._partial = self._partial, (0, 0), None
        is_returned = len(self._used) == len(self._shape) - 1
        is_real_host = isinstance(old, np.ndarray) and not is_complex(old)
        if is_returned or not (is_real_host and are_passes_compiled()):
            return None
        allocation = old if old.base is None else old.base
        return allocation.reshape(-1)[:cell_count] if allocation.size >= cell_count else None

    def _compute_in_halves(self, array: Array, axis: int, factors: Sequence[Array]) -> Array:
        """Halve the columns when every partial product would exceed the scratch space."""
        rank = factors[axis - 1].shape[1]
        factors = [*factors[:axis], factors[axis - 1], *factors[axis + 1 :]]  # That one is unused.
        halves = [
            self.mttkrp(lambda: array, axis, [factor[:, columns] for factor in factors])
            for columns in (slice(rank // 2), slice(rank // 2, rank))
        ]
        return get_namespace(array).concat(halves, axis=1)


def _contract_around(array: Array, axis: int, factors: Sequence[Array]) -> Array:
    """Return the MTTKRP from one compiled pass, with no partial product to write and reread."""
    from polyadic.kernels.compiled.thin import compute_thin_product

    rows = cast_array(compute_khatri_rao([*factors[:axis], *factors[axis + 1 :]]), array.dtype)
    fibers = array.reshape(prod(array.shape[: axis + 1]), -1, 1)
    return cast_array(compute_thin_product(rows, fibers).T, factors[axis - 1].dtype)


def _contract_run(
    array: Array, start: int, stop: int, factors: Sequence[Array], buffer: Array
) -> Array:
    """Contract axes ``start:stop``; the result is R x (cells before) x (cells after)."""
    rows = compute_khatri_rao(factors[start:stop]).conj()
    if is_complex(rows) and not is_complex(array):
        parts = get_namespace(rows).concat([rows.real, rows.imag])
        products = _multiply_run(array, start, stop, parts, None)
        return products[: len(rows)] + 1j * products[len(rows) :]
    return _multiply_run(array, start, stop, rows, buffer)


def _multiply_run(array: Array, start: int, stop: int, rows: Array, buffer: Array) -> Array:
    rows = cast_array(rows, array.dtype)
    if uses_compiled_pass(array):
        from polyadic.kernels.compiled.thin import compute_thin_product

        stack = array.reshape(prod(array.shape[:start]), rows.shape[1], -1)
        return compute_thin_product(rows, stack, buffer)
    if stop == array.ndim:
        return multiply_matrices(rows, array.reshape(-1, rows.shape[1]).T)
    if start == 0:
        return multiply_matrices(rows, array.reshape(rows.shape[1], -1))
    return multiply_matrices(
        rows, array.reshape(prod(array.shape[:start]), rows.shape[1], -1)
    ).swapaxes(0, 1)


def contract_partial(partial: Array, before: Sequence[Array], after: Sequence[Array]) -> Array:
    """Contract each component of ``partial`` with its columns of leading and trailing factors."""
    rank = partial.shape[0]
    if after:
        rows = cast_array(compute_khatri_rao(after).conj(), partial.dtype)
        stack = partial.reshape(rank, -1, rows.shape[1])
        partial = multiply_stacks(stack, rows[:, :, None])[:, :, 0]
    if before:
        rows = cast_array(compute_khatri_rao(before).conj(), partial.dtype)
        stack = partial.reshape(rank, rows.shape[1], -1)
        partial = multiply_stacks(rows[:, None, :], stack)[:, 0, :]
    return partial


@lru_cache(maxsize=256)
def _plan_contractions(
    shape: tuple[int, ...], rank: int, cycle: tuple[int, ...]
) -> tuple[tuple[int, int] | None, ...]:
    """Choose for each axis the run that costs least per mode served, or None if none fits."""
    cell_count = prod(shape)
    scratch = compute_scratch_size(cell_count) * min(max(rank / 16, 1), 10)

    def estimate_cost(axis: int, start: int, stop: int) -> float:
        run, after = prod(shape[start:stop]), prod(shape[stop:])
        partial, rows = rank * cell_count / run, rank * run * (stop - start > 1)
        if start <= axis < stop or (partial + rows > scratch and rank > 1):
            return float("inf")
        upcoming = (2 * cycle)[cycle.index(axis) :]
        served = next(k for k, other in enumerate(upcoming) if start <= other < stop)
        # Relative cost of the pass: a run in the middle is a batch of products, which are slow
        # when they are narrow.
        stride = 1.0 if start == 0 or stop == len(shape) else 1.2 + 30 / after
        traffic = cell_count * stride * (1 + rank / 24) + 8 * rows + (6 + 2 * served) * partial
        return traffic / served

    def choose_run(axis: int) -> tuple[int, int] | None:
        cost, run = min(
            (estimate_cost(axis, *run), run) for run in combinations(range(len(shape) + 1), 2)
        )
        return run if cost < float("inf") else None

    return tuple(map(choose_run, range(len(shape))))

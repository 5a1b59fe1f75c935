"""Complete dense data, in memory or on a GPU."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from polyadic.kernels.arrays import (
    Array,
    HostArray,
    cast_array,
    disable_autocast,
    get_namespace,
    is_complex,
    move_to_device,
    square_magnitudes,
    to_double,
    to_host,
)
from polyadic.kernels.contract import compute_mode_products, iterate_chunks, reconstruct_array
from polyadic.kernels.products import sum_in_parallel
from polyadic.kernels.tree import DimensionTree
from polyadic.tensors.base import Tensor
from polyadic.tensors.loss_pass import LossQuery, compute_array_loss
from polyadic.tensors.spectrum import compute_array_vectors


class DenseTensor(Tensor):
    """A real or complex floating-point array, used in place in whatever order its axes are stored.

    ``norm`` is NaN or infinite if a cell is.
    """

    def __init__(self, array: Array, norm: float | None = None) -> None:
        self.shape = tuple(array.shape)
        self.dtype = np.dtype(f"{'c' if is_complex(array) else 'f'}{array.dtype.itemsize}")
        self._modes = get_storage_order(array)
        self._axes = [self._modes.index(mode) for mode in range(array.ndim)]
        stored = get_namespace(array).permute_dims(array, self._modes)
        stored = stored.reshape(-1).reshape(stored.shape)
        stored = np.ascontiguousarray(stored) if isinstance(stored, np.ndarray) else stored
        self._read: Callable[[], Array] = lambda: stored
        self._prototype = stored.reshape(-1)[
            :0
        ]  # It has the library, device and dtype of the data.
        self._tree = DimensionTree(stored.shape, self._axes)
        self.norm = compute_frobenius_norm(stored) if norm is None else norm

    @property
    def array(self) -> Array:
        """The data, with its modes in order."""
        return get_namespace(self._prototype).permute_dims(self._read(), tuple(self._axes))

    def mttkrp(self, mode: int, factors: Sequence[Array]) -> Array:
        with disable_autocast(self._prototype):
            return self._tree.mttkrp(
                self._read, self._axes[mode], [factors[k] for k in self._modes]
            )

    def project(self, bases: Mapping[int, HostArray]) -> HostArray:
        by_axis = {self._axes[mode]: self.to_device(basis) for mode, basis in bases.items()}
        with disable_autocast(self._prototype):
            return to_host(compute_mode_products(self._read(), by_axis)).transpose(self._axes)

    def scale_values(self, factor: complex) -> DenseTensor:
        return DenseTensor(self.array * factor)

    def compute_row_norms(self, mode: int) -> HostArray:
        stored, axis = self._read(), self._axes[mode]
        others = tuple(k for k in range(stored.ndim) if k != axis)
        squares = np.zeros(self.shape[mode])
        for chunk in iterate_chunks(stored.shape, get_chunk_size(stored)):
            squares[chunk[axis]] += to_host(
                get_namespace(stored).sum(square_magnitudes(stored[chunk]), axis=others)
            )
        return np.sqrt(squares)

    def compute_residual(
        self, factors: Sequence[Array], observed: DenseTensor | None = None
    ) -> float:
        """Return the exact residual, on the cells where ``observed`` is 1 if that is given."""
        stored = self._read()
        # The stride of a mode of length one is arbitrary, so the two storage orders may differ.
        xp = get_namespace(stored)
        pattern = None if observed is None else xp.permute_dims(observed.array, self._modes)
        by_axis = [cast_array(factors[mode], stored.dtype) for mode in self._modes]

        def compute_squares(chunk: tuple[slice, ...]) -> Array:
            difference = reconstruct_array(
                [factor[rows] for factor, rows in zip(by_axis, chunk, strict=True)]
            )
            difference -= stored[chunk]
            if pattern is not None:
                difference *= pattern[chunk]
            return _sum_squares(difference.reshape(-1))

        chunks = list(iterate_chunks(stored.shape, get_chunk_size(stored)))
        return math.sqrt(_sum_chunks(compute_squares, chunks, stored))

    def compute_loss(self, query: LossQuery, factors: Sequence[HostArray]) -> list[HostArray]:
        return compute_array_loss(self._read(), self._axes, query, factors)

    def compute_singular_vectors(self, mode: int, count: int, *, exact: bool = False) -> HostArray:
        if self.get_host_array() is None or (not exact and self.sketches_vectors(mode, count)):
            return super().compute_singular_vectors(mode, count, exact=exact)
        return compute_array_vectors(self._read(), self._axes[mode], count, exact=exact)

    def sketches_vectors(self, mode: int, count: int) -> bool:
        size = self.shape[mode]
        max_work = 1 << (21 if size > 16 * count else 28)
        is_expensive = size > 4 * count and self.cell_count * size > max_work
        return is_expensive or not isinstance(self._prototype, np.ndarray)

    def take(self, mode: int, rows: HostArray) -> DenseTensor:
        xp = get_namespace(self._prototype)
        stored = xp.take(self._read(), self.to_device(np.asarray(rows)), axis=self._axes[mode])
        return DenseTensor(xp.permute_dims(stored, tuple(self._axes)))

    def get_values(self, coords: HostArray) -> HostArray:
        return np.asarray(to_double(to_host(self.array[tuple(self.to_device(coords))])))

    def to_device(self, array: HostArray) -> Array:
        return move_to_device(array, self._prototype)

    def get_host_array(self) -> HostArray | None:
        return self.array if isinstance(self._prototype, np.ndarray) else None


def get_storage_order(array: Array) -> tuple[int, ...]:
    """Return the modes from the slowest in memory to the fastest."""
    if isinstance(array, np.ndarray) and array.flags.c_contiguous:
        return tuple(range(array.ndim))
    strides = array.strides if hasattr(array, "strides") else array.stride()
    return tuple(sorted(range(array.ndim), key=lambda mode: -abs(strides[mode])))


def get_chunk_size(array: Array) -> int:
    """Return how many cells to process at a time: what fits a CPU cache, or saturates a GPU."""
    return 1 << 17 if str(array.device) == "cpu" else 1 << 26


def compute_frobenius_norm(array: Array) -> float:
    """Return the norm of a contiguous array, even if its squares overflow or underflow."""
    flat = array.reshape(-1)
    # Long float32 sums lose precision, so chunks are summed separately.
    is_double = flat.real.dtype.itemsize == 8
    step = get_chunk_size(flat) * (8 if is_double else 1)
    chunks = [flat[start : start + step] for start in range(0, len(flat) or 1, step)]
    squared = _sum_chunks(_sum_squares, chunks, flat)
    limit = 2.0 ** (900 if is_double else 100)
    if 1 / limit < squared < limit or math.isnan(squared) or not len(flat):
        return math.sqrt(squared)
    parts = (flat.real, flat.imag) if is_complex(flat) else (flat,)
    peak = max(max(float(part.max()), -float(part.min())) for part in parts)
    return peak * compute_frobenius_norm(flat / peak) if 0 < peak < math.inf else peak


def _sum_chunks[Chunk](
    function: Callable[[Chunk], Array], chunks: Sequence[Chunk], array: Array
) -> float:
    """Sum over chunks of ``array``. A GPU's current device and stream are the calling thread's."""
    if isinstance(array, np.ndarray):
        return float(sum_in_parallel(function, chunks))
    return float(sum(map(function, chunks)))


def _sum_squares(vector: Array) -> Array:
    with np.errstate(all="ignore"), disable_autocast(vector):
        squared = (vector.conj() @ vector).real
    if isinstance(vector, np.ndarray):
        return squared.item()
    return cast_array(squared, get_namespace(vector).float64)

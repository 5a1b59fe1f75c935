"""The Tensor protocol: the operations that algorithms may use on data."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from polyadic.kernels.arrays import Array, HostArray, to_host
from polyadic.kernels.contract import compute_hadamard
from polyadic.kernels.solve import compute_gram, multiply_gram
from polyadic.tensors.loss_pass import LossQuery


class Tensor(ABC):
    """Data of any kind. Missing cells count as zeros in every method except `compute_row_grams`.

    Factors have double precision, lie where `to_device` puts them, and are never modified in
    place. `mttkrp` and `project` conjugate complex factors and bases.

    Attributes
    ----------
    shape
        The length of each mode.
    dtype
        The type of the passes over the data and of the factors of a model: float32, float64,
        complex64 or complex128.
    norm
        The Frobenius norm of the observed cells.
    observed_fraction
        The fraction of cells that are observed.
    is_compressible
        Whether a Tucker core can replace the data during the search over starts.
    is_resident
        Whether the data is in memory. If not, each pass reads a file or calls a cluster.
    discarded_norm
        The part of ``norm`` that compression has left out.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any] = np.dtype(np.float64)
    norm: float
    observed_fraction: float = 1.0
    is_compressible: bool = True
    is_resident: bool = True
    discarded_norm: float = 0.0

    @abstractmethod
    def mttkrp(self, mode: int, factors: Sequence[Array]) -> Array:
        """Return the unfolding along ``mode`` times the other factors' Khatri-Rao product."""

    @abstractmethod
    def project(self, bases: Mapping[int, HostArray]) -> HostArray:
        """Return the data with each mode in ``bases`` contracted with its I x K basis."""

    @abstractmethod
    def scale_values(self, factor: complex) -> Tensor:
        """Return the same data times ``factor``."""

    @abstractmethod
    def compute_row_norms(self, mode: int) -> HostArray:
        """Return the norm of the observed cells at each index of ``mode``."""

    def compute_row_grams(self, mode: int, factors: Sequence[Array]) -> Array:
        """Return each row's Gram matrix over its observed cells, or one R x R for all rows."""
        return compute_hadamard([compute_gram(f) for k, f in enumerate(factors) if k != mode])

    def compute_normal_equations(
        self, mode: int, factors: Sequence[Array], grams: Sequence[Array] | None = None
    ) -> tuple[Array, Array]:
        """Return ``(gram, rhs)`` such that ``A gram = rhs`` gives the best factor ``A``.

        ``grams`` are the factors' own Gram matrices, if the caller has them.
        """
        is_shared = grams is not None and self.is_complete
        gram = (
            compute_hadamard(grams or (), skip=mode)
            if is_shared
            else self.compute_row_grams(mode, factors)
        )
        return gram, self.mttkrp(mode, factors)

    def count_observed(self, mode: int) -> HostArray:
        """Return the number of observed cells at each index of ``mode``."""
        ones = [self.to_device(np.ones((size, 1))) for size in self.shape]
        counts = to_host(self.compute_row_grams(mode, ones)).ravel().round()
        return np.broadcast_to(counts, self.shape[mode])

    def compute_residual(self, factors: Sequence[Array]) -> float:
        """Return the norm of data minus model on the observed cells, as precisely as possible."""
        squared = compute_squared_residual(
            self.norm, factors[0], *self.compute_normal_equations(0, factors)
        )
        return math.sqrt(max(squared, 0.0))

    def compute_loss(self, query: LossQuery, factors: Sequence[HostArray]) -> list[HostArray]:
        """Return the sums of an elementwise loss that ``query`` describes, in one pass."""
        raise TypeError(f"{type(self).__name__} has no single cells to compute a loss on")

    def compute_singular_vectors(self, mode: int, count: int, *, exact: bool = False) -> HostArray:
        """Return up to ``count`` leading left singular vectors of the unfolding along ``mode``.

        Unless ``exact``, which is for matrices, they may come from a random sketch.
        """
        from polyadic.tensors.spectrum import compute_matrix_vectors, compute_sketched_vectors

        return (compute_matrix_vectors if exact else compute_sketched_vectors)(self, mode, count)

    def sketches_vectors(self, mode: int, count: int) -> bool:
        """Return whether `compute_singular_vectors` may use a random sketch, unless ``exact``."""
        return True

    def take(self, mode: int, rows: HostArray) -> Tensor:
        """Return the slices at sorted, distinct ``rows`` of ``mode``."""
        raise TypeError(f"{type(self).__name__} approximates data and cannot be sliced")

    def get_values(self, coords: HostArray) -> HostArray:
        """Return in double precision the cells at the columns of ``coords``."""
        raise TypeError(f"{type(self).__name__} cannot look up single cells")

    def sample_cells(self, count: int, seed: int) -> tuple[HostArray, HostArray]:
        """Return the coordinates and values of up to ``count`` distinct observed cells.

        They are drawn uniformly; sparse data draws among its stored cells.
        """
        indices = np.random.default_rng(seed).choice(
            self.cell_count, min(count, self.cell_count), False
        )
        coords = np.array(np.unravel_index(np.sort(indices), self.shape))
        return coords, self.get_values(coords)

    def to_device(self, array: HostArray) -> Array:
        """Return a factor-sized array in the library and on the device of the data."""
        return array

    def get_host_array(self) -> HostArray | None:
        """Return the data if it is a complete NumPy array that can be read at no cost."""
        return None

    @property
    def is_complete(self) -> bool:
        """Whether every cell is observed."""
        return self.observed_fraction == 1

    @property
    def is_complex(self) -> bool:
        """Whether the cells are complex."""
        return self.dtype.kind == "c"

    @property
    def factor_dtype(self) -> np.dtype[Any]:
        """The type of the factors during a fit: float64 or complex128."""
        return np.promote_types(self.dtype, np.float64)

    @property
    def stored_cell_count(self) -> int:
        """The number of cells that a pass over the data reads."""
        return self.cell_count

    @property
    def cell_count(self) -> int:
        """The number of cells, observed or not."""
        return math.prod(self.shape)


def compute_squared_residual(norm: float, factor: Array, gram: Array, rhs: Array) -> float:
    """Return ``|X - model|^2`` from one mode's normal equations.

    It needs no pass over the data, but keeps only half its digits near an exact fit.
    """
    return norm**2 + float(((multiply_gram(factor, gram) - 2 * rhs) * factor.conj()).sum().real)


def compute_noise_edge(shape: Sequence[int]) -> float:
    """Return the largest sum of squares that one component explains in unit-variance noise."""
    return sum(math.sqrt(size) for size in shape if size > 1) ** 2


def rescale_tensor(tensor: Tensor) -> tuple[Tensor, float]:
    """Return ``(safe, unit)`` with ``tensor = unit * safe`` and no overflow in powers of ``safe``.

    The unit is a power of two, so nothing is rounded, and is 1 for all but extreme data.
    """
    exponent = math.frexp(tensor.norm)[1]
    if abs(exponent) < np.finfo(tensor.dtype).maxexp // 5:
        return tensor, 1.0
    exponent = max(exponent, np.finfo(tensor.dtype).minexp)
    return tensor.scale_values(2.0**-exponent), 2.0 ** min(exponent, 1023) * (1 + (exponent > 1023))

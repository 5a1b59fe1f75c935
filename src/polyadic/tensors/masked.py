"""Data with missing cells."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from polyadic.kernels.arrays import Array, HostArray, get_namespace, is_complex
from polyadic.kernels.contract import compute_hadamard
from polyadic.kernels.products import MIN_COMPILED_CELLS, enable_compiled_passes
from polyadic.kernels.solve import compute_gram
from polyadic.tensors.base import Tensor
from polyadic.tensors.binary import BinaryTensor
from polyadic.tensors.dense import DenseTensor
from polyadic.tensors.loss_pass import LossQuery

#: A coordinate list is faster than a pass over the array up to this fraction of its cells.
MAX_LISTED_FRACTION = 0.04
#: From this many cells times the squared rank, the list repays the time that Numba takes to load.
MIN_LISTED_WORK = 1 << 28
#: Where Numba is loaded anyway, it repays its calls from this many cells times moments.
MIN_LISTED_MOMENT_WORK = 1 << 22
_ENDS = slice(1), slice(-1, None)


class MaskedTensor(Tensor):
    """Data with zeros at its missing cells, and a 0/1 pattern that locates them.

    A row's Gram matrix sums the outer products of the Khatri-Rao rows at its observed cells.
    That is an MTTKRP of ``pattern`` against the products of each pair of factor columns.

    ``pattern`` is 1 at the observed cells, or at the missing ones if ``marks_missing``.
    """

    def __init__(self, values: Tensor, pattern: Tensor, *, marks_missing: bool = False) -> None:
        self.shape, self.dtype, self.norm = values.shape, values.dtype, values.norm
        self.is_compressible, self.is_resident = values.is_compressible, values.is_resident
        self.values, self.pattern, self.marks_missing = values, pattern, marks_missing
        marked = round(pattern.norm**2) / self.cell_count
        self.observed_fraction = min(1 - marked if marks_missing else marked, 1 - 1e-16)
        self._pairs: dict[int, tuple[Array, Array]] = {}
        self._indices: tuple[Array, ...] = ((), (), ())

    @property
    def stored_cell_count(self) -> int:
        return self.values.stored_cell_count

    def mttkrp(self, mode: int, factors: Sequence[Array]) -> Array:
        return self.values.mttkrp(mode, factors)

    def compute_row_grams(self, mode: int, factors: Sequence[Array]) -> Array:
        grams = self.compute_marked_grams(mode, factors)
        return (
            _subtract_grams(super().compute_row_grams(mode, factors), grams)
            if self.marks_missing
            else grams
        )

    def compute_moment_equations(
        self, mode: int, factors: Sequence[Array], moments: Sequence[Array]
    ) -> tuple[Array, Array]:
        """Return the normal equations, with Gram matrices from the rows' second ``moments``.

        Both are I x R(R + 1)/2, with their columns in the order of `get_pair_indices`.
        """
        sums = self._sum_observed_moments(mode, moments)
        with enable_compiled_passes() if self.cell_count >= MIN_COMPILED_CELLS else nullcontext():
            return sums, self.mttkrp(mode, factors)

    def _sum_observed_moments(self, mode: int, moments: Sequence[Array]) -> Array:
        marked = self.pattern.mttkrp(mode, moments)
        return _sum_all_moments(mode, moments) - marked if self.marks_missing else marked

    def compute_marked_grams(self, mode: int, factors: Sequence[Array]) -> Array:
        """Return each row's Gram matrix over the cells where the pattern is 1."""
        return self._compute_pattern_grams(self.pattern, mode, factors)

    def _compute_pattern_grams(self, pattern: Tensor, mode: int, factors: Sequence[Array]) -> Array:
        """A mode of length one in ``pattern`` is broadcast along that mode."""
        rank = factors[mode - 1].shape[1]
        if len(self._indices[2]) != rank:
            self._indices = tuple(map(self.to_device, get_pair_indices(rank)))
        left, right, pair_indices = self._indices
        for k, factor in enumerate(factors):
            # The pattern's dimension tree identifies factors by identity, so these are cached.
            if k != mode and self._pairs.get(k, (None,))[0] is not factor:
                if pattern.shape[k] == 1:
                    self._pairs[k] = factor, compute_gram(factor)[right, left][None]
                else:
                    self._pairs[k] = factor, (factor.T[right] * factor.T[left].conj()).T
        pairs = [self._pairs.get(k, (None, None))[1] for k in range(len(factors))]
        grams = pattern.mttkrp(mode, pairs)[:, pair_indices]
        if is_complex(grams):
            grams[:, right, left] = grams[:, left, right].conj()
        return grams

    def project(self, bases: Mapping[int, HostArray]) -> HostArray:
        return self.values.project(bases)

    def scale_values(self, factor: complex) -> MaskedTensor:
        return self.create_like(self.values.scale_values(factor), self.pattern)

    def take(self, mode: int, rows: HostArray) -> Tensor:
        values, pattern = self.values.take(mode, rows), self.pattern.take(mode, rows)
        is_complete = round(pattern.norm**2) == (0 if self.marks_missing else values.cell_count)
        return values if is_complete else self.create_like(values, pattern)

    def create_like(self, values: Any, pattern: Any) -> MaskedTensor:
        """Return a tensor of this kind with other values and another pattern."""
        return type(self)(values, pattern, marks_missing=self.marks_missing)

    def sample_cells(self, count: int, seed: int) -> tuple[HostArray, HostArray]:
        coords, pattern = self.pattern.sample_cells(count, seed)
        coords = coords[:, (pattern == 0) == self.marks_missing]
        return coords, self.values.get_values(coords)

    def compute_row_norms(self, mode: int) -> HostArray:
        return self.values.compute_row_norms(mode)

    def compute_residual(self, factors: Sequence[Array]) -> float:
        if isinstance(self.values, DenseTensor) and isinstance(self.pattern, DenseTensor):
            return self.values.compute_residual(factors, self.pattern)
        return super().compute_residual(factors)

    def compute_loss(self, query: LossQuery, factors: Sequence[HostArray]) -> list[HostArray]:
        assert isinstance(self.pattern, DenseTensor), "other layouts override this method"
        weights = (*query.weights, self.pattern.array)
        return self.values.compute_loss(query._replace(weights=weights), factors)

    def compute_singular_vectors(self, mode: int, count: int, *, exact: bool = False) -> HostArray:
        return self.values.compute_singular_vectors(mode, count, exact=exact)

    def to_device(self, array: HostArray) -> Array:
        return self.values.to_device(array)


class DenseMaskedTensor(MaskedTensor):
    """An array with missing cells, whose structure often makes a full pass unnecessary.

    Scatter in fluorescence, a bad band or a dead pixel is the same in every slice of some mode,
    and then one slice of the pattern suffices. Rare missing cells become a coordinate list.
    """

    values: DenseTensor
    pattern: DenseTensor

    def compute_marked_grams(self, mode: int, factors: Sequence[Array]) -> Array:
        rank, distinct = factors[mode - 1].shape[1], self._distinct_pattern
        is_large = rank > 3 and distinct.cell_count * rank**2 >= MIN_LISTED_WORK
        if is_large and (listed := self._listed_missing):
            return listed.compute_row_grams(mode, factors)
        grams = self._compute_pattern_grams(distinct, mode, factors)
        if len(grams) == self.shape[mode]:
            return grams
        return get_namespace(grams).tile(grams, (self.shape[mode], 1, 1))

    def _sum_observed_moments(self, mode: int, moments: Sequence[Array]) -> Array:
        distinct = self._distinct_pattern
        is_large = distinct.cell_count * moments[mode].shape[1] >= MIN_LISTED_MOMENT_WORK
        if is_large and (listed := self._listed_missing):
            return listed._sum_observed_moments(mode, moments)
        pairs = zip(moments, distinct.shape, strict=True)
        grams = distinct.mttkrp(
            mode, [m if len(m) == size else m.sum(0)[None] for m, size in pairs]
        )
        shape = (self.shape[mode], grams.shape[1])
        return grams if len(grams) == shape[0] else get_namespace(grams).broadcast_to(grams, shape)

    @cached_property
    def _distinct_pattern(self) -> DenseTensor:
        """The pattern, reduced to length one along each mode whose slices are all equal."""
        pattern = self.pattern.array
        for mode in range(pattern.ndim):
            first, last = (pattern[(slice(None),) * mode + (index,)] for index in _ENDS)
            if (first == last).all() and (pattern == first).all():
                pattern = first
        return BinaryTensor(pattern)

    @cached_property
    def _listed_missing(self) -> MaskedTensor | None:
        """A sparse tensor with the same missing cells, if they are rare and in host memory."""
        pattern, count = self.pattern.get_host_array(), self._distinct_pattern.cell_count
        missing_count = (1 - self.observed_fraction) * self.cell_count
        if pattern is None or missing_count > MAX_LISTED_FRACTION * count:
            return None
        from polyadic.tensors.sparse import CooMaskedTensor, CooTensor, find_true_coords

        nothing = CooTensor(
            np.empty((pattern.ndim, 0), np.int32), np.empty(0, self.dtype), self.shape
        )
        return CooMaskedTensor(nothing, holes=find_true_coords(pattern == 0))

    def to_cheapest_layout(self) -> Tensor:
        """Return a sparse tensor of the observed cells if they are rare, else this tensor."""
        pattern = self.pattern.get_host_array()
        if (
            pattern is None
            or not 0 < self.observed_fraction <= MAX_LISTED_FRACTION
            or self.cell_count < 1 << 16
        ):
            return self
        from polyadic.tensors.sparse import CooMaskedTensor, CooTensor, find_true_coords

        coords = find_true_coords(pattern != 0)
        return CooMaskedTensor(CooTensor(coords, self.values.array[tuple(coords)], self.shape))


def _sum_all_moments(mode: int, moments: Sequence[Array]) -> Array:
    return compute_hadamard([rows.sum(0) for k, rows in enumerate(moments) if k != mode])


def _subtract_grams(total: HostArray, missing: HostArray) -> HostArray:
    """Return ``total - missing``, with exact zeros where only rounding error remains."""
    grams = np.subtract(total, missing, out=missing)
    is_cancelled = grams.diagonal(0, 1, 2).real <= 1e-12 * total.diagonal().real
    grams[is_cancelled] = grams.mT[is_cancelled] = 0
    return np.asarray(grams)


@lru_cache(maxsize=16)
def get_pair_indices(rank: int) -> tuple[HostArray, HostArray, HostArray]:
    """Return the pairs ``r <= s`` of columns, and the index of each ``(r, s)`` among them."""
    left, right = np.triu_indices(rank)
    pair_indices = np.empty((rank, rank), np.intp)
    pair_indices[left, right] = pair_indices[right, left] = np.arange(len(left))
    return left, right, pair_indices

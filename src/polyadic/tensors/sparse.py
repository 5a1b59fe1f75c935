"""Sparse data, whose absent cells are zeros or are missing."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np
import scipy.sparse

from polyadic.checks import require_memory
from polyadic.kernels.arrays import HostArray, is_complex, square_magnitudes, to_double
from polyadic.kernels.compiled.sparse import (
    MAX_PANEL_WIDTH,
    MIN_THREAD_ENTRIES,
    RowSortedEntries,
    compute_complex_mttkrp,
    compute_unsorted_mttkrp,
    evaluate_model,
    split_into_panels,
)
from polyadic.kernels.solve import compute_leading_eigenvectors
from polyadic.kernels.sorting import compute_sort_order, find_run_starts
from polyadic.kernels.threads import get_thread_count, map_ordered
from polyadic.tensors.base import Tensor
from polyadic.tensors.coo import SparseTensor
from polyadic.tensors.dense import compute_frobenius_norm
from polyadic.tensors.loss_pass import LossQuery
from polyadic.tensors.masked import MaskedTensor
from polyadic.tensors.sparse_loss import EntryMatrix, SparseLossPass


def create_coo_tensor(X: SparseTensor, absent: str = "zero") -> Tensor:
    """Return sparse data as a Tensor. A stored NaN is missing, whatever ``absent`` is."""
    if max(X.shape) >= 2**31:
        raise ValueError(
            f"a mode of length {max(X.shape):,} is too long for a factor matrix; "
            "renumber its indices from 0, leaving out those that never occur"
        )
    require_memory(
        256 * sum(X.shape), f"a model of shape {X.shape}", "renumber the indices that occur from 0"
    )
    values = CooTensor(X.coords, X.values, X.shape)
    missing_coords = None
    if math.isnan(values.norm):
        is_missing = np.isnan(X.values)
        missing_coords = X.coords.compress(is_missing, axis=1)
        values = CooTensor(X.coords.compress(~is_missing, axis=1), X.values[~is_missing], X.shape)
    if absent == "missing":
        return values if len(values.entries) == values.cell_count else CooMaskedTensor(values)
    return values if missing_coords is None else CooMaskedTensor(values, missing_coords)


def find_true_coords(mask: HostArray) -> HostArray:
    """Return the coordinates of an array's true cells, as `CooTensor` takes them."""
    return np.array(np.unravel_index(np.flatnonzero(mask), mask.shape), np.int32)


class CooTensor(Tensor):
    """Entries at distinct int32 coordinates, sorted lexicographically; other cells are zero."""

    is_compressible = False

    def __init__(self, coords: HostArray, entries: HostArray, shape: tuple[int, ...]) -> None:
        coords.flags.writeable = entries.flags.writeable = False  # One signature to compile.
        self.coords, self.entries, self.shape, self.dtype = coords, entries, shape, entries.dtype
        self.norm = compute_frobenius_norm(to_double(entries))
        self._sorted: dict[int, RowSortedEntries] = {}
        self._panels: dict[int, tuple[HostArray, list[HostArray]]] = {}

    @property
    def stored_cell_count(self) -> int:
        return len(self.entries)

    def get_sorted_entries(self, mode: int) -> RowSortedEntries:
        """Return the entries grouped along ``mode``, which are sorted on first use."""
        if mode not in self._sorted:
            self._sorted[mode] = RowSortedEntries(self.coords, self.entries, mode, self.shape[mode])
        return self._sorted[mode]

    def get_other_panels(self, mode: int, factors: Sequence[HostArray]) -> list[list[HostArray]]:
        """Return the other modes' factors as panels, which are cached by identity."""
        others = [k for k in range(len(self.shape)) if k != mode]
        for k in others:
            if self._panels.get(k, (None,))[0] is not factors[k]:
                self._panels[k] = factors[k], split_into_panels(factors[k])
        return [self._panels[k][1] for k in others]

    def mttkrp(self, mode: int, factors: Sequence[HostArray]) -> HostArray:
        if self.is_complex or is_complex(factors[mode - 1]):
            size = self.shape[mode]
            return compute_complex_mttkrp(self.coords, self.entries, mode, size, factors)
        rank, panels = factors[mode - 1].shape[1], self.get_other_panels(mode, factors)
        if self._should_sort(mode):
            return self.get_sorted_entries(mode).mttkrp(panels, rank)
        return compute_unsorted_mttkrp(self.coords, self.entries, mode, self.shape, panels, rank)

    def _should_sort(self, mode: int) -> bool:
        """Whether to sort a copy along ``mode``, which makes its MTTKRP a quarter faster.

        Only two modes get one, so that memory does not grow with the order, unless one output
        buffer per thread would be larger than the copy.
        """
        longest = sorted(range(1, len(self.shape)), key=lambda k: -self.shape[k])[:2]
        threshold = max(2 * MIN_THREAD_ENTRIES, 12 * get_thread_count() * self.shape[mode])
        return len(self.entries) < threshold or mode in (0, *longest, *self._sorted)

    def project(self, bases: Mapping[int, HostArray]) -> HostArray:
        shape = [bases[k].shape[1] if k in bases else size for k, size in enumerate(self.shape)]
        require_memory(16 * math.prod(shape), f"a dense array of shape {shape}", "lower the rank")
        # Each fibre of the result along its longest mode is one column of an MTTKRP.
        mode = int(np.argmax(shape))
        others = shape[:mode] + shape[mode + 1 :]
        dtype = np.result_type(self.factor_dtype, *bases.values())
        fibres = np.empty((shape[mode], math.prod(others)), dtype)
        for start in range(0, fibres.shape[1], MAX_PANEL_WIDTH):
            batch = fibres[:, start : start + MAX_PANEL_WIDTH]
            indices = list(np.unravel_index(start + np.arange(batch.shape[1]), others))
            indices.insert(mode, indices[0][:0])
            factors = [
                bases[k][:, index] if k in bases else np.arange(shape[k])[:, None] == index
                for k, index in enumerate(indices)
            ]
            product = self.mttkrp(mode, factors)
            batch[:] = bases[mode].conj().T @ product if mode in bases else product
        return np.moveaxis(fibres.reshape(shape[mode], *others), 0, mode)

    def scale_values(self, factor: complex) -> CooTensor:
        return CooTensor(self.coords, self.entries * factor, self.shape)

    def compute_row_norms(self, mode: int) -> HostArray:
        squares = square_magnitudes(to_double(self.entries))
        return np.sqrt(np.bincount(self.coords[mode], squares, self.shape[mode]))

    def compute_loss(self, query: LossQuery, factors: Sequence[HostArray]) -> list[HostArray]:
        return self._loss_pass.compute_loss(query, factors)

    @cached_property
    def entry_matrix(self) -> EntryMatrix:
        """The coordinates in the layout of the loss pass."""
        return EntryMatrix(self.coords, self.shape)

    @cached_property
    def _loss_pass(self) -> SparseLossPass:
        return SparseLossPass(self.entry_matrix, self.entries, None)

    def take(self, mode: int, rows: HostArray) -> CooTensor:
        new_indices = np.full(self.shape[mode], -1, np.int32)
        new_indices[rows] = np.arange(len(rows))
        kept = new_indices[self.coords[mode]] >= 0
        coords = self.coords.compress(kept, axis=1)
        coords[mode] = new_indices[coords[mode]]
        shape = (*self.shape[:mode], len(rows), *self.shape[mode + 1 :])
        return CooTensor(coords, self.entries[kept], shape)

    def sample_cells(self, count: int, seed: int) -> tuple[HostArray, HostArray]:
        entry_count = len(self.entries)
        chosen = np.sort(
            np.random.default_rng(seed).choice(entry_count, min(count, entry_count), False)
        )
        return self.coords[:, chosen].astype(np.intp), to_double(self.entries[chosen])

    def compute_singular_vectors(self, mode: int, count: int, *, exact: bool = False) -> HostArray:
        apply_gram = self.create_gram_operator(mode)
        return compute_leading_eigenvectors(apply_gram, self.shape[mode], count, exact=exact)

    def create_gram_operator(
        self, mode: int, diagonal_weight: float = 1.0
    ) -> Callable[[HostArray | None], HostArray]:
        """Return a function that multiplies by the unfolding's Gram matrix, or forms it for None.

        The matrix's diagonal is weighted by ``diagonal_weight``.
        """
        diagonal, parts = self._factor_gram(mode)
        if diagonal_weight != 1:
            diagonal -= (1 - diagonal_weight) * self.compute_row_norms(mode) ** 2

        def apply_gram(vectors: HostArray | None) -> HostArray:
            if vectors is None:
                return sum(
                    ((part.T @ part.conj(copy=False)).toarray() for part in parts),
                    np.diag(diagonal),
                )
            total = np.multiply(diagonal[:, None], vectors, dtype=self.factor_dtype)
            columns, thread_count = np.ascontiguousarray(vectors.conj()), get_thread_count()
            for product in map_ordered(lambda P: P.T @ (P @ columns).conj(), parts, thread_count):
                total += product
            return total

        return apply_gram

    def _factor_gram(self, mode: int) -> tuple[HostArray, list[scipy.sparse.csr_array]]:
        """Return ``(d, parts)`` such that the unfolding's Gram matrix is ``diag(d) + sum P'P``.

        A row of a part is a fibre. Fibres with one entry, often nearly all, only add to ``d``.
        """
        size = self.shape[mode]
        others = [row for k, row in enumerate(self.coords) if k != mode]
        order = compute_sort_order(others, self.shape[:mode] + self.shape[mode + 1 :])
        order = np.arange(len(self.entries)) if order is None else order
        is_start = np.append(find_run_starts(row.take(order) for row in others), True)
        is_single = is_start[:-1] & is_start[1:]
        single, order = order[is_single], order[~is_single]
        squares = square_magnitudes(to_double(self.entries[single]))
        diagonal = np.bincount(self.coords[mode][single], squares, size).astype(np.float64)
        starts = np.append(np.flatnonzero(is_start[:-1][~is_single]), len(order))
        csr = to_double(self.entries[order]), self.coords[mode][order], starts
        fibres = scipy.sparse.csr_array(csr, shape=(len(starts) - 1, size))
        step = max(size, 1 << 14)
        return diagonal, [fibres[start : start + step] for start in range(0, len(starts) - 1, step)]


class CooMaskedTensor(MaskedTensor):
    """Sparse data that is observed at its entries only, or else everywhere but at ``holes``."""

    values: CooTensor
    pattern: CooTensor

    def __init__(self, values: CooTensor, holes: HostArray | None = None) -> None:
        marked = values.coords if holes is None else holes
        pattern = CooTensor(
            marked, np.ones(marked.shape[1], values.entries.real.dtype), values.shape
        )
        super().__init__(values, pattern, marks_missing=holes is not None)

    def compute_marked_grams(self, mode: int, factors: Sequence[HostArray]) -> HostArray:
        size, rank = self.shape[mode], factors[mode - 1].shape[1]
        require_memory(
            24 * size * rank**2,
            f"solving for {size:,} rows with missing cells at rank {rank}",
            "lower the rank",
        )
        if is_complex(factors[mode - 1]):
            return np.asarray(super().compute_marked_grams(mode, factors))
        marked = self.pattern if self.marks_missing or self.is_complex else self.values
        return marked.get_sorted_entries(mode).compute_row_grams(
            self.values.get_other_panels(mode, factors), rank
        )

    def compute_singular_vectors(self, mode: int, count: int, *, exact: bool = False) -> HostArray:
        """Estimate the vectors of the whole tensor from the cells that were observed.

        A product of two cells is observed less often than a square, so the diagonal is weighted
        down, and large cells are clipped. Either would otherwise give near-coordinate vectors.
        """
        entries = self.values.entries
        if self.marks_missing or exact or not self.norm:
            return self.values.compute_singular_vectors(mode, count, exact=exact)
        clip_level = np.quantile(abs(entries[entries != 0]), 0.85, overwrite_input=True)
        clipped = CooTensor(
            self.values.coords, entries / np.maximum(abs(entries), clip_level), self.shape
        )
        apply_gram = clipped.create_gram_operator(mode, diagonal_weight=self.observed_fraction)

        def apply_cubed_gram(vectors: HostArray | None) -> HostArray:  # Widens eigengaps.
            if vectors is None:
                return np.linalg.matrix_power(apply_gram(None), 3)
            return apply_gram(apply_gram(apply_gram(vectors)))

        return compute_leading_eigenvectors(apply_cubed_gram, self.shape[mode], count, exact=False)

    def compute_residual(self, factors: Sequence[HostArray]) -> float:
        model = evaluate_model(self.pattern.coords, factors)
        if self.marks_missing:
            squared = self.values.compute_residual(factors) ** 2 - np.vdot(model, model).real
            return math.sqrt(max(squared, 0.0))
        return compute_frobenius_norm(model - self.values.entries)

    def sample_cells(self, count: int, seed: int) -> tuple[HostArray, HostArray]:
        return self.values.sample_cells(count, seed)

    def compute_loss(self, query: LossQuery, factors: Sequence[HostArray]) -> list[HostArray]:
        if self.marks_missing:
            return self._loss_pass.compute_loss(query, factors)
        return self.values.entry_matrix.compute_loss(query, factors, self.values.entries)

    @cached_property
    def _loss_pass(self) -> SparseLossPass:
        values = self.values
        return SparseLossPass(values.entry_matrix, values.entries, self.pattern.entry_matrix)

    def create_like(self, values: CooTensor, pattern: CooTensor) -> MaskedTensor:
        return CooMaskedTensor(values, pattern.coords if self.marks_missing else None)

"""StreamingCP's summary of dense slices: an incremental SVD of the time unfolding."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Annotated, NamedTuple

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.simd import allocate_aligned
from polyadic.kernels.products import sum_in_parallel
from polyadic.kernels.solve import NULL
from polyadic.kernels.threads import map_parallel, split_evenly, split_work
from polyadic.stream.arrays import select_cells
from polyadic.stream.kernels.sketch import copy_and_sketch
from polyadic.stream.layout import SliceLayout
from polyadic.stream.schema import Saved
from polyadic.stream.scoring import SliceFactors, SliceFit
from polyadic.stream.stages import Stages, run_stages
from polyadic.tensors.base import Tensor
from polyadic.tensors.cells import create_dense_tensor
from polyadic.tensors.dense import DenseTensor
from polyadic.tensors.tucker import CoreTensor, TuckerTensor

#: The number of values that amortises the dispatch to one thread.
_VALUES_PER_THREAD = 1 << 18
#: A stage of a merge reads about this many values, in blocks that stay in the cache.
_VALUES_PER_STAGE, _VALUES_PER_BLOCK = 1 << 19, 1 << 16
#: On fewer values, the compiled rotation saves under 3% of an update and takes a second to compile.
_MIN_COMPILED_VALUES = 1 << 19
#: The length of a sketch per basis slice. It adds under 1% to the truncation error.
SKETCH_RATIO = 128
#: Returns the factors that fit a time-first tensor, given those to start from.
type Refit = Callable[[Tensor, SliceFactors], SliceFactors]


class MergeWeights(NamedTuple):
    """The objective of a merge: the slices ``past @ basis`` and ``buffer[:, None] * buffered``.

    ``past`` mixes slices, which preserves a least-squares fit but not a constraint on the time
    mode. Under such a constraint, ``unmixed`` holds the coefficients of individual slices.
    """

    past: HostArray
    buffer: HostArray
    unmixed: HostArray | None

    def apply(self, stack: HostArray) -> HostArray:
        """Return the slices to fit, given the basis followed by the buffer."""
        size = self.past.shape[1]
        return np.concatenate([self.past @ stack[:size], self.buffer[:, None] * stack[size:]])


@dataclass(eq=False)
class DenseSummary:
    """The leading right singular vectors of the time unfolding, and a buffer of new slices.

    Attributes
    ----------
    stack
        ``basis_size`` flat basis slices, of which the unused ones are zero and come first. The
        buffer follows, with ``buffered_count`` slices in use.
    missing_mask
        The imputed cells of ``stack``, or None.
    new_cell_mask
        The cells of rows first observed in this buffer. Their past stays marked as imputed until
        the next merge.
    sketches
        A CountSketch of each slice of ``stack``, if they are long. The sketches only select the
        temporal subspace, and they preserve an exact rank.
    """

    stack: Annotated[HostArray, Saved("stack")]
    basis_size: Annotated[int, Saved("basis_size")]
    buffered_count: Annotated[int, Saved("buffered_count")] = 0
    missing_mask: Annotated[HostArray | None, Saved("missing_mask")] = None
    new_cell_mask: Annotated[HostArray | None, Saved("new_cell_mask")] = None
    sketches: Annotated[HostArray | None, Saved("sketches")] = None

    def append(self, fit: SliceFit, index: int) -> None:
        """Copy slice ``index`` of ``fit`` into the buffer."""
        row = self.basis_size + self.buffered_count
        if self.sketches is None:
            self.stack[row] = fit.data[index]
        else:
            _write_sketch(fit.data[index], self.stack[row], self.sketches[row])
        if fit.missing_mask is not None:
            self._get_missing_mask()[row] = fit.missing_mask[index]
        self.buffered_count += 1

    def reimpute(self, weights: MergeWeights, factors: SliceFactors, refit: Refit) -> SliceFactors:
        """Refit the observed cells of the stack, impute the others, and return the factors."""
        stack, weights = self.stack[: self.basis_size + self.buffered_count], self._square(weights)
        mask, unflatten = self._get_missing_mask()[: len(stack)], factors.layout.unflatten
        rows = np.flatnonzero(np.concatenate([weights.past.any(axis=1), weights.buffer]))
        if self.new_cell_mask is None:  # If no buffered slice has a cell, its imputed past stays.
            mask = mask & ~(mask[0] & mask[rows].all(axis=0))
        if mask[rows].all():
            return factors
        tensor = create_dense_tensor(unflatten(weights.apply(stack)[rows]), unflatten(~mask[rows]))
        factors, observed = refit(tensor, factors), np.where(mask, np.nan, stack)
        unconstrained = SliceFactors(factors.packed, factors.layout, None)
        scores = unconstrained.solve_observed(
            observed, np.zeros(factors.rank, stack.dtype), noise_level=0.1
        )
        np.copyto(stack, factors.reconstruct(observed, scores), where=mask)
        self.sketches = None
        return factors

    def merge(
        self, weights: MergeWeights, factors: SliceFactors, refit: Refit | None
    ) -> tuple[HostArray, SliceFactors]:
        """Empty the buffer. Return the old basis and buffer in the new basis, and the factors."""
        size, unflatten = self.basis_size, factors.layout.unflatten
        coefficients, basis = run_stages(self.iterate_merge(weights, factors))
        if refit is None or basis is None:
            return coefficients, factors
        if weights.unmixed is None:
            return coefficients, refit(basis, factors)
        rows = weights._replace(past=weights.unmixed).apply(coefficients)
        orthonormal, triangular = np.linalg.qr(rows)
        core = CoreTensor(unflatten(triangular @ self.stack[:size]), 0.0)
        return coefficients, refit(TuckerTensor(core, {0: orthonormal}), factors)

    def iterate_merge(
        self, weights: MergeWeights, factors: SliceFactors
    ) -> Stages[tuple[HostArray, DenseTensor | None]]:
        """Do `merge` with no refit. Return the coefficients, and the basis slices in use if any."""
        size = self.basis_size
        coefficients, unused_count = yield from self._truncate(self._square(weights), factors.rank)
        self.buffered_count, self.missing_mask = 0, None
        if self.new_cell_mask is not None:
            self._get_missing_mask()[:size], self.new_cell_mask = self.new_cell_mask, None
        basis = factors.layout.unflatten(self.stack[unused_count:size])
        return coefficients, DenseTensor(basis) if len(basis) else None

    def compute_gram_root(self, weighted_coefficients: HostArray) -> HostArray:
        """Return a square root of the Gram matrix of ``weighted_coefficients``."""
        return np.eye(self.basis_size)  # They are left singular vectors.

    def contract_basis(self, factors: SliceFactors) -> HostArray:
        """Return the inner product of each basis slice with each component."""
        basis = DenseTensor(factors.layout.unflatten(self.stack[: self.basis_size]), 0.0)
        return np.asarray(basis.mttkrp(0, [np.zeros((0, factors.rank)), *factors.matrices]))

    def pad_rows(self, layout: SliceLayout, old: SliceLayout) -> None:
        """Extend the slices from the layout ``old`` with zeros."""
        self.missing_mask = layout.pad_cells(self._get_missing_mask(), old)
        self.stack, self.sketches = layout.pad_cells(self.stack, old), None
        if self.new_cell_mask is not None:
            self.new_cell_mask = layout.pad_cells(self.new_cell_mask, old)

    def select_rows(self, shape: tuple[int, ...], mode: int, rows: HostArray) -> None:
        """Keep only ``rows`` of mode ``mode`` in slices of ``shape``."""
        self.stack, self.sketches = select_cells(self.stack, shape, mode, rows), None
        if self.missing_mask is not None:
            self.missing_mask = select_cells(self.missing_mask, shape, mode, rows)
        if self.new_cell_mask is not None:
            self.new_cell_mask = select_cells(self.new_cell_mask[None], shape, mode, rows)[0]

    def resize(self, size: int, capacity: int, old: SliceFactors, new: SliceFactors) -> HostArray:
        """Add unused basis slices or drop the weakest; return the old basis in the new one."""
        old_size, old_stack, old_mask = self.basis_size, self.stack, self.missing_mask
        sources = slice(max(old_size - size, 0), old_size + self.buffered_count)
        targets = slice(max(size - old_size, 0), size + self.buffered_count)
        self.stack = allocate_aligned(size + capacity, old_stack.shape[1], old_stack.dtype)
        self.basis_size, self.missing_mask, self.sketches = size, None, None
        self.stack[targets] = old_stack[sources]
        if old_mask is not None:
            mask = self._get_missing_mask()
            mask[:size], mask[targets] = old_mask[0], old_mask[sources]
        return np.eye(old_size, size, size - old_size)

    def register_cells(self, mask: HostArray) -> None:
        """Record that the next slices are the first to observe the cells of ``mask``."""
        self._get_missing_mask()[: self.basis_size + self.buffered_count, mask] = True
        self.new_cell_mask = mask if self.new_cell_mask is None else self.new_cell_mask | mask

    def _truncate(self, weights: MergeWeights, rank: int) -> Stages[tuple[HostArray, int]]:
        """Replace the basis by the truncated SVD of the weighted stack, via its Gram matrix.

        Returns the coefficients of the old stack, and the number of unused basis slices.
        """
        size, count = self.basis_size, self.basis_size + self.buffered_count
        if self.sketches is None and self.stack.shape[1] > 1.5 * (SKETCH_RATIO * size + 1):
            self.sketches = np.zeros((len(self.stack), SKETCH_RATIO * size + 1), self.stack.dtype)
            for cells, sketch in zip(self.stack[:count], self.sketches, strict=False):
                _write_sketch(cells, cells, sketch)
        arrays = [array[:count] for array in (self.stack, self.sketches) if array is not None]
        shortest, gram = arrays[-1], np.zeros((count, count), self.stack.dtype)
        start = int(shortest[:size].any(axis=1).argmax())
        spans = split_work(shortest.shape[1], shortest.size, _VALUES_PER_THREAD)
        blocks = [shortest[start:, span] for span in spans]
        gram[start:, start:] = sum_in_parallel(lambda block: block @ block.T.conj(), blocks)
        yield
        weighted_gram = weights.apply(weights.apply(gram).T.conj())
        values, vectors = _compute_leading_eigenpairs(weighted_gram, size)
        is_kept = values > NULL * max(values[-1], 0)
        if len(arrays) > 1 and _is_tail_white_noise(weighted_gram, values, rank, shortest.shape[1]):
            is_kept[:-rank] = False
        rotation = weights._replace(past=weights.past.T).apply(vectors.conj() * is_kept).T
        unused_count = size - int(is_kept.sum())
        yield
        for array in arrays:
            if len(basis := array[unused_count:size]):
                yield from _rotate_rows(rotation[unused_count:, start:], array[start:], basis)
            array[start:unused_count] = 0
        return gram @ rotation.T.conj() / np.where(is_kept, values, 1), unused_count

    def _get_missing_mask(self) -> HostArray:
        if self.missing_mask is None:
            self.missing_mask = np.zeros(self.stack.shape, bool)
        return self.missing_mask

    def _square(self, weights: MergeWeights) -> MergeWeights:
        """Return equivalent weights whose ``past`` is square."""
        size, past = self.basis_size, weights.past
        past = np.linalg.qr(past, "r") if len(past) > size else past
        return weights._replace(past=np.concatenate([past, np.zeros((size - len(past), size))]))


def _rotate_rows(rotation: HostArray, rows: HostArray, out: HostArray) -> Stages[None]:
    """Write ``rotation @ rows`` to ``out``, which may overlap ``rows``, in up to 14 stages."""
    width = max(_VALUES_PER_BLOCK // len(rows), 1)

    array = rows[None]
    array.flags.writeable = False

    def rotate_columns(span: slice) -> None:
        if rows.dtype == np.float64 and rows.size >= _MIN_COMPILED_VALUES:
            from polyadic.kernels.compiled.thin import multiply_thin_range

            low, high = (0, 0, span.start), (1, len(rows), span.stop)
            return multiply_thin_range(np.ascontiguousarray(rotation), array, low, high, out)
        for start in range(span.start, span.stop, width):
            columns = slice(start, min(start + width, span.stop))
            out[:, columns] = rotation @ rows[:, columns]
        return None

    for stage in split_evenly(rows.shape[1], min(-(-rows.size // _VALUES_PER_STAGE), 14)):
        length = stage.stop - stage.start
        parts = split_work(length, length * len(rows), _VALUES_PER_THREAD)
        map_parallel(
            rotate_columns, [slice(stage.start + p.start, stage.start + p.stop) for p in parts]
        )
        yield


def _compute_leading_eigenpairs(gram: HostArray, count: int) -> tuple[HostArray, HostArray]:
    """Return the ``count`` largest eigenvalues, ascending, and their eigenvectors.

    A large ``gram`` gets three subspace iterations from the previous basis, its first axes.
    """
    size = len(gram)
    if size <= 3 * count:
        values, vectors = np.linalg.eigh(gram)
        return values[-count:], vectors[:, -count:]
    span = np.eye(size, count) + generate_signs(size * count).reshape(size, count) / size
    span = gram @ span / (gram.trace().real or 1)
    for _ in range(2):
        span = np.linalg.qr(gram @ span)[0]
    values, vectors = np.linalg.eigh(span.T.conj() @ gram @ span)
    return values, span @ vectors


def _is_tail_white_noise(gram: HostArray, values: HostArray, rank: int, length: int) -> bool:
    """Return whether the eigenvalues after the largest ``rank`` obey the Marchenko-Pastur law.

    The other basis slices would then hold no signal, at over half the cost of a merge.
    """
    if (count := np.count_nonzero(gram.diagonal()) - rank) < 8:
        return False
    mean = (gram.trace().real - values[-rank:].sum()) / count
    upper_edge = (1 + (count / length) ** 0.5) ** 2 * mean
    return bool(values[-rank - 1] < 1.1 * upper_edge)


def _write_sketch(cells: HostArray, copy: HostArray, sketch: HostArray) -> None:
    kernel = partial(copy_and_sketch, cells, copy, generate_signs(len(cells)), sketch)
    spans = split_work(len(sketch), len(cells), _VALUES_PER_THREAD)
    map_parallel(lambda span: kernel(span.start, span.stop), spans)


@lru_cache(maxsize=4)
def generate_signs(count: int) -> HostArray:
    """Return the signs of every saved sketch: the top bit of each 32-bit word of PCG64(0).

    NumPy guarantees that raw stream across versions, unlike the methods of ``Generator``.
    """
    words = np.random.PCG64(0).random_raw((count + 1) // 2).astype("<u8").view("<u4")[:count]
    return np.asarray(2 * (words >> 31).astype(np.int8) - 1)

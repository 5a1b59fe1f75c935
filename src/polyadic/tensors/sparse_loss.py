"""The loss pass over sparse data: a sum over the stored cells, and one over the zeros."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np

from polyadic.checks import require_memory
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.simd import allocate_aligned
from polyadic.kernels.contract import compute_khatri_rao
from polyadic.kernels.sorting import find_run_starts
from polyadic.kernels.threads import get_thread_count, map_parallel
from polyadic.losses.auxiliary import PiecewiseLoss
from polyadic.losses.base import Loss
from polyadic.losses.builtin import Gaussian
from polyadic.tensors.absent_cells import CellSampler, find_large_cells
from polyadic.tensors.cell_weights import contract_weights, get_weight_values
from polyadic.tensors.coo import SparseTensor
from polyadic.tensors.kernels.fibers import add_model_values, add_mttkrps
from polyadic.tensors.loss_pass import (
    MIN_THREAD_CELLS,
    LossQuery,
    ZeroSample,
    compute_array_loss,
    compute_pair_products,
    compute_weighted_terms,
    finish_mttkrp,
)

#: A panel's product and running sum fit in the 16 registers of AVX2.
MAX_PANEL_WIDTH, REGISTER_WIDTH = 16, 4
#: A fit visits every zero if there are at most this many cells in total, or per stored cell.
MAX_VISITED_CELLS, MAX_VISITED_RATIO = 1 << 24, 256
#: A single pass, as for the reported deviance, may visit this many times more.
SINGLE_PASS_FACTOR = 8
#: Otherwise a sample of at least this many zeros, or this many per stored cell, represents them.
MIN_ZERO_SAMPLE, ZERO_SAMPLE_RATIO = 1 << 16, 3
#: The cells beyond a loss's ``zero_radius`` are listed up to this many, or per stored cell.
MAX_LARGE_CELLS, MAX_LARGE_RATIO = 1 << 20, 4


class EntryMatrix:
    """Sorted coordinates as a CSR matrix whose columns are the cells of the trailing modes.

    Each entry then costs one row of the trailing modes' Khatri-Rao product, whatever the order.
    """

    def __init__(self, coords: HostArray, shape: tuple[int, ...]) -> None:
        self.coords, self.shape = coords, shape
        is_start, options = np.zeros(coords.shape[1], bool), []
        for split in range(1, len(shape)):
            is_start = is_start | find_run_starts([coords[split - 1]])
            cost = split * int(np.count_nonzero(is_start)) + 4 * math.prod(shape[split:])
            options.append((cost, split, is_start))
        _, self.split, is_start = min(options, key=lambda option: option[0])
        starts, self._offsets = np.flatnonzero(is_start), np.cumsum([0, *shape[: self.split]])
        rows = coords[: self.split, starts].T + self._offsets[:-1]
        self._rows = np.ascontiguousarray(rows, np.uint32)
        self._starts = np.append(starts, coords.shape[1])
        self._columns = coords[self.split].astype(np.uint32)
        for mode in range(self.split + 1, len(shape)):
            self._columns = self._columns * shape[mode] + coords[mode].astype(np.uint32)

    def evaluate_model(self, factors: Sequence[HostArray], dtype: type[np.floating]) -> HostArray:
        """Return the model at each entry."""
        out = np.zeros(len(self._columns), dtype)
        for panel in self._iterate_panels(factors):
            self._add_model_values(out, *panel)
        return out

    def compute_mttkrps(
        self, values: HostArray, factors: Sequence[HostArray], modes: Sequence[int]
    ) -> list[HostArray]:
        """Return the MTTKRP along each of ``modes`` of the tensor that has these ``values``."""
        panels = [self._contract_panel(values, *panel) for panel in self._iterate_panels(factors)]
        left, right = (np.hstack(p)[:, : factors[0].shape[1]] for p in zip(*panels, strict=True))
        return [
            left[self._offsets[k] : self._offsets[k + 1]]
            if k < self.split
            else finish_mttkrp(np.ascontiguousarray(right.T), factors[self.split :], k - self.split)
            for k in modes
        ]

    def compute_loss(
        self,
        query: LossQuery,
        factors: Sequence[HostArray],
        data: HostArray | None,
        *,
        subtracted: Loss | None = None,
        scales: HostArray | None = None,
    ) -> list[HostArray]:
        """Run a loss pass over the entries, whose values are ``data``, or zero if that is None.

        ``scales`` multiplies their weights. The loss ``subtracted`` of a zero is subtracted.
        """
        model = self.evaluate_model(factors, query.dtype)
        weights = get_weight_values(query.weights, self.coords, scales)
        zeros = np.broadcast_to(query.dtype(0), model.shape)
        terms = compute_weighted_terms(query, zeros if data is None else data, model, weights)
        if subtracted:
            zero_terms = compute_weighted_terms(
                query._replace(loss=subtracted), zeros, model, weights
            )
            terms = list(map(np.subtract, terms, zero_terms, strict=True))
        mode, modes = query.mode, query.get_gradient_modes(len(factors))
        if mode is None:
            sums = [terms[0].sum().astype(np.float64)]
        else:
            sums = [np.bincount(self.coords[mode], terms[0], self.shape[mode]).astype(np.float64)]
        if query.order:
            sums += self.compute_mttkrps(terms[1], factors, modes)
        if query.order == 2:
            sums += self.compute_mttkrps(terms[2], list(map(compute_pair_products, factors)), modes)
        return sums

    def _iterate_panels(
        self, factors: Sequence[HostArray]
    ) -> Iterator[tuple[HostArray, HostArray, tuple[int, ...]]]:
        """Yield the kernels' ``left``, ``right`` and ``width`` for each group of columns."""
        rank = factors[0].shape[1]
        panel_rank = rank / math.ceil(rank / MAX_PANEL_WIDTH)
        width = REGISTER_WIDTH * math.ceil(panel_rank / REGISTER_WIDTH)
        for start in range(0, rank, width):
            parts = [factor[:, start : start + width] for factor in factors]
            left = allocate_aligned(self._offsets[-1], width)
            right = allocate_aligned(math.prod(self.shape[self.split :]), width)
            np.concatenate(parts[: self.split], out=left[:, : rank - start])
            right[:, : rank - start] = compute_khatri_rao(parts[self.split :]).T
            yield left, right, (0,) * width

    def split_runs(self) -> list[tuple[HostArray, HostArray, HostArray]]:
        """Return the kernels' ``starts``, ``rows`` and ``columns`` for each thread."""
        count = min(max(len(self._columns) // MIN_THREAD_CELLS, 1), get_thread_count())
        bounds = self._starts.searchsorted(np.arange(count + 1) * len(self._columns) // count)
        return [
            (self._starts[a : b + 1], self._rows[a:b], self._columns) for a, b in pairwise(bounds)
        ]

    def _add_model_values(
        self, out: HostArray, left: HostArray, right: HostArray, width: tuple[int, ...]
    ) -> None:
        map_parallel(
            lambda runs: add_model_values(out, *runs, left, right, width), self.split_runs()
        )

    def _contract_panel(
        self, values: HostArray, left: HostArray, right: HostArray, width: tuple[int, ...]
    ) -> list[HostArray]:
        def contract_runs(
            runs: tuple[HostArray, HostArray, HostArray],
        ) -> tuple[HostArray, HostArray]:
            outputs = allocate_aligned(*left.shape), allocate_aligned(*right.shape)
            add_mttkrps(values, *runs, left, right, *outputs, width)
            return outputs

        results = map_parallel(contract_runs, self.split_runs())
        return [sum(parts[1:], parts[0]) for parts in zip(*results, strict=True)]


class SparseLossPass:
    """The loss of a tensor that is zero apart from its entries and its missing cells."""

    def __init__(self, entries: EntryMatrix, data: HostArray, missing: EntryMatrix | None) -> None:
        self._entries, self._data, self._missing = entries, data, missing

    def compute_loss(self, query: LossQuery, factors: Sequence[HostArray]) -> list[HostArray]:
        """Run the pass, in memory that is proportional to the number of entries."""
        entries, loss, sample = self._entries, query.loss, query.zero_sample
        cell_count, max_visited = math.prod(entries.shape), get_max_visited_cells(len(self._data))
        if loss.zero_degree == 0:
            return entries.compute_loss(query, factors, self._data)
        if sample or (loss.zero_degree is None and cell_count > SINGLE_PASS_FACTOR * max_visited):
            sample = sample or ZeroSample(factors)
            zeros, scales = sample.cells = sample.cells or self._sample_zeros(query, sample)
            sums = zeros.compute_loss(query, factors, None, scales=scales)
            return _add_sums(sums, entries.compute_loss(query, factors, self._data))
        # First, the sums that the tensor would have if every cell were zero.
        if loss.zero_degree and loss.zero_radius == math.inf:
            sums = _compute_power_loss(query, factors, loss.zero_degree)
        elif loss.zero_degree and cell_count > max_visited:
            sums, loss = self._compute_piecewise_loss(query, factors)
        else:
            array = np.broadcast_to(query.dtype(0), entries.shape)
            sums = compute_array_loss(array, range(array.ndim), query, factors)
        if self._missing:
            missing = self._missing.compute_loss(query._replace(loss=loss), factors, None)
            sums = _add_sums(sums, missing, -1)
        return _add_sums(sums, entries.compute_loss(query, factors, self._data, subtracted=loss))

    def _compute_piecewise_loss(
        self, query: LossQuery, factors: Sequence[HostArray]
    ) -> tuple[list[HostArray], Loss]:
        """Return the sums over zeros of a loss that is quadratic within a radius, and that loss.

        If too many cells lie beyond the radius, it is raised, which gives an upper bound.
        """
        radius, max_count = query.loss.zero_radius, MAX_LARGE_RATIO * len(self._data)
        while (
            coords := find_large_cells(factors, radius, max(max_count, MAX_LARGE_CELLS))
        ) is None:
            radius *= 8
        sums = _compute_power_loss(query, factors, 2)
        if coords.size:
            large = EntryMatrix(coords, self._entries.shape)
            sums = _add_sums(sums, large.compute_loss(query, factors, None, subtracted=Gaussian()))
        return sums, PiecewiseLoss(query.loss, radius)

    def _sample_zeros(self, query: LossQuery, sample: ZeroSample) -> tuple[EntryMatrix, HostArray]:
        count, shape = (
            max(MIN_ZERO_SAMPLE, ZERO_SAMPLE_RATIO * len(self._data)),
            self._entries.shape,
        )
        require_memory(300 * count, f"a sample of {count:,} zeros", "use loss='poisson'")
        query, factors = query._replace(order=0), [f.astype(query.dtype) for f in sample.factors]
        rng = np.random.default_rng(sample.seed)

        def compute_values(model: HostArray) -> HostArray:
            return np.asarray(compute_weighted_terms(query, np.zeros_like(model), model, None)[0])

        draws, scales = self._sampler.draw_cells(factors, compute_values, count, rng)
        # Summing duplicates merges repeated draws, and NaN marks those that are not zeros.
        excluded = [part.coords for part in (self._entries, self._missing) if part]
        scales = np.append(scales, np.full(sum(part.shape[1] for part in excluded), np.nan))
        drawn = SparseTensor(np.hstack([draws, *excluded]), scales, shape)
        is_zero = ~np.isnan(drawn.values)
        return EntryMatrix(drawn.coords.compress(is_zero, axis=1), shape), drawn.values[is_zero]

    @cached_property
    def _sampler(self) -> CellSampler:
        return CellSampler(self._entries.coords, self._entries.shape)


def get_max_visited_cells(entry_count: int) -> int:
    """Return the most cells of a sparse tensor that every pass of a fit may visit."""
    return max(MAX_VISITED_CELLS, MAX_VISITED_RATIO * entry_count)


def _add_sums(first: list[HostArray], second: list[HostArray], sign: int = 1) -> list[HostArray]:
    return [left + sign * right for left, right in zip(first, second, strict=True)]


def _compute_power_loss(
    query: LossQuery, factors: Sequence[HostArray], degree: int
) -> list[HostArray]:
    """Return the sums of the loss ``model ** degree / degree`` over all cells, in closed form."""
    rank, modes = factors[0].shape[1], range(len(factors))
    upper, gradients = np.triu_indices(rank), {}
    tables = factors if degree == 1 else list(map(compute_pair_products, factors))
    for mode in modes if query.mode is None else [query.mode]:
        gradients[mode] = sums = contract_weights(query.weights, tables, mode)
        if degree == 2:
            grams = np.zeros((len(sums), rank, rank))
            grams[:, *upper] = grams.mT[:, *upper] = sums
            gradients[mode] = np.matvec(grams, factors[mode])
    values = np.vecdot(gradients[mode], factors[mode]) / degree
    result = [values.sum() if query.mode is None else values, *gradients.values()]
    if query.order == 2:
        result.append(sums if degree == 2 else np.zeros((len(sums), len(upper[0]))))
    return result if query.order else result[:1]

"""StreamingCP under the Poisson loss: online EM (Cappe and Moulines, 2009), with refits.

Online EM never revises how it assigned past counts, so alone it stays near the minimum of the first
slices. Refits to a bounded archive replace its sums, on a geometric schedule and after a change.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from polyadic.constraints.sparsity import NonNegative
from polyadic.kernels.arrays import HostArray
from polyadic.losses.builtin import Poisson
from polyadic.stream.algorithm import AlgorithmState, PriorGetter, TrackingAlgorithm
from polyadic.stream.arrays import Slices, get_values, replace_values
from polyadic.stream.count_archive import (
    EXACT_ROUND_COUNT,
    SLICE_OVERHEAD,
    CountArchive,
    EvictedSlices,
)
from polyadic.stream.kernels import counts as kernels
from polyadic.stream.kernels.slices import MAX_SQUARED_NORM, SQUARED_NORM, STATISTIC_COUNT
from polyadic.stream.layout import SliceLayout
from polyadic.stream.poisson_refit import FINAL_BUDGET, UPDATE_BUDGET, RefitBudget, refit_archive
from polyadic.stream.refit_schedule import RefitSchedule
from polyadic.stream.schema import Saved
from polyadic.stream.scoring import SliceFactors, SliceFit
from polyadic.stream.validation import SliceBatch
from polyadic.tensors.coo import SparseTensor

#: The prior count of each row and component, which keeps every rate positive. Tuned on flights.
_PRIOR_COUNT = 0.01
#: The most rounds of coordinate Newton for a slice on arrival.
_ROUND_COUNT = 10
#: The archive keeps the most of this many entries, of this many per parameter, and of this many
#: slices per component. It grows by `_EVICTION_RATIO` between two evictions.
_ARCHIVE_ENTRIES, _ENTRIES_PER_PARAMETER, _SLICES_PER_COMPONENT = 1 << 21, 32, 4
_EVICTION_RATIO = 1.25
#: A slice whose weight has decayed below this leaves the archive.
_MIN_WEIGHT = 1e-3


@dataclass(eq=False)
class PoissonState(AlgorithmState):
    """The sums of online EM, which are packed like the factors, and the past slices.

    Attributes
    ----------
    counts
        The expected part of each row's observed counts that is due to each component.
    exposures
        Each component's total rate, times the share of it that the row's observed cells had.
    column_sums
        Modes x components. Only a refit changes them, so that scores keep their meaning.
    prior_count
        `_PRIOR_COUNT`, or less for rates whose mean is below 1.
    is_initial
        Whether no slice has followed the initial fit, which is then the model.
    """

    counts: Annotated[HostArray, Saved("counts")]
    exposures: Annotated[HostArray, Saved("exposures")]
    column_sums: Annotated[HostArray, Saved("column_sums")]
    prior_count: Annotated[float, Saved("prior_count")]
    schedule: Annotated[RefitSchedule, Saved("schedule")]
    archive: Annotated[CountArchive, Saved("archive")]
    evicted: Annotated[EvictedSlices, Saved("evicted")]
    is_initial: Annotated[bool, Saved("is_initial")] = True


@dataclass(frozen=True)
class PoissonAlgorithm(TrackingAlgorithm[PoissonState]):
    """Solves each slice's scores, and sets each factor to ``counts / exposures``."""

    window: int | None
    keep_history: bool

    state_class, supports_sparse, loss = PoissonState, True, "poisson"

    def __post_init__(self) -> None:
        for constraint in (c for several in self.constraints for c in several):
            if not isinstance(constraint, NonNegative):
                raise ValueError(
                    f"loss='poisson' on a stream takes no constraint but NonNegative: {constraint}"
                )
        object.__setattr__(self, "constraints", ((NonNegative(),),) * len(self.constraints))

    def validate_data(self, data: Slices) -> None:
        Poisson().validate_data((values := get_values(data))[values < 0])

    def estimate_memory(self, layout: SliceLayout, rank: int) -> float:
        entry_count = 2 * _SLICES_PER_COMPONENT * rank * layout.cell_count
        return 0 if layout.sparse else entry_count * (8 + 4 * len(layout.shape))

    def initialize_state(self, factors: SliceFactors, fit: SliceFit) -> PoissonState:
        data, values = _restore_missing_cells(fit), get_values(fit.data)
        mean = values.sum() / (np.count_nonzero(values) or 1)
        state = PoissonState(
            factors,
            counts=np.zeros(len(factors.packed)),
            exposures=np.zeros(len(factors.packed)),
            column_sums=_sum_columns(factors),
            prior_count=_PRIOR_COUNT * min(float(mean) or 1.0, 1.0),
            schedule=RefitSchedule(),
            archive=CountArchive.create_empty(len(factors.layout.shape)),
            evicted=EvictedSlices.create_empty(factors),
        )
        for index in fit.statistics[:, SQUARED_NORM].nonzero()[0].tolist():
            entries = _list_entries(data, index, factors.layout)
            self._add_slice(state, entries, fit.scores[index : index + 1])
            if _is_archive_full(state):
                self._evict_slices(state)
        state.schedule.record_refit(state.schedule.deviance)
        return state

    def compute_scores(
        self, factors: SliceFactors, batch: SliceBatch, get_prior: PriorGetter
    ) -> SliceFit:
        data = batch.data.copy() if batch.is_borrowed else batch.data  # type: ignore[union-attr]
        count, is_complete = data.shape[0], True
        scores, statistics = np.empty((count, factors.rank)), np.zeros((count, STATISTIC_COUNT))
        for index in range(count):
            entries, span = _list_entries(data, index, factors.layout), slice(index, index + 1)
            if _fit_slice(factors, entries, scores[span], statistics[span]) < 0:
                self.validate_data(data)
            is_complete &= statistics.item(index, SQUARED_NORM) < MAX_SQUARED_NORM
        if is_complete:
            return SliceFit(data, scores, statistics, np.zeros(0))
        # This also refuses a slice whose norm overflows.
        return factors.impute(data, np.where(np.isnan(scores), get_prior()[0], scores))

    def update_state(self, state: PoissonState, fit: SliceFit) -> None:
        """Learn a block as if its slices came one by one, and score it on the resulting factors."""
        data, factors, layout = _restore_missing_cells(fit), state.factors, state.factors.layout
        indices = fit.statistics[:, SQUARED_NORM].nonzero()[0].tolist()
        refit_index = state.schedule.refit_index
        if not self.keep_history:
            state.evicted.clear()
        for index in indices:
            entries, scores = _list_entries(data, index, layout), fit.scores[index : index + 1]
            if state.factors is not factors:
                _rescore_slice(state.factors, entries, scores)
            self._add_slice(state, entries, scores)
            is_full = _is_archive_full(state)
            if state.schedule.is_due(is_evicting=is_full):
                self._refit_factors(state, UPDATE_BUDGET)
            state.factors, state.is_initial = _maximize_factors(state), False
            if is_full:
                self._evict_slices(state)
        for index in indices if state.schedule.refit_index != refit_index else ():
            scores = fit.scores[index : index + 1]
            _rescore_slice(state.factors, _list_entries(data, index, layout), scores)

    def get_factors(
        self, state: PoissonState, scores: HostArray, is_blank: HostArray
    ) -> list[HostArray]:
        if state.is_initial:
            return super().get_factors(state, scores, is_blank)
        final, archive = replace(state, schedule=replace(state.schedule)), state.archive
        is_current, archived = (
            self._compute_weights(state) > 0,
            np.empty((len(archive), len(scores.T))),
        )
        archived[is_current] = self._refit_factors(final, FINAL_BUDGET)
        factors, expired = _maximize_factors(final), archive.select_slices(1.0 * ~is_current)
        archived[~is_current] = expired.compute_scores(factors, EXACT_ROUND_COUNT)
        indices = np.concatenate([state.evicted.indices.array, archive.indices])
        past = np.concatenate([state.evicted.compute_scores(factors), archived])
        scores, count = np.zeros_like(scores), np.count_nonzero(~is_blank)
        scores[~is_blank] = past[indices.argsort()[len(indices) - count :]]
        return [scores, *factors.matrices]

    def pad_state(self, state: PoissonState, old: SliceLayout) -> None:
        layout, earlier = state.factors.layout, old.unpack(state.exposures)
        state.counts = layout.pad_rows(state.counts, old)
        state.exposures = layout.pad_rows(state.exposures, old)
        state.evicted.packed = layout.pad_rows(state.evicted.packed, old)
        if layout.sparse:  # The past of a new row is zero, not missing.
            for padded, known in zip(layout.unpack(state.exposures), earlier, strict=True):
                padded[len(known) :] = known.max(axis=0)
        elif state.archive.compute_sizes(layout).sum() > 2 * _get_archive_size(state.factors):
            self._evict_slices(state)

    def _add_slice(self, state: PoissonState, entries: _Entries, scores: HostArray) -> None:
        """Add a slice with 1 x R ``scores`` to the sums, the schedule and the archive."""
        factors, archive, layout = state.factors, state.archive, state.factors.layout
        # Between refits, a window is approximated by the forgetting that has its mean age.
        decay = self.forgetting * (1 - 2 / (1 + (self.window or math.inf)))
        model = scores, factors.packed, layout.shape_array, state.column_sums
        deviance = kernels.add_slice(*entries, *model, decay, state.counts, state.exposures)
        archive.append(*entries, state.schedule.slice_count, deviance, layout)
        state.schedule.add_slice(len(entries[1]), deviance, decay)

    def _compute_weights(self, state: PoissonState) -> HostArray:
        """Return the weight of each archived slice; 0 if it has expired."""
        ages = state.schedule.slice_count - 1 - state.archive.indices
        weights = self.forgetting**ages * (ages < (self.window or math.inf))
        return np.where(weights < _MIN_WEIGHT, 0, weights)

    def _evict_slices(self, state: PoissonState) -> None:
        """Reduce the archive to a sample of its slices, and the latest one per component."""
        factors, archive, weights = state.factors, state.archive, self._compute_weights(state)
        max_size, min_count = _get_archive_size(factors), _SLICES_PER_COMPONENT * factors.rank
        probabilities = archive.draw_sample(weights, max_size, min_count, factors.layout)
        probabilities[-factors.rank :] = weights[-factors.rank :] > 0
        state.evicted.append(archive.select_slices(1.0 * (probabilities == 0)), factors)
        state.archive = archive.select_slices(probabilities)

    def _refit_factors(self, state: PoissonState, budget: RefitBudget) -> HostArray:
        """Replace the factors and the sums; return the scores of the slices that it fitted."""
        old, schedule, weights = state.factors, state.schedule, self._compute_weights(state)
        refit = refit_archive(state.archive, weights, old, budget, schedule.slice_count)
        state.factors, state.column_sums = refit.factors, _sum_columns(refit.factors)
        state.counts = refit.factors.packed * refit.exposures
        repeats = np.repeat(old.layout.shape, old.rank)
        state.exposures = refit.exposures * np.repeat(state.column_sums, repeats)
        schedule.record_refit(refit.deviance)
        return refit.scores


#: The coordinates and the values of the non-zero and the missing cells of one slice.
type _Entries = tuple[HostArray, HostArray]


def _list_entries(data: Slices, index: int, layout: SliceLayout) -> _Entries:
    if isinstance(data, SparseTensor):
        return kernels.list_sparse_entries(data.coords, data.values, index)
    return kernels.list_dense_entries(data[index], layout.shape_array)


def _fit_slice(
    factors: SliceFactors, entries: _Entries, scores: HostArray, statistics: HostArray
) -> float:
    """Write the one row of ``scores`` and of ``statistics``, and return the lowest value."""
    starts = np.array([0, len(entries[1])])
    model = factors.packed, factors.layout.shape_array, factors.grams[-1]
    return kernels.fit_slices(*entries, starts, *model, _ROUND_COUNT, scores, statistics)


def _rescore_slice(factors: SliceFactors, entries: _Entries, scores: HostArray) -> None:
    """Overwrite the one row of ``scores``, except for components that have no observed cell."""
    solved = np.empty_like(scores)
    _fit_slice(factors, entries, solved, np.empty((1, STATISTIC_COUNT)))
    np.copyto(scores, solved, where=~np.isnan(solved))


def _get_archive_size(factors: SliceFactors) -> int:
    return max(_ARCHIVE_ENTRIES, _ENTRIES_PER_PARAMETER * len(factors.packed))


def _is_archive_full(state: PoissonState) -> bool:
    count, factors = len(state.archive), state.factors
    size = state.archive.values.length + SLICE_OVERHEAD * count
    min_count = (_SLICES_PER_COMPONENT + 1) * factors.rank
    return min(size / _get_archive_size(factors), count / min_count) > _EVICTION_RATIO


def _maximize_factors(state: PoissonState) -> SliceFactors:
    sums, shape = (state.counts, state.exposures), state.factors.layout.shape_array
    packed = kernels.update_factors(*sums, state.column_sums, shape, state.prior_count)
    return state.factors.replace_packed(packed)


def _sum_columns(factors: SliceFactors) -> HostArray:
    return np.array([factor.sum(axis=0) for factor in factors.matrices])


def _restore_missing_cells(fit: SliceFit) -> Slices:
    if fit.missing_mask is None:
        return fit.data
    return replace_values(fit.data, np.where(fit.missing_mask, np.nan, get_values(fit.data)))

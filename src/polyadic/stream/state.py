"""The state of a tracker that has a model, and the one path by which a batch changes it."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.stream.algorithm import AlgorithmState, TrackingAlgorithm
from polyadic.stream.anomaly import AnomalyDetector
from polyadic.stream.arrays import (
    GrowableArray,
    get_values,
    has_missing_cells,
    replace_values,
    scale_slices,
)
from polyadic.stream.history import HistoryBuffer
from polyadic.stream.kernels import update as kernels
from polyadic.stream.kernels.slices import ANOMALY, OUTLIER_WEIGHT, SQUARED_NORM, STATISTIC_COUNT
from polyadic.stream.layout import SliceLayout
from polyadic.stream.monitor import Monitor, Observation
from polyadic.stream.schema import Saved
from polyadic.stream.scoring import NO_PARTIALS, SliceFactors, SliceFit
from polyadic.stream.season import NO_PROFILE
from polyadic.stream.sentinels import SentinelFilter
from polyadic.stream.validation import SliceBatch
from polyadic.tensors.coo import SparseTensor


@dataclass(eq=False, slots=True)
class TrackerState:
    """The algorithm's state, and that which every tracker keeps.

    ``unobserved_rows`` marks the rows without an observed cell so far; it is None if there is none.
    ``was_incomplete`` says that testing the next slice for NaN first will probably save time.
    """

    algorithm_state: AlgorithmState
    detector: Annotated[AnomalyDetector, Saved("detector")]
    history: Annotated[HistoryBuffer, Saved("history")]
    unobserved_rows: Annotated[HostArray | None, Saved("unobserved_rows")]
    monitor: Annotated[Monitor, Saved("monitor")]
    sentinels: Annotated[SentinelFilter, Saved("sentinels")] = field(default_factory=SentinelFilter)
    was_incomplete: bool = False

    def get_score_prior(self) -> tuple[HostArray, float]:
        """Return the scores of the latest slice, and the relative noise level."""
        return self.history.scores.array[-1], self.detector.noise_level

    def update_slice(
        self, algorithm: TrackingAlgorithm[Any], batch: SliceBatch
    ) -> tuple[SliceFit, list[Observation]] | None:
        """Do `compute_scores` and `update` with few kernel calls, or return None and do nothing.

        It takes an ordinary, unlabelled dense slice, on which it is twice as fast.
        """
        state, detector, monitor = self.algorithm_state, self.detector, self.monitor
        factors, mask, prior, ridge = state.factors, None, None, 0.0
        if not (factors.is_plain and self.unobserved_rows is monitor.season.clock.labels is None):
            return None
        if self.was_incomplete and has_missing_cells(batch.data):
            batch.is_incomplete, (prior, noise_level) = True, self.get_score_prior()
            mask, ridge = np.isnan(get_values(batch.data)), factors.compute_ridge(noise_level)
        layout = factors.layout
        scores, statistics = np.empty((1, factors.rank)), np.zeros((1, STATISTIC_COUNT))
        count, anomaly, data, report, profile, packed = kernels.update_slice(
            batch.data,  # type: ignore[arg-type]
            batch.is_borrowed and mask is None,
            factors.packed,
            layout.shape_array,
            layout.unmerged.shape_array,
            factors.gram_buffer,
            detector.parameters,
            detector.variances,
            *monitor.get_arguments(),
            *algorithm.get_normal_equations(state),
            mask,
            prior,
            ridge,
            scores,
            statistics,
        )
        self.was_incomplete = mask is not None
        if count < 0:
            if count == kernels.NOT_FINITE and mask is None and has_missing_cells(batch.data):
                self.was_incomplete = True
                return self.update_slice(algorithm, batch)
            return None
        if count > detector.refit_count:
            detector.fit_line(int(count), layout.cell_count)
        fit, index = SliceFit(data, scores, statistics, NO_PARTIALS, mask), self.history.slice_count
        profile = NO_PROFILE if profile is None else profile
        observation = monitor.finish(factors, fit, 0, index, None, report, profile, anomaly)
        if packed is None:
            algorithm.update_state(state, fit)
        else:
            state.factors = factors.replace_packed(packed)
        return fit, [observation]

    def update(
        self,
        algorithm: TrackingAlgorithm[Any],
        factors: SliceFactors,
        fit: SliceFit,
        times: HostArray | None,
    ) -> list[Observation]:
        """Score and learn ``fit``. ``factors`` are the current ones, padded with any new rows."""
        if factors is not self.algorithm_state.factors:
            self._pad_rows(algorithm, factors)
        start, floors, learned = self.history.slice_count, dict[int, float](), fit
        is_screened = algorithm.is_robust and algorithm.loss == "gaussian"
        outliers = self.detector.find_outliers(fit) if is_screened else []
        if (new_rows := self._pop_new_rows(fit)) is not None:
            algorithm.register_rows(self.algorithm_state, new_rows)
            self._score_known_rows(factors, fit, new_rows)
        else:
            if outliers:
                learned, floors = self._mask_sentinels(factors, fit, outliers)
            self.detector.score_slices(factors, learned)
        observations = [
            self.monitor.observe(
                factors,
                learned,
                offset,
                start + offset,
                None if times is None else times[offset : offset + 1],
                (fit, floors[offset]) if offset in floors else None,
            )
            for offset in range(len(fit.scores))
        ]
        norms = learned.statistics[:, SQUARED_NORM]
        if learned.missing_mask is not None and np.count_nonzero(norms) < len(norms):
            learned.scores[norms == 0] = 0  # A slice imputed from the prior alone is not learned.
        if outliers:
            weights = np.ones(len(fit.scores))
            weights[outliers] = learned.statistics[outliers, OUTLIER_WEIGHT]
            with weigh_slices(algorithm, factors, learned, weights) as weighted:
                algorithm.update_state(self.algorithm_state, weighted)
        else:
            algorithm.update_state(self.algorithm_state, learned)
        if learned is not fit:
            fit.scores[:], fit.statistics[:, ANOMALY:] = (
                learned.scores,
                learned.statistics[:, ANOMALY:],
            )
            fit.statistics[learned.statistics[:, SQUARED_NORM] == 0, :ANOMALY] = 0
        return observations

    def _score_known_rows(self, factors: SliceFactors, fit: SliceFit, new_rows: HostArray) -> None:
        """Score ``fit`` without its ``new_rows``, which are no anomaly."""
        layout, cells = factors.layout, get_values(fit.data)
        known_cells = np.where(new_cells := layout.get_cell_mask(new_rows), 0, cells)
        known_fit = replace(factors.project(known_cells), missing_mask=fit.missing_mask)
        self.detector.score_slices(factors, known_fit)
        fit.statistics[:, ANOMALY] = known_fit.statistics[:, ANOMALY]
        fit.statistics[:, OUTLIER_WEIGHT] = 1
        if known_total := abs(known_cells).sum():
            unmerged = layout.unmerged
            is_known = unmerged.unpack(unmerged.sum_by_row(~new_cells) > 0)
            is_other_mode = np.repeat([rows.all() for rows in is_known], unmerged.shape)
            self.monitor.season.scale_totals((abs(cells).sum() / known_total) ** 0.5, is_other_mode)

    def _mask_sentinels(
        self, factors: SliceFactors, fit: SliceFit, offsets: list[int]
    ) -> tuple[SliceFit, dict[int, float]]:
        """Return ``fit`` with its gross cells imputed, and the anomaly scores that they caused."""
        start, peak = self.history.slice_count, self.detector.estimate_peak(factors)
        data, values, is_new = fit.data, get_values(fit.data).copy(), {}
        if fit.missing_mask is not None:
            values[fit.missing_mask] = np.nan
        for t in offsets:
            is_sparse = isinstance(data, SparseTensor)
            cells = values[slice(*data.coords[0].searchsorted([t, t + 1])) if is_sparse else t]  # type: ignore[union-attr]
            if (mask := self.sentinels.find_cells(cells, start + t, peak)).any():
                cells[mask] = np.nan
                is_new[t] = start + t < self.sentinels.first_index + 2 * self.monitor.season.cycle
        if not is_new:
            return fit, {}
        deepcopy(self.detector).score_slices(factors, fit)
        masked = replace_values(data, values)
        learned = factors.impute(masked, factors.solve_observed(masked, *self.get_score_prior()))
        return learned, {t: fit.statistics[t, ANOMALY] for t in is_new if is_new[t]}

    # The state follows each operation of `polyadic.stream.corrections` through these methods.

    def score_revision(
        self, algorithm: TrackingAlgorithm[Any], factors: SliceFactors, fit: SliceFit, index: int
    ) -> None:
        """Score ``fit``, whose slices belong at ``index`` of the past, without learning it."""
        if factors is not self.algorithm_state.factors:
            self._pad_rows(algorithm, factors)
        deepcopy(self.detector).score_slices(factors, fit)
        if (new_rows := self._pop_new_rows(fit)) is not None:
            algorithm.register_rows(self.algorithm_state, new_rows)
            fit.statistics[:, OUTLIER_WEIGHT] = 1

    def select_slices(
        self, sources: HostArray, fit: SliceFit | None, times: HostArray | None
    ) -> None:
        """Make slice ``i`` the slice ``sources[i]`` of the history followed by ``fit``."""
        self.monitor.select_slices(sources, self.history)
        if fit is not None:
            self.history.append(fit.scores, fit.statistics, times, keep_earlier=True)
        self.history.select_slices(sources)
        if fit is not None:
            indices = np.flatnonzero(sources >= sources.max() + 1 - len(fit.scores))
            self.monitor.revise_slices(self.algorithm_state.factors, fit, self.history, indices)

    def select_rows(self, old: SliceLayout, row_mask: HostArray) -> None:
        """Keep the rows of ``row_mask``, which is ordered like ``old.unmerged.sum_by_row``."""
        self.monitor.select_rows(old.unmerged, row_mask)
        if old.sparse:
            return
        is_kept = ~old.unmerged.get_cell_mask(~row_mask)
        if len(self.detector.variances):
            self.detector.variances = self.detector.variances[is_kept]
        if self.unobserved_rows is not None:
            rows = self.unobserved_rows[old.sum_by_row(is_kept) > 0]
            self.unobserved_rows = rows if rows.any() else None

    def replace_scores(self, scores: HostArray) -> None:
        """Take the history's ``scores`` on factors that have changed, possibly in rank."""
        self.history.scores = GrowableArray(scores)
        self.monitor.season.replace_scores(scores)

    def _pad_rows(self, algorithm: TrackingAlgorithm[Any], factors: SliceFactors) -> None:
        """Adopt the layout of ``factors``. The past of a new row is missing, or zero if sparse."""
        layout, old = factors.layout, self.algorithm_state.factors.layout
        if layout.shape != old.shape:
            algorithm.flush_state(self.algorithm_state)
        self.algorithm_state.factors = factors
        if layout.shape == old.shape:
            return
        algorithm.pad_state(self.algorithm_state, old)
        self.monitor.pad_rows(layout.unmerged, old.unmerged)
        if len(self.detector.variances):
            self.detector.variances = layout.pad_cells(self.detector.variances, old, 1)
        if not layout.sparse:
            rows = self.unobserved_rows
            rows = np.zeros(sum(old.shape), bool) if rows is None else rows
            self.unobserved_rows = layout.pad_rows(rows, old, True)

    def _pop_new_rows(self, fit: SliceFit) -> HostArray | None:
        """Remove and return the `unobserved_rows` that ``fit`` observes; None if there is none."""
        if self.unobserved_rows is None:
            return None
        layout, mask = self.algorithm_state.factors.layout, fit.missing_mask
        is_observed = np.ones(layout.cell_count) if mask is None else np.asarray(~mask.all(axis=0))
        new_rows: HostArray = self.unobserved_rows & (layout.sum_by_row(is_observed) > 0)
        remaining = self.unobserved_rows & ~new_rows
        self.unobserved_rows = remaining if remaining.any() else None
        return new_rows if new_rows.any() else None


@contextmanager
def weigh_slices(
    algorithm: TrackingAlgorithm[Any], factors: SliceFactors, fit: SliceFit, weights: HostArray
) -> Iterator[SliceFit]:
    """Yield ``fit`` scaled by its outlier ``weights``, unless the algorithm applies them itself.

    Weights above one half are ignored, so that clean data follows the published equations.
    """
    weights = np.where((weights > 0) & (weights < 0.5), weights, 1.0)[:, None]
    if algorithm.applies_outlier_weights or not algorithm.is_robust or weights.min() == 1:
        yield fit
        return
    scaled = factors.project(scale_slices(fit.data, weights[:, 0]), fit.scores * weights)
    scaled.statistics[:] = fit.statistics
    yield scaled
    fit.scores[:] = scaled.scores / weights

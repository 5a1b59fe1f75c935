"""The slices that precede the first model, and the state that a tracker derives from them."""

import math
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.packed import pack_factors
from polyadic.model.cp_model import CPModel
from polyadic.stream import arrays
from polyadic.stream.algorithm import TrackingAlgorithm
from polyadic.stream.anomaly import AnomalyDetector
from polyadic.stream.arrays import GrowableArray, Slices
from polyadic.stream.batch_solver import normalize_factors
from polyadic.stream.history import HistoryBuffer, append_times
from polyadic.stream.incidents import IncidentLog
from polyadic.stream.kernels.slices import ANOMALY
from polyadic.stream.layout import SliceLayout
from polyadic.stream.monitor import Monitor, Observation
from polyadic.stream.outliers import compute_outlier_weights
from polyadic.stream.schema import Saved
from polyadic.stream.scoring import SliceFactors, SliceFit
from polyadic.stream.season import SeasonalModel
from polyadic.stream.state import TrackerState, weigh_slices
from polyadic.stream.validation import SliceBatch

_NO_INDICES = np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class WarmupBuffer:
    """The slices before the first model.

    ``batches`` hold only the first slice and those that are not blank, so that an outage needs no
    memory. ``indices`` are their positions among all ``slice_count`` slices.
    """

    batches: Annotated[list[Slices], Saved("batches")] = field(default_factory=list)
    indices: Annotated[HostArray, Saved("indices")] = field(default_factory=_NO_INDICES.copy)
    times: Annotated[GrowableArray | None, Saved("times")] = None
    nonblank_count: Annotated[int, Saved("nonblank_count")] = 0
    slice_count: Annotated[int, Saved("slice_count")] = 0

    def extend(
        self, batch: SliceBatch, old: SliceLayout | None, *, keep_blank: bool = False
    ) -> WarmupBuffer:
        """Return a buffer with these slices, of the layout ``old``, and then ``batch``."""
        keep, batches = arrays.compute_slice_norms(batch.data) > 0, self.batches
        nonblank_count = self.nonblank_count + int(keep.sum())
        keep[: len(keep) if keep_blank else not batches] = True
        if old and old.shape != batch.layout.shape and not old.sparse:
            batches = [batch.layout.pad_cells(np.asarray(data), old, np.nan) for data in batches]
        if keep.any():
            batches = [*batches, arrays.select_slices(batch.data, keep)]
        indices = np.concatenate([self.indices, self.slice_count + np.flatnonzero(keep)])
        times = append_times(self.times, batch.times, is_first=not self.slice_count)
        return WarmupBuffer(batches, indices, times, nonblank_count, self.slice_count + len(keep))

    def scatter_rows(self, rows: HostArray) -> HostArray:
        """Return a row for every slice, given one for each stored slice; the others are zero."""
        scattered = np.zeros((self.slice_count, rows.shape[1]), rows.dtype)
        scattered[self.indices] = rows
        return scattered

    def concatenate(self, layout: SliceLayout) -> tuple[Slices, SliceLayout]:
        """Return the stored slices divided by a safe scale, and ``layout`` with that scale."""
        data = arrays.concatenate_slices(self.batches, layout.shape)
        norms = arrays.compute_slice_norms(data)
        exponent = math.frexp(float(np.median(norms[norms > 0])))[1] if norms.any() else 0
        if abs(exponent) < 64:
            return data, layout
        scale = 2.0 ** min(max(exponent, -1000), 1000)
        return arrays.scale_slices(data, 1 / scale), replace(layout, scale=scale)

    def create_state(
        self,
        algorithm: TrackingAlgorithm[Any],
        data: Slices,
        layout: SliceLayout,
        matrices: list[HostArray],
        period: int | str | None,
        threshold: float,
    ) -> tuple[TrackerState, list[Observation]]:
        """Return the state after these slices, given `concatenate` and the factor ``matrices``.

        Also returns the observation of each slice.
        """
        factors = SliceFactors(pack_factors(matrices[1:]), layout, algorithm.time_constraint)
        fit = factors.impute(data, matrices[0])
        detector, unobserved_rows = AnomalyDetector.calibrate(factors, fit), None
        monitor, observations, anomalies = self._create_monitor(factors, fit, period, threshold)
        with weigh_slices(algorithm, factors, fit, compute_outlier_weights(data)) as weighted:
            algorithm_state = algorithm.initialize_state(factors, weighted)
        if fit.missing_mask is not None and not layout.sparse:
            rows = layout.sum_by_row(np.asarray(~fit.missing_mask.all(axis=0))) == 0
            unobserved_rows = rows if rows.any() else None
        scores, statistics = (
            GrowableArray(self.scatter_rows(a)) for a in (fit.scores, fit.statistics)
        )
        statistics.array[:, ANOMALY] = anomalies
        history = HistoryBuffer(scores, statistics, self.times, self.slice_count)
        state = TrackerState(algorithm_state, detector, history, unobserved_rows, monitor)
        return state, observations

    def _create_monitor(
        self, factors: SliceFactors, fit: SliceFit, period: int | str | None, threshold: float
    ) -> tuple[Monitor, list[Observation], list[float]]:
        """Return a monitor that has observed every slice, the observations, and the scores."""
        layout, times = factors.layout.unmerged, self.times.array if self.times else None
        offsets = dict(zip(self.indices.tolist(), range(len(self.indices)), strict=True))
        # A blank slice was not stored. It counts as zero, unless the stream has missing cells.
        first = arrays.get_slice(fit.data, 0)
        blank = factors.project(arrays.replace_values(first, 0 * arrays.get_values(first)))
        if fit.missing_mask is not None and not layout.sparse:
            blank.missing_mask = np.ones(blank.data.shape, bool)

        def observe_slices(season: SeasonalModel) -> tuple[Monitor, list[Observation], list[float]]:
            monitor, observations, anomalies = (
                Monitor(season, None, IncidentLog(threshold=threshold)),
                [],
                [],
            )
            season.clock.estimate_interval(times)
            monitor.configure_shifts(layout)
            scored = replace(fit, statistics=fit.statistics.copy())
            for index in range(self.slice_count):
                source, offset = (scored, offsets[index]) if index in offsets else (blank, 0)
                label = None if times is None else times[index : index + 1]
                blank.statistics[0, ANOMALY] = 0
                expectation, records = monitor.observe(factors, source, offset, index, label)
                observations.append((expectation, records))
                anomalies.append(float(source.statistics[offset, ANOMALY]))
            return monitor, observations, anomalies

        season = SeasonalModel.create(layout, factors.rank, None if period == "auto" else period)
        result = observe_slices(season)
        if period != "auto":
            return result
        season.search_period(layout)
        if season.period:  # Score the slices again, now that their period is known.
            found, season = season, SeasonalModel.create(layout, factors.rank, None)
            season.set_period(layout, found.period, found.cycle)
            result, season.search_position = observe_slices(season), found.search_position
        return result


def import_initial_factors(
    algorithm: TrackingAlgorithm[Any], given: Any, batch: SliceBatch, scale: float, rank: int | str
) -> list[HostArray]:
    """Return the factors of the caller's model of ``batch``, time first and matched by label."""
    model, layout = CPModel.of(given).to_host(), batch.layout
    modes, rows = layout.get_block_labels(batch.times).match(model.labels, "the model")
    factors = [
        model.factors[k][slice(None) if r is None else r] for k, r in zip(modes, rows, strict=True)
    ]
    shape = layout.to_block_order([batch.data.shape[0], *layout.shape])
    if [len(factor) for factor in factors] != shape or rank not in ("auto", model.rank):
        raise ValueError(
            f"the model has shape {model.shape} and rank {model.rank}, but the tracker needs "
            f"shape {tuple(shape)} and rank {rank}"
        )
    if model.preprocessing:
        raise ValueError("a tracker cannot start from a model of centred or scaled data")
    if not layout.is_complex and any(map(np.iscomplexobj, factors)):
        raise ValueError("the model is complex, but the data is real; pass complex data")
    factors = [factor.astype(layout.compute_dtype) for factor in factors]
    factors.insert(0, factors.pop(layout.time_mode))
    weights = model.weights.astype(np.float64) / scale
    return normalize_factors((weights, factors), algorithm.combined_constraints)

"""Corrections of a tracker's past: replaced, inserted and dropped slices, rows and components."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from datetime import date
from numbers import Integral
from typing import Any

import numpy as np

from polyadic import checks
from polyadic.kernels.arrays import HostArray
from polyadic.model.label_arrays import to_comparable_labels, to_label_array
from polyadic.model.labels import Labels, format_items
from polyadic.stream.algorithm import AlgorithmState, TrackingAlgorithm
from polyadic.stream.arrays import (
    GrowableArray,
    compute_slice_norms,
    concatenate_slices,
    get_slice,
    get_values,
    replace_values,
    select_cells,
)
from polyadic.stream.kernels.slices import OUTLIER_WEIGHT, SQUARED_NORM, STATISTIC_COUNT
from polyadic.stream.layout import SliceLayout
from polyadic.stream.outliers import compute_outlier_weights
from polyadic.stream.scoring import SliceFactors, SliceFit
from polyadic.stream.state import TrackerState
from polyadic.stream.step import Step
from polyadic.stream.tracker import Tracker
from polyadic.stream.validation import SliceBatch
from polyadic.stream.warmup import WarmupBuffer


class CorrectableAlgorithm[State: AlgorithmState](TrackingAlgorithm[State]):
    """An algorithm that keeps enough of the past to edit it. Each edit refits the factors."""

    @abstractmethod
    def select_slices(
        self, state: State, order: HostArray, outlier_weights: HostArray, fit: SliceFit | None
    ) -> None:
        """Keep the non-blank slices ``order``, among those so far followed by those of ``fit``."""

    @abstractmethod
    def select_rows(self, state: State, layout: SliceLayout, mode: int, rows: HostArray) -> None:
        """Keep only ``rows`` of mode ``mode`` of a slice, which gives ``layout``."""

    @abstractmethod
    def set_rank(self, state: State, rank: int) -> None:
        """Keep the strongest components, or append new ones."""

    @abstractmethod
    def compute_past_scores(self, state: State, is_blank: HostArray) -> HostArray:
        """Return the scores of the latest slices on the current factors, just after an edit."""


class CorrectableTracker(Tracker):
    """A tracker whose past can be edited. A call that raises leaves it unchanged."""

    def replace_slice(self, time: Any, x: Any) -> Step:
        """Replace a past slice by ``x``, refit, and return the `Step` of ``x``.

        Parameters
        ----------
        time
            The slice's time label or, if no slice has that label, its index.
        x
            One slice, as for `update`.
        """
        self._require_summary("replace_slice()", needs_history=True)
        indices = self._find_rows(self.layout.time_mode, [time])
        batch = self._validator.read(x, self._layout)
        if (count := batch.data.shape[0]) != 1 or len(indices) != 1:
            raise ValueError(
                f"replace_slice() replaces one slice by one, but time={time!r} selects "
                f"{len(indices)} and x holds {count}; use replace_range()"
            )
        times = self.get_times()
        if times is not None:
            label = times[indices]
            if batch.times is not None and not np.equal(*to_comparable_labels(label, batch.times)):
                raise ValueError(
                    f"x has the time label {batch.times[0]}, but time={time!r} is the slice at "
                    f"{label[0]}; remove or correct the label of x"
                )
            batch.times = label
        return self._replace_range(int(indices[0]), int(indices[0]) + 1, batch)

    def replace_range(self, start: int, stop: int, x: Any) -> Step:
        """Replace the slices at the indices ``start:stop`` by a slice or block of any length.

        If ``start == stop``, it inserts ``x``. Returns the `Step` of ``x``.
        """
        self._require_summary("replace_range()", needs_history=True)
        start = checks.validate_integer("start", start, 0, self.slices)
        stop = checks.validate_integer("stop", stop, start, self.slices)
        batch, times = self._validator.read(x, self._get_layout()), self.get_times()
        if batch.times is None and times is not None and batch.data.shape[0] == stop - start:
            batch.times = times[start:stop].copy()
        return self._replace_range(start, stop, batch)

    def drop_rows(self, mode: int | str, rows: Any) -> None:
        """Remove rows from the model and from its past, and refit. Later rows move up.

        Parameters
        ----------
        mode
            The name or index of a mode of `model`. In the time mode, the rows are slices.
        rows
            One or more labels or, unless all are labels, indices; or a boolean mask or a slice.
        """
        layout, state = self.layout, self._state
        mode = layout.get_block_labels().get_mode_index(mode)
        self._require_summary(f"drop_rows() in mode {mode}", needs_history=mode == layout.time_mode)
        dropped, size = self._find_rows(mode, rows), self._get_size(mode)
        kept = np.setdiff1d(np.arange(size), dropped)
        if not len(kept):
            raise ValueError(f"rows selects all {size} rows of mode {mode}; keep at least one")
        if not len(dropped):
            return
        if mode != layout.time_mode:
            self._select_rows(mode - (mode > layout.time_mode), kept)
            return
        layout = self._get_layout()
        if isinstance(state, TrackerState):
            self._select_slices(self._get_algorithm(layout, self.rank), state, kept, None, None)
        else:
            self._set_state(self._algorithm, layout, _select_buffered(state, kept, layout))

    def set_rank(self, rank: int) -> None:
        """Add components after the others, or remove the weakest ones, and refit."""
        self._require_summary("set_rank()")
        rank = checks.validate_integer("rank", rank, 1, checks.MAX_RANK)
        if (layout := self._layout) is None:
            self._requested_rank = vars(self)["rank"] = rank
            return
        state, algorithm = self._state, self._get_algorithm(layout, rank)
        if isinstance(state, TrackerState) and rank != self.rank:
            algorithm.set_rank(state.algorithm_state, rank)
            self._rescore_history(algorithm, state)
        self._requested_rank = rank
        self._set_state(algorithm, layout, state)

    @property
    def can_replace_slices(self) -> bool:
        """Whether the options allow corrections in the time mode."""
        return self.keep_history and isinstance(self._algorithm, CorrectableAlgorithm)

    def _get_algorithm(self, layout: SliceLayout, rank: int | str) -> CorrectableAlgorithm[Any]:
        """Return the algorithm for ``layout`` and ``rank``, or refuse them."""
        algorithm = self._algorithm
        if layout is not self._layout or rank != self.rank:
            self._require_memory(layout, rank if isinstance(rank, int) else self._sizing_rank)
            algorithm = self._configure_algorithm(layout, rank)
        assert isinstance(algorithm, CorrectableAlgorithm)
        return algorithm

    def _require_summary(self, operation: str, *, needs_history: bool = False) -> None:
        if not isinstance(self._algorithm, CorrectableAlgorithm):
            raise ValueError(
                f"loss={self._algorithm.loss!r} keeps no copy of the past, which {operation} "
                "needs; fit() the corrected data"
            )
        if needs_history and not self.keep_history:
            raise ValueError(f"{operation} needs the past scores; set keep_history=True")

    def get_times(self) -> HostArray | None:
        """Return a view of ``history.times``, in constant time."""
        state = self._state
        times = (state.history if isinstance(state, TrackerState) else state).times
        return times.array if times else None

    def _get_size(self, mode: int) -> int:
        return self.layout.to_block_order([self.slices, *self.layout.shape])[mode]

    def _find_rows(self, mode: int, rows: Any) -> HostArray:
        labels = self.layout.get_block_labels(self.get_times())
        return find_rows(labels, mode, self._get_size(mode), rows)

    def _replace_range(self, start: int, stop: int, batch: SliceBatch) -> Step:
        state, layout, algorithm = (
            self._state,
            batch.layout,
            self._get_algorithm(batch.layout, self.rank),
        )
        old_count, count = self.slices, batch.data.shape[0]
        sources = np.r_[:start, old_count : old_count + count, stop:old_count]
        if not isinstance(state, TrackerState):
            buffer = _select_buffered(state.extend(batch, self._layout), sources, layout)
            self._set_state(algorithm, layout, buffer)
            widths = self.rank if isinstance(self.rank, int) else 0, STATISTIC_COUNT, 0
            fit = SliceFit(batch.data, *(np.full((count, width), np.nan) for width in widths))
            return Step(start, batch, fit, algorithm)
        factors = state.algorithm_state.factors
        if layout is not factors.layout:
            packed = layout.pad_rows(factors.packed, factors.layout)
            factors = SliceFactors(packed, layout, factors.time_constraint)
        prior = state.history.scores.array[max(start - 1, 0)], state.get_score_prior()[1]
        fit = algorithm.compute_scores(factors, batch, lambda: prior)
        state.score_revision(algorithm, factors, fit, start)
        fit.scores[fit.statistics[:, SQUARED_NORM] == 0] = 0
        # A correction is trusted whatever its residual, unless its norm is an outlier.
        norms = np.r_[
            state.history.statistics.array[:, SQUARED_NORM], fit.statistics[:, SQUARED_NORM]
        ]
        fit.statistics[:, OUTLIER_WEIGHT] = compute_outlier_weights(np.sqrt(norms)[:, None])[
            -count:
        ]
        self._select_slices(algorithm, state, sources, fit, batch.times)
        return Step(start, batch, fit, algorithm, (factors, state.algorithm_state.factors))

    def _select_slices(
        self,
        algorithm: CorrectableAlgorithm[Any],
        state: TrackerState,
        sources: HostArray,
        fit: SliceFit | None,
        times: HostArray | None,
    ) -> None:
        """Make slice ``i`` the slice ``sources[i]`` of the history followed by ``fit``."""
        statistics = state.history.statistics.array
        statistics = statistics if fit is None else np.concatenate([statistics, fit.statistics])
        is_learned = statistics[:, SQUARED_NORM] != 0
        order = (np.cumsum(is_learned) - 1)[sources[is_learned[sources]]]
        algorithm.select_slices(
            state.algorithm_state, order, statistics[is_learned, OUTLIER_WEIGHT], fit
        )
        state.select_slices(sources, fit, times)
        self._set_state(algorithm, state.algorithm_state.factors.layout, state)

    def _select_rows(self, mode: int, kept: HostArray) -> None:
        """Keep the rows ``kept`` of mode ``mode`` of a slice."""
        old, state = self._get_layout(), self._state
        (layout, row_mask), name = old.select_rows(mode, kept), self.layout.get_mode_key(mode)
        mode, kept = old.get_factor_rows(mode, kept)
        if self._algorithm.combined_constraints[mode + 1].is_fixed:
            name = name if isinstance(name, str) else f"mode {name}"
            raise ValueError(f"a Fixed constraint determines the rows of {name}, so they must stay")
        algorithm = self._get_algorithm(layout, self.rank)
        if isinstance(state, TrackerState):
            algorithm.select_rows(state.algorithm_state, layout, mode, kept)
            state.select_rows(old, row_mask)
            self._rescore_history(algorithm, state)
        else:
            data = select_cells(concatenate_slices(state.batches, old.shape), old.shape, mode, kept)
            state = replace(state, batches=[data], nonblank_count=_count_nonblank([data]))
        self._set_state(algorithm, layout, state)

    @staticmethod
    def _rescore_history(algorithm: CorrectableAlgorithm[Any], state: TrackerState) -> None:
        is_blank = state.history.statistics.array[:, SQUARED_NORM] == 0
        state.replace_scores(algorithm.compute_past_scores(state.algorithm_state, is_blank))


def find_rows(labels: Labels, mode: int, size: int, rows: Any) -> HostArray:
    """Return the indices of ``rows``, as `CorrectableTracker.drop_rows` takes them."""
    if isinstance(rows, slice):
        return np.arange(size)[rows]
    is_many = isinstance(rows, Iterable) and not isinstance(rows, str | bytes)
    items = [*rows] if is_many and getattr(rows, "shape", None) != () else [rows]
    items = [np.asarray(item)[()] if hasattr(item, "ndim") else item for item in items]
    name, known = labels.get_mode_name(mode), labels.coords[mode]
    if all(isinstance(item, bool | np.bool_) for item in items):
        if items and len(items) != size:
            raise ValueError(f"a mask of {name} needs {size} values, not {len(items)}")
        return np.flatnonzero(items)
    unknown, are_indices = items, all(isinstance(item, Integral) for item in items)
    are_indices &= not any(isinstance(item, np.timedelta64) for item in items)
    if known is not None and (known.dtype.kind in "iuf" or not are_indices):
        if known.dtype.kind == "M":
            items = [_to_datetime(item, labels.time_zones[mode]) for item in items]
        known, given = to_comparable_labels(known, to_label_array(items))
        is_known = np.isin(given, known)
        if is_known.all():
            return np.flatnonzero(np.isin(known, given))
        unknown = [item for item, is_found in zip(unknown, is_known, strict=True) if not is_found]
    if are_indices and all(-size <= item < size for item in items):
        return np.unique(np.array(items) % size)
    unknown = [item for item in unknown if not are_indices or not -size <= item < size] or unknown
    choices = "" if known is None else "its labels or "
    if known is not None and known.dtype.kind == "M":
        first, last = (labels.get_row_label(mode, row) for row in (0, size - 1))
        choices = f"a date from {first} to {last} or "
    raise ValueError(
        f"{name} has no row {format_items(unknown)}; give either "
        f"{choices}indices from {-size} to {size - 1}"
    )


def _to_datetime(value: Any, zone: str | None) -> Any:
    """Return a date as it is stored. Text or a ``datetime`` without a zone is in ``zone``."""
    import pandas as pd

    if not isinstance(value, str | date):
        return value
    time = pd.Timestamp(value)
    return (time if time.tzinfo else time.tz_localize(zone)).to_datetime64()


def _select_buffered(buffer: WarmupBuffer, sources: HostArray, layout: SliceLayout) -> WarmupBuffer:
    """Return the buffer whose slice ``i`` is the slice ``sources[i]`` of ``buffer``."""
    data = concatenate_slices(buffer.batches, layout.shape)
    indices = np.flatnonzero(np.isin(sources, buffer.indices))
    batches = [
        get_slice(data, row) for row in buffer.indices.searchsorted(sources[indices]).tolist()
    ]
    if not batches:  # A buffer always stores one slice, even if that is blank.
        first = get_slice(data, 0)
        batches, indices = [replace_values(first, 0 * get_values(first))], np.zeros(1, np.int64)
    return replace(
        buffer,
        batches=[concatenate_slices(batches, layout.shape)],
        indices=indices,
        times=buffer.times and GrowableArray(buffer.times.array[sources]),
        nonblank_count=_count_nonblank(batches),
        slice_count=len(sources),
    )


def _count_nonblank(batches: list[Any]) -> int:
    return sum(int(np.count_nonzero(compute_slice_norms(data))) for data in batches)

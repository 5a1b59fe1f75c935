"""The driver of every tracking algorithm: validation, warm-up, history and the model."""

from __future__ import annotations

import os
from dataclasses import fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from polyadic import checks
from polyadic.model.cp_model import CPModel
from polyadic.stream.arrays import has_missing_cells
from polyadic.stream.constraints import build_model
from polyadic.stream.history import History, require_new_times
from polyadic.stream.incidents import Incident
from polyadic.stream.kernels.slices import ANOMALY, SQUARED_NORM, STATISTIC_COUNT
from polyadic.stream.layout import SliceLayout
from polyadic.stream.scoring import SliceFactors, compute_relative_errors
from polyadic.stream.state import TrackerState
from polyadic.stream.step import Step, export_slices
from polyadic.stream.tracker_base import TrackerBase
from polyadic.stream.warmup import WarmupBuffer

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Tracker(TrackerBase):
    """A CP model that follows a stream, one slice or block at a time.

    Parameters
    ----------
    rank
        The number of components, or ``"auto"`` to select it from the initial slices.
    time_axis
        The index or name of the time mode in a block, and in the model.
    forgetting
        The exponential forgetting factor: a slice of age ``k`` has the weight ``forgetting**k``,
        so the model remembers about ``1 / (1 - forgetting)`` slices.
    period
        The number of slices after which the stream repeats. ``"auto"`` finds it from the time
        labels and the data, as soon as it is visible. With None, slices are expected to be like
        the recent ones.
    order
        The number of modes, time included. Without it, the first update is read as one slice,
        unless its ``time_axis`` is labelled as time.
    warmup
        How many slices `update` collects for the initial batch fit, if `fit` is not called. The
        default is ``4 * rank`` and at least 20. Blank slices do not count.
    keep_history
        If False, memory stays constant, and `model` covers only the latest update.
    absent
        What the absent cells of sparse slices are: ``"zero"`` or ``"missing"``.
    merge_modes
        Modes that share one factor, such as the rows and columns of a video frame, by name or by
        their index in a block. Only `model` shows them merged. Sparse slices are made dense.
    seed
        The seed of the initial batch fit.

    Attributes
    ----------
    metadata
        A dict of the caller's JSON values and arrays, which `save` keeps with the state.
    threshold
        The anomaly score above which a slice is an alert, and part of an incident: 5 unless set.
    """

    def fit(self, X: Any, model: Any = None) -> Self:
        """Discard any state, start from a block of slices, and return the tracker.

        Parameters
        ----------
        X
            The initial slices, along ``time_axis``.
        model
            A decomposition of ``X`` to start from unchanged, instead of a batch fit. Its modes are
            matched by name and its rows by label.
        """
        batch, rank = self._validator.read(X, None, is_block=True), self._requested_rank
        count, minimum = batch.data.shape[0], self._algorithm.get_min_slice_count(self._sizing_rank)
        if count < minimum:
            raise ValueError(f"{type(self).__name__} needs {minimum} slices to start, not {count}")
        self._require_memory(batch.layout, self._sizing_rank, count, has_missing_cells(batch.data))
        algorithm = self._configure_algorithm(batch.layout, rank)
        algorithm.validate_data(batch.data)
        buffer = WarmupBuffer().extend(batch, None, keep_blank=model is not None)
        if buffer.nonblank_count or model is not None:
            self._start(algorithm, buffer, batch, model)
        else:
            self._set_state(algorithm, batch.layout, buffer)
        return self

    def update(self, x: Any, *, repeat_times: bool = False) -> Step:
        """Learn one slice, or a block of slices along ``time_axis``. NaN marks a missing cell.

        A time label that an earlier slice has is refused, unless ``repeat_times``. If it raises
        ValueError or TypeError, the tracker is unchanged.
        """
        state, algorithm = self._state, self._algorithm
        if not isinstance(state, TrackerState):
            batch = self._validator.read(x, self._layout)
            if batch.times is not None and not repeat_times:
                require_new_times(state.times, batch.times, batch.layout.time_name)
            return self._warm_up(state, batch)
        factors = state.algorithm_state.factors
        batch = self._validator.read_next(x, factors.layout)
        if batch.times is not None and not repeat_times:
            require_new_times(state.history.times, batch.times, batch.layout.time_name)
        if (layout := batch.layout) is not factors.layout:
            self._require_memory(layout, factors.rank)
            algorithm = self._configure_algorithm(layout, factors.rank)
            packed = layout.pad_rows(factors.packed, factors.layout)
            factors = SliceFactors(packed, layout, factors.time_constraint)
        is_plain = batch.is_single and batch.times is None and layout is self._layout
        is_plain = is_plain and not layout.sparse and algorithm.loss == "gaussian"
        if is_plain and (result := state.update_slice(algorithm, batch)):
            fit, observations = result
        else:
            fit = algorithm.compute_scores(factors, batch, state.get_score_prior)
            # No state has changed up to here, and no input is refused from here on.
            observations = state.update(algorithm, factors, fit, batch.times)
        index, updated = state.history.slice_count, state.algorithm_state.factors
        state.history.append(fit.scores, fit.statistics, batch.times, self.keep_history)
        if layout is not self._layout or "model" in self.__dict__:
            self._set_state(algorithm, layout, state)
        return Step(index, batch, fit, algorithm, (factors, updated), observations)

    def forecast(self, steps: int) -> Any:
        """Return the next ``steps`` slices along ``time_axis``, labelled like the input.

        Without a period, the scores decay from their latest values to their recent median.
        """
        steps, state = checks.validate_integer("steps", steps, 1), self._state
        if not isinstance(state, TrackerState):
            raise ValueError("the tracker is still warming up: call fit(), or add more slices")
        factors, season = state.algorithm_state.factors, state.monitor.season
        layout, job = self.layout, f"a forecast of {steps} slices of shape {self.layout.shape}"
        checks.require_memory(32 * steps * layout.cell_count, job, "forecast fewer steps")
        times = season.clock.get_future_labels(steps, layout.time_zone)
        if times is not None or any(layout.labels.dims):  # A labelled array needs every name.
            dims = [
                d or f"mode_{k + (k >= layout.time_mode)}" for k, d in enumerate(layout.labels.dims)
            ]
            labels, name = replace(layout.labels, dims=tuple(dims)), layout.time_name or "time"
            layout = replace(layout, labels=labels, time_name=name)
        layout = factors.layout.replace_input(layout)
        return export_slices(season.forecast(factors, steps), layout, times, is_single=False)

    @property
    def incidents(self) -> list[Incident]:
        """The latest 1,000 incidents, in the order of their starts."""
        state = self._state
        records = state.monitor.incidents.records if isinstance(state, TrackerState) else []
        records = sorted(records, key=lambda record: record.start[0])
        return [record.to_incident(self._get_layout().unmerged) for record in records]

    @property
    def detected_period(self) -> int | None:
        """The period in use, in slices; None if there is none so far."""
        state = self._state
        return (state.monitor.season.period or None) if isinstance(state, TrackerState) else None

    def replace_slice(self, time: Any, x: Any) -> Step:
        """Replace a past slice. Only `StreamingCP` can; other trackers raise ValueError."""
        raise self._create_correction_error("replace_slice")

    def drop_rows(self, mode: int | str, rows: Any) -> None:
        """Remove rows of any mode. Only `StreamingCP` can; other trackers raise ValueError."""
        raise self._create_correction_error("drop_rows")

    def set_rank(self, rank: int) -> None:
        """Change the rank. Only `StreamingCP` can; other trackers raise ValueError."""
        raise self._create_correction_error("set_rank")

    def _create_correction_error(self, method: str) -> ValueError:
        return ValueError(
            f"{type(self).__name__} keeps no copy of the past, so it does not support {method}(); "
            "use StreamingCP, or fit() the corrected data"
        )

    @property
    def ready(self) -> bool:
        """Whether the warm-up is over."""
        return isinstance(self._state, TrackerState)

    @property
    def layout(self) -> SliceLayout:
        """The ``shape`` and ``labels`` of a slice, and the ``time_mode`` and ``time_name``."""
        return self._get_layout().input_layout

    @property
    def time_mode(self) -> int:
        """The index of the time mode in `model`."""
        return self._get_layout().time_mode

    @cached_property
    def model(self) -> CPModel:
        """The model of all slices so far, in the data's mode order.

        Components keep their position and sign from step to step. Reading it changes no state.
        """
        state, algorithm, layout = self._state, self._algorithm, self._get_layout()
        if isinstance(state, TrackerState):
            scores, statistics = state.history.scores.array, state.history.statistics.array
            is_blank = statistics[:, SQUARED_NORM] == 0
            factors = algorithm.get_factors(state.algorithm_state, scores, is_blank)
        else:
            data, layout = state.concatenate(layout)
            factors = algorithm.fit_initial_factors(data, layout, self.rank, self.seed)
            factors[0] = state.scatter_rows(factors[0])
        model = build_model(factors, layout, self.history.times, algorithm.constraints, self.absent)
        if model.merge and isinstance(state, TrackerState) and state.unobserved_rows is not None:
            mode = model.merge.mode - (model.merge.mode > layout.time_mode)
            merge = replace(model.merge, has_data=~layout.unpack(state.unobserved_rows)[mode][:, 0])
            model.labels = replace(model.labels, merge=merge)
        model.loss = (
            algorithm.get_loss(state.algorithm_state)
            if isinstance(state, TrackerState)
            else algorithm.loss
        )
        return model

    @property
    def history(self) -> History:
        """The relative error and anomaly score of each slice in `model`; NaN in the warm-up."""
        if isinstance(state := self._state, TrackerState):
            statistics, times = state.history.statistics.array, state.history.times
        else:
            statistics, times = np.full((self.slices, STATISTIC_COUNT), np.nan), state.times
        index = np.arange(self.slices - len(statistics), self.slices)
        errors, anomaly = compute_relative_errors(statistics), statistics[:, ANOMALY].copy()
        return History(index, times.array.copy() if times else None, errors, anomaly)

    def __repr__(self) -> str:
        defaults = vars(type(self)(1)) | {"rank": None}
        shown = [f.name for f in fields(self) if getattr(self, f.name) != defaults[f.name]]
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)
        text = f"{type(self).__name__}({options})\n"
        if self._layout is None:
            return f"{text}no slices yet"
        shape = " x ".join(map(str, self.layout.shape))
        text += f"{self.slices:,} slice{'' if self.slices == 1 else 's'} of shape {shape}"
        if isinstance(self._state, WarmupBuffer):
            return f"{text}, warming up: {self._state.nonblank_count} of {self._warmup_length}"
        return f"{text}, recent relative error {np.median(self.history.relative_error[-100:]):.4g}"

    # Convenience methods: the only imports from higher layers.

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint, from which `polyadic.load` resumes bit for bit."""
        from polyadic.io.checkpoint import save_tracker

        save_tracker(self, path)

    def plot(self) -> Figure:
        """Draw the scores, errors and anomaly scores over time, and return the figure."""
        from polyadic.plot.timeline import plot_timeline

        return plot_timeline(self)

    def _repr_html_(self) -> str:
        from polyadic.plot.notebook import render_tracker_html

        return render_tracker_html(self)

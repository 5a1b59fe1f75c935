"""StreamingCP on long slices: a refit runs a few stages per slice, so that no update is slow.

New slices are scored at once, on the factors from before the refit, and wait in a queue. The
schedule counts stages and not time. Running the remaining stages early, as a checkpoint does, only
stores their result, so it changes no later output.
"""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import islice
from typing import Annotated, Any

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.threads import single_blas_thread
from polyadic.stream.dense_summary import DenseSummary
from polyadic.stream.kernels.slices import SQUARED_NORM
from polyadic.stream.refit import CHANGING_BUDGET, CONVERGED_BUDGET
from polyadic.stream.schema import ArrayTree, Saved
from polyadic.stream.scoring import SliceFactors, SliceFit
from polyadic.stream.streaming_cp import StreamingCPAlgorithm, StreamingCPState

#: A merge of shorter slices takes a few milliseconds, and happens once in 64 or more.
_MIN_CELL_COUNT = 1 << 14
#: A smaller buffer belongs to a short memory, for which the delay would matter.
_MIN_CAPACITY = 48
#: The queued slices that an update learns, once the refit is complete.
_CATCH_UP_COUNT = 4
_EMPTY = np.zeros(0)


@dataclass(eq=False)
class QueuedSlice:
    """The fields of a `SliceFit` of one slice that StreamingCP learns from."""

    data: Annotated[HostArray, Saved("data")]
    statistics: Annotated[HostArray, Saved("statistics")]
    missing_mask: Annotated[HostArray | None, Saved("missing_mask")]


@dataclass(eq=False)
class PendingRefit:
    """The ``stages`` that have yet to run; or the ``packed`` factors, due after ``countdown``.

    Each slice runs ``stage_count`` stages. That is more if refits are frequent, as in a new model,
    so the delay stays a fraction of their interval.
    """

    packed: Annotated[HostArray, Saved("packed")]
    stage_count: Annotated[int, Saved("stage_count")]
    countdown: Annotated[int, Saved("countdown")] = 0
    stages: Iterator[None] | None = None

    def advance(self) -> bool:
        """Advance by one slice, and return whether the factors are due."""
        if self.stages is None:
            self.countdown -= self.stage_count
            return self.countdown < 0
        with single_blas_thread:
            return sum(1 for _ in islice(self.stages, self.stage_count)) < self.stage_count

    def run_ahead(self) -> None:
        """Run the remaining stages now, and keep the time at which the factors are due."""
        with single_blas_thread:
            self.countdown, self.stages = self.countdown + sum(1 for _ in self.stages or ()), None


@dataclass(eq=False)
class DeferredState(StreamingCPState):
    """Adds the refit in progress, and the slices that the summary has yet to learn."""

    pending: Annotated[PendingRefit | None, Saved("pending")] = None
    queue: Annotated[list[QueuedSlice], Saved("queue")] = field(default_factory=list)

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields without a generator, which `copy.deepcopy` and `pickle` refuse."""
        if self.pending:
            self.pending.run_ahead()
        return vars(self)


@dataclass(frozen=True)
class DeferredAlgorithm(StreamingCPAlgorithm):
    """`StreamingCPAlgorithm`, with the scheduled refits of long, dense slices done in stages."""

    state_class = DeferredState

    def initialize_state(self, factors: SliceFactors, fit: SliceFit) -> StreamingCPState:
        return DeferredState(**vars(super().initialize_state(factors, fit)))

    def _add_slices(self, state: Any, fit: SliceFit) -> None:
        if state.factors.layout.cell_count < _MIN_CELL_COUNT or not _is_deferred(state):
            return super()._add_slices(state, fit)
        assert isinstance(fit.data, np.ndarray)
        for index in fit.statistics[:, SQUARED_NORM].nonzero()[0].tolist():
            span, mask = slice(index, index + 1), fit.missing_mask
            mask = None if mask is None else mask[span]
            state.queue.append(QueuedSlice(fit.data[span], fit.statistics[span], mask))
            self._advance(state)
            while 2 * len(state.queue) > len(state.outlier_weights):
                self._advance(state)
        return None

    def flush_state(self, state: Any) -> None:
        while state.pending or state.queue:
            self._advance(state)

    def get_factors(self, state: Any, scores: HostArray, is_blank: HostArray) -> list[HostArray]:
        if state.pending or state.queue:
            self.flush_state(state := deepcopy(state))
        return super().get_factors(state, scores, is_blank)

    def to_arrays(self, state: Any) -> ArrayTree:
        if state.pending:
            state.pending.run_ahead()
        return super().to_arrays(state)

    def from_arrays(self, arrays: ArrayTree, factors: SliceFactors) -> StreamingCPState:
        return super().from_arrays({"pending": None, "queue": []} | arrays, factors)  # Version 1.

    def _advance(self, state: DeferredState) -> None:
        """Advance the pending refit, or else learn a few queued slices."""
        if state.pending:
            if state.pending.advance():
                state.factors = state.factors.replace_packed(state.pending.packed)
                state.pending = None
            return
        for _ in range(min(_CATCH_UP_COUNT, len(state.queue))):
            queued = state.queue.pop(0)
            fit = SliceFit(queued.data, _EMPTY, queued.statistics, _EMPTY, queued.missing_mask)
            super()._add_slices(state, fit)
            if state.pending:
                break

    def _refit_factors(self, state: Any) -> None:
        summary = state.summary
        is_staged = summary.buffered_count == state.refit_count and _is_deferred(state)
        if not is_staged or self.constraints[0] or state.needs_reimputation():
            return super()._refit_factors(state)
        stage_count = round((len(state.outlier_weights) / summary.buffered_count) ** 1.5)
        state.pending = pending = PendingRefit(state.factors.packed, stage_count)
        pending.stages = self._iterate_refit(state, summary, pending)
        return None

    def _iterate_refit(
        self, state: DeferredState, summary: DenseSummary, pending: PendingRefit
    ) -> Iterator[None]:
        factors, refitter, state.alert_count = state.factors, state.refitter, 0
        (weights, decay, buffer_decays), size = self._compute_weights(state), summary.basis_size
        coefficients, tensor = yield from summary.iterate_merge(weights, factors)
        self._record_merge(state, coefficients[:size], coefficients[size:], decay, buffer_decays)
        state.gram_root = summary.compute_gram_root(coefficients)
        if tensor is not None:
            budget = CONVERGED_BUDGET if refitter.is_converged else CHANGING_BUDGET
            factors = yield from refitter.iterate_refit(self.constraints, budget, tensor, factors)
        pending.packed = factors.packed
        state.schedule_refit()


def _is_deferred(state: StreamingCPState) -> bool:
    layout, capacity = state.factors.layout, len(state.outlier_weights)
    return layout.cell_count >= _MIN_CELL_COUNT and not layout.sparse and capacity >= _MIN_CAPACITY

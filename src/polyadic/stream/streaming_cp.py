"""StreamingCP: warm-started batch ALS on a compressed copy of the past."""

import math
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from polyadic.checks import validate_choice, validate_integer
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.packed import pack_factors
from polyadic.kernels.compiled.simd import allocate_aligned
from polyadic.kernels.solve import solve_normal_equations
from polyadic.kernels.threads import single_blas_thread
from polyadic.losses.builtin import Gaussian, Huber, Poisson
from polyadic.stream.algorithm import TrackingAlgorithm
from polyadic.stream.anomaly import ALERT_THRESHOLD
from polyadic.stream.batch_solver import normalize_factors
from polyadic.stream.coefficients import SliceReservoir, TemporalCoefficients
from polyadic.stream.corrections import CorrectableAlgorithm, CorrectableTracker
from polyadic.stream.dense_summary import SKETCH_RATIO, DenseSummary, MergeWeights
from polyadic.stream.kernels.slices import ANOMALY, OUTLIER_WEIGHT, SQUARED_NORM
from polyadic.stream.layout import SliceLayout
from polyadic.stream.outliers import compute_outlier_weights
from polyadic.stream.refit import (
    CHANGING_BUDGET,
    CONVERGED_BUDGET,
    FINAL_BUDGET,
    Refitter,
    SweepBudget,
)
from polyadic.stream.scoring import SliceFactors, SliceFit, compute_relative_errors
from polyadic.stream.sparse_archive import ArchivingSummary
from polyadic.stream.sparse_summary import SparseSummary
from polyadic.stream.streaming_state import StreamingCPState as StreamingCPState

#: This many consecutive alerts indicate a lasting change, and trigger a refit at once.
_CHANGE_ALERT_COUNT = 8


@dataclass(eq=False, repr=False, kw_only=True)
class StreamingCP(CorrectableTracker):
    """The default tracker: near the quality of a batch fit, at a constant cost per slice.

    Parameters
    ----------
    rank, time_axis, forgetting, order, warmup, keep_history, absent, merge_modes, seed
        See `Tracker`.
    window
        Fit only this many of the latest slices, not counting blank ones.
    constraints
        As for `cp`, but the time mode takes only `NonNegative`.
    grow
        Whether slices may add rows: new labels, or extra rows at the end of a mode. It may be
        enabled later, by ``tracker.grow = True``.
    loss
        ``"gaussian"``, ``"huber"`` for slices with outlier cells, or ``"poisson"`` for counts.
        The last has no corrections, and no constraint but `NonNegative`.

    Notes
    -----
    The time unfolding is kept as ``X ~ U S``, with orthonormal ``U`` and ``2 * rank + 6`` basis
    slices in ``S``. A new slice is scored at once and buffered. A full buffer is merged into ``S``
    by an incremental SVD, and ALS refits ``S``, which is batch ALS on the truncated past. So it
    learns new components and revises old scores. On a stream of vectors it is incremental PCA.
    `replace_slice`, `drop_rows` and `set_rank` edit ``U`` and ``S``, and need no raw past slices.

    The buffer holds ``4 * rank`` slices, or up to 160 small ones, and at most half of what a window
    or forgetting remembers. A new model is refitted sooner, and so is one after eight consecutive
    alerts. If the error has risen, a fit from scratch competes with the sweeps. Long slices choose
    the temporal subspace from a CountSketch, and spread each refit over the following updates. For
    sparse slices, the model's own components serve as ``S``.

    Under ``loss="poisson"``, each slice takes one step of online EM, and is archived. The archive
    is a priority sample of about 2^21 non-zero cells, or 32 per factor entry, or ``5 * rank``
    slices, whichever is most. It is refitted, with reseeded components, when the stream has grown
    fourfold, when the deviance has risen, and for `model`. That scores the archived slices exactly,
    and projects the last model of each other slice onto the new factors. Between refits, a
    ``window`` is approximated by forgetting.

    References
    ----------
    Brand (2006). Fast low-rank modifications of the thin singular value decomposition. Linear
    Algebra and its Applications 415(1).

    Cappé and Moulines (2009). On-line expectation-maximization algorithm for latent data models.
    Journal of the Royal Statistical Society B 71(3).

    Examples
    --------
    >>> X = np.einsum("t,i,j->tij", np.arange(1.0, 31), [3, 4], [1, 0, 0])
    >>> tracker = StreamingCP(rank=1)
    >>> steps = [tracker.update(x) for x in X]
    >>> steps[-1].scores.round(6), tracker.model.shape
    (array([[150.]]), (30, 2, 3))
    """

    window: int | None = None
    constraints: Any = None
    grow: bool = False
    loss: str = "gaussian"

    def _create_algorithm(self) -> TrackingAlgorithm[Any]:
        if self.window is not None:
            self.window = validate_integer("window", self.window, 1)
        if self.loss in (Gaussian(), Huber(), Poisson()):
            self.loss = str(self.loss)
        validate_choice("a tracker's loss", self.loss, ("gaussian", "huber", "poisson"))
        if self.loss == "poisson":
            from polyadic.stream.poisson import PoissonAlgorithm

            return PoissonAlgorithm(self.window, self.keep_history, forgetting=self.forgetting)
        from polyadic.stream.deferred import DeferredAlgorithm
        from polyadic.stream.huber import HuberAlgorithm

        algorithm_class = HuberAlgorithm if self.loss == "huber" else DeferredAlgorithm
        return algorithm_class(self.window, self.keep_history, forgetting=self.forgetting)


@dataclass(frozen=True)
class StreamingCPAlgorithm(CorrectableAlgorithm[StreamingCPState]):
    """The equations of `StreamingCP`."""

    window: int | None
    keep_history: bool

    state_class = StreamingCPState
    supports_sparse = applies_outlier_weights = rescores_slices = True

    def estimate_memory(self, layout: SliceLayout, rank: int) -> float:
        size, capacity = self._choose_sizes(layout, rank)
        length = layout.cell_count + min(layout.cell_count, SKETCH_RATIO * size)
        return 0 if layout.sparse else 16 * (size + capacity) * length  # `get_factors` copies it.

    def initialize_state(self, factors: SliceFactors, fit: SliceFit) -> StreamingCPState:
        layout, weights = factors.layout, compute_outlier_weights(fit.data)
        (size, capacity), dtype = self._choose_sizes(layout, factors.rank), layout.compute_dtype
        summary: DenseSummary | SparseSummary
        summary = ArchivingSummary(size) if self.keep_history else SparseSummary(size)
        if not layout.sparse:
            stack = allocate_aligned(size + capacity, layout.cell_count, dtype)
            summary = DenseSummary(stack, size)
        refitter = Refitter(
            float(compute_relative_errors(weights**2 @ fit.statistics[:, :ANOMALY]))
        )
        coefficients = TemporalCoefficients.create_empty(size, dtype)
        no_rows = np.zeros((0, size))
        past = summary, coefficients, no_rows, SliceReservoir(no_rows, np.zeros(0))
        state = StreamingCPState(factors, *past, np.zeros(capacity), refitter)
        fit.statistics[:, OUTLIER_WEIGHT] = weights
        for index in np.flatnonzero(fit.statistics[:, SQUARED_NORM]).tolist():
            state.outlier_weights[summary.buffered_count] = weights[index]
            summary.append(fit, index)
            if summary.buffered_count == capacity:
                self._merge_buffer(state, None)
        if summary.buffered_count and fit.missing_mask is None:
            self._merge_buffer(state, None)
        state.schedule_refit()
        return state

    def update_state(self, state: StreamingCPState, fit: SliceFit) -> None:
        state.is_initial = False
        if not self.keep_history:
            state.coefficients.clear()
        self._add_slices(state, fit)

    def _add_slices(self, state: StreamingCPState, fit: SliceFit) -> None:
        summary = state.summary
        for index, statistics in enumerate(fit.statistics.tolist()):
            if statistics[SQUARED_NORM]:
                state.outlier_weights[summary.buffered_count] = statistics[OUTLIER_WEIGHT]
                state.alert_count = (
                    state.alert_count + 1 if statistics[ANOMALY] > ALERT_THRESHOLD else 0
                )
                summary.append(fit, index)
                is_due = summary.buffered_count == state.refit_count
                if is_due or state.alert_count == _CHANGE_ALERT_COUNT:
                    self._refit_factors(state)

    def get_factors(
        self, state: StreamingCPState, scores: HostArray, is_blank: HostArray
    ) -> list[HostArray]:
        if state.is_initial:
            return super().get_factors(state, scores, is_blank)
        summary, refitter = deepcopy(state.summary), copy(state.refitter)
        if not refitter.lowest_error:  # The restart that a correction has requested.
            refitter.countdown = 0
        rows = state.coefficients.multiply(np.eye(summary.basis_size))
        coefficients = TemporalCoefficients.from_rows(rows)
        final = replace(state, summary=summary, coefficients=coefficients, refitter=refitter)
        self._merge_and_converge(final)
        return [self.compute_past_scores(final, is_blank), *final.factors.matrices]

    def compute_past_scores(self, state: StreamingCPState, is_blank: HostArray) -> HostArray:
        factors = state.factors
        rows = state.coefficients.multiply(state.summary.contract_basis(factors))
        rhs = np.zeros((len(is_blank), factors.rank), rows.dtype)
        rhs[~is_blank] = rows[len(rows) - np.count_nonzero(~is_blank) :]
        return factors.solve_scores(factors.grams[-1].conj(), rhs)

    def pad_state(self, state: StreamingCPState, old: SliceLayout) -> None:
        if isinstance(state.summary, DenseSummary):
            state.summary.pad_rows(state.factors.layout, old)

    def register_rows(self, state: StreamingCPState, new_row_mask: HostArray) -> None:
        assert isinstance(state.summary, DenseSummary)
        self.flush_state(state)
        state.summary.register_cells(state.factors.layout.get_cell_mask(new_row_mask))
        state.refit_count = state.summary.buffered_count + 1

    def select_slices(
        self,
        state: StreamingCPState,
        order: HostArray,
        outlier_weights: HostArray,
        fit: SliceFit | None,
    ) -> None:
        """Merge with the weight 0 for a removed slice, which is the downdate of Brand (2006)."""
        self.flush_state(state)
        summary, ages = state.summary, np.arange(len(order))[::-1]
        decays = np.zeros(len(outlier_weights))
        decays[order] = self.forgetting**ages * (ages < (self.window or math.inf))
        weights = outlier_weights * np.sqrt(decays)
        rows = state.coefficients.multiply(np.eye(summary.basis_size))
        pending = [] if fit is None else np.flatnonzero(fit.statistics[:, SQUARED_NORM]).tolist()

        def create_reservoir(indices: HostArray) -> SliceReservoir:
            return SliceReservoir(rows[indices] * outlier_weights[indices, None], decays[indices])

        while True:
            while fit and pending and summary.buffered_count < len(state.outlier_weights):
                summary.append(fit, pending.pop(0))
            count, unmixed = len(rows), None
            if self.constraints[0]:
                reservoir = create_reservoir(np.flatnonzero(decays[:count]))
                unmixed = reservoir.draw_sample(count).get_weighted_rows(1)
            past = np.linalg.qr(rows * weights[:count, None], "r")
            objective = MergeWeights(past, weights[count:][: summary.buffered_count], unmixed)
            self._reimpute_buffer(state, CHANGING_BUDGET, objective)
            rotation, new_rows = self._merge_summary(state, objective, CHANGING_BUDGET)
            rows = np.concatenate([rows @ rotation, new_rows])
            if not pending:
                break
        state.coefficients = TemporalCoefficients.from_rows(rows[order])
        if isinstance(summary, ArchivingSummary):
            summary.select_slices(order, state.factors.layout.shape)
        state.merged_count, state.is_initial, state.refitter.lowest_error = len(order), False, 0
        if self.window or self.constraints[0]:
            self._store_reservoir(state, create_reservoir(order))
        state.schedule_refit()

    def select_rows(
        self, state: StreamingCPState, layout: SliceLayout, mode: int, rows: HostArray
    ) -> None:
        self.flush_state(state)
        state.summary.select_rows(state.factors.layout.shape, mode, rows)
        matrices = [m[rows] if k == mode else m for k, m in enumerate(state.factors.matrices)]
        state.factors = SliceFactors(pack_factors(matrices), layout, self.time_constraint)
        self._restart_refit(state)

    def set_rank(self, state: StreamingCPState, rank: int) -> None:
        """New components start at random, and ALS turns them toward the residual of the basis."""
        self.flush_state(state)
        old, summary = state.factors, state.summary
        rhs = state.gram_root @ summary.contract_basis(old)
        scores = solve_normal_equations(old.grams[-1].conj(), rhs)
        strengths = (abs(scores) ** 2).sum(axis=0) * old.squared_norms
        kept = np.sort(np.argsort(-strengths, kind="stable")[:rank])
        matrices = [np.pad(m[:, kept], [(0, 0), (0, rank - len(kept))]) for m in old.matrices]
        if rank > old.rank:
            model = 1.0 * (np.arange(rank) < old.rank), [np.ones((1, rank)), *matrices]
            added = normalize_factors(model, self.combined_constraints)[1:]
            matrices = [
                np.hstack([m, a[:, old.rank :]]) for m, a in zip(old.matrices, added, strict=True)
            ]
        state.factors = old.replace_packed(pack_factors(matrices))
        size, capacity = self._choose_sizes(old.layout, rank)
        capacity = max(capacity, summary.buffered_count + 1)
        rotation = summary.resize(size, capacity, old, state.factors)
        state.outlier_weights = np.resize(state.outlier_weights, capacity)
        state.coefficients = TemporalCoefficients.from_rows(state.coefficients.multiply(rotation))
        state.gram_root = state.gram_root @ rotation
        state.reservoir = SliceReservoir(state.reservoir.rows @ rotation, state.reservoir.weights)
        self._restart_refit(state)

    def _restart_refit(self, state: StreamingCPState) -> None:
        """Refit to convergence, both from the current factors and from scratch."""
        state.refitter, state.is_initial = Refitter(lowest_error=0), False
        self._merge_and_converge(state)
        state.schedule_refit()

    def _merge_and_converge(self, state: StreamingCPState) -> None:
        self._reimpute_buffer(state, FINAL_BUDGET)
        self._merge_buffer(state, FINAL_BUDGET)

    def _choose_sizes(self, layout: SliceLayout, rank: int) -> tuple[int, int]:
        """Return the basis size, and a buffer capacity that amortises merges within 64 MB."""
        cells = layout.cell_count
        capacity = max(4 * rank, 16, min(64, (1 << 23) // cells), min(160, (1 << 21) // cells))
        memory_length = min(self.window or math.inf, 1 / max(1 - self.forgetting, 1e-9))
        capacity = int(min(capacity, max(memory_length / 2, rank)))
        return rank if layout.sparse else 2 * rank + 6, capacity

    def _refit_factors(self, state: StreamingCPState) -> None:
        """Refit, and merge the buffer unless its imputed cells may still be revised."""
        state.alert_count, is_reimputed = 0, self._reimpute_buffer(state, CHANGING_BUDGET)
        if not is_reimputed or state.summary.buffered_count == len(state.outlier_weights):
            is_converged = state.refitter.is_converged
            self._merge_buffer(state, CONVERGED_BUDGET if is_converged else CHANGING_BUDGET)
        state.schedule_refit()

    def _reimpute_buffer(
        self, state: StreamingCPState, budget: SweepBudget, weights: MergeWeights | None = None
    ) -> bool:
        """Refit the observed cells if the state needs it, and return whether it did."""
        if not state.needs_reimputation():
            return False
        summary = state.summary
        assert isinstance(summary, DenseSummary)
        refit = partial(state.refitter.refit, ((), *self.constraints[1:]), budget)
        weights = weights or self._compute_weights(state)[0]
        state.factors = summary.reimpute(weights, state.factors, refit)
        return True

    def _compute_weights(self, state: StreamingCPState) -> tuple[MergeWeights, float, HostArray]:
        """Return the objective of a merge, and the decay of the past and of each new slice."""
        count, reservoir = state.summary.buffered_count, state.reservoir
        ages, decay = np.arange(count)[::-1], self.forgetting**count
        buffer_decays = self.forgetting**ages * (ages < (self.window or math.inf))
        if self.window:
            reservoir = reservoir.select_latest(max(self.window - count, 0))
        rows = reservoir.get_weighted_rows(decay)
        past = rows if self.window else state.gram_root * math.sqrt(decay)
        buffer = state.outlier_weights[:count] * np.sqrt(buffer_decays)
        return (
            MergeWeights(past, buffer, rows if self.constraints[0] else None),
            decay,
            buffer_decays,
        )

    def _merge_buffer(self, state: StreamingCPState, budget: SweepBudget | None) -> None:
        """Merge the buffer into the basis, and refit if given a ``budget``."""
        summary = state.summary
        if budget and isinstance(summary, ArchivingSummary) and not state.refitter.lowest_error:
            # The restart that a correction has requested fits the archived slices themselves.
            rows = state.coefficients.multiply(np.eye(summary.basis_size))
            state.coefficients = TemporalCoefficients.from_rows(
                rows[: len(rows) - summary.reopen_blocks()]
            )
            all_weights, state.refitter.countdown = summary.outlier_weights.array, 0
            self.select_slices(state, np.arange(len(all_weights)), all_weights, None)
            state.refitter.lowest_error = 1.0
            return
        weights, decay, buffer_decays = self._compute_weights(state)
        self._record_merge(
            state, *self._merge_summary(state, weights, budget), decay, buffer_decays
        )

    def _record_merge(
        self,
        state: StreamingCPState,
        rotation: HostArray,
        rows: HostArray,
        decay: float,
        buffer_decays: HostArray,
    ) -> None:
        """Store the results of `_merge_summary`, given the decays of `_compute_weights`."""
        state.coefficients.append(rotation, rows)
        state.merged_count += len(rows)
        if self.window or self.constraints[0]:
            old, rows = state.reservoir, rows * state.outlier_weights[: len(rows), None]
            new = SliceReservoir(
                np.concatenate([old.rows @ rotation, rows]),
                np.concatenate([decay * old.weights, buffer_decays]),
            )
            self._store_reservoir(state, new)

    def _merge_summary(
        self, state: StreamingCPState, weights: MergeWeights, budget: SweepBudget | None
    ) -> tuple[HostArray, HostArray]:
        """Update the summary and the factors; return the old basis and buffer in the new basis."""
        summary = state.summary
        refit = budget and partial(state.refitter.refit, self.constraints, budget)
        with single_blas_thread:
            coefficients, state.factors = summary.merge(weights, state.factors, refit)
        state.gram_root = summary.compute_gram_root(weights.apply(coefficients))
        return coefficients[: summary.basis_size], coefficients[summary.basis_size :]

    def _store_reservoir(self, state: StreamingCPState, slices: SliceReservoir) -> None:
        window, seed = self.window, state.merged_count
        state.reservoir = slices.select_latest(window) if window else slices.draw_sample(seed)

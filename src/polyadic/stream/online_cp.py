"""OnlineCP: running normal equations."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.packed import pack_factors
from polyadic.kernels.solve import solve_normal_equations
from polyadic.stream.algorithm import AlgorithmState, TrackingAlgorithm
from polyadic.stream.kernels.online_cp import rescale_columns, update_normal_equations
from polyadic.stream.kernels.slices import SQUARED_NORM
from polyadic.stream.layout import SliceLayout
from polyadic.stream.schema import Saved
from polyadic.stream.scoring import SliceFactors, SliceFit
from polyadic.stream.tracker import Tracker
from polyadic.tensors.conversion import to_tensor


@dataclass(eq=False, repr=False, kw_only=True)
class OnlineCP(Tracker):
    """OnlineCP: the fastest tracker, for streams whose components are all present at the start.

    Parameters
    ----------
    rank, time_axis, forgetting, order, warmup, keep_history, absent, merge_modes, seed
        See `Tracker`.
    constraints, grow
        See `StreamingCP`.

    Notes
    -----
    New slices ``Y`` get the least-squares time rows ``C``. Every other mode then updates
    ``P += MTTKRP(Y)``, ``Q += C'C * (the other Gram matrices)`` and ``F = P Q^-1``, all from the
    previous factors. Earlier slices are never revisited, so a poor start is only partly corrected.
    A block is one such step, or one per ``1 / (1 - forgetting)`` slices if it is longer.

    References
    ----------
    Zhou, Vinh, Bailey, Jia and Davidson (2016). Accelerating online CP decompositions for higher
    order tensors. KDD.

    Examples
    --------
    >>> X = np.einsum("t,i,j->tij", np.arange(1.0, 7), [3, 4], [1, 0, 0])
    >>> tracker = OnlineCP(rank=1).fit(X[:5])
    >>> tracker.update(X[5]).scores.round(6)
    array([[30.]])
    """

    constraints: Any = None
    grow: bool = False

    def _create_algorithm(self) -> OnlineCPAlgorithm:
        return OnlineCPAlgorithm(forgetting=self.forgetting)


@dataclass(eq=False)
class LateRows:
    """Rows of one mode that were first observed together, and the part of Q that preceded them."""

    mode: Annotated[int, Saved("mode")]
    indices: Annotated[HostArray, Saved("indices")]
    earlier_gram: Annotated[HostArray, Saved("earlier_gram")]


@dataclass(eq=False)
class OnlineCPState(AlgorithmState):
    """Each mode's ``F conj(Q) = P``: P is packed like the factors, and Q is modes x R x R."""

    rhs: Annotated[HostArray, Saved("rhs")]
    grams: Annotated[HostArray, Saved("grams")]
    late_rows: Annotated[list[LateRows], Saved("late_rows")] = field(default_factory=list)


class OnlineCPAlgorithm(TrackingAlgorithm[OnlineCPState]):
    """The equations of `OnlineCP`."""

    state_class = OnlineCPState
    supports_sparse = uses_partials = True

    @cached_property
    def _is_unconstrained(self) -> bool:
        return not any(self.constraints)

    def initialize_state(self, factors: SliceFactors, fit: SliceFit) -> OnlineCPState:
        rhs, grams = np.zeros_like(factors.packed), np.zeros_like(factors.grams[:-1])
        state = OnlineCPState(factors, rhs, grams)
        self._accumulate(state, fit, solve=False)
        return state

    def update_state(self, state: OnlineCPState, fit: SliceFit) -> None:
        count, memory_length = len(fit.scores), math.ceil(1 / max(1 - self.forgetting, 1e-9))
        if count <= memory_length:
            return self._update_factors(state, fit)
        for start in range(0, count, memory_length):  # One step could not follow the drift.
            span = slice(start, start + memory_length)
            part = state.factors.project(fit.data[span])
            part.statistics[:] = fit.statistics[span]
            part.scores[part.statistics[:, SQUARED_NORM] == 0] = 0
            self._update_factors(state, part)
            fit.scores[span] = part.scores
        return None

    def _update_factors(self, state: OnlineCPState, fit: SliceFit) -> None:
        factors = state.factors
        is_compiled = self._is_unconstrained and not (state.late_rows or factors.layout.sparse)
        packed = self._accumulate(state, fit, is_compiled)
        state.factors = factors.replace_packed(packed if is_compiled else self._solve(state, fit))

    def get_normal_equations(
        self, state: OnlineCPState
    ) -> tuple[HostArray | None, HostArray | None, float]:
        if self._is_unconstrained and not state.late_rows:
            return state.rhs, state.grams, self.forgetting
        return super().get_normal_equations(state)

    def pad_state(self, state: OnlineCPState, old: SliceLayout) -> None:
        layout = state.factors.layout
        state.rhs = layout.pad_rows(state.rhs, old)
        is_old = layout.unpack(layout.pad_rows(np.ones(old.row_count, bool), old))
        for late in state.late_rows:  # The new rows of a merged mode lie between the old ones.
            late.indices = np.flatnonzero(is_old[late.mode])[late.indices]

    def register_rows(self, state: OnlineCPState, new_row_mask: HostArray) -> None:
        layout = state.factors.layout
        for mode, mask in enumerate(layout.unpack(new_row_mask)):
            if len(indices := np.flatnonzero(mask)):
                layout.unpack(state.rhs)[mode][indices] = 0
                state.late_rows.append(LateRows(mode, indices, state.grams[mode].copy()))

    def _accumulate(self, state: OnlineCPState, fit: SliceFit, solve: bool) -> HostArray:
        """Run `update_normal_equations` on ``fit``. Blank slices cause no decay."""
        factors, layout, decay = state.factors, state.factors.layout, self.forgetting
        weighted, partials = fit.scores, fit.partials
        if decay < 1 and len(weighted) > 1:
            ages = np.cumsum(fit.statistics[::-1, SQUARED_NORM] > 0)[::-1]
            weighted = fit.scores * decay ** np.maximum(ages[:, None] - 1, 0)
            decay **= float(ages[0])
        elif decay < 1 and not fit.statistics[0, SQUARED_NORM]:
            decay = 1.0
        if not layout.sparse and (weighted is not fit.scores or not len(partials)):
            partials = factors.project(fit.data, weighted, with_partials=True).partials
        for late in state.late_rows:
            late.earlier_gram *= decay
        packed = update_normal_equations(
            state.rhs,
            state.grams,
            factors.packed,
            layout.shape_array,
            factors.gram_buffer,  # The projection of ``fit`` has written it.
            partials,
            fit.scores,
            weighted,
            decay,
            solve,
            solve and self.forgetting < 1,
        )
        if layout.sparse:
            tensor, matrices = to_tensor(fit.data), [weighted, *factors.matrices]
            for mode, rhs in enumerate(layout.unpack(state.rhs), 1):
                rhs += tensor.mttkrp(mode, matrices)
        return packed

    def _solve(self, state: OnlineCPState, fit: SliceFit) -> HostArray:
        """Return the packed factors that solve the normal equations under the constraints."""
        matrices, layout = state.factors.matrices, state.factors.layout
        rhs = layout.unpack(state.rhs.copy() if state.late_rows else state.rhs)
        for late in state.late_rows:  # Extend P as if these rows had always followed their fit.
            gram, mode_rhs = state.grams[late.mode], rhs[late.mode]
            observed_gram = gram - late.earlier_gram + np.diag(1e-9 * gram.diagonal())
            rows = solve_normal_equations(observed_gram.conj(), mode_rhs[late.indices])
            mode_rhs[late.indices] = rows @ gram.conj()
        for mode, constraint in enumerate(self.combined_constraints[1:]):
            if not constraint.is_fixed:
                new = constraint.update(state.grams[mode].conj(), rhs[mode], matrices[mode])
                is_used = new.any(axis=0)  # A zero column keeps its direction, so it can recover.
                matrices[mode] = new if is_used.all() else np.where(is_used, new, matrices[mode])
        packed = pack_factors(matrices)
        if self.forgetting < 1:
            norms = rescale_columns(packed, state.rhs, state.grams, fit.scores, layout.shape_array)
            for late in state.late_rows:
                late.earlier_gram *= np.outer(norms[late.mode], norms[late.mode])
        return packed

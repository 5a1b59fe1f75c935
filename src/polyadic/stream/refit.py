"""StreamingCP's refit of its summary, which preserves the order and signs of the components."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np

from polyadic.constraints.base import Constraint
from polyadic.constraints.composition import ModeConstraints, combine_constraints
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.packed import pack_factors
from polyadic.model.matching import align_factors, assign_components
from polyadic.stream import batch_solver
from polyadic.stream.schema import Saved
from polyadic.stream.scoring import SliceFactors
from polyadic.stream.stages import Stages, run_stages
from polyadic.tensors.base import Tensor


class SweepBudget(NamedTuple):
    """The stopping rule of a refit; ``min_improvement`` is relative to the error."""

    max_sweeps: int
    min_improvement: float


#: The budgets after a merge into a converged or a changing model, and for `Tracker.model`.
CONVERGED_BUDGET, CHANGING_BUDGET = SweepBudget(20, 3e-3), SweepBudget(20, 3e-4)
FINAL_BUDGET = SweepBudget(50, 1e-5)
#: An error this many times the lowest one suggests a local minimum, and triggers a restart.
_RESTART_RATIO = 1.2
#: A restart replaces the model if it has at most this fraction of its error.
_ACCEPTANCE_RATIO = 0.97
_RESTART_OPTIONS: dict[str, Any] = {"n_starts": 1, "max_sweeps": 100, "tol": 1e-4}
#: A relative error below this counts as an exact fit.
_EXACT_ERROR = 1e-5


@dataclass(eq=False)
class Refitter:
    """Warm-started ALS, with a restart from scratch when the error has risen.

    Sweeps alone can miss a new component permanently, if spare ones have split an old one.

    Attributes
    ----------
    lowest_error
        The lowest error since the last restart.
    backoff, countdown
        The number of refits between restarts, which each failure doubles, and how many remain.
    is_converged
        Whether the last refit started within 1% of ``lowest_error``.
    """

    lowest_error: Annotated[float, Saved("lowest_error")]
    backoff: Annotated[int, Saved("backoff")] = 1
    countdown: Annotated[int, Saved("countdown")] = 0
    is_converged: Annotated[bool, Saved("is_converged")] = False

    def refit(
        self, constraints: ModeConstraints, budget: SweepBudget, tensor: Tensor, start: SliceFactors
    ) -> SliceFactors:
        """Return the factors that fit ``tensor``, starting from ``start``."""
        return run_stages(self.iterate_refit(constraints, budget, tensor, start))

    def iterate_refit(
        self, constraints: ModeConstraints, budget: SweepBudget, tensor: Tensor, start: SliceFactors
    ) -> Stages[SliceFactors]:
        """Do `refit` with one stage per sweep."""
        old, combined = start.matrices, [combine_constraints(c) for c in constraints]
        if (
            len(old) == 1
            and tensor.is_complete
            and not any(constraints)
            and not start.layout.sparse
        ):
            return start.replace_packed(pack_factors([_compute_principal_axes(tensor, old[0])]))
        sweeps = batch_solver.iterate_sweeps(tensor, combined, old, *budget)
        (weights, factors), errors = yield from sweeps
        self.lowest_error, self.countdown = min(self.lowest_error, *errors), self.countdown - 1
        threshold = max(_RESTART_RATIO * self.lowest_error, _EXACT_ERROR)
        if errors[1] > threshold and self.countdown <= 0:
            rank, labels = start.rank, start.layout.labels
            restart = batch_solver.fit_batch(tensor, constraints, rank, labels, **_RESTART_OPTIONS)
            assert restart.report
            if is_accepted := restart.report.relative_error < _ACCEPTANCE_RATIO * errors[1]:
                weights = restart.weights
                factors = batch_solver.normalize_factors((weights, restart.factors), combined)
                factors = align_restart(factors, old, combined)
            self.lowest_error = min(errors[1], restart.report.relative_error)
            self.countdown = self.backoff = 1 if is_accepted else min(2 * self.backoff, 16)
        self.is_converged = bool(errors[0] <= max(1.01 * self.lowest_error, _EXACT_ERROR))
        # A component confined to missing cells can have any weight, so the weights are clipped.
        weights = weights.clip(-tensor.norm, tensor.norm)
        if batch_solver.find_unused_components(weights).any():
            factors = batch_solver.normalize_factors((weights, factors), combined)
        return start.replace_packed(pack_factors(factors[1:]))


def align_restart(
    factors: list[HostArray], old: list[HostArray], constraints: list[Constraint]
) -> list[HostArray]:
    """Return time-first ``factors`` in the order and with the signs of the non-time ``old``."""
    if any(constraint.sets_order for constraint in constraints):
        return factors
    sign_free_modes = [mode for mode, c in enumerate(constraints) if c.sign_free]
    return align_factors([None, *old], factors, sign_free_modes)[1]


def _compute_principal_axes(matrix: Tensor, old: HostArray) -> HostArray:
    """Return the leading right singular vectors, in the order and with the signs of ``old``."""
    left_vectors = matrix.compute_singular_vectors(0, old.shape[1], exact=True)
    axes = matrix.project({0: left_vectors}).T
    norms = np.sqrt(np.vecdot(axes.T, axes.T).real)
    # The columns are orthogonal already, except where they are as small as the rounding errors.
    axes = axes / norms if norms.min() > 1e-5 * norms.max() else np.linalg.qr(axes)[0]
    cosines = axes.T.conj() @ old
    rows, columns = assign_components(abs(cosines))
    signs, mixing = np.sign(cosines[rows, columns]), -cosines
    mixing[:, columns] = 0
    mixing[rows, columns] = np.where(signs, signs, 1)
    result = (mixing.T @ axes.T).T
    # An unused component is made orthogonal to the axes, so that its scores are zero.
    for column in {*range(old.shape[1])} - {*columns}:
        result[:, column] += old[:, column]
        result[:, column] *= np.linalg.norm(result[:, column]) >= 1e-6
    return np.asarray(result)

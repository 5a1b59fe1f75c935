"""Non-negative profiles: flexible coupling (Cohen and Bro, 2018), then exact feasibility."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from polyadic.batch.multistart import run_successive_halving
from polyadic.batch.options import FitOptions
from polyadic.batch.problem import Iterate
from polyadic.batch.solver import Evaluation, Parameters, Solver, SolverState
from polyadic.batch.sweeps.als import update_factor
from polyadic.constraints.base import Constraint
from polyadic.constraints.sparsity import NonNegative
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.solve import normalize_columns
from polyadic.parafac2.kernels.polar import compute_polar_factors
from polyadic.parafac2.problem import StackedData
from polyadic.parafac2.samples import repeat_rows, split_rows

#: The coupling strength of each stage, relative to a sample's mean squared component.
COUPLING_STRENGTHS = (0.1, 1.0, 10.0, 100.0)
#: The stages only prepare the feasible point, so they stop at this tolerance.
STAGE_TOLERANCE = 2e-5
MAX_NEWTON_STEPS = 100
#: Cross-products that differ by less than this are equal to rounding.
FEASIBILITY_TOLERANCE = 1e-14


@dataclass
class CoupledSweeper:
    """Minimises ``sum_k |X_k - B_k diag(a_k) C'|^2 + mu_k |B_k - P_k H|^2`` over ``B_k >= 0``.

    An iterate's factors are ``A``, the stacked ``B_k``, ``C`` and ``H``, which has unit columns.
    The last parameter estimates the missing cells. If ``strength`` is None, ``B`` is fixed.
    """

    data: StackedData
    constraints: Sequence[Constraint]
    strength: float | None
    thread_count: int = 1

    def pack(self, model: Iterate) -> Parameters:
        return [model.weights, *model.factors, self.data.values[self.data.missing]]

    def unpack(self, parameters: Parameters) -> Iterate:
        return Iterate(parameters[0], parameters[1:-1])

    def sweep(self, points: Sequence[Parameters]) -> list[tuple[Parameters, Evaluation]]:
        return list(map(self._sweep_point, points))

    def _sweep_point(self, point: Parameters) -> tuple[Parameters, Evaluation]:
        weights, scores, profiles, loadings, coordinates, previous = point
        data, penalty = self.data.fill_missing(previous), 0.0
        products = data.values @ data.reduce_loadings(loadings)
        starts, gram = data.offsets[:-1], loadings.T @ loadings
        if self.strength is not None:
            profiles, coordinates, penalty = self._update_profiles(
                profiles, coordinates, scores * weights, products, gram
            )
        if not self.constraints[0].is_fixed:
            grams = np.add.reduceat(profiles[:, :, None] * profiles[:, None], starts) * gram
            rhs = np.add.reduceat(profiles * products, starts)
            scores, weights, _ = update_factor(self.constraints[0], grams, rhs, scores, weights)
        rows = profiles * repeat_rows(scores, data.offsets)
        row_gram = rows.T @ rows
        if not self.constraints[2].is_fixed:
            rhs = (rows.T @ data.values).T
            rhs = rhs if data.column_basis is None else data.column_basis @ rhs
            loadings, weights, gram = update_factor(
                self.constraints[2], row_gram, rhs, loadings, weights
            )
            inner = np.vecdot(rhs.T, loadings.T)
        else:
            inner = np.vecdot(rows.T, products.T)
        estimates = data.estimate_missing(rows * weights, loadings)
        squared = data.squared_norm + ((row_gram * gram) @ weights - 2 * inner) @ weights
        squared += estimates @ (2 * previous - estimates)
        for constraint, factor in zip(self.constraints[::2], (scores, loadings), strict=True):
            penalty += constraint.penalty(factor * weights) if constraint.has_penalty else 0
        evaluation = data.create_evaluation(float(squared), penalty, is_direct=False)
        return [weights, scores, profiles, loadings, coordinates, estimates], evaluation

    @cached_property
    def _coupling_weights(self) -> HostArray:
        """``mu_k`` times the rank for each stacked row; an empty sample is coupled too."""
        values, offsets = self.data.values, self.data.offsets
        squares = np.add.reduceat(np.vecdot(values, values), offsets[:-1])
        return self.strength * repeat_rows(squares + 1e-3 * squares.mean(), offsets)[:, None]

    def _update_profiles(
        self,
        profiles: HostArray,
        coordinates: HostArray,
        scores: HostArray,
        products: HostArray,
        gram: HostArray,
    ) -> tuple[HostArray, HostArray, float]:
        """Update ``P_k``, ``H`` and ``B_k`` in turn, and return ``B``, ``H`` and the penalty."""
        offsets, coupling = self.data.offsets, self._coupling_weights / len(gram)
        profiles, ones = np.ascontiguousarray(profiles), np.ones(scores.shape)
        bases = compute_polar_factors(profiles, offsets, ones, coordinates.T.copy())
        if not self.constraints[1].is_fixed:
            coordinates = normalize_columns(bases.T @ (coupling * profiles))[0]
        targets = bases @ coordinates
        ridges = coupling[offsets[:-1], None] * np.eye(len(gram))
        grams = repeat_rows(gram * scores[:, None] * scores[:, :, None] + ridges, offsets)
        rhs = products * repeat_rows(scores, offsets) + coupling * targets
        profiles = NonNegative().update(grams, rhs, profiles)
        return profiles, coordinates, float((coupling * (profiles - targets) ** 2).sum())


def fit_nonnegative_profiles(
    data: StackedData,
    column_basis: HostArray | None,
    constraints: Sequence[Constraint],
    free_fits: Sequence[Iterate],
    options: FitOptions,
) -> tuple[Iterate, SolverState, StackedData]:
    """Continue from the best of ``free_fits``, and return ``A``, ``B``, ``C`` with filled data.

    The first stages run in ``column_basis``, if that saves time.
    """
    starts = [_create_start(data, constraints, iterate) for iterate in free_fits]
    stage_options = options.limit_for_search(min_tol=STAGE_TOLERANCE)
    stages = [(strength, False) for strength in COUPLING_STRENGTHS]
    if (
        column_basis is not None
        and data.is_complete
        and 2 * column_basis.shape[1] < len(column_basis)
    ):
        projected = replace(data, values=data.values @ column_basis, column_basis=column_basis)
        stages = [(COUPLING_STRENGTHS[0], True), (COUPLING_STRENGTHS[1], True), *stages[1:]]
    for strength, is_projected in stages:
        solver = Solver[Iterate](
            CoupledSweeper(projected if is_projected else data, constraints, strength)
        )
        states = [solver.create_state(start) for start in starts]
        state = run_successive_halving(solver, states, stage_options)
        solver.advance([state], stage_options)
        starts, data = [solver.get_model(state)], data.fill_missing(state.current[-1])
    weights, (scores, profiles, *others) = starts[0]
    target = profiles.T @ profiles / len(scores)
    target = others[1].T @ others[1] if constraints[1].is_fixed else target
    blocks = split_rows(profiles, data.offsets)
    profiles = np.concatenate([_match_cross_product(block, target) for block in blocks])
    solver = Solver(CoupledSweeper(data, constraints, None))
    state = solver.solve(Iterate(weights, [scores, profiles, *others]), options)
    weights, factors = solver.get_model(state)
    return Iterate(weights, factors[:3]), state, data.fill_missing(state.current[-1])


def _match_cross_product(block: HostArray, target: HostArray) -> HostArray:
    """Solve ``B'B = target`` by affine-scaling Gauss-Newton steps: ``B += (B + eps) * (B L)``."""
    rank = len(target)
    first, second = np.triu_indices(rank)
    for _ in range(MAX_NEWTON_STEPS):
        gap = (target - block.T @ block)[first, second]
        if (largest := abs(gap).max()) <= FEASIBILITY_TOLERANCE:
            break
        scales, pairs = block + 1e-3 * largest / len(block), np.arange(len(gap))
        derivatives = np.zeros((len(gap), rank, len(block)))
        derivatives[pairs, first] = block.T[second]
        derivatives[pairs, second] += block.T[first]
        jacobian = derivatives.reshape(len(gap), -1)
        directions = jacobian * scales.T.ravel()
        normal = directions @ jacobian.T
        normal[pairs, pairs] = normal[pairs, pairs] * (1 + 1e-12) + 1e-200
        step = (np.linalg.solve(normal, gap) @ directions).reshape(rank, -1).T
        block = np.maximum(block + step * 0.1 / max(abs(step).max(), 0.1), 0)
    return block


def _create_start(data: StackedData, constraints: Sequence[Constraint], fit: Iterate) -> Iterate:
    """Return a free fit with its profiles clipped, after moving negative signs to another mode."""
    weights, (scores, coordinates, loadings) = fit
    profiles = data.compute_bases(fit) @ coordinates
    skews = np.add.reduceat(profiles * abs(profiles), data.offsets[:-1])
    if constraints[0].is_unconstrained:
        signs = np.where(skews < 0, -1.0, 1.0)
        scores, profiles = scores * signs, profiles * repeat_rows(signs, data.offsets)
    elif constraints[2].sign_free:
        signs = np.where(skews.sum(axis=0) < 0, -1.0, 1.0)
        loadings, profiles = loadings * signs, profiles * signs
    return Iterate(weights, [scores, np.maximum(profiles, 0), loadings, coordinates])

"""Conversion of a fit's result to a model in standard form."""

import math
from collections.abc import Sequence

import numpy as np

from polyadic.batch.diagnostics import create_report
from polyadic.batch.problem import FitProblem, Iterate, solve_weights
from polyadic.batch.search import FitResult
from polyadic.constraints.base import Constraint
from polyadic.kernels.arrays import to_double, to_host
from polyadic.kernels.solve import compute_peak_signs, compute_signs, normalize_columns
from polyadic.model.cp_model import CPModel
from polyadic.model.labels import Labels
from polyadic.tensors.base import Tensor


def create_model(
    problem: FitProblem, result: FitResult, rank: int, unit: float, labels: Labels
) -> CPModel:
    """Return the model of ``unit * problem.tensor``, padded with spare components to ``rank``."""
    tensor, iterate, error = problem.tensor, result.iterate, result.state.evaluation.error
    if problem.penalized_modes:
        iterate = _refit_weights(tensor, iterate)
    # The error from the normal equations loses its digits where large components cancel.
    if problem.penalized_modes or np.linalg.norm(iterate.weights) > 10 * tensor.norm:
        weights, *factors = map(tensor.to_device, (iterate.weights, *iterate.factors))
        error = problem.compute_residual(weights, factors) / (tensor.norm or 1)
    return standardize_model(problem, result._replace(iterate=iterate), error, rank, unit, labels)


def standardize_model(
    problem: FitProblem, result: FitResult, error: float, rank: int, unit: float, labels: Labels
) -> CPModel:
    """Normalise, order and report the components, whatever the loss; see `create_model`."""
    tensor, constraints, iterate = problem.tensor, problem.constraints, result.iterate
    if len(constraints) == 2 and problem.is_unconstrained:
        iterate = _rotate_to_svd(iterate)
    weights, factors = _normalize_signs(_pad_components(iterate, rank, constraints), constraints)
    if not any(constraint.sets_order for constraint in constraints):
        order = np.argsort(-weights, kind="stable")
        weights, factors = weights[order], [factor[:, order] for factor in factors]
    report = create_report(
        problem, result._replace(iterate=Iterate(weights, factors)), error, labels
    )
    factors = [np.ascontiguousarray(factor, tensor.dtype) for factor in factors]
    for mode, constraint in enumerate(constraints):
        if constraint.is_fixed:
            norms = np.linalg.norm(to_double(constraint.matrix), axis=0)
            weights, factors[mode] = weights / np.where(norms, norms, 1), constraint.matrix.copy()
    weights = (weights * unit).astype(np.finfo(tensor.dtype).dtype)
    weights, *factors = map(tensor.to_device, (weights, *factors))
    return CPModel(weights, factors, labels=labels, report=report)


def _refit_weights(tensor: Tensor, iterate: Iterate) -> Iterate:
    """Undo the shrinkage of the weights, since a penalty should only shape the columns."""
    factors = list(map(tensor.to_device, iterate.factors))
    gram, rhs = map(to_host, tensor.compute_normal_equations(0, factors))
    weights = solve_weights(gram, rhs, iterate.factors[0] * (iterate.weights != 0))
    return iterate if (weights * iterate.weights < 0).any() else Iterate(weights, iterate.factors)


def _rotate_to_svd(iterate: Iterate) -> Iterate:
    """Return the singular value decomposition of a model of a matrix."""
    (left, left_r), (right, right_r) = map(np.linalg.qr, iterate.factors)
    u, values, vt = np.linalg.svd((left_r * iterate.weights) @ right_r.T, full_matrices=False)
    return Iterate(values, [left @ u, right @ vt.T])


def _pad_components(iterate: Iterate, rank: int, constraints: Sequence[Constraint]) -> Iterate:
    """Add components of zero weight up to ``rank``, and make each zero column a constant one."""
    weights, factors = iterate.weights, list(iterate.factors)
    if extra_count := rank - len(weights):
        weights = np.pad(weights, (0, extra_count))
        factors = [np.pad(factor, ((0, 0), (0, extra_count))) for factor in factors]
    for mode, constraint in enumerate(constraints):
        if constraint.scale_free:
            factor, norms = normalize_columns(factors[mode])
            if not norms.all():
                factor[:, norms == 0] = 1 / math.sqrt(len(factor))
            factors[mode], weights = factor, weights * norms
    return Iterate(weights, factors)


def _normalize_signs(iterate: Iterate, constraints: Sequence[Constraint]) -> Iterate:
    """Make the weights and each column's peak real and positive; the first free mode adapts."""
    weights, factors = iterate.weights, list(iterate.factors)
    modes = [mode for mode, constraint in enumerate(constraints) if constraint.sign_free]
    for mode in reversed(modes):
        is_first = mode == modes[0]
        signs = compute_signs(weights) if is_first else compute_peak_signs(factors[mode])
        factors[mode], weights = factors[mode] * signs, weights * signs.conj()
    return Iterate(weights.real + 0.0, factors)

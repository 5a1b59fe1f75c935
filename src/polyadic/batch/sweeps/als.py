"""The ALS sweep for any tensor under any constraints."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np

from polyadic.batch.problem import FitProblem, Iterate, add_ridge_prior, solve_weights
from polyadic.batch.solver import Evaluation, Parameters
from polyadic.constraints.base import Constraint
from polyadic.kernels.arrays import Array, get_namespace, is_complex, move_to_device, to_host
from polyadic.kernels.products import enable_compiled_passes
from polyadic.kernels.solve import (
    compute_gram,
    normalize_columns,
    normalize_with_gram,
    solve_normal_equations,
)
from polyadic.tensors.base import compute_squared_residual


class AlsSweeper:
    """Updates each factor once, in mode order. Its parameters are ``[weights, *factors]``.

    ``use_compiled_passes`` selects Numba instead of BLAS for the passes over a NumPy array.
    """

    thread_count = 1

    def __init__(self, problem: FitProblem, *, use_compiled_passes: bool = False) -> None:
        self._problem = problem
        self._context = enable_compiled_passes if use_compiled_passes else nullcontext
        self._updated = {k: c for k, c in enumerate(problem.constraints) if not c.is_fixed}
        self._has_separate_weights = not any(c.scale_free for c in self._updated.values())
        self._last_factors: list[Array] = [None] * len(problem.constraints)
        self._last_grams: list[Array] = list(self._last_factors)

    def pack(self, model: Iterate) -> Parameters:
        # NumPy is slow along short rows, so factors are column-major throughout.
        tensor = self._problem.tensor
        factors = (np.asfortranarray(factor, tensor.factor_dtype) for factor in model.factors)
        return list(map(tensor.to_device, (model.weights, *factors)))

    def unpack(self, parameters: Parameters) -> Iterate:
        return Iterate(to_host(parameters[0]), list(map(to_host, parameters[1:])))

    def sweep(self, points: Sequence[Parameters]) -> list[tuple[Parameters, Evaluation]]:
        with self._context():
            return [self._sweep_point(point[0], point[1:]) for point in points]

    def _sweep_point(self, weights: Array, factors: list[Array]) -> tuple[Parameters, Evaluation]:
        tensor, error = self._problem.tensor, None
        cached = zip(factors, self._last_factors, self._last_grams, strict=True)
        grams = [gram if factor is last else compute_gram(factor) for factor, last, gram in cached]
        for mode, constraint in self._updated.items():
            gram, rhs = tensor.compute_normal_equations(mode, factors, grams)
            if error is None and not tensor.is_complete:
                squared = compute_squared_residual(tensor.norm, factors[mode] * weights, gram, rhs)
                error = min(max(squared, 0.0) ** 0.5 / (tensor.norm or 1), 1.0)
            damped = gram if error is None else add_ridge_prior(tensor, gram, error)
            factors[mode], weights, grams[mode] = update_factor(
                constraint, damped, rhs, factors[mode], weights
            )
        if self._has_separate_weights:
            mode, (gram, rhs) = 0, tensor.compute_normal_equations(0, factors, grams)
            weights = tensor.to_device(solve_weights(*map(to_host, (gram, rhs, factors[0]))))
        self._last_factors, self._last_grams = factors, grams
        if gram.ndim == 2:
            terms = (gram * grams[mode]).real @ weights - 2 * (factors[mode].conj() * rhs).sum(
                0
            ).real
            squared = tensor.norm**2 + float(terms @ weights)
        else:
            squared = compute_squared_residual(tensor.norm, factors[mode] * weights, gram, rhs)
        parameters = [weights, *factors]
        return parameters, self._problem.evaluate(squared, parameters, lambda p: (p[0], p[1:]))


def update_factor(
    constraint: Constraint, gram: Array, rhs: Array, factor: Array, weights: Array
) -> tuple[Array, Array, Array]:
    """Return the new factor, the new weights and the factor's Gram matrix."""
    if constraint.is_unconstrained:
        return normalize_with_gram(solve_normal_equations(gram, rhs), overwrite=True)
    update = constraint.update if constraint.on_device else partial(update_on_host, constraint)
    if not constraint.scale_free:
        updated = update(gram * weights * weights[:, None], rhs * weights, factor)
        return updated, weights, compute_gram(updated)
    updated, weights, factor_gram = normalize_with_gram(update(gram, rhs, factor * weights))
    # Testing the weights on a GPU would synchronise it.
    if (isinstance(weights, np.ndarray) or not constraint.on_device) and weights.all():
        return updated, weights, factor_gram
    # A component of zero weight keeps a feasible direction, so that later sweeps can revive it.
    direction = abs(factor)
    if not constraint.on_device:
        direction = update(np.eye(len(weights)), direction, direction)
    updated = get_namespace(rhs).where(weights > 0, updated, normalize_columns(direction)[0])
    return updated, weights, compute_gram(updated)


def update_on_host(constraint: Constraint, gram: Array, rhs: Array, previous: Array) -> Array:
    """Run an update that needs NumPy arrays and may be user-defined, and validate its result."""
    dtype = np.complex128 if is_complex(rhs) else np.float64
    factor = np.array(constraint.update(*map(to_host, (gram, rhs, previous))), dtype)
    if factor.shape != tuple(rhs.shape) or not np.isfinite(factor.sum()):
        name, shape = type(constraint).__name__, tuple(rhs.shape)
        raise ValueError(f"{name} must give a finite matrix of shape {shape}")
    return move_to_device(factor, rhs)

"""The least-squares calls from the stream layer into the batch solver. Time is mode 0."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from polyadic.batch.execution_plan import create_solver, plan_execution
from polyadic.batch.fitting import Fitter
from polyadic.batch.initialization import create_iterate
from polyadic.batch.loss_inputs import CellWeights
from polyadic.batch.options import FitOptions
from polyadic.batch.problem import FitProblem, Iterate
from polyadic.constraints.base import Constraint
from polyadic.constraints.composition import ModeConstraints
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.products import enable_compiled_passes
from polyadic.kernels.solve import normalize_columns
from polyadic.losses.builtin import resolve_loss
from polyadic.model.cp_model import CPModel
from polyadic.model.labels import Labels
from polyadic.stream.stages import Stages
from polyadic.tensors.base import Tensor, compute_squared_residual

type WeightsAndFactors = tuple[HostArray, list[HostArray]]


def fit_batch(
    tensor: Tensor,
    constraints: ModeConstraints,
    rank: int | str,
    labels: Labels,
    loss: str = "gaussian",
    **options: Any,
) -> CPModel:
    """Fit ``tensor`` from scratch, with ``options`` as in `cp` and a slice's ``labels``."""
    if isinstance(rank, str):
        from polyadic.batch.api import cp

        return cp(tensor, rank, loss=loss, constraints=dict(enumerate(constraints)), **options)
    labels = labels.insert_mode(0, None, None)
    if loss != "gaussian":
        from polyadic.batch.loss_fitting import LossFitter

        arguments = resolve_loss(loss), CellWeights(), labels
        return LossFitter(tensor, constraints, rank, *arguments).fit(rank, FitOptions(**options))
    fitter = Fitter(tensor, constraints, rank, labels=labels)
    return fitter.fit(rank, FitOptions(**options))


def iterate_sweeps(
    tensor: Tensor,
    constraints: Sequence[Constraint],
    factors: list[HostArray],
    max_sweeps: int,
    min_improvement: float,
) -> Stages[tuple[WeightsAndFactors, list[float]]]:
    """Run ALS from the non-time ``factors`` while the relative improvement is sufficient.

    Returns the model, and the relative error before the first sweep and after the last.
    """
    factors = [
        np.asfortranarray(normalize_columns(f)[0] if c.scale_free or c.is_fixed else f)
        for f, c in zip(factors, constraints[1:], strict=True)
    ]
    problem, rank = FitProblem(tensor, constraints), factors[0].shape[1]
    options = FitOptions(tol=min_improvement / 10)
    uses_numba = plan_execution(problem, rank, options, max_rank=rank).uses_numba
    # The first sweep reuses this pass, as it gets the same arrays.
    with enable_compiled_passes() if uses_numba else nullcontext():
        gram, rhs = tensor.compute_normal_equations(0, [factors[0][:0], *factors])
    time = constraints[0].solve(gram, rhs)
    squared_residual = max(compute_squared_residual(tensor.norm, time, gram, rhs), 0)
    errors = [math.sqrt(squared_residual) / (tensor.norm or 1)]

    def should_stop(sweep: int, error: float) -> bool:
        errors.append(error)  # An unchanged error is a rejected extrapolation, not convergence.
        return error != errors[-2] and errors[-2] - error <= min_improvement * error

    time, weights = normalize_columns(time)
    solver = create_solver(problem, rank, uses_numba=uses_numba)
    state = solver.create_state(Iterate(weights, [time, *factors]))
    while state.stop_reason == "max_sweeps" and len(state.history) < max_sweeps:
        yield
        solver.advance(
            [state], replace(options, max_sweeps=len(state.history) + 1, callback=should_stop)
        )
    return solver.get_model(state), [errors[0], state.history[-1]]


def normalize_factors(
    model: WeightsAndFactors, constraints: Sequence[Constraint], seed: int = 0
) -> list[HostArray]:
    """Move all scale into the time factor, and give each unused component a random direction."""
    weights, factors = create_iterate(constraints, *model)
    is_unused, rng = find_unused_components(weights), np.random.default_rng(seed)
    for factor, constraint in zip(factors[1:], constraints[1:], strict=True):
        if is_unused.any() and constraint.scale_free:
            columns = rng.standard_normal((len(factor), is_unused.sum()))
            columns *= factor.any(axis=1, keepdims=True) | ~factor.any()
            columns = columns if constraint.sign_free else abs(columns)
            factor[:, is_unused] = columns / np.linalg.norm(columns, axis=0)
    return [np.ascontiguousarray(factors[0] * np.where(is_unused, 0, weights)), *factors[1:]]


def find_unused_components(weights: HostArray) -> HostArray:
    """Return which weights are rounding errors relative to the largest."""
    return np.asarray(abs(weights) <= 1e-13 * abs(weights).max())

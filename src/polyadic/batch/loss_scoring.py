"""The scores of new samples under any loss and cell weights."""

import numpy as np

from polyadic.batch.expected_counts import TensorCounts
from polyadic.batch.loss_fitting import create_loss_problem
from polyadic.batch.loss_inputs import CellWeights
from polyadic.batch.loss_problem import absorb_weights
from polyadic.batch.options import FitOptions
from polyadic.batch.problem import Iterate
from polyadic.batch.solver import Solver
from polyadic.batch.sweeps.newton import create_newton_solver
from polyadic.batch.sweeps.poisson import PoissonSweeper
from polyadic.constraints.base import Constraint, Fixed
from polyadic.kernels.arrays import HostArray
from polyadic.losses.base import Loss
from polyadic.tensors.base import Tensor

_START_OPTIONS = FitOptions(max_sweeps=30, tol=1e-6)
_OPTIONS = FitOptions(max_sweeps=300, tol=1e-11)


def fit_scores(
    tensor: Tensor,
    loss: Loss,
    cell_weights: CellWeights,
    components: Iterate,
    mode: int,
    constraint: Constraint,
) -> HostArray:
    """Return the best factor ``mode``, given the unit factors of ``components``."""
    weights, factors = components.weights, list(components.factors)
    constraints = [constraint if k == mode else Fixed(factor) for k, factor in enumerate(factors)]
    problem, unit = create_loss_problem(tensor, constraints, loss, cell_weights)
    scales = np.where(weights == 0, 1, weights / unit)
    factors[mode] = factors[mode] + loss.is_nonnegative / len(factors[mode]) ** 0.5
    iterate, newton = Iterate(scales, factors), create_newton_solver(problem, holds_weights=True)
    stages = [(newton, _OPTIONS)]
    if problem.supports_em:  # EM is safe from any start, and Newton is precise.
        em = Solver(PoissonSweeper(problem, TensorCounts(problem)))
        stages = (
            [(em, _OPTIONS)] if constraint.hals_floor is None else [(em, _START_OPTIONS), *stages]
        )
    for solver, options in stages:
        iterate = solver.get_model(solver.solve(iterate, options))
    is_observed = problem.contract_weights(mode, [np.ones((n, 1)) for n in tensor.shape]) > 0
    scores = absorb_weights(iterate, mode)[mode] / scales * (weights != 0)
    return np.where(is_observed, scores, np.nan)

"""The damped block Newton sweep, for any loss, cell weights and constraints."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np

from polyadic.batch.loss_problem import LossProblem, absorb_weights
from polyadic.batch.problem import Iterate, add_ridge_prior, compute_component_gram
from polyadic.batch.solver import Evaluation, Parameters, Solver
from polyadic.batch.sweeps.als import update_factor
from polyadic.constraints.base import Unconstrained, compute_column_scales
from polyadic.constraints.sparsity import NonNegative
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.contract import compute_hadamard
from polyadic.kernels.threads import get_thread_count
from polyadic.tensors.loss_pass import ZeroSample

#: The Hessian of a row whose step fails is multiplied by this, up to this many times.
DAMPING_FACTOR, MAX_ATTEMPTS = 4, 12
#: A step ``d`` fails if the loss exceeds its linearisation by this multiple of ``d' H d``. The
#: quadratic model predicts 0.5, and any value below 1 guarantees descent.
MAX_CURVATURE_RATIO = 0.9
#: A stochastic sweep damps each row's step as this many average entries would. A relative change of
#: its objective below the resolution is noise. Tuned on flights by number, destination and month.
PROXIMAL_ENTRIES, STOCHASTIC_RESOLUTION = 4, 1e-4


class _Block(NamedTuple):
    """One step of a sweep: the factor of ``mode``, or the weights with that factor held."""

    mode: int
    is_weights: bool = False


class NewtonSweeper:
    """Updates each factor once, by its constraint's update of a quadratic model of the loss.

    Row ``a`` with gradient ``g`` and Hessian ``H`` has the normal equations ``H a' = H a - g``.
    Under the Gaussian loss that is weighted ALS, and under Huber's it is iteratively reweighted
    least squares. The parameters are ``[weights, *factors]``.

    ``holds_weights`` keeps the weights constant unless a scale-free factor absorbs them.
    """

    def __init__(self, problem: LossProblem, *, holds_weights: bool = False) -> None:
        self._problem, tensor, constraints = problem, problem.tensor, problem.constraints
        self.thread_count = get_thread_count() if tensor.is_resident else 1
        self._blocks = [_Block(k) for k, c in enumerate(constraints) if not c.is_fixed]
        if not holds_weights and not any(c.scale_free for c in constraints):
            self._blocks.append(_Block(0, is_weights=True))
        loss = problem.loss
        # Without a prior, a row with few cells, or with separable outcomes, grows without bound.
        self._has_prior = not loss.is_nonnegative and (loss.has_link or not tensor.is_complete)

    def pack(self, model: Iterate) -> Parameters:
        return [model.weights, *model.factors]

    def unpack(self, parameters: Parameters) -> Iterate:
        return Iterate(parameters[0], parameters[1:])

    def sweep(self, points: Sequence[Parameters]) -> list[tuple[Parameters, Evaluation]]:
        with np.errstate(over="ignore", invalid="ignore"):  # A step that overflows is damped.
            return [self._sweep_point(self.unpack(point)) for point in points]

    def _sweep_point(self, iterate: Iterate) -> tuple[Parameters, Evaluation]:
        problem, penalty = self._problem, 0.0
        if problem.loss.is_nonnegative:  # Extrapolation may have left the domain.
            iterate = Iterate(abs(iterate.weights), list(map(abs, iterate.factors)))
        equations = self._compute_equations(iterate, self._blocks[0])
        for block, following in zip(self._blocks, [*self._blocks[1:], None], strict=True):
            curvature = compute_column_scales(equations[2]) ** 0.5
            iterate, equations = self._take_step(iterate, block, equations, following)
            constraint = problem.constraints[block.mode]
            if constraint.has_penalty and not block.is_weights:
                factor = iterate.factors[block.mode] * iterate.weights
                penalty += float(constraint.penalty(factor * curvature))
        deviance = problem.to_deviance(float(equations[0].sum()))
        return self.pack(iterate), problem.evaluate_deviance(deviance, penalty)

    def _take_step(
        self, iterate: Iterate, block: _Block, equations: list[HostArray], following: _Block | None
    ) -> tuple[Iterate, list[HostArray]]:
        """Return the updated model and the next block's equations, which also verify the step."""
        problem, (values, gradient, hessians), mode = self._problem, equations, block.mode
        current, rounding = iterate.factors[mode] * iterate.weights, 10 * problem.rounding_error
        prior = 0.0
        if self._has_prior:
            error = problem.evaluate_deviance(problem.to_deviance(float(values.sum()))).error
            noise = min(error, problem.max_relative_noise)
            prior = add_ridge_prior(problem.tensor, hessians, noise) - hessians
        for _ in range(MAX_ATTEMPTS):
            rhs = np.matvec(hessians, current) - gradient
            updated = self._solve_block(iterate, block, hessians + prior, rhs)
            step = updated.factors[mode] * updated.weights - current
            bounds = values + np.vecdot(
                step, gradient + MAX_CURVATURE_RATIO * np.matvec(hessians, step)
            )
            equations = self._compute_equations(updated, following)
            if equations[0].sum() <= bounds.sum() + rounding:
                break
            has_failed = ~(problem.compute_loss(absorb_weights(updated), 0, mode)[0] <= bounds)
            ridge = np.diag(1e-3 * compute_column_scales(hessians))
            hessians = np.where(
                has_failed[:, None, None], DAMPING_FACTOR * (hessians + ridge), hessians
            )
        return updated, equations

    def _solve_block(
        self, iterate: Iterate, block: _Block, grams: HostArray, rhs: HostArray
    ) -> Iterate:
        problem, weights, factors = self._problem, iterate.weights, list(iterate.factors)
        factor = factors[block.mode]
        if block.is_weights:
            bound = NonNegative() if problem.loss.is_nonnegative else Unconstrained()
            gram, products = compute_component_gram(grams, factor), (factor * rhs).sum(axis=0)
            return Iterate(bound.solve(gram, products[None])[0], factors)
        constraint = problem.constraints[block.mode]
        factors[block.mode], weights, _ = update_factor(constraint, grams, rhs, factor, weights)
        return Iterate(weights, factors)

    def _compute_equations(self, iterate: Iterate, block: _Block | None) -> list[HostArray]:
        """Return the row equations of ``block``, or only the total loss if that is None."""
        if block is None:
            return self._problem.compute_loss(absorb_weights(iterate))
        return self._problem.compute_row_equations(block.mode, absorb_weights(iterate, block.mode))


class StochasticNewtonSweeper(NewtonSweeper):
    """Runs each sweep on a new sample of the zeros of sparse data.

    A fit to one fixed sample would predict ones wherever that sample has no cell. A sweep reports
    the deviance of its input, for which the new sample gives an unbiased estimate.
    """

    def __init__(self, problem: LossProblem, *, holds_weights: bool = False) -> None:
        super().__init__(problem, holds_weights=holds_weights)
        self._seeds, self.thread_count = count(1), 1

    def _sweep_point(self, iterate: Iterate) -> tuple[Parameters, Evaluation]:
        factors = absorb_weights(iterate)
        self._problem = problem = replace(
            self._problem, zero_sample=ZeroSample(factors, next(self._seeds))
        )
        error, objective, _ = problem.evaluate_deviance(problem.compute_deviance(factors))
        evaluation = Evaluation(error, objective, STOCHASTIC_RESOLUTION * objective)
        return super()._sweep_point(iterate)[0], evaluation

    def _compute_equations(self, iterate: Iterate, block: _Block | None) -> list[HostArray]:
        """Add a proximal term, since a sample bounds no step in a direction that it misses."""
        equations, problem = super()._compute_equations(iterate, block), self._problem
        if block is not None:
            ridge = equations[2].sum(axis=0) / (problem.tensor.stored_cell_count or 1)
            if problem.loss.has_link:  # This bounds the change of every cell.
                peaks = [abs(factor).max(axis=0) for factor in iterate.factors]
                ridge += np.diag(compute_hadamard(peaks, skip=block.mode) ** 2) / 2
            equations[2] += PROXIMAL_ENTRIES * ridge
        return equations


def create_newton_solver(problem: LossProblem, *, holds_weights: bool = False) -> Solver[Iterate]:
    """Return a solver for any loss, cell weights and constraints."""
    sweeper_class = StochasticNewtonSweeper if problem.samples_zeros else NewtonSweeper
    return Solver(sweeper_class(problem, holds_weights=holds_weights))

"""The stages of a default fit that are particular to data with missing cells.

A short Bayesian fit fills the data, so that the starts can compete on a complete core. The best
are polished on the observed cells, very nearly by least squares. That model is returned if the
Bayesian posterior predicts the same missing cells, and otherwise the posterior mean is.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from polyadic.batch.execution_plan import create_solver
from polyadic.batch.initialization import create_random_start
from polyadic.batch.multistart import advance_states, run_successive_halving
from polyadic.batch.options import FitOptions
from polyadic.batch.problem import FitProblem, Iterate
from polyadic.batch.pruning import compute_observed_gram
from polyadic.batch.search import FitResult, refine_iterate, summarize_states
from polyadic.batch.solver import SolverState
from polyadic.kernels.contract import compute_hadamard, iterate_chunks, reconstruct_array
from polyadic.tensors.base import Tensor
from polyadic.tensors.dense import DenseTensor, get_chunk_size, get_storage_order
from polyadic.tensors.masked import MaskedTensor
from polyadic.tensors.missing_pattern import estimate_gap_lengths

# These were tuned on the tuning set of ``benchmarks/imputation.py``.
#: The temperature of the fit that stands for least squares.
SEARCH_TEMPERATURE = 0.02
#: Each missing cell has a Gaussian prior whose deviation is this multiple of the data's RMS.
FILL_SCALE = 5.0
PILOT_SWEEPS = 12
#: Each round on the observed cells ends at this total number of sweeps or at this tolerance.
ROUNDS = ((7, 1e-3), (20, 1e-4), (45, 1e-5), (80, 1e-5))
#: After each round, a start's progress is extrapolated over this many sweeps.
HORIZONS = (60, 60, 40)
MAX_POLISHED_COUNT = 3
#: The search is repeated if polishing moves the missing cells by this multiple of the noise.
MAX_POLISH_CHANGE = 2.0
#: Below this observed fraction the fill is unreliable, and this many random starts are added.
MIN_FILL_FRACTION, EXTRA_START_COUNT = 0.2, 3
#: Least squares stands if this many Bayesian sweeps move the missing cells by less than this
#: multiple of the noise.
TEST_SWEEPS, MAX_FILL_CHANGE = 5, 0.25
#: The sweeps and the tolerance of the Bayesian fits that replace it.
SHRINKAGE_SWEEPS, SHRINKAGE_TOLERANCE = 30, 1e-4
#: The temperature rises by this multiple of the gap length times the squared missing fraction.
GAP_TEMPERATURE, MAX_TEMPERATURE = 3, 30
#: Long gaps make the objective a poor guide, so a new start gains this per unit of temperature.
NEW_START_MARGIN = 0.0025
#: If a warm start's last gain is above this fraction of the one before, it gets this many more
#: sweeps at a finer tolerance. These were tuned on TensorLy's IL-2 data.
SLOW_GAIN_RATIO, DESCENT_SWEEPS = 0.3, 100


def supports_priors(problem: FitProblem) -> bool:
    """Return whether ``problem`` has real data with missing cells, and a factor to estimate."""
    if problem.tensor.is_complex:
        return False
    has_free_mode = not all(constraint.is_fixed for constraint in problem.constraints)
    return isinstance(problem.tensor, MaskedTensor) and problem.tensor.norm > 0 and has_free_mode


def add_priors(problem: FitProblem) -> FitProblem:
    """Return ``problem`` with the weak priors of the search."""
    return replace(problem, temperature=SEARCH_TEMPERATURE, fill_scale=FILL_SCALE)


def can_fill(problem: FitProblem) -> bool:
    """Return whether `fill_tensor` applies: it needs an array in host memory."""
    tensor = problem.tensor
    is_array = isinstance(tensor, MaskedTensor) and tensor.values.get_host_array() is not None
    return is_array and supports_priors(problem)


def fit_pilot(problem: FitProblem, rank: int) -> Iterate:
    """Return a short Bayesian fit, whose values in the missing cells are moderate."""
    start = create_random_start(problem, rank, np.random.default_rng(0), positive=True)
    options = FitOptions().limit_for_search(PILOT_SWEEPS, ROUNDS[0][1])
    return refine_iterate(replace(add_priors(problem), temperature=1.0), start, options).iterate


@contextmanager
def fill_tensor(tensor: Tensor, model: Iterate) -> Iterator[DenseTensor]:
    """Yield ``model + (X - model) / observed_fraction``, with ``model`` alone in missing cells.

    If cells are missing at random, its expected value is the complete data, whatever the model is.
    With the model merely substituted in the missing cells, every start would converge to it.
    The result borrows the memory of the pattern, which is restored on exit.
    """
    assert isinstance(tensor, MaskedTensor)
    factors = [model.factors[0] * model.weights, *model.factors[1:]]
    pattern = np.asarray(tensor.pattern.get_host_array())
    modes = get_storage_order(pattern)
    values = np.asarray(tensor.values.get_host_array()).transpose(modes)
    filled = pattern.transpose(modes)
    observed = filled != 0
    try:
        for chunk in iterate_chunks(values.shape, get_chunk_size(values)):
            estimate = reconstruct_array([factors[k][r] for k, r in zip(modes, chunk, strict=True)])
            residual = (values[chunk] - estimate) * observed[chunk]
            filled[chunk] = estimate + residual / tensor.observed_fraction
        yield DenseTensor(pattern)
    finally:
        filled[...] = observed


def polish_candidates(
    problem: FitProblem,
    candidates: list[FitResult],
    search_again: Callable[[Iterate], list[FitResult]] | None,
    options: FitOptions,
) -> FitResult:
    """Return the best model on the observed cells, from the minima found on filled data.

    ``search_again(model)`` repeats the search with new starts, on a fill from ``model``. If it is
    None, no start is added.
    """
    tensor, (first, *_) = problem.tensor, candidates
    rank, start_count = len(first.iterate.weights), first.start_count
    if search_again and tensor.observed_fraction < MIN_FILL_FRACTION:
        rng = np.random.default_rng([options.seed, 0, 1])
        draw_start = partial(create_random_start, problem, rank, rng, positive=True)
        extra = [FitResult(draw_start(), first.state) for _ in range(EXTRA_START_COUNT)]
        candidates, start_count = candidates + extra, start_count + EXTRA_START_COUNT
    solver = create_solver(problem, rank)
    states = [solver.create_state(c.iterate, index) for index, c in enumerate(candidates)]
    race = partial(run_successive_halving, solver, rounds=ROUNDS, select_states=_select_contenders)
    best = race(states, options) if states[1:] else states[0]
    if search_again and best.stop_reason != "exact":
        start, polished = candidates[best.start_index].iterate, solver.get_model(best)
        # A fill that is far from the polished model may have hidden better minima.
        if (
            _compute_fill_change(tensor, start, polished)
            > MAX_POLISH_CHANGE * best.evaluation.error
        ):
            more = search_again(polished)
            added = [solver.create_state(c.iterate, k) for k, c in enumerate(more, len(states))]
            best = race([best, *added], options)
            candidates, states = candidates + more, states + added
            start_count += more[0].start_count
    best.history = []
    solver.advance([best], options)
    matching_count = summarize_states(solver, states).matching_start_count
    matching_count += candidates[best.start_index].matching_start_count - 1
    return FitResult(solver.get_model(best), best, start_count, min(matching_count, start_count))


def _select_contenders(ranked: list[SolverState], round_index: int) -> list[SolverState]:
    """Return the leader and the states whose progress could overtake it; none if it is alone."""
    best, *others = ranked[:MAX_POLISHED_COUNT]
    horizon = HORIZONS[round_index - 1]
    others = [s for s in others if s.objective - horizon * _get_recent_gain(s) < best.objective]
    return [best, *others] if others else []


def continue_slow_descent(problem: FitProblem, result: FitResult, options: FitOptions) -> FitResult:
    """Sweep on from a warm start whose gains are small but are not dying away.

    A warm start has no momentum, so in an ill-conditioned valley it meets the tolerance at once.
    """
    state = result.state
    gains = -np.diff(state.objectives[-3:])
    if state.stop_reason != "converged" or len(gains) < 2 or gains[1] <= SLOW_GAIN_RATIO * gains[0]:
        return result
    solver = create_solver(problem, len(result.iterate.weights))
    max_sweeps = min(len(state.history) + DESCENT_SWEEPS, options.max_sweeps)
    solver.advance([state], replace(options, tol=options.tol / 100, max_sweeps=max_sweeps))
    solver.advance([state], options)
    return result._replace(iterate=solver.get_model(state))


def shrink_if_undetermined(
    problem: FitProblem, result: FitResult, options: FitOptions
) -> FitResult:
    """Return ``result`` if the observed cells determine its missing ones, else a Bayesian fit."""
    tensor, rank = problem.tensor, len(result.iterate.weights)
    temperature = _choose_temperature(tensor)
    solver = create_solver(replace(add_priors(problem), temperature=temperature), rank)
    if problem.temperature:
        trial, sweep_count = SolverState(result.state.current, result.state.current), TEST_SWEEPS
    else:  # A state from ALS has no posterior, and the warm-up comes first.
        trial, sweep_count = solver.create_state(result.iterate), 2 * TEST_SWEEPS
    solver.advance([trial], options.limit_for_search(sweep_count, SHRINKAGE_TOLERANCE))
    change = _compute_fill_change(tensor, result.iterate, solver.get_model(trial))
    if change <= MAX_FILL_CHANGE * result.state.evaluation.error:
        return result
    # Least squares may have led to a basin that the priors cannot leave, so a new start competes.
    rng = np.random.default_rng([options.seed, 0, 2])
    start = create_random_start(problem, rank, rng, positive=True)
    states = [SolverState(trial.current, trial.current), solver.create_state(start, 1)]
    advance_states(solver, states, options.limit_for_search(SHRINKAGE_SWEEPS, SHRINKAGE_TOLERANCE))
    margin = 1 + NEW_START_MARGIN * (temperature - 1)
    best = states[states[1].objective < margin * states[0].objective]
    is_new_minimum = best.start_index and summarize_states(solver, states).matching_start_count < 2
    best.history = result.state.history
    tol, max_sweeps = max(options.tol, SHRINKAGE_TOLERANCE), len(best.history) + options.max_sweeps
    solver.advance([best], replace(options, tol=tol, max_sweeps=max_sweeps))
    matching_count = 1 if is_new_minimum else result.matching_start_count
    result = FitResult(solver.get_model(best), best, result.start_count, matching_count)
    set_exact_error(problem, result)
    return result


def set_exact_error(problem: FitProblem, result: FitResult) -> None:
    """Replace the last error of a variational fit, which is a first-order estimate."""
    tensor, state = problem.tensor, result.state
    weights, *factors = map(tensor.to_device, (result.iterate.weights, *result.iterate.factors))
    state.history[-1] = error = problem.compute_residual(weights, factors) / tensor.norm
    state.evaluation = state.evaluation._replace(error=error)


def _get_recent_gain(state: SolverState) -> float:
    """Return the decrease of the objective in the last accepted sweep."""
    return max(state.objectives[-2] - state.objective, 0) if state.objectives[1:] else 0.0


def _choose_temperature(tensor: Tensor) -> float:
    """Return more than 1 for long gaps: real residuals are correlated along them."""
    excess_length = max(estimate_gap_lengths(tensor)) - 1
    return min(
        1 + GAP_TEMPERATURE * (1 - tensor.observed_fraction) ** 2 * excess_length, MAX_TEMPERATURE
    )


def _compute_fill_change(tensor: Tensor, first: Iterate, second: Iterate) -> float:
    """Return the RMS difference of two models in the missing cells, over the data's RMS."""
    weights = np.append(first.weights, -second.weights)
    factors = [np.hstack(pair) for pair in zip(first.factors, second.factors, strict=True)]
    total = compute_hadamard([factor.T @ factor for factor in factors])
    squared = weights @ (total - compute_observed_gram(tensor, factors)) @ weights
    # Cancellation leaves a rounding error in proportion to the components' squared norms.
    squared -= 1e-13 * float(weights @ weights)
    odds = tensor.observed_fraction / (1 - tensor.observed_fraction)
    return math.sqrt(max(squared, 0) * odds) / tensor.norm

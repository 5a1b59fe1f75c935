"""The fit of easy data: a few starts on a subsample, and a test that no search is needed.

Components are dominant if each is worth more than any that the residual can hold. A model with
other components then fits no better, however this one was found.
"""

import math

import numpy as np

from polyadic.batch.execution_plan import MAX_COMPILED_WORK, ExecutionPlan, create_solver
from polyadic.batch.initialization import create_fiber_start, create_random_start
from polyadic.batch.multistart import sort_states
from polyadic.batch.options import FitOptions
from polyadic.batch.problem import FitProblem, Iterate
from polyadic.batch.search import (
    MIN_DOMINANCE,
    FitResult,
    compute_dominance,
    match_first_model,
    refine_iterate,
)
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.contract import reconstruct_array
from polyadic.kernels.solve import compute_gram
from polyadic.tensors.dense import DenseTensor
from polyadic.tensors.tucker import CoreTensor

#: The subsample has this many cells per component, or more if a mode would have too few rows to
#: show every component. Both were tuned on planted tensors of order 3 to 6.
SAMPLE_CELLS_PER_COMPONENT, MIN_SAMPLE_ROWS = 1500, 8
#: The most starts on the subsample, and the sweeps and the tolerance of each.
MAX_START_COUNT, START_LIMITS = 4, (40, 1e-3)
#: The residual is unfolded along a mode of about this length. Its first squared singular value
#: counts this many times, which poor minima of real and planted tensors did not reach.
UNFOLDING_ROWS, SPECTRAL_MARGIN = 32, 2
#: This relative error is added on the subsample, so that starts on noise-free data stop early.
ERROR_FLOOR = 1e-4


def fit_dominant_components(
    problem: FitProblem, rank: int, plan: ExecutionPlan, options: FitOptions
) -> FitResult | None:
    """Return the fit of an array if all its components are dominant, and otherwise None."""
    array = problem.tensor.get_host_array()
    assert array is not None
    if rank == 1:
        start, counts = create_fiber_start(problem, array), (1, 1)
    elif found := _fit_subsample(problem, array, rank, plan, options):
        start, counts = found.iterate, (found.start_count, found.matching_start_count)
    else:
        return None
    solver = create_solver(problem, rank, uses_numba=plan.uses_numba)
    state = solver.solve(start, options.limit_for_search(1))
    if not _is_dominant(problem, solver.get_model(state), state.objective, MIN_DOMINANCE):
        return None
    if options.callback and options.callback(1, state.history[0]):
        state.stop_reason = "callback"
    solver.advance([state], options)
    return FitResult(solver.get_model(state), state, *counts)


def _fit_subsample(
    problem: FitProblem, array: HostArray, rank: int, plan: ExecutionPlan, options: FitOptions
) -> FitResult | None:
    """Return a model that is zero outside the subsample; a sweep on the data fills in the rest."""
    rows = _select_rows(array.shape, SAMPLE_CELLS_PER_COMPONENT * rank)
    if rank * math.prod(map(len, rows)) > MAX_COMPILED_WORK:
        return None
    is_whole = array.shape == tuple(map(len, rows))
    cells = array if is_whole else array[np.ix_(*rows)]
    floor = ERROR_FLOOR * problem.tensor.norm * math.sqrt(cells.size / array.size)
    sample = FitProblem(CoreTensor(cells, floor), problem.constraints)
    found = _find_confirmed_minimum(sample, rank, plan, options)
    if found is None or is_whole:
        return found
    weights, factors = found.iterate
    if found.state.objective < 2 * ERROR_FLOOR:
        sample = FitProblem(DenseTensor(cells), problem.constraints)
        refined = refine_iterate(sample, found.iterate, options, uses_numba=plan.uses_numba)
        weights, factors = refined.iterate
    padded = [np.zeros((size, rank), problem.tensor.factor_dtype) for size in array.shape]
    for target, selected, factor in zip(padded, rows, factors, strict=True):
        target[selected] = factor
    return found._replace(iterate=Iterate(weights, padded))


def _find_confirmed_minimum(
    problem: FitProblem, rank: int, plan: ExecutionPlan, options: FitOptions
) -> FitResult | None:
    """Add random starts until two reach the same dominant components, or none does."""
    solver = create_solver(problem, rank, uses_numba=plan.uses_numba)
    rng, probe_options = (
        np.random.default_rng(options.seed),
        options.limit_for_search(*START_LIMITS),
    )
    starts = (create_random_start(problem, rank, rng) for _ in range(MAX_START_COUNT))
    states = [solver.solve(next(starts), probe_options)]
    for start in starts:
        states = sort_states([*states, solver.solve(start, probe_options)])
        iterates = list(map(solver.get_model, states))
        # A subsample weakens some components, and the data gets its own test.
        if not _is_dominant(problem, iterates[0], states[0].objective, MIN_DOMINANCE / 2):
            break
        if (match_count := int(match_first_model(iterates).sum())) > 1:
            solver.advance(states[:1], options)
            return FitResult(solver.get_model(states[0]), states[0], len(states), match_count)
    return None


def _is_dominant(problem: FitProblem, iterate: Iterate, error: float, limit: float) -> bool:
    """Return whether the dominance reaches ``limit``, once white noise is discounted.

    No component of the residual exceeds the first singular value of an unfolding of it.
    """
    dominance, array = compute_dominance(problem, iterate, error), problem.tensor.get_host_array()
    assert array is not None
    mode = min(range(array.ndim), key=lambda k: abs(math.log(array.shape[k] / UNFOLDING_ROWS)))
    row_count = array.shape[mode]
    is_costly = row_count > 4 * UNFOLDING_ROWS or array.size > MAX_COMPILED_WORK
    if dominance >= limit or dominance * row_count < limit * SPECTRAL_MARGIN or is_costly:
        return dominance >= limit
    weights, (first, *others) = iterate
    residual = np.moveaxis(array - reconstruct_array([first * weights, *others]), mode, -1)
    squares = np.linalg.eigvalsh(compute_gram(residual.reshape(-1, row_count)))
    return bool(dominance * squares.sum() > limit * SPECTRAL_MARGIN * squares[-1])


def _select_rows(shape: tuple[int, ...], cell_count: int) -> list[HostArray]:
    """Return evenly spaced rows of each mode that have about ``cell_count`` cells together."""
    counts, remaining = list(shape), float(cell_count)
    for index, mode in enumerate(sorted(range(len(shape)), key=shape.__getitem__)):
        share = round(remaining ** (1 / (len(shape) - index)))
        counts[mode] = min(shape[mode], max(share, MIN_SAMPLE_ROWS))
        remaining /= counts[mode]
    if 2 * math.prod(counts) > math.prod(shape):
        counts = list(shape)
    return [(2 * np.arange(k) + 1) * n // (2 * k) for k, n in zip(counts, shape, strict=True)]

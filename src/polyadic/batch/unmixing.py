"""Mixture models: fractions of known sources, and the purest sources of a matrix model."""

import math
from dataclasses import replace

import numpy as np

from polyadic.batch.options import FitOptions
from polyadic.batch.problem import FitProblem, Iterate
from polyadic.batch.search import FitResult, refine_iterate
from polyadic.batch.solver import Evaluation, SolverState
from polyadic.constraints.simplex import Simplex
from polyadic.kernels.arrays import HostArray, to_host
from polyadic.kernels.solve import multiply_gram, normalize_columns
from polyadic.model.labels import Labels

#: Fixed sources are in the units of the data if their best common scale is within this ratio of 1.
MAX_SCALE_RATIO = 1.25
#: Above this rank, the linear programs would take longer than the fit.
MAX_VOLUME_RANK = 20
#: Sources that are negative by less than this fraction of their peak are refitted, for up to this
#: many sweeps, and kept if the error rises by less than this fraction. Tuned on planted mixtures.
MAX_NEGATIVITY, MAX_REPAIR_SWEEPS, _ERROR_TOLERANCE = 0.05, 100, 5e-4
MAX_CYCLES, MIN_CYCLE_GAIN = 20, 1e-3
#: The rows that each round of constraint generation adds to a linear program, and the most rounds.
_BATCH_ROWS, _MAX_ROUNDS = 100, 30
#: These apply to columns with a mean of 1. The tolerance is that of SciPy's HiGHS solver.
_MAX_STEP, _MIN_REMAINDER, _FEASIBILITY_TOLERANCE = 10.0, 1e-3, 1e-7


def fit_known_sources(problem: FitProblem, unit: float) -> FitResult | None:
    """Return the fractions of a `Simplex` mode, with weights of 1, if all other modes are fixed.

    Free weights would inflate the sources. Returns None for any other problem, and if the fixed
    factors are not in the units of ``unit * problem.tensor``.
    """
    tensor, constraints = problem.tensor, problem.constraints
    mode, *others = [k for k, c in enumerate(constraints) if not c.is_fixed] or [0]
    if others or type(constraints[mode]) is not Simplex:
        return None
    parts = [normalize_columns(c.matrix.astype(np.float64)) for c in constraints if c.is_fixed]
    weights = np.prod([norms for _, norms in parts], axis=0) / unit
    factors = [columns for columns, _ in parts]
    factors.insert(mode, np.zeros((tensor.shape[mode], len(weights))))
    equations = tensor.compute_normal_equations(mode, list(map(tensor.to_device, factors)))
    gram, rhs = map(to_host, equations)
    gram, rhs = gram * np.outer(weights, weights), rhs * weights
    factors[mode] = rows = constraints[mode].solve(gram, rhs)
    square, product = np.vdot(multiply_gram(rows, gram), rows), np.vdot(rhs, rows)
    if not square / MAX_SCALE_RATIO < product < square * MAX_SCALE_RATIO:
        return None
    device_weights, *device_factors = map(tensor.to_device, (weights, *factors))
    error = problem.compute_residual(device_weights, device_factors) / tensor.norm
    state = SolverState([], [], 0, Evaluation(error, error, problem.epsilon), history=[error])
    state.stop_reason = "converged"
    return FitResult(Iterate(weights, factors), state)


def minimize_volume(
    problem: FitProblem, result: FitResult, labels: Labels, options: FitOptions
) -> FitResult:
    """Return the matrix ``A S'`` with the purest sources ``S`` that the constraints allow.

    Any cone around the rows of the data fits equally well. Where ``A`` holds fractions or
    non-negative maps, this takes the cone of least volume, by a linear program for each column in
    turn (Chan, Chi, Huang and Ma, 2009; Fu, Huang and Sidiropoulos, 2018).
    """
    constraints, iterate = problem.constraints, result.iterate
    modes = [k for k, constraint in enumerate(constraints) if type(constraint) is Simplex]
    is_simplex = bool(modes)
    if labels.merge and constraints[labels.merge.mode].hals_floor == 0:
        modes.append(labels.merge.mode)
    if len(constraints) != 2 or not modes or not 2 <= len(iterate.weights) <= MAX_VOLUME_RANK:
        return result
    if (floor := constraints[1 - modes[0]].hals_floor) is None or not iterate.weights.all():
        return result

    def shrink(start: Iterate, bound: float) -> Iterate:
        maps, sources = start.factors[modes[0]], start.factors[1 - modes[0]] * start.weights
        maps, sources = _shrink_cone(maps, sources, is_simplex, bound)
        if not is_simplex:
            maps, norms = normalize_columns(maps)
            sources = sources * norms
        sources, weights = normalize_columns(sources)
        return Iterate(weights, [sources, maps] if modes[0] else [maps, sources])

    # Zeros in the sources block the path, so their bound applies only if the free result needs it.
    free = shrink(iterate, -math.inf)
    sources = free.factors[1 - modes[0]] * free.weights
    if sources.min() >= floor:
        return result._replace(iterate=free)
    # Noise makes a dark source slightly negative, which a few sweeps remove at no cost in error.
    if sources.min() > -MAX_NEGATIVITY * sources.max() and problem.tensor.observed_fraction > 0.5:
        repaired = refine_iterate(problem, free, options.limit_for_search(MAX_REPAIR_SWEEPS))
        if repaired.state.evaluation.error <= result.state.evaluation.error * (
            1 + _ERROR_TOLERANCE
        ):
            state = replace(result.state, evaluation=repaired.state.evaluation)
            result = result._replace(iterate=repaired.iterate, state=state)
    return result._replace(iterate=shrink(result.iterate, floor))


def _shrink_cone(
    maps: HostArray, sources: HostArray, is_simplex: bool, floor: float
) -> tuple[HostArray, HostArray]:
    """Return ``maps T >= 0`` and ``sources inv(T)' >= floor`` for a locally optimal ``T``."""
    maps, scales = maps.copy(), np.ones(maps.shape[1])
    for _ in range(MAX_CYCLES):
        gain = 0.0
        for r in range(len(scales)):
            # Fractions keep ``maps @ scales == 1``, and the scales must stay positive.
            limits = scales / scales[r] / 2 if is_simplex else np.full(len(scales), math.inf)
            if floor == 0:
                rows = sources[sources[:, r] > 0]
                limits = np.minimum(limits, (rows / rows[:, r, None]).min(axis=0, initial=math.inf))
            step, total = _find_step(maps, r, limits), maps[:, r].sum()
            maps[:, r] = (maps[:, r] + maps @ step).clip(0)
            sources = (sources - np.outer(sources[:, r], step)).clip(floor)
            scales, gain = scales - scales[r] * step, gain + 1 - maps[:, r].sum() / total
        if gain < MIN_CYCLE_GAIN:
            break
    if not is_simplex:
        return maps, sources
    return maps * scales / (maps @ scales)[:, None], sources / scales


def _find_step(maps: HostArray, column: int, limits: HostArray) -> HostArray:
    """Minimise the sum of ``maps[:, column] + maps @ t >= 0`` over ``t <= limits``.

    ``t[column]`` is 0. Only the rows that some trial violates enter the linear program.
    """
    from scipy.optimize import linprog

    means = maps.mean(axis=0) + np.finfo(float).tiny
    scaled, ratios = maps / means, means / means[column]
    bounds = np.column_stack(
        [np.full(len(limits), -_MAX_STEP), np.fmin(limits * ratios, _MAX_STEP)]
    )
    bounds[column] = 0
    values, rows = scaled[:, column], np.empty(0, int)
    while len(rows) < _MAX_ROUNDS * _BATCH_ROWS:
        lowest = np.argpartition(values, min(_BATCH_ROWS, len(values) - 1))[:_BATCH_ROWS]
        rows = np.concatenate([rows, lowest])
        result = linprog(np.ones(len(limits)), -scaled[rows], scaled[rows, column], bounds=bounds)
        if not result.success:
            break
        values = scaled[:, column] + scaled @ result.x
        if values.min() > -_FEASIBILITY_TOLERANCE:
            # A column that the others span would vanish, and its source grow without bound.
            return np.asarray(result.x / ratios * (values.mean() > _MIN_REMAINDER))
    return np.zeros(len(limits))

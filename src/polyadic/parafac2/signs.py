"""The escape from local minima in which single samples have scores of the wrong sign."""

import numpy as np

from polyadic.batch.options import FitOptions
from polyadic.batch.problem import Iterate
from polyadic.batch.solver import Solver, SolverState
from polyadic.kernels.solve import normalize_columns, solve_normal_equations
from polyadic.parafac2.kernels.polar import compute_polar_factors
from polyadic.parafac2.problem import StackedData

#: Signs are revised up to this many times, while that lowers the objective by this fraction.
MAX_ROUNDS, MIN_GAIN = 10, 5e-3
#: The gain must show within this many sweeps.
TRIAL_SWEEPS = 10
#: Signs can also absorb part of the unequal overlaps of peaks that drift independently, which gives
#: negative concentrations. So the revision must lower the objective to this fraction in all.
MAX_OBJECTIVE_RATIO = 0.5


def revise_score_signs(
    data: StackedData, solver: Solver[Iterate], state: SolverState, options: FitOptions
) -> SolverState:
    """Alternate sign changes and sweeps; return the result, or ``state`` if that gains little."""
    initial = state
    for _ in range(0 if state.stop_reason == "exact" else MAX_ROUNDS):
        start = _flip_score_signs(data.fill_missing(state.current[-1]), solver.get_model(state))
        if start is None:
            break
        trial = solver.create_state(start, state.start_index)
        trial.current[-1] = state.current[-1]
        solver.advance([trial], options.limit_for_search(TRIAL_SWEEPS))
        if trial.objective > (1 - MIN_GAIN) * state.objective:
            break
        solver.advance([state := trial], options)
    return state if state.objective < MAX_OBJECTIVE_RATIO * initial.objective else initial


def _flip_score_signs(data: StackedData, iterate: Iterate) -> Iterate | None:
    """Return ``iterate`` after each sample's best change of one sign, or None if none gains.

    Given ``H`` and ``C`` the samples are independent, so one update of ``P_k`` and of the
    unconstrained ``a_k`` tests a component's sign in all of them.
    """
    weights, (scores, coordinates, loadings) = iterate
    products, transposed = data.values @ data.reduce_loadings(loadings), coordinates.T.copy()
    gram, rank = (transposed @ coordinates) * (loadings.T @ loadings), len(weights)
    candidates, gains = [], []
    for signs in 1 - 2 * np.eye(rank + 1, rank, -1):
        flipped = np.multiply(scores, weights * signs, order="C")
        bases = compute_polar_factors(products, data.offsets, flipped, transposed)
        rhs = np.add.reduceat(bases @ coordinates * products, data.offsets[:-1])
        candidates.append(solve_normal_equations(gram, rhs))
        gains.append(np.vecdot(candidates[-1], rhs) * (1 - 1e-9 * (signs.min() < 0)))
    if not (choices := np.argmax(gains, axis=0)).any():
        return None
    scores, weights = normalize_columns(np.array(candidates)[choices, np.arange(len(choices))])
    return Iterate(weights, [scores, coordinates, loadings])

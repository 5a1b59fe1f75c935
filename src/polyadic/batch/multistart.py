"""Successive halving over solver states (Jamieson and Talwalkar, 2016)."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from polyadic.batch.options import FitOptions
from polyadic.batch.solver import Solver, SolverState
from polyadic.kernels.threads import map_parallel

#: Each round ends at this total number of sweeps, or at this tolerance. These and the constants of
#: `polyadic.batch.search` were tuned on the tuning set of ``benchmarks/minima.py``.
ROUNDS = ((60, 1e-3), (150, 1e-4), (400, 1e-5))
#: Each round keeps one start in this many.
REDUCTION = 3
#: A later start must beat an earlier one by this fraction, so that rounding never decides.
MARGIN = 1e-7


def select_best_fraction(ranked: list[SolverState], round_index: int) -> list[SolverState]:
    """Return the states that enter a round after the first."""
    return ranked[: math.ceil(len(ranked) / REDUCTION)]


def run_successive_halving(
    solver: Solver[Any],
    states: Sequence[SolverState],
    options: FitOptions,
    rounds: Sequence[tuple[int, float]] = ROUNDS,
    select_states: Callable[[list[SolverState], int], list[SolverState]] = select_best_fraction,
) -> SolverState:
    """Advance ``states`` in rounds, for as long as any are selected, and return the best."""
    for round_index, (sweep_count, tol) in enumerate(rounds):
        selected = select_states(sort_states(states), round_index) if round_index else states
        if not selected:
            break
        advance_states(solver, states := selected, options.limit_for_search(sweep_count, tol))
    return sort_states(states)[0]


def advance_states(solver: Solver[Any], states: Sequence[SolverState], options: FitOptions) -> None:
    """Advance ``states`` on as many threads as the sweeper can use."""
    # With fewer than two states per thread, the threads would mostly wait for the GIL.
    group_count = max(min(solver.sweeper.thread_count, len(states) // 2), 1)
    groups = [states[index::group_count] for index in range(group_count)]
    map_parallel(lambda group: solver.advance(group, options), groups)


def sort_states(states: Sequence[SolverState]) -> list[SolverState]:
    """Return ``states`` from best to worst; those within `MARGIN` of the best keep their order."""
    best = min(states, key=lambda state: state.objective)
    floor = best.objective * (1 + MARGIN) + 20 * best.evaluation.resolution
    return sorted(states, key=lambda state: max(state.objective, floor))

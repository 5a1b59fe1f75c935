"""The search for the best local minimum of a CP problem."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, chain, compress, count, islice
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from polyadic.batch import initialization
from polyadic.batch.execution_plan import MIN_OBSERVED_FRACTION, ExecutionPlan, create_solver
from polyadic.batch.multistart import (
    advance_states,
    run_successive_halving,
    sort_states,
)
from polyadic.batch.options import FitOptions
from polyadic.batch.problem import FitProblem, Iterate
from polyadic.batch.reseeding import create_reseeded_starts
from polyadic.batch.solver import Solver, SolverState
from polyadic.kernels.arrays import HostArray, square_magnitudes
from polyadic.kernels.contract import compute_hadamard
from polyadic.kernels.solve import compute_gram, normalize_columns
from polyadic.tensors.tucker import split_core

#: The search ends at once if the first two starts agree, at these sweeps and this tolerance, and
#: have this dominance. Poor minima of real and planted tensors had up to 1.3.
PROBE_LIMITS, MIN_DOMINANCE = (60, 1e-4), 1.5
#: This fraction of the sum of squares is added to the residual, which may be rounding error.
MIN_RESIDUAL = 1e-5
#: Otherwise starts run in batches, until this many reach the best objective. The first batch is
#: larger, since a wrong minimum that attracts most starts confirms itself.
FIRST_BATCH_SIZE, BATCH_SIZE, CONFIRMING_START_COUNT = 16, 8, 3
#: Reseeding tries up to this many components per round, for up to this many rounds.
MAX_RESEED_TRIALS, MAX_RESEED_ROUNDS = 8, 10
#: Objectives within this fraction are equal as far as the search is concerned.
OBJECTIVE_TOLERANCE = 5e-4
#: Objectives within this fraction belong to one minimum, even if the components differ.
TIE_TOLERANCE = 1e-5
#: Two models have the same components if each has a match of this congruence in the other.
MIN_CONGRUENCE = 0.9
#: A pair of components in this range of cosines may be on its way to degeneracy.
BORDERLINE_COSINES = (-0.87, -0.7)
#: If polishing gains this fraction, the core may misrank minima, and this many others are tried.
MIN_POLISH_GAIN, MAX_ALTERNATIVES = 0.01, 3


class FitResult(NamedTuple):
    """A fitted model, the solver's final state, and how many of how many starts reached it.

    ``alternatives`` are the next best distinct minima, in ascending order of their objectives.
    """

    iterate: Iterate
    state: SolverState
    start_count: int = 1
    matching_start_count: int = 1
    alternatives: Sequence[FitResult] = ()


def refine_iterate(
    problem: FitProblem, start: Iterate, options: FitOptions, *, uses_numba: bool = True
) -> FitResult:
    """Sweep from one start."""
    solver = create_solver(problem, len(start.weights), uses_numba=uses_numba)
    state = solver.solve(start, options)
    return FitResult(solver.get_model(state), state)


def polish_result(
    problem: FitProblem,
    found: FitResult,
    expand: Callable[[Iterate], Iterate],
    options: FitOptions,
    *,
    uses_numba: bool,
) -> FitResult:
    """Return the best model on the data, from those that were ``found`` on an approximation."""
    solver = create_solver(problem, len(found.iterate.weights), uses_numba=uses_numba)
    state = solver.solve(expand(found.iterate), options)
    gain = found.state.objective - state.objective
    may_switch = found.alternatives and options.tol and not options.callback
    if may_switch and gain > MIN_POLISH_GAIN * state.objective:
        others = [
            r for r in found.alternatives if r.state.objective < found.state.objective + gain / 2
        ]
        states = [solver.create_state(expand(other.iterate)) for other in others]
        best = run_successive_halving(solver, [state, *states], options)
        if best is not state:
            found, state = others[states.index(best)], best
        solver.advance([state], options)
    # A few sweeps without momentum cannot show that slow progress in the search has ended.
    is_unfinished = found.state.stop_reason in ("slow", "max_sweeps") and problem.tensor.is_complete
    if is_unfinished and state.stop_reason == "converged" and options.slow_stop_sweeps < math.inf:
        state.stop_reason = "slow"
    return found._replace(iterate=solver.get_model(state), state=state)


@dataclass(frozen=True)
class Search:
    """Fits of one problem from several starts."""

    problem: FitProblem
    plan: ExecutionPlan
    options: FitOptions

    def fit_each_start(self, rank: int, init: str | Iterate) -> FitResult:
        """Run ``init`` and ``n_starts - 1`` random starts to the end, and return the best."""
        problem, options = self.problem, self.options
        if not isinstance(init, Iterate) and (init == "svd" or (init == "auto" and problem.is_svd)):
            vectors = initialization.compute_mode_vectors(problem, rank, exact=True)
            if result := self._fit_fewer_components(vectors, rank):
                return result
            init = initialization.create_svd_start(problem, vectors, rank, self._create_rng(0))
        solver = create_solver(problem, rank, uses_numba=self.plan.uses_numba)
        states: list[SolverState] = []
        for index in range(options.n_starts or 1):
            start = init if isinstance(init, Iterate) and not index else None
            start = start or self._draw_start(rank, index, self._create_rng(index + 1))
            states.append(solver.create_state(start, index))
            solver.advance(states[-1:], options)
            if states[-1].stop_reason in ("exact", "callback"):
                break
        return summarize_states(solver, states)

    def find_best_minimum(self, rank: int) -> FitResult:
        """Run successive halving over the planned starts, and then over reseeded ones.

        The best start is run to convergence only on a core; `polish_result` does that on the data.
        """
        problem, options, plan = self.problem, self.options.limit_for_search(), self.plan
        vectors = initialization.compute_mode_vectors(problem, rank, exact=False)
        if result := self._fit_fewer_components(vectors, rank):
            return result
        solver = create_solver(problem, rank, uses_numba=plan.uses_numba)
        starts = islice(self._generate_starts(vectors, rank), plan.start_count)
        pending = (solver.create_state(start, index) for index, start in enumerate(starts))
        states = list(islice(pending, 2))
        if len(states) == 1 and not plan.reseeds and not plan.core_width:
            return FitResult(solver.get_model(states[0]), states[0])
        advance_states(solver, states, options.limit_for_search(*PROBE_LIMITS))
        best = sort_states(states)[0]
        is_confirmed = _count_equal_objectives(best, states) == 2
        may_stop = is_confirmed and problem.is_plain and not options.n_starts
        model = solver.get_model(best)
        if not may_stop or compute_dominance(problem, model, best.objective) < MIN_DOMINANCE:
            states = self._run_batches(solver, chain(states, pending))
        if plan.core_width:
            solver.advance(sort_states(states)[:1], options)
        if plan.reseeds and _may_diverge(solver.get_model(best := sort_states(states)[0])):
            solver.advance(
                [best], replace(options, tol=options.tol / 100, slow_stop_sweeps=math.inf)
            )
        return summarize_states(solver, states)

    def _run_batches(
        self, solver: Solver[Iterate], pending: Iterator[SolverState]
    ) -> list[SolverState]:
        """Advance batches of starts until enough agree, and return every state that was tried."""
        states: list[SolverState] = []
        rng = self._create_rng(1)
        first = tuple(islice(pending, self.options.n_starts or FIRST_BATCH_SIZE))
        for batch in chain([first], batched(pending, BATCH_SIZE, strict=False)):
            leader = run_successive_halving(solver, batch, self.options)
            states += [*batch, *(self._reseed(solver, leader, rng) if self.plan.reseeds else ())]
            best = sort_states(states)[0]
            is_confirmed = _count_equal_objectives(best, states) >= CONFIRMING_START_COUNT
            if is_confirmed or best.stop_reason == "exact":
                break
        return states

    def _reseed(
        self, solver: Solver[Iterate], best: SolverState, rng: Generator
    ) -> Iterator[SolverState]:
        """Replace single components of ``best`` while that gains, and yield each round's winner."""
        for _ in range(0 if best.stop_reason == "exact" else MAX_RESEED_ROUNDS):
            iterate = solver.get_model(best)
            trial_count = min(self.plan.start_count, len(iterate.weights), MAX_RESEED_TRIALS)
            starts = create_reseeded_starts(self.problem, iterate, trial_count, rng)
            trials = [solver.create_state(start, best.start_index) for start in starts]
            yield (trial := run_successive_halving(solver, trials, self.options))
            if trial.stop_reason == "exact" or best.objective <= _get_equality_limit(trial):
                return
            best = trial

    def _fit_fewer_components(self, vectors: Sequence[HostArray], rank: int) -> FitResult | None:
        """Return an exact fit with the multilinear rank of the data, if that is below ``rank``."""
        problem, needed = self.problem, max(basis.shape[1] for basis in vectors)
        if needed >= rank or not problem.is_plain or self.options.method != "auto":
            return None
        search = replace(self, options=self.options.limit_for_search())
        fewer = (
            search.fit_each_start(needed, "svd")
            if problem.is_svd
            else search.find_best_minimum(needed)
        )
        refine = partial(refine_iterate, problem, uses_numba=self.plan.uses_numba)
        fewer = refine(fewer.iterate, search.options)
        is_exact = fewer.state.objective <= 100 * problem.epsilon
        return refine(fewer.iterate, self.options) if is_exact else None

    def _generate_starts(self, vectors: Sequence[HostArray], rank: int) -> Iterator[Iterate]:
        problem, rng = self.problem, self._create_rng(0)
        has_fixed = any(constraint.is_fixed for constraint in problem.constraints)
        is_dense = problem.tensor.observed_fraction >= MIN_OBSERVED_FRACTION
        is_cheap = self.plan.start_count > 1 or self.plan.reseeds
        if is_dense and is_cheap and not has_fixed:
            yield from filter(None, [initialization.create_gevd_start(problem, vectors, rank, rng)])
        yield initialization.create_svd_start(problem, vectors, rank, rng)
        for index in count(1):
            yield self._draw_start(rank, index, rng)

    def _draw_start(self, rank: int, index: int, rng: Generator) -> Iterate:
        positive = self.problem.tensor.observed_fraction < MIN_OBSERVED_FRACTION and index % 2 == 1
        return initialization.create_random_start(self.problem, rank, rng, positive=positive)

    def _create_rng(self, stream: int) -> Generator:
        return np.random.default_rng([self.options.seed, stream])


def compute_dominance(problem: FitProblem, iterate: Iterate, error: float) -> float:
    """Return the model's squared distance from all of lower rank, over the squared residual.

    The distance is at least the last singular value of any unfolding (Eckart and Young, 1936).
    Well above 1, the residual cannot hold a component that is worth one of the model's.
    """
    grams, weights = list(map(compute_gram, iterate.factors)), iterate.weights
    splits = [([gram], grams[:k] + grams[k + 1 :]) for k, gram in enumerate(grams)]
    splits += [(grams[:k], grams[k:]) for k in range(2, len(grams) - 1)]
    rows, columns = np.array([list(map(compute_hadamard, split)) for split in splits]).swapaxes(
        0, 1
    )
    squares = np.linalg.eigvals(columns * weights * weights[:, None] @ rows.conj()).real
    core = split_core(problem.tensor)[0]
    residual = max((error * core.norm) ** 2 - core.discarded_norm**2, 0)
    return float(squares.min(axis=1).max() / (residual + MIN_RESIDUAL * core.norm**2 or 1))


def _may_diverge(iterate: Iterate) -> bool:
    """Return whether more sweeps could change the verdict on degenerate components."""
    units = [normalize_columns(factor)[0] for factor in iterate.factors]
    return bool(
        BORDERLINE_COSINES[0]
        < compute_hadamard(list(map(compute_gram, units))).real.min()
        < BORDERLINE_COSINES[1]
    )


def _get_equality_limit(state: SolverState) -> float:
    """Return the highest objective that counts as equal to that of ``state``."""
    # Where the model explains little, its minima differ by a fraction of what it explains.
    scale = min(state.objective, 2 * abs(1 - state.objective))
    return state.objective + OBJECTIVE_TOLERANCE * scale + 20 * state.evaluation.resolution


def _count_equal_objectives(best: SolverState, states: Sequence[SolverState]) -> int:
    limit = _get_equality_limit(best)
    return len({state.start_index for state in states if state.objective <= limit})


def summarize_states(solver: Solver[Iterate], states: Sequence[SolverState]) -> FitResult:
    """Group ``states`` by the minimum that they reached, and return the best of the best group."""
    ordered = sort_states(states)
    iterates = list(map(solver.get_model, ordered))
    objectives = np.array([state.objective for state in ordered])
    start_indices = np.array([state.start_index for state in ordered])
    start_count, remaining = len(set(start_indices.tolist())), np.arange(len(ordered))
    # The components of a matrix are not unique, so only the objective identifies its minima.
    tolerance = TIE_TOLERANCE if len(iterates[0].factors) > 2 else OBJECTIVE_TOLERANCE
    results: list[FitResult] = []
    while len(remaining) and len(results) <= MAX_ALTERNATIVES:
        leader = ordered[remaining[0]]
        limit = leader.objective * (1 + tolerance) + 20 * leader.evaluation.resolution
        is_member = ~(objectives[remaining] > limit)
        if not is_member.all():
            is_member |= match_first_model([iterates[index] for index in remaining])
        member_count = len(set(start_indices[remaining[is_member]].tolist()))
        results.append(FitResult(iterates[remaining[0]], leader, start_count, member_count))
        remaining = remaining[~is_member]
    return results[0]._replace(alternatives=results[1:])


def match_first_model(iterates: Sequence[Iterate]) -> HostArray:
    """Return which of ``iterates`` have the same components as the first."""
    matches = np.array([len(i.weights) == len(iterates[0].weights) for i in iterates])
    models = [iterate.factors for iterate in compress(iterates, matches)]
    stacks = [np.array(factors) for factors in zip(*models, strict=True)]
    congruence = abs(compute_hadamard([stack[0].conj().T @ stack for stack in stacks]))
    squares = compute_hadamard([square_magnitudes(stack).sum(axis=1) for stack in stacks])
    is_match = congruence**2 >= MIN_CONGRUENCE**2 * squares[0, :, None] * squares[:, None, :]
    matches[matches.copy()] = (is_match.any(axis=1) & is_match.any(axis=2)).all(axis=1)
    return matches

"""The search for the best local minimum of a Poisson fit."""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from polyadic.batch.expected_counts import (
    MAX_KERNEL_RANK,
    PROBED_CELLS,
    CountSource,
    ListedCounts,
    TensorCounts,
    list_counts,
)
from polyadic.batch.loss_plan import MAX_START_COUNT
from polyadic.batch.loss_problem import DevianceShift, LossProblem
from polyadic.batch.loss_search import LossSearch
from polyadic.batch.merging import (
    add_random_components,
    merge_closest_components,
    smooth_components,
)
from polyadic.batch.multistart import advance_states, sort_states
from polyadic.batch.options import FitOptions
from polyadic.batch.problem import Iterate
from polyadic.batch.search import FitResult, summarize_states
from polyadic.batch.solver import Solver, SolverState
from polyadic.batch.sweeps.poisson import PoissonSweeper
from polyadic.constraints.sparsity import NonNegative
from polyadic.kernels.threads import map_parallel

# The constants were tuned at rank 10 on the NYC, Oslo and flight counts of the benchmarks.
#: A start has this fraction of extra components, within these bounds.
EXTRA_FRACTION, MIN_EXTRA, MAX_EXTRA = 0.6, 3, 12
#: It takes this many sweeps with all of them, and this many between two mergers.
OVERFACTORED_SWEEPS, MERGER_SWEEPS = 16, 2
#: Every start, the best few, and the finalists on all counts run to these sweeps and tolerances.
FIRST_LIMITS, SECOND_LIMITS, FINALIST_LIMITS, FINALIST_COUNT = (20, 1e-4), (45, 2e-5), (10, 1e-4), 2
#: Where starts are cheap, the best few are also reseeded with components of this share each.
NEW_COMPONENT_SHARE = 0.1


class PoissonSearch(LossSearch):
    """Fits too many components and merges them down, from several starts, by EM.

    A random start rarely gives each pattern in the counts a component of its own. With a surplus
    it does, and merging then removes the duplicates (Ueda, Nakano, Ghahramani and Hinton, 2000).
    """

    def fit(self, init: str | Iterate) -> FitResult:
        return self.continue_in_float64(super().fit(init), self.options)

    def continue_in_float64(self, result: FitResult, options: FitOptions) -> FitResult:
        """Run the remaining sweeps of ``result`` if float32 could not resolve the tolerance."""
        _, objective, resolution = result.state.evaluation
        is_imprecise = self._listed and resolution > max(options.tol, 1e-9) * objective
        if is_imprecise and result.state.stop_reason in ("converged", "exact", "slow"):
            solver = self._create_solver(TensorCounts(self.problem), self.problem)
            state = solver.create_state(result.iterate)
            state.history = result.state.history[: options.max_sweeps - 1]
            solver.advance([state], options)
            return result._replace(iterate=solver.get_model(state), state=state)
        return result

    def create_solver(self) -> Solver[Iterate]:
        return self._create_solver(self._listed or TensorCounts(self.problem), self.problem)

    def search(self) -> FitResult:
        options, plan = self.options, self.plan
        if plan.sample_size is None:
            return super().search()
        solver, counts = self._create_sample_solver(plan.sample_size)
        count = plan.start_count if counts else options.n_starts or 1
        run_all = map_parallel if solver.sweeper.thread_count > 1 else map
        states = sort_states(list(run_all(partial(self._run_start, solver), range(count))))
        if count >= MAX_START_COUNT:
            states += run_all(partial(self._reseed, solver), states[:FINALIST_COUNT])
        leaders = sort_states(states)[: min(count // 2, FINALIST_COUNT)]
        advance_states(solver, leaders, options.limit_for_search(*SECOND_LIMITS))
        found = summarize_states(solver, states)
        candidates = [found, *found.alternatives][:FINALIST_COUNT]
        solver = self.create_solver()
        starts = self.prepare_starts([candidate.iterate for candidate in candidates])
        states = list(map(solver.create_state, starts))
        if counts is not self._listed or not all(
            c.hals_floor == 0 for c in self.problem.constraints
        ):
            advance_states(solver, states, options.limit_for_search(*FINALIST_LIMITS))
        best = sort_states(states)[0] if states[0].history else states[0]
        return candidates[states.index(best)]._replace(iterate=solver.get_model(best), state=best)

    def improve(
        self, start: Iterate, start_count: int, round_count: int, sample_size: int
    ) -> Iterate:
        """Return the best of ``start`` and of new starts, after ``round_count`` reseedings."""
        solver = self._create_sample_solver(sample_size)[0]
        options = self.options.limit_for_search(*SECOND_LIMITS)
        best = solver.solve(smooth_components(start), options)
        if start_count:
            leader = sort_states([self._run_start(solver, k) for k in range(start_count)])[0]
            solver.advance([leader], options)
            best = sort_states([best, leader])[0]
        for index in range(round_count):
            best.start_index = index
            solver.advance([reseeded := self._reseed(solver, best)], options)
            best = sort_states([best, reseeded])[0]
        return solver.get_model(best)

    def _create_sample_solver(self, size: int) -> tuple[Solver[Iterate], ListedCounts | None]:
        """Return a solver with no constraint but non-negativity, and its `_sample_counts`."""
        problem, counts = self.problem, self._sample_counts(size)
        problem = replace(problem, constraints=[NonNegative()] * len(problem.constraints))
        if counts is not None and counts is not self._listed:
            # Fitting the sampling noise lowers the estimated deviance by about this much.
            overfit = counts.total / counts.entry_count * self.rank * sum(problem.tensor.shape)
            problem = replace(problem, shift=DevianceShift(-overfit, overfit))
        return self._create_solver(counts or TensorCounts(problem), problem), counts

    def _run_start(self, solver: Solver[Iterate], index: int) -> SolverState:
        rng, count = self.create_rng(index + 1), self.rank + self._extra_count
        factors = [rng.exponential(size=(n, count)) for n in self.problem.tensor.shape]
        masses = np.full(count, self.problem.totals.data / count)
        start = Iterate(masses, [factor / factor.sum(axis=0) for factor in factors])
        return self._merge_down(solver, start, index, rng)

    def _reseed(self, solver: Solver[Iterate], state: SolverState) -> SolverState:
        """Add components to a local minimum and merge it down, which often finds a lower one."""
        rng = self.create_rng(state.start_index + (1 << 32))
        start = add_random_components(
            solver.get_model(state), self._extra_count, NEW_COMPONENT_SHARE, rng
        )
        return self._merge_down(solver, start, state.start_index, rng)

    def _merge_down(
        self, solver: Solver[Iterate], start: Iterate, index: int, rng: np.random.Generator
    ) -> SolverState:
        limit = self.options.limit_for_search
        for sweep_count in [OVERFACTORED_SWEEPS] + [MERGER_SWEEPS] * (self._extra_count - 1):
            iterate = solver.get_model(solver.solve(start, limit(sweep_count)))
            start = smooth_components(merge_closest_components(iterate, rng))
        state = solver.create_state(start, index)
        solver.advance([state], limit(*FIRST_LIMITS))
        return state

    def _sample_counts(self, size: int) -> ListedCounts | None:
        """Return about ``size`` entries that represent the counts; None if there are too few."""
        rng, counts = self.create_rng(0), self._listed
        if counts is None and self.rank + MAX_EXTRA <= MAX_KERNEL_RANK:
            counts = list_counts(self.problem, rng)
            is_partial = self.problem.tensor.cell_count > PROBED_CELLS
            counts = None if counts and is_partial and counts.entry_count < size / 4 else counts
        return (
            counts.sample_entries(size, rng)
            if counts and counts.entry_count > 1.5 * size
            else counts
        )

    @property
    def _extra_count(self) -> int:
        return min(max(round(EXTRA_FRACTION * self.rank), MIN_EXTRA), MAX_EXTRA)

    @cached_property
    def _listed(self) -> ListedCounts | None:
        return list_counts(self.problem) if self.rank + MAX_EXTRA <= MAX_KERNEL_RANK else None

    @staticmethod
    def _create_solver(counts: CountSource, problem: LossProblem) -> Solver[Iterate]:
        return Solver(PoissonSweeper(replace(problem, precision=counts.dtype), counts))

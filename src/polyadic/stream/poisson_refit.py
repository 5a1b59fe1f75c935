"""The refit of a stream of counts to its archive."""

import math
from collections.abc import Sequence
from dataclasses import fields
from functools import cached_property
from typing import NamedTuple

import numpy as np

from polyadic.batch.loss_fitting import create_loss_problem
from polyadic.batch.loss_inputs import CellWeights
from polyadic.batch.loss_plan import ENTRIES_PER_PARAMETER, plan_loss_execution
from polyadic.batch.loss_problem import LossProblem
from polyadic.batch.merging import smooth_components
from polyadic.batch.multistart import sort_states
from polyadic.batch.options import FitOptions
from polyadic.batch.poisson_search import PoissonSearch
from polyadic.batch.problem import Iterate
from polyadic.batch.search import FitResult
from polyadic.constraints.base import Constraint
from polyadic.constraints.sparsity import NonNegative
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.packed import pack_factors
from polyadic.kernels.threads import single_blas_thread
from polyadic.losses.builtin import Poisson
from polyadic.model.matching import align_factors
from polyadic.stream.count_archive import PROBABILITY, CountArchive
from polyadic.stream.scoring import SliceFactors
from polyadic.tensors.conversion import to_tensor


class RefitBudget(NamedTuple):
    """The work of a refit: a search on a small sample of the archive, then EM on a larger one.

    Attributes
    ----------
    sample_size, start_count, round_count
        The least number of entries in the search, its new starts, and its rounds of reseeding.
    archive_fraction, max_sweeps, tol
        The size of the larger sample, and the stopping rule of the sweeps over it.
    """

    sample_size: int
    start_count: int
    round_count: int
    archive_fraction: float
    max_sweeps: int
    tol: float


#: For an update and for `Tracker.model`. Tuned on Hangzhou, NYC, the flights and Indian Pines.
UPDATE_BUDGET = RefitBudget(1 << 14, 0, 1, 0.5, 40, 3e-4)
FINAL_BUDGET = RefitBudget(1 << 17, 4, 2, math.inf, 100, 1e-5)
#: The search runs on at least this many slices per component.
_SLICES_PER_COMPONENT = 4
#: The rounds of coordinate Newton for the scores of a start.
_START_ROUND_COUNT = 10
#: Tuned on Hangzhou with stations that join late.
_MIN_EXPOSURE = 0.25


class _BoundedProblem(LossProblem):
    """Charges a score for at least `_MIN_EXPOSURE` of its component's mean exposure.

    Otherwise a component that lies almost wholly in a slice's missing cells gets a huge score.
    """

    def contract_weights(self, mode: int, factors: Sequence[HostArray]) -> HostArray:
        exposures = super().contract_weights(mode, factors)
        if mode or self.tensor.is_complete:
            return exposures
        means = np.prod([factor.mean(axis=0) for factor in factors[1:]], axis=0)
        return np.maximum(exposures, _MIN_EXPOSURE * np.outer(self._observed_counts, means))

    @cached_property
    def _observed_counts(self) -> HostArray:
        return self.tensor.count_observed(0)


class Refit(NamedTuple):
    """The result of `refit_archive`.

    Attributes
    ----------
    scores
        Those of each slice in the larger sample.
    exposures
        The weighted MTTKRP of the observed cells' indicator, packed like the factors.
    deviance
        The weighted sum over the slices.
    """

    factors: SliceFactors
    scores: HostArray
    exposures: HostArray
    deviance: float


def refit_archive(
    archive: CountArchive, weights: HostArray, old: SliceFactors, budget: RefitBudget, seed: int
) -> Refit:
    """Reseed components on a sample of ``archive``, and continue with EM from the best model.

    Components keep the order of ``old``. A slice of weight 0 is not drawn.
    """
    layout, rank = old.layout, old.rank
    size = max(budget.sample_size, ENTRIES_PER_PARAMETER * rank * layout.row_count)
    larger_size = max(size, budget.archive_fraction * archive.values.length)
    options = FitOptions(max_sweeps=budget.max_sweeps, tol=budget.tol, seed=seed)
    with single_blas_thread:
        sample, sample_weights = _draw_slices(archive, weights, size, old)
        search, unit = _create_search(sample, sample_weights, old, seed)
        start = _create_start(sample, sample_weights / unit, old)
        found = search.improve(start, budget.start_count, budget.round_count, size).factors
        candidates = [old.replace_packed(pack_factors(found[1:]))]
        if sample.values.length > 2 * size:  # The search thinned the counts, and may fit noise.
            candidates.append(old)
        sample, weights = _draw_slices(archive, weights, larger_size, old)
        search, unit = _create_search(sample, weights, old, seed)
        weights, solver = weights / unit, search.create_solver()
        starts = [_create_start(sample, weights, factors) for factors in candidates]
        states = list(map(solver.create_state, [smooth_components(starts[0]), *starts[1:]]))
        solver.advance(states, options)
        best = sort_states(states)[0]
        result = search.continue_in_float64(FitResult(solver.get_model(best), best), options)
    masses, (time, *others) = result.iterate
    matrices = align_factors([None, *old.matrices], [time * masses, *others], [])[1]
    exposures = [search.problem.contract_weights(k + 1, matrices) for k in range(len(others))]
    return Refit(
        old.replace_packed(pack_factors(matrices[1:])),
        matrices[0] / weights[:, None],
        unit
        * pack_factors(
            [np.broadcast_to(e, m.shape) for e, m in zip(exposures, others, strict=True)]
        ),
        unit * result.state.evaluation.error**2 * search.problem.null_deviance,
    )


def _draw_slices(
    archive: CountArchive, weights: HostArray, size: float, factors: SliceFactors
) -> tuple[CountArchive, HostArray]:
    """Return a sample of about ``size`` entries, and weights that make its sums unbiased."""
    min_count = _SLICES_PER_COMPONENT * factors.rank
    probabilities = archive.draw_sample(weights, size, min_count, factors.layout)
    sample = archive.select_slices(probabilities)
    return sample, weights[probabilities > 0] / sample.records.array[:, PROBABILITY]


def _create_search(
    sample: CountArchive, weights: HostArray, factors: SliceFactors, seed: int
) -> tuple[PoissonSearch, float]:
    """Return a search on ``sample``, and the unit of its counts.

    Weighting the deviance of a slice is the same as scaling its counts and its scores.
    """
    tensor = to_tensor(sample.to_tensor(factors.layout, weights))
    constraints: list[Constraint] = [NonNegative()] * len(tensor.shape)
    problem, unit = create_loss_problem(tensor, constraints, Poisson(), CellWeights())
    problem = _BoundedProblem(**{f.name: getattr(problem, f.name) for f in fields(problem)})
    plan = plan_loss_execution(problem, factors.rank, FitOptions(seed=seed))
    return PoissonSearch(problem, factors.rank, plan), unit


def _create_start(sample: CountArchive, weights: HostArray, factors: SliceFactors) -> Iterate:
    scores = sample.compute_scores(factors, _START_ROUND_COUNT) * weights[:, None]
    return Iterate(np.ones(factors.rank), [scores, *factors.matrices])

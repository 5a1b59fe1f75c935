"""A cross-validated ensemble of Bayesian CP models, which predicts cells and their variance."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import compress
from typing import NamedTuple

import numpy as np

from polyadic.batch.execution_plan import create_solver
from polyadic.batch.initialization import (
    compute_mode_vectors,
    create_random_start,
    create_svd_start,
)
from polyadic.batch.neighbors import fit_coefficients, predict_residuals, sum_neighbors
from polyadic.batch.options import FitOptions
from polyadic.batch.problem import FitProblem, Iterate
from polyadic.batch.solver import Solver, SolverState
from polyadic.constraints.base import Unconstrained
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.contract import compute_hadamard, reconstruct_array
from polyadic.tensors.dense import DenseTensor
from polyadic.tensors.masked import DenseMaskedTensor
from polyadic.tensors.missing_pattern import estimate_gap_lengths

# These were tuned on the tuning set of ``benchmarks/imputation.py``.
RANKS = (4, 8, 16, 32, 48)
#: The held-out error is measured after these numbers of sweeps. Ranks are compared at the second.
SWEEP_COUNTS = (8, 12, 20, 32, 50, 80, 130, 200, 320)
#: The rank and the sweeps grow while the held-out error falls by these fractions.
MIN_RANK_GAIN, MIN_SWEEP_GAIN = 0.01, 0.03
#: The last of `RANKS` costs more than twice the one before, and is tried only after this gain.
MIN_LAST_RANK_GAIN = 0.05
#: With fewer held-out tiles, chance may hide a gain, so all ranks before the last are tried.
MIN_DECISIVE_TILE_COUNT = 2000
#: Averaging removes variance, so the highest rank that is this close to the best is used.
MAX_LOSS = 0.2
#: At this relative held-out error, no higher rank is tried.
EXACT_ERROR = 1e-6
#: This fraction of a start's components is positive. The others make the members differ more.
POSITIVE_FRACTION = 0.25
#: A member is in a poor minimum, and is left out, at these multiples of the best objective or of
#: the typical distance from the median prediction.
MAX_OBJECTIVE_RATIO, MAX_DISTANCE_RATIO = 1.5, 4
#: Members are compared on about this many cells.
SAMPLE_CELL_COUNT = 10_000
MIN_MEMBER_COUNT, MAX_MEMBER_COUNT = 3, 8
#: Members are added until their disagreement adds only this fraction to the squared error.
MAX_SPREAD_FRACTION = 0.015
FOLD_COUNT = 8
#: The folds together have at least this many tiles, and calibration uses this many if it can.
MIN_TILE_COUNT, CALIBRATION_TILE_COUNT = 64, 300
#: In cells times pairs of components: the limits for a sweep, a member and the whole ensemble.
SWEEP_WORK, MEMBER_WORK, ENSEMBLE_WORK = 3e9, 1.5e10, 2e10
#: Passes are in float32 from this work per sweep, if the relative error is at least this large.
MIN_FLOAT32_WORK, MIN_FLOAT32_ERROR = 5e7, 0.05
#: A row's scale is shrunk toward its previous value by this many pseudo-observations.
PRIOR_CELL_COUNT = 10
#: The normal quantile at which the standard errors are calibrated, and its coverage.
NORMAL_QUANTILE, COVERAGE = 1.96, 0.95


class EnsembleResult(NamedTuple):
    """The estimate and standard error of each missing cell, and one member's model and state."""

    mean: HostArray
    standard_error: HostArray
    iterate: Iterate
    state: SolverState


@dataclass(frozen=True)
class _Member:
    """A fit of the data divided by the outer product of ``scales``."""

    solver: Solver[Iterate]
    state: SolverState
    scales: Sequence[HostArray]

    def advance(self, sweep_count: int) -> None:
        """Sweep until convergence, or until the total is ``sweep_count``."""
        self.solver.advance([self.state], FitOptions(max_sweeps=sweep_count, tol=1e-5))

    def get_factors(self) -> list[HostArray]:
        """Return the model in the data's units, with its weights in the first factor."""
        weights, factors = self.solver.get_model(self.state)
        first, *others = (f * scale[:, None] for f, scale in zip(factors, self.scales, strict=True))
        return [first * weights, *others]

    def predict_variances(self) -> tuple[HostArray, float]:
        """Return the variance of each cell's mean and that of the noise, in the scaled units."""
        from polyadic.batch.sweeps.variational import compute_cell_variances

        return compute_cell_variances(self.state.current)


class _Validation(NamedTuple):
    """A model that was fitted without one fold, and that fold's cells in predicted deviations."""

    factors: list[HostArray]
    objective: float
    residuals: HostArray
    neighbor_sums: HostArray


class Ensemble:
    """Models of ``values`` at the ``observed`` cells, from different random starts.

    Cross-validation sets their rank and calibrates their variance. Its folds consist of tiles with
    the extent of the real gaps, so that held-out cells are as hard to predict as missing ones.
    ``on_fit`` receives a description of each finished fit.
    """

    def __init__(
        self, values: HostArray, observed: HostArray, seed: int, on_fit: Callable[[str], object]
    ) -> None:
        self._values, self._observed, self._on_fit = values, observed, on_fit
        self._rng, self._relative_error = np.random.default_rng(seed), 0.0
        self._scales = [np.ones(size) for size in values.shape]
        self._folds, self._tile_size = self._assign_folds()
        # Rows in very different units need several steps to reach one scale.
        for _ in range(3):
            self._scales = _update_scales(
                self._scales, (values / _multiply_scales(self._scales)) ** 2, observed
            )
        self._held_out = np.flatnonzero(self._folds == 0)
        self._units = _multiply_scales(self._scales).take(self._held_out)

    def fit(self, rank: int | None) -> EnsembleResult:
        """Choose the sweeps, and the rank if it is None, and average the members."""
        sweep_count, validations = self._cross_validate(rank)
        targets = np.concatenate([v.residuals for v in validations])
        features = np.hstack([v.neighbor_sums for v in validations])
        coefficients = fit_coefficients(features, targets)
        deviation = np.quantile(abs(targets - coefficients @ features), COVERAGE) / NORMAL_QUANTILE
        cells = np.flatnonzero(~self._observed)
        kept, best, variances = self._fit_members(
            validations, sweep_count, deviation**2, uses_svd=rank is not None
        )
        mean, spread = _average_models(kept, cells)
        scales = _multiply_scales(self._scales)
        residuals = (self._values - mean) * self._observed / scales
        estimates = predict_residuals(residuals, cells, coefficients) * scales.take(cells)
        estimates += mean.take(cells)
        # One model alone says nothing about the spread, so a large one is assumed.
        errors = np.sqrt(variances.take(cells) * (1 if kept[1:] else 1.1) + spread)
        factors = best.get_factors()
        return EnsembleResult(
            estimates, errors, Iterate(np.ones(factors[0].shape[1]), factors), best.state
        )

    def _fit_members(
        self, validations: list[_Validation], sweep_count: int, inflation: float, *, uses_svd: bool
    ) -> tuple[list[list[HostArray]], _Member, HostArray]:
        """Add fits of all the data to those of ``validations``, until their mean is precise.

        Returns the models to average, a member, and its variances times ``inflation``.
        """
        rank = validations[0].factors[0].shape[1]
        models = [(v.factors, v.objective) for v in validations]
        fit_count = int(ENSEMBLE_WORK // (self._estimate_work(rank) * sweep_count))
        member_count = min(max(fit_count, MIN_MEMBER_COUNT), MAX_MEMBER_COUNT)
        members = self._create_members(rank, member_count, uses_svd=uses_svd)
        # Without missing cells, the members need only agree on the observed ones.
        cells = np.flatnonzero(~self._observed | self._observed.all())
        sample = cells[:: 1 + len(cells) // SAMPLE_CELL_COUNT]
        for index, member in enumerate(members, 1):
            member.advance(sweep_count)
            self._on_fit(f"model {index} at rank {rank}")
            models.append((member.get_factors(), member.state.objective))
            if index < MIN_MEMBER_COUNT:
                continue
            best = min(members[:index], key=lambda member: member.state.objective)
            if index == MIN_MEMBER_COUNT:
                variances = inflation * np.add(*best.predict_variances())
                variances *= _multiply_scales(self._scales) ** 2
            limit = MAX_OBJECTIVE_RATIO * best.state.objective
            kept, spread = _remove_outliers([m for m, value in models if not value > limit], sample)
            if spread <= MAX_SPREAD_FRACTION * variances.take(sample).sum():
                break
        return kept, best, variances

    def _cross_validate(self, given_rank: int | None) -> tuple[int, list[_Validation]]:
        """Return the number of sweeps, and fits of enough folds at the rank to use."""
        member, errors, validation = self._select_rank(given_rank)
        rank, sweep_count = validation.factors[0].shape[1], SWEEP_COUNTS[1]
        limit = MEMBER_WORK / self._estimate_work(rank)
        for count in SWEEP_COUNTS[2:]:
            if not _has_gained(errors, MIN_SWEEP_GAIN) or count > limit:
                break
            errors.append(self._compute_held_out_error(member, count))
            sweep_count = count if _has_gained(errors, MIN_SWEEP_GAIN) else sweep_count
        validations = [self._validate(member, 0) if errors[2:] else validation]
        for fold in range(1, FOLD_COUNT):
            if (
                sum(len(v.residuals) for v in validations)
                >= CALIBRATION_TILE_COUNT * self._tile_size
            ):
                break
            [member] = self._create_members(rank, 1, fold)
            member.advance(sweep_count)
            validations.append(self._validate(member, fold))
            self._on_fit(f"standard errors at rank {rank}")
        return sweep_count, validations

    def _select_rank(self, given_rank: int | None) -> tuple[_Member, list[float], _Validation]:
        """Return the fit of fold 0 at the rank to use, its errors so far, and its validation."""
        shape, errors = self._values.shape, list[float]()
        ranks = sorted({min(rank, math.prod(shape) // max(shape)) for rank in RANKS})
        ranks[1:] = [rank for rank in ranks[1:] if self._estimate_work(rank) <= SWEEP_WORK]
        is_decisive = len(self._held_out) >= MIN_DECISIVE_TILE_COUNT * self._tile_size
        exact_error = EXACT_ERROR * self._compute_typical_size(self._values.take(self._held_out))
        for rank in [given_rank] * 2 if given_rank else ranks:
            is_last = rank > RANKS[-2]
            min_gain = MIN_LAST_RANK_GAIN if is_last else MIN_RANK_GAIN
            if errors[1:] and (is_decisive or is_last) and not _has_gained(errors, min_gain):
                break
            [member] = self._create_members(rank, 1, 0)
            history = [self._compute_held_out_error(member, count) for count in SWEEP_COUNTS[:2]]
            errors.append(history[-1])
            validation = self._validate(member, 0)
            if not errors[-1] > (1 + MAX_LOSS) * min(errors):
                chosen = member, history, validation
            self._on_fit(f"rank {rank}")
            if errors[-1] <= exact_error:
                break
        return chosen

    def _compute_held_out_error(self, member: _Member, sweep_count: int) -> float:
        """Advance ``member`` to ``sweep_count``, and return its typical error on fold 0."""
        member.advance(sweep_count)
        predicted = reconstruct_array(member.get_factors()).take(self._held_out)
        return self._compute_typical_size(predicted - self._values.take(self._held_out))

    def _compute_typical_size(self, held_out: HostArray) -> float:
        """Return the power mean of order 1/2 in the rows' units, which outliers cannot decide."""
        return float(np.mean(np.sqrt(abs(held_out) / self._units))) ** 2

    def _validate(self, member: _Member, fold: int) -> _Validation:
        """Evaluate a fit without ``fold``. For fold 0, also learn the scale of each row's noise."""
        factors, (variances, noise) = member.get_factors(), member.predict_variances()
        residuals = (self._values - reconstruct_array(factors)) / _multiply_scales(member.scales)
        cells, is_fitted = (
            np.flatnonzero(self._folds == fold),
            self._observed & (self._folds != fold),
        )
        deviations, held_out = np.sqrt(variances.take(cells) + noise), residuals.take(cells)
        residuals *= is_fitted
        if fold == 0:
            # A row that is wholly held out is predicted in proportion to its scale, so held-out
            # errors would raise that scale without bound.
            self._scales = _update_scales(member.scales, residuals**2 + variances, is_fitted)
            self._relative_error = member.state.evaluation.error
        return _Validation(
            factors,
            member.state.objective,
            held_out / deviations,
            sum_neighbors(residuals, cells) / deviations,
        )

    def _estimate_work(self, rank: int) -> int:
        """Return the cost of a sweep: a pass over the cells, and an inversion for each row."""
        return math.comb(rank + 1, 2) * (self._values.size + 12 * rank * sum(self._values.shape))

    def _create_members(
        self, rank: int, count: int, fold: int | None = None, *, uses_svd: bool = False
    ) -> list[_Member]:
        observed = self._observed if fold is None else self._observed & (self._folds != fold)
        is_large = self._estimate_work(rank) >= MIN_FLOAT32_WORK
        is_single = is_large and self._relative_error >= MIN_FLOAT32_ERROR
        tensor = self._create_tensor(observed, np.float32 if is_single else np.float64)
        problem = FitProblem(tensor, [Unconstrained()] * observed.ndim, temperature=1.0)
        solver = create_solver(problem, rank)
        starts = [create_random_start(problem, rank, self._rng) for _ in range(count)]
        positive = slice(math.ceil(POSITIVE_FRACTION * rank))
        for factor in (factor for start in starts for factor in start.factors):
            factor[:, positive] = abs(factor[:, positive])
        if uses_svd:  # Without surplus components, random starts often share a poor minimum.
            vectors = compute_mode_vectors(problem, rank, exact=False)
            starts[0] = create_svd_start(problem, vectors, rank, self._rng)
        return [_Member(solver, solver.create_state(start), self._scales) for start in starts]

    def _create_tensor(self, observed: HostArray, dtype: type) -> DenseMaskedTensor:
        values: HostArray = (self._values / _multiply_scales(self._scales)).astype(
            dtype, copy=False
        )
        values *= observed
        return DenseMaskedTensor(DenseTensor(values), DenseTensor(observed.astype(dtype)))

    def _assign_folds(self) -> tuple[HostArray, float]:
        """Return each cell's fold, which is -1 if it is missing, and the cells per tile."""
        observed, shape = self._observed, np.array(self._observed.shape)
        lengths = np.array(estimate_gap_lengths(self._create_tensor(observed, np.float32)))
        while lengths.max() > 1 and np.prod(shape // lengths) * observed.mean() < MIN_TILE_COUNT:
            lengths[lengths.argmax()] //= 2
        indices = np.ix_(
            *(np.arange(n) // length for n, length in zip(shape, lengths, strict=True))
        )
        tiles = np.asarray(np.ravel_multi_index(indices, tuple(-(-shape // lengths))))
        (occupied,) = np.bincount(tiles[observed]).nonzero()
        tile_folds = np.zeros(tiles.max() + 1, np.int8)
        runs = np.tile(np.arange(FOLD_COUNT), (len(occupied) // FOLD_COUNT + 1, 1))
        tile_folds[occupied] = self._rng.permuted(runs, axis=1).ravel()[: len(occupied)]
        return np.where(observed, tile_folds[tiles], -1), observed.sum() / len(occupied)


def _has_gained(errors: Sequence[float], fraction: float) -> bool:
    return errors[-1] < (1 - fraction) * errors[-2]


def _remove_outliers(
    models: Sequence[list[HostArray]], cells: HostArray
) -> tuple[list[list[HostArray]], float]:
    """Return the models that are near the median at flat indices ``cells``, and their spread.

    The spread is the variance of their mean, summed over those cells.
    """
    if len(models) == 1:
        return list(models), math.inf
    coords = np.unravel_index(cells, [len(factor) for factor in models[0]])
    rows = ([f[k] for f, k in zip(factors, coords, strict=True)] for factors in models)
    predictions = np.array([compute_hadamard(factors).sum(axis=1) for factors in rows])
    distances = np.linalg.norm(predictions - np.median(predictions, axis=0), axis=1)
    is_kept = distances <= MAX_DISTANCE_RATIO * np.median(distances)
    spread = predictions[is_kept].var(axis=0, ddof=1).sum() / is_kept.sum()
    return list(compress(models, is_kept)), float(spread)


def _average_models(
    models: Sequence[list[HostArray]], cells: HostArray
) -> tuple[HostArray, HostArray]:
    """Return the mean of the models, and its variance at the flat indices ``cells``."""
    mean = reconstruct_array([np.hstack(factors) for factors in zip(*models, strict=True)])
    mean /= len(models)
    center = mean.take(cells)
    squares = sum((reconstruct_array(factors).take(cells) - center) ** 2 for factors in models)
    return mean, np.asarray(squares) / (len(models) * max(len(models) - 1, 1))


def _multiply_scales(scales: Sequence[HostArray]) -> HostArray:
    return reduce(np.multiply.outer, scales)


def _update_scales(
    scales: Sequence[HostArray], squares: HostArray, observed: HostArray
) -> list[HostArray]:
    """Return new scales in whose units ``squares``, given in those of ``scales``, are more even."""
    ratios, result = squares * observed, []
    for mode, scale in enumerate(scales):
        others = tuple(k for k in range(observed.ndim) if k != mode)
        totals, counts = (a.sum(others, keepdims=True) for a in (ratios, observed))
        if not totals.any():
            return list(scales)
        typical = np.median(totals[totals > 0] / counts[totals > 0])
        # A row of zeros says nothing about its noise.
        steps = np.where(
            totals, (totals / typical + PRIOR_CELL_COUNT) / (counts + PRIOR_CELL_COUNT), 1
        )
        ratios /= steps
        result.append(scale * np.sqrt(steps.ravel()))
    return result

"""Held-out validation: cells are predicted by models that were fitted without them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from polyadic.batch.initialization import create_random_start
from polyadic.batch.options import FitOptions
from polyadic.batch.problem import FitProblem, Iterate
from polyadic.batch.search import refine_iterate
from polyadic.constraints.base import Constraint
from polyadic.kernels.arrays import Array, HostArray, to_host
from polyadic.kernels.compiled.sparse import evaluate_model
from polyadic.tensors.base import Tensor
from polyadic.tensors.masked import MaskedTensor
from polyadic.tensors.sparse import CooMaskedTensor, CooTensor

#: A training fit only has to predict as well as the full fit, so it is a short one.
_TRAINING_OPTIONS = FitOptions(max_sweeps=60, tol=1e-4)
#: It ends once its squared error exceeds the full fit's by less than both these fractions: of
#: that error, and of its decrease from the previous rank.
_ERROR_TOLERANCE, _GAIN_TOLERANCE = 0.04, 0.25
#: It is restarted, and finally not trusted, if it misses this fraction of that decrease.
_MAX_MISSED_GAIN = 0.5
#: Gaussian noise has kurtosis 3, and heteroscedastic noise has more.
_MAX_GAUSSIAN_KURTOSIS = 4.0
#: Fewer cells than this give no usable estimate of the kurtosis.
_MIN_KURTOSIS_CELLS = 50
#: An error below this fraction of another is significant, however few the cells are.
_DECISIVE_ERROR_RATIO = 0.7


class HeldOutResiduals(NamedTuple):
    """Model minus data at the held-out cells, relative to the norm of those cells.

    A complex cell gives two values: its real and its imaginary part.

    ``zero_squares`` is the sum of squares over the same fraction of a sparse tensor's zeros.
    ``is_reliable`` is False if the training fit ended in a poor local minimum.
    """

    values: HostArray
    zero_squares: float = 0.0
    is_reliable: bool = True

    @property
    def error(self) -> float:
        """The relative error."""
        squares = self.values @ self.values + self.zero_squares
        return math.sqrt(squares) if len(self.values) else math.nan

    def compute_z_score(self, baseline: HeldOutResiduals) -> float:
        """Return the paired z-score of the decrease in squared error from ``baseline``."""
        if self.error < _DECISIVE_ERROR_RATIO * baseline.error:
            return math.inf
        gains = baseline.values**2 - self.values**2
        standard_error = math.sqrt(len(gains) * gains.var()) if len(gains) else 0.0
        return (baseline.error**2 - self.error**2) / standard_error if standard_error else 0.0

    def is_homoscedastic(self, previous: HeldOutResiduals, gain: float) -> bool:
        """Return whether ``previous`` is Gaussian and the new component does not fit a spike.

        A component that lowers the squared training error by ``gain`` across the whole tensor
        changes the held-out predictions by a similar sum of squares.
        """
        squares, change = previous.values**2, self.values - previous.values
        count = len(squares)
        is_gaussian = count * (squares @ squares) < _MAX_GAUSSIAN_KURTOSIS * squares.sum() ** 2
        return bool(count >= _MIN_KURTOSIS_CELLS and is_gaussian and change @ change > 0.4 * gain)


class HeldOutSplit:
    """A random tenth of the observed cells, or less of a large tensor. The data is not copied.

    Each training fit starts from the previous one, so no start has seen a held-out cell.
    ``baseline`` holds the residuals of a model that predicts zero.
    """

    def __init__(self, tensor: Tensor, constraints: Sequence[Constraint], seed: int) -> None:
        values = tensor.values if isinstance(tensor, MaskedTensor) else tensor
        sparse = values if isinstance(values, CooTensor) and len(values.entries) else None
        observed = (
            len(sparse.entries) if sparse else round(tensor.cell_count * tensor.observed_fraction)
        )
        count = max(1, min(observed // 10, max(3000, observed // 100), 200_000))
        coords, entries = tensor.sample_cells(count, seed)
        has_implicit_zeros = tensor.is_complete or getattr(tensor, "marks_missing", False)
        self._nonzeros = sparse if has_implicit_zeros else None
        self._tensor, self._fraction = tensor, len(entries) / max(observed, 1)
        self._cells = CooTensor(np.ascontiguousarray(coords, np.int32), entries, tensor.shape)
        self._problem = FitProblem(
            TrainingTensor(tensor, CooMaskedTensor(self._cells)), constraints
        )
        self._previous = Iterate(np.empty(0), [np.empty((size, 0)) for size in tensor.shape])
        self._previous_target, self._rng = 1.0, np.random.default_rng(seed)
        self._norm = self._cells.norm or math.nan
        self.baseline = HeldOutResiduals(-self._cells.entries.view(np.float64) / self._norm)

    def compute_residuals(self, full_fit: Iterate, error: float) -> HeldOutResiduals:
        """Fit the training cells at the next rank, and predict the held-out cells.

        ``full_fit`` is that rank's fit of all cells, with relative ``error``. Its error on the
        training cells only tells the training fit when to stop.
        """
        excluded = _compute_errors(self._cells, full_fit)
        target = (error * self._tensor.norm) ** 2 - excluded @ excluded
        target = max(target, 0) / (self._problem.tensor.norm**2 or 1)
        is_reliable = self._fit_training_cells(len(full_fit.weights), target)
        weights, factors = self._previous
        factors = [factors[0] * weights, *factors[1:]]
        residuals = _compute_errors(self._cells, self._previous)
        zero_squares = 0.0
        if self._nonzeros is not None:
            stored = _compute_errors(self._nonzeros, self._previous)
            zero_squares = max(self._tensor.compute_residual(factors) ** 2 - stored @ stored, 0.0)
        return HeldOutResiduals(
            residuals / self._norm, self._fraction * zero_squares / self._norm**2, is_reliable
        )

    def _fit_training_cells(self, rank: int, target: float) -> bool:
        """Extend the previous fit to ``rank``; return if its squared error nears ``target``."""
        problem, gain = self._problem, max(self._previous_target - target, 0)
        goal = target + min(_ERROR_TOLERANCE * target, _GAIN_TOLERANCE * gain)
        limit = target + _MAX_MISSED_GAIN * gain
        options = replace(_TRAINING_OPTIONS, callback=lambda _, error: error**2 <= goal)
        start = extend_iterate(self._previous, rank, problem.tensor.norm, self._rng)
        best = refine_iterate(problem, start, options)
        if best.state.evaluation.error**2 > limit:
            restarted = refine_iterate(
                problem, create_random_start(problem, rank, self._rng), options
            )
            best = min(best, restarted, key=lambda result: result.state.objective)
        self._previous, self._previous_target = best.iterate, target
        return bool(best.state.evaluation.error**2 <= limit)


def _compute_errors(cells: CooTensor, model: Iterate) -> HostArray:
    """Return model minus data at the stored cells, as real numbers."""
    weights, (first, *others) = model
    errors = evaluate_model(cells.coords, [first * weights, *others]) - cells.entries
    return np.asarray(errors.view(np.float64))


def extend_iterate(iterate: Iterate, rank: int, norm: float, rng: Generator) -> Iterate:
    """Add random components up to ``rank``, with weights that are small beside ``norm``."""
    added_count = rank - len(iterate.weights)
    columns = [rng.random((len(f), added_count)) / math.sqrt(len(f)) for f in iterate.factors]
    return Iterate(
        np.append(
            iterate.weights, np.full(added_count, 1e-3 * abs(iterate.weights).min(initial=norm))
        ),
        [np.hstack(pair) for pair in zip(iterate.factors, columns, strict=True)],
    )


class TrainingTensor(Tensor):
    """``tensor`` with the cells of ``held_out`` missing: each sum subtracts their terms."""

    is_compressible = False

    def __init__(self, tensor: Tensor, held_out: Tensor) -> None:
        self._tensor, self._held_out = tensor, held_out
        self.shape, self.dtype = tensor.shape, tensor.dtype
        self.norm = math.sqrt(max(tensor.norm**2 - held_out.norm**2, 0.0))
        fraction = tensor.observed_fraction - held_out.observed_fraction
        self.observed_fraction = min(fraction, 1 - 1e-16)

    def mttkrp(self, mode: int, factors: Sequence[Array]) -> Array:
        excluded = self._held_out.mttkrp(mode, list(map(to_host, factors)))
        return self._tensor.mttkrp(mode, factors) - self.to_device(excluded)

    def compute_row_grams(self, mode: int, factors: Sequence[Array]) -> Array:
        excluded = self._held_out.compute_row_grams(mode, list(map(to_host, factors)))
        return self._tensor.compute_row_grams(mode, factors) - self.to_device(excluded)

    def compute_residual(self, factors: Sequence[Array]) -> float:
        excluded = self._held_out.compute_residual(list(map(to_host, factors)))
        return math.sqrt(max(self._tensor.compute_residual(factors) ** 2 - excluded**2, 0.0))

    def project(self, bases: Mapping[int, HostArray]) -> HostArray:
        return np.asarray(self._tensor.project(bases) - self._held_out.project(bases))

    def compute_row_norms(self, mode: int) -> HostArray:
        total, excluded = (t.compute_row_norms(mode) ** 2 for t in (self._tensor, self._held_out))
        return np.asarray(np.sqrt((total - excluded).clip(0)))

    def scale_values(self, factor: complex) -> Tensor:
        return TrainingTensor(
            self._tensor.scale_values(factor), self._held_out.scale_values(factor)
        )

    def to_device(self, array: HostArray) -> Array:
        return self._tensor.to_device(array)

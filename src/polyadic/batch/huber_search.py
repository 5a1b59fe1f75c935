"""The search for the best Huber fit, and the estimate of its threshold."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from polyadic.batch.loss_plan import LossPlan
from polyadic.batch.loss_problem import DevianceShift, LossProblem, absorb_weights
from polyadic.batch.loss_search import MAX_COPIED_CELLS, LossSearch
from polyadic.batch.problem import Iterate
from polyadic.batch.search import FitResult
from polyadic.batch.solver import Solver
from polyadic.batch.sweeps.huber import HuberSweeper
from polyadic.kernels.arrays import Array, HostArray, get_namespace
from polyadic.kernels.compiled.sparse import evaluate_model
from polyadic.kernels.statistics import MAD_TO_SIGMA
from polyadic.losses.builtin import HUBER_CONSTANT, Huber
from polyadic.tensors.cell_weights import get_weight_values

#: The residuals of this many cells give the threshold to within 1%.
SAMPLE_CELLS = 1 << 14
#: The threshold is estimated after every few sweeps, until it changes by less than this fraction.
ROUND_SWEEPS, MAX_ROUNDS, THRESHOLD_TOLERANCE = 4, 40, 0.05
#: It stays above this fraction of the 80th percentile of the magnitude of the data.
MIN_RELATIVE_THRESHOLD = 1e-7
#: The first start fits the data clipped to this multiple of the 80th percentile of its distance
#: from the median. The second treats residuals beyond this many thresholds as outliers.
CLIP_FACTOR, OUTLIER_THRESHOLDS = 4, 4
#: The noise is at least the root mean square of the residuals within this many deviations, iterated
#: this many times. Tuned on Hangzhou metro counts with spikes.
INLIER_DEVIATIONS, TRIMMING_ROUNDS = 5, 3


class HuberSearch(LossSearch):
    """Alternates sweeps with a robust estimate of the noise, which sets the threshold.

    Least squares would spend components on the outliers. So data in memory gets its starts from
    least-squares searches of two copies: one clipped, and one with the outliers replaced.
    """

    def __init__(self, problem: LossProblem, rank: int, plan: LossPlan) -> None:
        super().__init__(problem, rank, plan)
        assert isinstance(problem.loss, Huber)
        self._given_threshold, self._threshold = problem.loss.threshold, np.inf
        self._magnitude = float(np.quantile(abs(self._sample[1]), 0.8))

    def create_solver(self) -> Solver[Iterate]:
        problem, array = self.problem, self.problem.tensor.get_host_array()
        if array is not None and array.size <= MAX_COPIED_CELLS and not problem.cell_weights:
            return Solver(HuberSweeper(problem, self._threshold))
        return super().create_solver()

    def search(self) -> FitResult:
        values = self._sample[1]
        center = np.median(values)
        radius = CLIP_FACTOR * np.quantile(abs(values - center), 0.8)
        low, high = min(center - radius, 0), max(center + radius, 0)
        first = self.fit_least_squares(lambda cells, _: cells.clip(float(low), float(high)))
        if first is None:
            return super().search()
        starts = [first := self._adapt_threshold(first)]

        def replace_outliers(cells: Array, evaluate: Callable[[list[HostArray]], Array]) -> Array:
            model = evaluate(absorb_weights(first))
            is_outlier = abs(cells - model) > OUTLIER_THRESHOLDS * self._threshold
            return get_namespace(cells).where(is_outlier, model, cells)

        count = self.options.n_starts or 2
        starts += filter(None, [self.fit_least_squares(replace_outliers)] if count > 1 else [])
        starts += map(self.draw_start, range(len(starts), count))
        # Least-squares starts are already near their minima, so a few sweeps rank them.
        return self.compare_starts(self.prepare_starts(starts), None if count > 2 else ROUND_SWEEPS)

    def prepare_starts(self, starts: list[Iterate]) -> list[Iterate]:
        """Adapt each start, and set the threshold of ``problem`` from the best."""
        starts = list(map(self._adapt_threshold, starts))
        thresholds = list(map(self._estimate_threshold, starts))
        best = starts[int(np.argmin(thresholds))]
        self._set_threshold(self._given_threshold or min(thresholds))
        problem = self.problem.replace_loss(self.problem.loss)
        noise = problem.totals.weight * min(thresholds) ** 2
        constant = problem.compute_deviance(absorb_weights(best)) - noise
        shift = DevianceShift(constant, noise) if constant > 0 else problem.shift
        self.problem = replace(problem, shift=shift)
        return starts

    def _adapt_threshold(self, iterate: Iterate) -> Iterate:
        """Sweep from ``iterate`` while the threshold that its residuals give keeps falling."""
        options = replace(self.options, max_sweeps=ROUND_SWEEPS, tol=0, callback=None)
        self._threshold = np.inf
        for _ in range(min(MAX_ROUNDS, self.options.max_sweeps // ROUND_SWEEPS)):
            threshold = self._estimate_threshold(iterate)
            if threshold > (1 - THRESHOLD_TOLERANCE) * self._threshold:
                break
            # These sweeps have no stopping test, so any scale will do for the objective.
            self._set_threshold(threshold)
            self.problem = replace(self.problem, null_deviance=self.problem.tensor.norm * threshold)
            solver = self.create_solver()
            iterate = solver.get_model(solver.solve(iterate, options))
        return iterate

    def _set_threshold(self, threshold: float) -> None:
        noise = min(threshold / (self._magnitude or 1.0), 1.0)
        self._threshold = threshold
        self.problem = replace(self.problem, loss=Huber(threshold), max_relative_noise=noise)

    def _estimate_threshold(self, iterate: Iterate) -> float:
        """Return 1.345 robust standard deviations of the residuals, or a higher given threshold."""
        (coords, values), tensor = self._sample, self.problem.tensor
        residuals = abs(evaluate_model(coords, absorb_weights(iterate)) - values)
        # A fit can interpolate one cell per parameter, so that many residuals are discounted.
        parameter_count = len(iterate.weights) * sum(tensor.shape)
        interpolated = min(parameter_count / (tensor.cell_count * tensor.observed_fraction), 0.5)
        deviation = np.quantile(residuals, (1 + interpolated) / 2) * MAD_TO_SIGMA
        # The median understates noise that varies between cells, and would discount the largest.
        for _ in range(TRIMMING_ROUNDS):
            inliers = residuals[residuals <= INLIER_DEVIATIONS * deviation]
            deviation = max(deviation, np.sqrt(np.mean(inliers**2)))
        floor = MIN_RELATIVE_THRESHOLD * self._magnitude or 1.0
        return max(HUBER_CONSTANT * float(deviation), self._given_threshold or floor)

    @cached_property
    def _sample(self) -> tuple[HostArray, HostArray]:
        """Random observed cells, drawn in proportion to their weights.

        Exact zeros are left out, since they would collapse the median. A threshold set by noisy
        cells of low weight would let the outliers of precise cells dominate the fit.
        """
        coords, values = self.problem.tensor.sample_cells(SAMPLE_CELLS, self.options.seed)
        weights = get_weight_values(self.problem.cell_weights, coords, (values != 0) * 1.0)
        if weights is None or not weights.any():
            return np.zeros((len(coords), 1), np.intp), np.zeros(1)
        count, totals = np.count_nonzero(weights), weights.cumsum()
        indices = totals.searchsorted((np.arange(count) + 0.5) * (totals[-1] / count))
        return coords.take(indices, axis=1), values[indices]

"""The anomaly score of a slice's shape: its residual, compared with those of recent slices.

The detector fits ``log residual = intercept + slope * log size`` by Tukey's resistant line, where
``size`` is the norm of the fitted part of a slice. A slope from 0 to 1 covers constant, Poisson and
proportional noise, so a busy hour raises no alert for its volume. In a small slice, each cell is
first standardised by its own running variance and fourth powers are summed, so that a burst in a
few quiet cells is detected.

The outlier weight is below 1 only if the residual exceeds both four times the expected residual
and half the median size. It scales the slice to that limit, or below it if the residual is over
eight times the limit. While outliers persist, the limit doubles with each slice, or with every
eighth if they are that gross.
"""

import math
from copy import deepcopy
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.statistics import MAD_TO_SIGMA
from polyadic.stream.kernels import anomaly as kernels
from polyadic.stream.kernels.anomaly import BASELINE_LENGTH, INTERCEPT, RING
from polyadic.stream.kernels.seasonal_state import ALERT_THRESHOLD as ALERT_THRESHOLD
from polyadic.stream.schema import Saved
from polyadic.stream.scoring import SliceFactors, SliceFit

#: Larger slices are scored by their residual norm alone, which needs no extra pass over them.
MAX_CELLWISE_CELLS = 1 << 14
_NO_CELLS = np.zeros((0, 0))


@dataclass(eq=False, slots=True)
class AnomalyDetector:
    """The state of `score_anomalies`, and the slice count after which its line is refitted."""

    parameters: Annotated[HostArray, Saved("parameters")]
    variances: Annotated[HostArray, Saved("variances")]
    refit_count: Annotated[float, Saved("refit_count")] = 0

    @classmethod
    def calibrate(cls, factors: SliceFactors, fit: SliceFit) -> AnomalyDetector:
        """Return a detector trained on the initial slices, and write their scores in ``fit``."""
        layout = factors.layout
        is_cellwise = not layout.sparse and layout.cell_count <= MAX_CELLWISE_CELLS
        variances = np.ones(layout.cell_count if is_cellwise else 0)
        detector = cls(np.zeros(RING + 2 * BASELINE_LENGTH), variances)
        detector.parameters[kernels.LAST_CLIPPED] = -1e3
        detector.score_slices(factors, fit)
        deepcopy(detector).score_slices(factors, fit)
        return detector

    @property
    def noise_level(self) -> float:
        """The expected residual of a slice of median size, relative to that size; at most 1."""
        indices = INTERCEPT, kernels.SLOPE, kernels.MEDIAN_SIZE
        intercept, slope, size = map(self.parameters.item, indices)
        return math.exp(min(intercept + (slope - 1) * size, 0.0))

    def estimate_peak(self, factors: SliceFactors) -> float:
        """Return the largest cell of any component, at the size of the largest recent slices."""
        peaks = [
            abs(f).max(axis=0) / (np.linalg.norm(f, axis=0) + 1e-300) for f in factors.matrices
        ]
        return float(np.prod(peaks, axis=0).max()) * math.exp(self.parameters[kernels.MAX_SIZE])

    def find_outliers(self, fit: SliceFit) -> list[int]:
        """Return the offsets of the slices whose residual norm is far above the expected one."""
        return [
            t for t, row in enumerate(fit.statistics) if kernels.is_outlier(self.parameters, row)
        ]

    def score_slices(self, factors: SliceFactors, fit: SliceFit) -> None:
        """Write the anomaly scores and outlier weights of ``fit``, and add it to the baseline."""
        layout, mask, state = factors.layout, fit.missing_mask, (self.parameters, self.variances)
        data = fit.data if isinstance(fit.data, np.ndarray) else _NO_CELLS
        model = factors.packed, layout.shape_array
        if mask is None or layout.sparse:
            count = kernels.score_anomalies(*state, data, *model, fit.scores, fit.statistics, 1.0)
        else:
            for t in range(len(mask)):
                span, missing_count = slice(t, t + 1), int(np.count_nonzero(mask[t]))
                coverage = max(1 - missing_count / layout.cell_count, 1e-9)
                count = kernels.score_anomalies(
                    *state, data[span], *model, fit.scores[span], fit.statistics[span], coverage
                )
        if count > self.refit_count:
            self.fit_line(int(count), layout.cell_count)

    def fit_line(self, total_count: int, cell_count: int) -> None:
        """Fit the line through the medians of the smallest and the largest third of the slices."""
        count = min(total_count, BASELINE_LENGTH)
        self.refit_count = total_count + min(total_count // 4, BASELINE_LENGTH // 2)
        ring = self.parameters[RING : RING + 2 * count].reshape(count, 2)
        sizes, residuals = ring.take(ring[:, 0].argsort(), axis=0).T
        trim, third, slope = count // 32, count // 3, 0.0
        if third >= 3 and (run := sizes[-1 - third // 2] - sizes[third // 2]) > 0.01:
            rise = _compute_median(residuals[-third:]) - _compute_median(residuals[:third])
            slope = min(max(rise / run, 0.0), 1.0)
        intercept = _compute_median(offsets := residuals - slope * sizes)
        # The floor is the scatter of white noise; 1 / count allows for a short baseline.
        scatter = MAD_TO_SIGMA * _compute_median(abs(offsets - intercept))
        scale = math.hypot(max(scatter, math.sqrt(0.5 / cell_count)), 1 / count)
        quantiles = sizes[trim], sizes[count // 2], sizes[-1 - trim]
        self.parameters[INTERCEPT : kernels.MAX_SIZE + 1] = intercept, slope, scale, *quantiles


def _compute_median(values: HostArray) -> float:
    """Return the lower median, several times faster than ``np.median`` on a short array."""
    return float(np.sort(values)[(len(values) - 1) // 2])

"""Outlier cells of dense slices: their scale, scores that ignore them, and their mask.

A residual has the standard deviation ``scale * sqrt(variance)``. The scale is the slice's median
absolute residual, so a change of most cells makes no outliers. The variance is the cell's own.
NaN marks a missing cell throughout.
"""

import math
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Annotated

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.statistics import MAD_TO_SIGMA
from polyadic.kernels.threads import map_parallel, split_work
from polyadic.losses.builtin import HUBER_CONSTANT
from polyadic.stream.kernels.outlier_filter import CUTOFF, screen_cells
from polyadic.stream.schema import Saved
from polyadic.stream.scoring import SliceFactors

#: Scales and scores are estimated from at most this many cells, or this many per component.
_SAMPLE_SIZE, _SAMPLE_SIZE_PER_COMPONENT = 2048, 128
#: The least scale, relative to the interquartile range of the slice: about one level of 8-bit
#: video, in which a codec repeats most pixels exactly.
_MIN_RELATIVE_SCALE = 0.01
#: The scores have converged once a step moves the model by this fraction of the scale.
_MAX_STEP_COUNT, _TOLERANCE = 30, 0.05
#: A larger cell is left out of the sample, so that the tracker can refuse it without a warning.
_MAX_MAGNITUDE = 1e140
#: A cell beyond this many standard deviations is always in the mask. Tuned on the first half of
#: vtest.avi.
_MAX_MASK_CUTOFF = 16.0
_CELLS_PER_THREAD = 1 << 17


@dataclass(eq=False)
class OutlierFilter:
    """Rejects the cells beyond `CUTOFF`, unless they have been outliers for most of the past.

    Attributes
    ----------
    variances
        The moving average of each cell's squared residual as an inlier, in units of the scale.
    votes
        The inliers minus the outliers of each cell, as in the Boyer-Moore majority vote. An outlier
        is accepted at 0.
    """

    variances: Annotated[HostArray, Saved("variances")]
    votes: Annotated[HostArray, Saved("votes")]

    @classmethod
    def calibrate(cls, cells: HostArray, model: HostArray, scales: HostArray) -> OutlierFilter:
        """Return a filter with the median variances of a block, and one vote for each value."""
        ratios = np.empty(cells.shape, np.float32)
        for row, observed, expected, scale in zip(ratios, cells, model, scales, strict=True):
            np.minimum(abs(observed - expected) / scale, 1e15, out=row)
        medians, counts = compute_column_medians(ratios)
        return cls((MAD_TO_SIGMA * medians) ** 2, counts.astype(np.float32))

    def screen_slice(
        self, cells: HostArray, model: HostArray, scale: float, max_votes: float
    ) -> HostArray:
        """Copy the accepted ``cells`` into ``model``; return the others' squared z-scores."""
        squared_z = np.empty(len(cells), np.float32)

        def screen_span(span: slice) -> None:
            state = self.variances[span], self.votes[span], float(max_votes)
            screen_cells(cells[span], model[span], scale, *state, squared_z[span])

        map_parallel(screen_span, split_work(len(cells), len(cells), _CELLS_PER_THREAD))
        return squared_z


def compute_column_medians(matrix: HostArray) -> tuple[HostArray, HostArray]:
    """Return the lower median of each column's observed values, or 0, and their number."""
    counts = len(matrix) - np.isnan(matrix).sum(axis=0)
    medians = np.take_along_axis(np.sort(matrix, axis=0), (counts[None] - 1) // 2, axis=0)[0]
    return np.where(counts, medians, 0), counts


def estimate_scale(cells: HostArray, model: HostArray, is_image: bool) -> float:
    """Return the robust standard deviation of the residuals of one slice; it is positive."""
    sample = choose_sample(len(cells))
    cells, model = cells[sample], model[sample]
    used, floor = _select_scale_cells(cells, model, is_image)
    return _compute_scale(abs(cells - model)[used], floor)


def solve_robust_scores(
    factors: SliceFactors,
    cells: HostArray,
    is_image: bool,
    start: HostArray | None = None,
    variances: HostArray | None = None,
) -> HostArray:
    """Return the scores of one slice, by iteratively reweighted least squares on a sample.

    The weights are Huber's, and zero beyond `CUTOFF`. It begins at the unweighted fit, or at
    ``start`` if that has the smaller scale.
    """
    size = max(_SAMPLE_SIZE, _SAMPLE_SIZE_PER_COMPONENT * factors.rank)
    sample = choose_sample(len(cells), size)
    sample = sample[abs(cells[sample]) < _MAX_MAGNITUDE]
    rows = np.unravel_index(sample, factors.layout.shape)
    parts = (f.T.take(i, axis=1) for f, i in zip(factors.matrices, rows, strict=True))
    design, cells = reduce(np.multiply, parts), cells[sample]
    # The ridge keeps the score of a component that has no accepted cell in the sample.
    ridge = np.diag(factors.grams[-1].diagonal()) * (1e-3 * len(sample) / factors.layout.cell_count)

    def solve_weighted(weighted: HostArray, scores: HostArray) -> HostArray:
        rhs = weighted @ cells + ridge @ scores
        return np.asarray(factors.solve_scores(weighted @ design.T + ridge, rhs[None])[0])

    scores = solve_weighted(design, np.zeros(factors.rank) if start is None else start)
    if not len(sample):
        return scores if start is None else start
    if start is not None:  # Least squares is the better start after a change of most cells.
        scores = min(start, scores, key=lambda s: _compute_scale(abs(cells - s @ design), 0))
    deviations = (
        1.0 if variances is None else np.sqrt(np.maximum(variances[sample], 1), dtype=float)
    )
    used, floor = _select_scale_cells(cells, model := scores @ design, is_image)
    for _ in range(_MAX_STEP_COUNT):
        errors = abs(cells - model)
        limit = (scale := _compute_scale(errors[used], floor)) * deviations
        weights = (errors <= CUTOFF * limit) * limit / np.maximum(errors / HUBER_CONSTANT, limit)
        scores = solve_weighted(design * weights, scores)
        step = (new_model := scores @ design) - model
        if step @ step <= (_TOLERANCE * scale) ** 2 * len(cells):
            break
        model = new_model
    return scores


def find_block_outliers(cells: HostArray, model: HostArray) -> HostArray:
    """Return the mask of the outliers among b x cells, where all cells have one variance."""
    scales = [[estimate_scale(*pair, is_image=True)] for pair in zip(cells, model, strict=True)]
    squared_z = np.minimum(abs(cells - model) / scales, 1e15) ** 2
    return np.array([*map(threshold_z_scores, squared_z)])


def threshold_z_scores(squared_z: HostArray) -> HostArray:
    """Return the mask of one slice's outliers: those beyond the first minimum of the histogram.

    Real noise has a long tail, to which shadows and compression artifacts add. So the threshold
    rises from `CUTOFF`, half an octave at a time, for as long as the counts fall significantly.
    """
    threshold = CUTOFF**2
    totals = [int(np.count_nonzero(squared_z > threshold * ratio)) for ratio in (1, 2)]
    while threshold < _MAX_MASK_CUTOFF**2:
        totals.append(int(np.count_nonzero(squared_z > 4 * threshold)))
        count, next_count = totals[-3] - totals[-2], totals[-2] - totals[-1]
        if count - next_count <= math.sqrt(count + next_count):
            break
        threshold *= 2
    return np.asarray(squared_z > threshold)


def _select_scale_cells(
    cells: HostArray, model: HostArray, is_image: bool
) -> tuple[HostArray, float]:
    """Return the cells whose residuals determine the scale, and its lower bound.

    Zeros are left out, since a slice of counts or a letterboxed frame may have little else.
    """
    peak = float(abs(model).max())
    is_used = abs(model) > 1e-9 * peak if is_image else cells != 0
    used = np.flatnonzero(is_used & ~np.isnan(cells))
    values = np.sort(model[used])
    spread = float(values[3 * len(used) // 4] - values[len(used) // 4]) if len(used) else 0.0
    return used, max(_MIN_RELATIVE_SCALE * spread, 1e-6 * peak, 1e-100)


def _compute_scale(errors: HostArray, floor: float) -> float:
    middle = len(errors) // 2
    median = float(np.partition(errors, middle)[middle]) if len(errors) else 0.0
    return max(MAD_TO_SIGMA * median, floor)


@lru_cache(maxsize=8)
def choose_sample(cell_count: int, size: int = _SAMPLE_SIZE) -> HostArray:
    """Return up to ``size`` cells from the golden-ratio sequence, which aliases with no shape."""
    if cell_count <= size:
        return np.arange(cell_count)
    return np.unique((np.arange(size) * (5**0.5 - 1) / 2 % 1 * cell_count).astype(np.int64))

"""The compiled part of `polyadic.stream.outlier_filter`."""

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.jit import compile_kernel

#: A cell is an outlier beyond this many robust standard deviations.
CUTOFF = 4.0
#: The weight of a slice in the moving average of each cell's variance.
_VARIANCE_WEIGHT = 1 / 64


@compile_kernel
def screen_cells(
    cells: HostArray,
    model: HostArray,
    scale: float,
    variances: HostArray,
    votes: HostArray,
    max_votes: float,
    squared_z: HostArray,
) -> None:
    """Copy the accepted ``cells`` into ``model``, and update ``variances`` and ``votes``.

    Writes the squared z-score of each rejected cell to ``squared_z``, and 0 for the others.
    """
    # Every branch is a choice between float32 values that are loaded already, so it vectorises.
    zero, one, weight = np.float32(0), np.float32(1), np.float32(_VARIANCE_WEIGHT)
    limit, vote_limit, precision = np.float32(CUTOFF**2), np.float32(max_votes), 1 / scale
    for c in range(len(cells)):
        observed, expected, variance = cells[c], model[c], variances[c]
        square = np.float32(((observed - expected) * precision) ** 2)
        ratio = square / (variance if variance > one else one)
        is_inlier, is_outlier = ratio <= limit, ratio > limit  # NaN is neither.
        vote = votes[c] + (one if is_inlier else zero) - (one if is_outlier else zero)
        vote = vote if vote < vote_limit else vote_limit
        is_outvoted = vote <= zero
        votes[c] = zero if is_outvoted else vote
        variances[c] = variance + weight * (square - variance if is_inlier else zero)
        squared_z[c] = ratio if is_outlier & ~is_outvoted else zero
        model[c] = observed if is_inlier | (is_outlier & is_outvoted) else expected

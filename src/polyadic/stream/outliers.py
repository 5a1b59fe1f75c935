"""Slices that dwarf the others, and the cells of a slice that its model does not explain."""

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.statistics import MAD_TO_SIGMA
from polyadic.stream.arrays import Slices, compute_slice_norms

#: A cell is an outlier beyond this many standard deviations: 6e-5 of Gaussian noise.
OUTLIER_SCORE = 4.0
#: A residual below this fraction of the slice's peak reflects only the tolerance of the solver.
_EXACT_FRACTION = 1e-5


def compute_outlier_weights(data: Slices) -> HostArray:
    """Return weights that scale slices above ten times the 0.9 quantile of the norms down to it."""
    norms = compute_slice_norms(data)
    limit = np.quantile(norms[norms > 0], 0.9, method="lower") if norms.any() else 1.0
    return np.where(norms > 10 * limit, limit / np.maximum(norms, limit), 1.0)


def find_outlier_cells(observed: HostArray, model: HostArray) -> HostArray:
    """Return where b x cells residuals exceed four robust standard deviations of their slice.

    Zero cells are left out of the scale, since a slice of counts may have little else.
    """
    sizes, mask = abs(observed - model), np.zeros(observed.shape, bool)
    for row, size, magnitudes in zip(mask, sizes, abs(observed), strict=True):
        if (is_used := magnitudes > 0).any():
            limit = OUTLIER_SCORE * MAD_TO_SIGMA * np.median(size[is_used])
            row[:] = size > max(limit, _EXACT_FRACTION * magnitudes[is_used].max())
    return mask


def find_outlier_counts(observed: HostArray, rates: HostArray) -> HostArray:
    """Return the counts whose Anscombe residual is beyond four standard deviations.

    The standard deviation is 1, or the robust one of the slice if its counts are overdispersed.
    """
    observed, rates = (2 * np.sqrt(array + 3 / 8) for array in (observed, rates))
    is_unlikely = abs(observed - rates) > OUTLIER_SCORE
    return np.asarray(is_unlikely & find_outlier_cells(observed, rates))

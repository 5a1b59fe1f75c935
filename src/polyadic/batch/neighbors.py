"""Prediction of a cell's residual from those of its neighbours along each mode.

A CP model ignores the order of rows. Where that order is time, position or wavelength, the
residuals are autocorrelated. Elsewhere the regression finds coefficients near zero.
"""

import math

import numpy as np

from polyadic.kernels.arrays import HostArray

#: The distances of the neighbours, in rows.
LAGS = (1, 2)
#: The coefficients are zero unless they explain this multiple of what they would by chance.
MIN_F_STATISTIC = 2
_CHUNK_SIZE = 1 << 15


def sum_neighbors(residuals: HostArray, cells: HostArray) -> HostArray:
    """Return, for each mode and lag, the sums of both neighbours of the flat indices ``cells``.

    ``residuals`` is C-ordered, with zeros at the cells that were not fitted.
    """
    sums = np.zeros((residuals.ndim, len(LAGS), len(cells)))
    for mode, size in enumerate(residuals.shape):
        stride = math.prod(residuals.shape[mode + 1 :])
        rows = cells // stride % size
        for total, lag in zip(sums[mode], LAGS, strict=True):
            total += residuals.take(cells - lag * stride, mode="clip") * (rows >= lag)
            total += residuals.take(cells + lag * stride, mode="clip") * (rows < size - lag)
    return sums.reshape(residuals.ndim * len(LAGS), len(cells))


def predict_residuals(residuals: HostArray, cells: HostArray, coefficients: HostArray) -> HostArray:
    """Return the regression's value at the flat indices ``cells``, a chunk of them at a time."""
    if not coefficients.any():
        return np.zeros(len(cells))
    chunks = np.array_split(cells, 1 + len(cells) // _CHUNK_SIZE)
    return np.concatenate([coefficients @ sum_neighbors(residuals, chunk) for chunk in chunks])


def fit_coefficients(sums: HostArray, targets: HostArray) -> HostArray:
    """Regress held-out residuals on their neighbours' ``sums``, with James-Stein shrinkage."""
    coefficients = np.linalg.lstsq(sums @ sums.T, sums @ targets)[0]
    explained = coefficients @ sums @ targets
    threshold = MIN_F_STATISTIC * len(sums) * np.mean(targets**2)
    return np.asarray(coefficients * (1 - threshold / explained if explained > threshold else 0))

"""Separation of a band's noise from the signal that no other band shares."""

import numpy as np

from polyadic.denoising.subspace import Subspace, compute_row_medians
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.statistics import MAD_TO_SIGMA

_MAX_SAMPLES = 1500
#: A band's noise is corrected if it is overestimated by this factor. No band of Jasper Ridge,
#: Urban or Indian Pines reaches it under photon noise.
_MIN_RATIO = 1.5
#: Resampling correlates the noise of pixels that are closer than this.
_CORRELATION_LENGTH = 3
_MAX_ITERATIONS = 20


def correct_band_sigma(
    cube: HostArray, is_valid: HostArray, subspace: Subspace, observed_fraction: HostArray
) -> HostArray:
    """Return ``subspace.sigma``, lowered where a band's residual has spatial structure.

    Regression on the other bands counts a feature of a single band as noise. The diagonal Haar
    coefficients ``(a - b - c + d) / 2`` of 2 x 2 pixels keep the variance of white noise, but
    such a feature affects few of them, so their median absolute residual ignores it.
    """
    sigma, basis = subspace.sigma, subspace.basis
    scale = sigma * np.sqrt(observed_fraction)
    details, dilated = (
        _sample_details(cube, is_valid, n) / scale for n in (1, _CORRELATION_LENGTH)
    )
    if len(dilated) < 4 * basis.shape[1] + 100:
        return sigma
    scores = details @ basis
    residual_scale = np.sqrt(np.maximum(1 - np.sum(basis**2, axis=1), 1e-9))
    ratios = MAD_TO_SIGMA * compute_row_medians(np.abs(details - scores @ basis.T).T)
    ratios /= residual_scale
    # Resampled noise and photon noise lower every band's ratio, yet are white at a distance.
    is_white = np.median(np.std(dilated - dilated @ basis @ basis.T, 0) / residual_scale) > 0.7
    reference = min(np.median(ratios), 1) if is_white else 1
    threshold, corrected = reference / (_MIN_RATIO + 5 / np.sqrt(len(details))), sigma.copy()
    # A feature biases its band's loadings and so its residual; the details are a second bound.
    ratios = np.minimum(ratios, MAD_TO_SIGMA * compute_row_medians(np.abs(details).T))
    for band in np.flatnonzero((ratios < 0.85 * reference) & (observed_fraction > 0.7)):
        others = scores - np.outer(details[:, band], basis[band])
        if (ratio := _estimate_residual_sigma(others, details[:, band])) < threshold:
            corrected[band] = max(sigma[band] * ratio / reference, 1e-8 * np.ptp(cube[..., band]))
    return corrected


def compute_detail_level(whitened: HostArray, is_valid: HostArray) -> float:
    """Return the median band's variation between adjacent pixels, in units of its noise."""
    details = _sample_details(whitened, is_valid, 1)
    return MAD_TO_SIGMA * float(np.median(np.abs(details))) if len(details) else 0.0


def _sample_details(cube: HostArray, is_valid: HostArray, step: int) -> HostArray:
    """Return the diagonal Haar coefficients of a sample of squares with sides of ``step``."""
    is_valid = is_valid[step:] & is_valid[:-step]
    rows, columns = np.nonzero(is_valid[:, step:] & is_valid[:, :-step])
    i, j = (indices[:: len(rows) // _MAX_SAMPLES + 1] for indices in (rows, columns))
    return np.asarray(
        (cube[i, j] - cube[i + step, j] - cube[i, j + step] + cube[i + step, j + step]) / 2
    )


def _estimate_residual_sigma(design: HostArray, response: HostArray) -> float:
    """Return the robust scale of a regression's residual, by IRLS with Cauchy weights."""
    residual, scale = response, np.inf
    for _ in range(_MAX_ITERATIONS):
        previous, scale = scale, MAD_TO_SIGMA * np.median(np.abs(residual)) + 1e-12
        if scale > 0.97 * previous:
            break
        weighted = design.T / (1 + (residual / (2 * scale)) ** 2)
        gram = weighted @ design + 1e-9 * np.eye(len(weighted))
        residual = response - design @ np.linalg.solve(gram, weighted @ response)
    return float(min(scale, previous))

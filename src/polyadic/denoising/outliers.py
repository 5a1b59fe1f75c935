"""Classification of outlying cells as impulses, faults of a detector, or signal.

The evidence thresholds exceed what Jasper Ridge, Urban and Indian Pines show under photon noise.
"""

import numpy as np

from polyadic.denoising.subspace import compute_row_medians
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.statistics import MAD_TO_SIGMA

#: In standard deviations: a possible outlier, a certain one, and one beyond heavy-tailed noise.
_WEAK, _CLEAR, _LARGE = 3.0, 4.5, 8.0
#: Fewer solitary outliers in a band, or fewer erratic lines in the cube, may be targets.
_MIN_IMPULSES, _MIN_ERRATIC_LINES = 12, 8
#: Adjacent pixels, as row and column steps: left, up, right, down, and the diagonals.
_NEIGHBOURS = np.array([(0, -1), (-1, 0), (0, 1), (1, 0), (1, 1), (1, -1), (-1, 1), (-1, -1)])


def find_outliers(residual: HostArray, is_valid: HostArray) -> tuple[HostArray, ...]:
    """Classify the whitened ``pixels x bands`` residual of the ``is_valid`` pixels.

    Returns
    -------
    is_outlier
        In bands with impulses, the cells that few neighbours support. In other bands, the
        solitary cells, which share no edge with a like one; they must not distort the subspace.
    has_impulses
        The bands that show evidence of impulse noise.
    is_erratic
        The outlying cells of faulty detectors.
    """
    score = residual.astype(np.float32)
    sample = score[:: len(score) // 1500 + 1]
    centre = compute_row_medians(sample.T)
    score -= centre
    score /= np.maximum(MAD_TO_SIGMA * compute_row_medians(np.abs(sample - centre).T), 0.3)
    magnitude = np.abs(score)
    # Where impulses are common, a smaller residual is already more likely one than not.
    is_common = np.mean(magnitude > _CLEAR, axis=0) > 0.005
    threshold = np.where(is_common, _WEAK, _CLEAR).astype(np.float32)
    flags = magnitude > threshold
    # A pixel with large residuals in all bands is an unusual material.
    rows = flags.any(axis=1)
    pixel_scale = np.maximum(MAD_TO_SIGMA * compute_row_medians(magnitude[rows])[:, None] / 1.3, 1)
    flags[rows] = magnitude[rows] > threshold * pixel_scale
    pixels, bands = np.unravel_index(np.flatnonzero(flags), flags.shape)
    spatial, spectral = _find_support(score, pixels, bands, is_valid)
    is_unsupported = spatial[:4].sum(axis=0) + spectral.sum(axis=0) < 3
    is_solitary = ~spatial[:4].any(axis=0) & (magnitude[pixels, bands] > _CLEAR)
    evidence = np.flatnonzero(is_solitary & ~spatial[4:].any(axis=0) & ~spectral.any(axis=0))
    has_impulses = _find_impulse_bands(magnitude, pixels[evidence], bands[evidence])
    flags[pixels, bands] = np.where(has_impulses[bands], is_unsupported, is_solitary)
    is_erratic = np.zeros_like(flags)
    for lines, continues_run in zip(np.nonzero(is_valid), spatial[:2], strict=True):
        # A cell that continues a run along the line counts less than one that starts a new run.
        weights = np.where(continues_run, 0.25, 1) * (is_unsupported & ~has_impulses[bands])
        counts = np.zeros((lines.max() + 1, score.shape[1]))
        np.add.at(counts, (lines[pixels], bands), weights)
        is_faulty = counts >= np.maximum(2 + np.bincount(lines)[:, None] / 100, 3 * counts.mean(0))
        is_faulty &= is_faulty.mean(axis=1, keepdims=True) < 0.25
        if is_faulty.any(axis=1).sum() >= _MIN_ERRATIC_LINES:
            is_erratic |= is_faulty[lines] & (magnitude > _WEAK)
    is_erratic[pixels, bands] &= is_unsupported
    return flags, has_impulses, is_erratic


def _find_impulse_bands(magnitude: HostArray, pixels: HostArray, bands: HostArray) -> HostArray:
    """Flag the bands whose solitary outliers are too many to be targets or the noise's tail."""
    pixel_count, band_count = magnitude.shape
    counts = np.bincount(bands, minlength=band_count)
    large_counts = np.bincount(bands[magnitude[pixels, bands] > _LARGE], minlength=band_count)
    has_impulses = counts >= max(_MIN_IMPULSES, 4e-3 * pixel_count)
    has_impulses |= large_counts >= max(_MIN_IMPULSES, 5e-4 * pixel_count)
    # Impulses that are rare, or within the noise of some bands, show in the cube as a whole.
    is_widespread = np.median(large_counts) >= 1 and large_counts.sum() >= 3 * _MIN_IMPULSES
    return np.asarray(has_impulses | (is_widespread or has_impulses.mean() > 0.4))


def _find_support(
    score: HostArray, pixels: HostArray, bands: HostArray, is_valid: HostArray
) -> tuple[HostArray, HostArray]:
    """Flag which of each cell's 8 spatial and 4 spectral neighbours deviate with it."""
    own = score[pixels, bands]
    score = np.pad(score, ((0, 1), (0, 2)))  # Indices outside the cube select these zeros.
    indices = np.pad(np.where(is_valid, is_valid.cumsum().reshape(is_valid.shape), 0), 1) - 1
    steps = _NEIGHBOURS @ [[indices.shape[1]], [1]]
    spatial = score[indices.take(np.flatnonzero(indices >= 0)[pixels] + steps), bands]
    spectral = score[pixels, bands + np.array([[-2], [-1], [1], [2]])]
    sign, threshold = np.sign(own), np.maximum(np.abs(own) / 2, 2.5)
    return spatial * sign > threshold, spectral * sign > threshold

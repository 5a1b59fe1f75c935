"""Recovery of small targets from the residual of the low-rank model."""

from functools import reduce

import numpy as np
from scipy import ndimage, special

from polyadic.kernels.arrays import HostArray

_FALSE_ALARM_RATE = 1e-6  # Per pixel and test.
#: Hysteresis thresholds in standard deviations; 2 noise cells in 10 million exceed the first.
_SEED_THRESHOLD, _GROWTH_THRESHOLD = 5.2, 2.5
_WINDOW_SHAPES = ((1, 1), (1, 3), (3, 1), (2, 2))


def recover_targets(
    residual: HostArray, basis: HostArray, modes: HostArray, has_impulses: HostArray
) -> tuple[HostArray, HostArray]:
    """Return the pixels where the whitened ``residual`` is too strong for noise, and the excess.

    Large cells are signal unless their band ``has_impulses``. A fainter target is tested where its
    energy is largest: in ``basis``, in the smoothest spectral ``modes``, and over adjacent pixels.
    """
    remainder = residual.astype(np.float32)
    is_outlier = (np.abs(remainder) > _SEED_THRESHOLD) & ~has_impulses
    for band in np.flatnonzero(is_outlier.any(axis=(0, 1))):
        is_candidate = np.abs(remainder[..., band]) > _GROWTH_THRESHOLD
        seeds = is_outlier[..., band]
        seeds[:] = ndimage.binary_propagation(seeds, np.ones((3, 3)), is_candidate)
    remainder[is_outlier] = 0
    scores = np.tensordot(remainder, basis.astype(np.float32), 1)
    is_strong = _detect_pixels(scores)
    scores = scores[is_strong]
    remainder[is_strong] -= _compute_gains(scores, scores.shape[1]) * scores @ basis.T
    # The spaces are nested, so noise that is removed from one is absent from the next.
    is_target, removed_dof = np.zeros_like(is_strong), np.zeros((*is_strong.shape, 1))
    for space in (modes[:, :8], modes[:, :32], None):
        scores = remainder if space is None else remainder @ space.astype(np.float32)
        is_target |= _detect_pixels(scores)
        scores, noise_dof = scores[is_target], scores.shape[2] - removed_dof[is_target]
        gains = _compute_gains(scores, noise_dof)
        remainder[is_target] -= gains * (scores if space is None else scores @ space.T)
        removed_dof[is_target] += noise_dof * (1 - (1 - gains) ** 2)
    is_target |= is_strong | is_outlier.any(axis=2)
    return is_target, residual[is_target] - remainder[is_target]


def _detect_pixels(scores: HostArray) -> HostArray:
    """Flag the pixels that fail a chi-squared test, alone or in a small window."""
    is_target = np.zeros(scores.shape[:2], bool)
    threshold = special.chdtri(max(scores.shape[2], 1), _FALSE_ALARM_RATE)
    for shape in _WINDOW_SHAPES:
        sums = _sum_windows(scores, shape)
        energy = np.einsum("ijk,ijk->ij", sums, sums) / np.prod(shape)
        rows, columns = np.nonzero(energy > threshold)
        for i, j in np.ndindex(shape):
            is_target[rows + i, columns + j] = True
    return is_target


def _compute_gains(scores: HostArray, noise_dof: HostArray | int) -> HostArray:
    """Return each row's gain, which exceeds the Wiener gain so that targets keep their contrast."""
    energy = np.sum(scores**2, axis=1, keepdims=True) + 1e-30
    return np.asarray(1 - (noise_dof / np.maximum(energy, noise_dof)) ** 3)


def _sum_windows(scores: HostArray, shape: tuple[int, int]) -> HostArray:
    """Return the sums over every window of ``shape`` pixels."""
    height, width = np.maximum(np.subtract(scores.shape[:2], shape) + 1, 0)
    return reduce(np.add, (scores[i : i + height, j : j + width] for i, j in np.ndindex(shape)))

"""Detection and repair of dead lines, impulses and missing cells."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from polyadic.denoising.impulse_mixture import fit_impulse_mixture
from polyadic.denoising.outliers import find_outliers
from polyadic.denoising.subspace import estimate_subspace
from polyadic.kernels.arrays import HostArray

_MAX_ROUNDS = 8
MIN_LINE_LENGTH = 16  # A shorter line may be constant by chance.
MIN_AREA_WIDTH = 4  # This many adjacent constant lines are an area of the scene.


class RepairedSpectra(NamedTuple):
    """Spectra in which missing cells, impulses and solitary outliers are predicted."""

    spectra: HostArray
    #: The fraction of each band's cells that was not replaced.
    observed_fraction: HostArray
    #: The replaced cells that are signal, because their band shows no impulse noise.
    is_outlier: HostArray
    #: The bands that show evidence of impulse noise.
    has_impulses: HostArray


def find_saturated_cells(cube: HostArray, maxima: HostArray) -> HostArray:
    """Flag the areas of 3 x 3 pixels or more that are clipped at their band's maximum."""
    is_saturated = cube == maxima
    is_candidate = np.any(is_saturated[2:] & is_saturated[1:-1] & is_saturated[:-2], axis=(0, 1))
    areas = ndimage.binary_opening(is_saturated[..., is_candidate], np.ones((3, 3, 1)))
    is_saturated[..., is_candidate], is_saturated[..., ~is_candidate] = areas, False
    return np.asarray(is_saturated)


def find_dead_lines(cube: HostArray) -> HostArray:
    """Flag each row or column that is constant, impulses apart, in a band that varies."""
    is_dead = np.zeros(cube.shape, bool)
    for image, flags in ((cube, is_dead), (cube.swapaxes(0, 1), is_dead.swapaxes(0, 1))):
        is_repeat = image[1:] == image[:-1]
        counts = is_repeat.sum(axis=0)
        if counts.max() < MIN_LINE_LENGTH - 1:
            continue
        level = np.max(image[1:], axis=0, where=is_repeat, initial=-np.inf)
        is_equal = image == level
        fraction = is_equal.sum(axis=0) / np.maximum(np.sum(~np.isnan(image), axis=0), 1)
        # Where values repeat anyway, as low counts do, only a perfectly constant line is dead.
        min_fraction = np.where(np.median(counts, axis=0) < 0.1 * len(image), 0.75, 1)
        is_constant = (fraction >= min_fraction) & (counts >= MIN_LINE_LENGTH - 1)
        is_signal = _find_constant_signal(is_constant, level, np.fmax.reduce(cube, axis=(0, 1)))
        flags |= is_equal & is_constant & ~is_signal & (is_constant.mean(axis=0) < 0.5)
    return is_dead


def _find_constant_signal(is_constant: HostArray, level: HostArray, maxima: HostArray) -> HostArray:
    """Flag the constant ``lines x bands`` that are saturated, clipped or a uniform material."""
    is_wide = ndimage.binary_opening(is_constant, np.ones((MIN_AREA_WIDTH, 1)))
    is_multiband = ndimage.binary_opening(is_constant, np.ones((1, 2)))
    has_spectrum = np.fmax.reduce(level, axis=1) > np.fmin.reduce(level, axis=1)
    is_material = has_spectrum & (is_constant.mean(axis=1) > 0.5)
    is_saturated = is_multiband & (level == maxima) & (level != 0)
    return np.asarray(is_material[:, None] | is_saturated | is_wide & (is_multiband | (level != 0)))


def find_nearest_indices(is_known: HostArray) -> tuple[HostArray, ...]:
    """Return the index that takes each pixel of an image from the nearest one that ``is_known``."""
    return tuple(ndimage.distance_transform_edt(~is_known, None, False, return_indices=True))


def repair_spectra(cube: HostArray, is_valid: HostArray, is_clipped: HostArray) -> RepairedSpectra:
    """Return the spectra of the ``is_valid`` pixels, with faulty cells predicted from the rest.

    Faults inflate the noise estimate and so hide smaller faults, hence the rounds.
    """
    measured = cube[is_valid]
    spectra, is_clipped = measured.copy(), is_clipped[is_valid]
    for band in np.flatnonzero(np.isnan(measured).any(axis=0)):
        image = cube[..., band]
        spectra[:, band] = image[find_nearest_indices(~np.isnan(image))][is_valid]
    if is_clipped.any():  # Clipping raises the rank, so predict those cells if enough others vary.
        is_interior = (spectra.min(axis=0) < spectra) & (spectra < spectra.max(axis=0))
        measured[is_clipped & (is_interior.sum(axis=0) > is_clipped.sum(axis=0))] = np.nan
    is_missing = is_faulty = np.isnan(measured)
    previous_sigma, observed_fraction = np.zeros(cube.shape[2]), np.ones(cube.shape[2])
    for _ in range(_MAX_ROUNDS):
        mean = spectra.mean(axis=0)
        spectra -= mean
        subspace = estimate_subspace(spectra, len(spectra) - 1, observed_fraction)
        signal, sigma = subspace.predict_signal(spectra, is_faulty), subspace.sigma
        signal += mean
        residual = np.divide(np.subtract(measured, signal, out=spectra), sigma, out=spectra)
        is_outlier, has_impulses, is_erratic = find_outliers(residual, is_valid)
        is_missing = is_missing | is_erratic
        is_impulse = is_outlier & has_impulses
        was_faulty, is_stuck = is_faulty, _find_stuck_cells(measured, is_impulse) & has_impulses
        is_faulty = is_missing | is_outlier | is_stuck
        effect = np.sum(residual[is_faulty & ~was_faulty] ** 2)
        spectra[:] = measured
        np.copyto(spectra, signal, where=is_faulty)
        observed_fraction = np.maximum(1 - is_faulty.mean(axis=0), 0.01)
        is_converged = not was_faulty.any() or np.abs(previous_sigma / sigma - 1).max() < 0.1
        if is_converged and effect < len(spectra):
            break
        previous_sigma = sigma
    is_impulse &= ~is_stuck
    is_outlier &= ~has_impulses & ~is_missing
    if is_impulse.mean(axis=0).max() >= 0.015:
        del spectra, residual
        spectra, observed_fraction = fit_impulse_mixture(
            measured, signal, sigma, is_missing | is_stuck | is_outlier, is_impulse
        )
    return RepairedSpectra(spectra, observed_fraction, is_outlier, has_impulses)


def _find_stuck_cells(measured: HostArray, is_impulse: HostArray) -> HostArray:
    """Flag every cell that has a value typical of impulses, such as 0, even within the noise."""
    values, counts = np.unique(measured[is_impulse], return_counts=True)
    is_common = counts >= max(30, 0.05 * counts.sum())
    is_stuck = np.zeros(measured.shape, bool)
    for value, count in zip(values[is_common], counts[is_common], strict=True):
        is_equal = measured == value
        if count > 0.1 * np.count_nonzero(is_equal):
            is_stuck |= is_equal
    return is_stuck

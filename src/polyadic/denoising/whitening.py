"""Fault removal and whitening of one tile, and its denoising by the patch method."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from polyadic.denoising.band_noise import correct_band_sigma
from polyadic.denoising.faults import (
    find_dead_lines,
    find_nearest_indices,
    find_saturated_cells,
    repair_spectra,
)
from polyadic.denoising.patch_groups import denoise_images
from polyadic.denoising.stripes import count_degrees_of_freedom, remove_stripes
from polyadic.denoising.subspace import compute_smooth_modes, estimate_smooth_subspace
from polyadic.denoising.targets import recover_targets
from polyadic.kernels.arrays import HostArray

MIN_BANDS = 8
MIN_DEGREES_OF_FREEDOM = 36


@dataclass(frozen=True, eq=False)
class WhitenedTile:
    """A tile without its faults: ``tile[..., bands] = cube * sigma + mean``."""

    #: Rows x columns x usable bands, zero where not valid.
    cube: HostArray
    #: The bands that vary.
    bands: HostArray
    #: The pixels that hold a spectrum.
    is_valid: HostArray
    #: The cells that are returned as they are: saturated areas, and pixels of one value.
    is_kept: HostArray
    mean: HostArray
    sigma: HostArray
    #: The fraction of each band's cells that was measured, not predicted from other bands.
    observed_fraction: HostArray
    #: The indices of solitary outliers that are signal, and their whitened excess over `cube`.
    outliers: tuple[tuple[HostArray, ...], HostArray]
    has_impulses: HostArray

    def write_signal(self, tile: HostArray, signal: HostArray, *, fill: bool) -> None:
        """Replace the cells of ``tile`` by ``signal``; NaN stays unless ``fill``."""
        uses_all_bands = len(self.bands) == tile.shape[2]
        cells = tile if uses_all_bands else tile.take(self.bands, axis=2)
        np.copyto(cells, signal, where=~self.is_kept & (fill or ~np.isnan(cells)))
        if not uses_all_bands:
            if fill:
                np.copyto(tile, np.fmax.reduce(tile, axis=(0, 1)), where=np.isnan(tile))
            tile[..., self.bands] = cells

    def compute_score_images(self, basis: HostArray) -> HostArray:
        """Return the scores on ``basis``, one image each; invalid pixels are interpolated."""
        scores = np.tensordot(basis, self.cube, (0, 2))
        if self.is_valid.all():
            return scores
        valid_fraction = ndimage.uniform_filter(self.is_valid.astype(float), 3)
        local_means = ndimage.uniform_filter(scores, (1, 3, 3)) / np.maximum(valid_fraction, 0.1)
        nearest = find_nearest_indices(valid_fraction > 0.1)
        return np.where(self.is_valid, scores, local_means[:, *nearest])


def whiten_tile(tile: HostArray) -> WhitenedTile | None:
    """Repair and whiten a tile; None if it has too little data to estimate the noise from."""
    spectra = tile.reshape(-1, tile.shape[2])
    low, high = np.fmin.reduce(spectra), np.fmax.reduce(spectra)
    bands = np.flatnonzero(high > low)
    if len(bands) < MIN_BANDS:
        return None
    unit = max(-low[bands].min(), high[bands].max())
    cube = tile.take(bands, axis=2) / unit
    is_kept = find_saturated_cells(cube, high[bands] / unit)
    cube[find_dead_lines(cube) & ~is_kept] = np.nan
    low, high = np.fmin.reduce(cube, axis=2), np.fmax.reduce(cube, axis=2)
    is_valid, is_blank = high > low, high == low
    cube[is_blank], is_kept[is_blank] = np.nan, True
    spectra = cube.reshape(is_valid.size, -1)
    is_varying = np.fmax.reduce(spectra) > np.fmin.reduce(spectra)
    if is_varying.sum() < MIN_BANDS or count_degrees_of_freedom(is_valid) < MIN_DEGREES_OF_FREEDOM:
        return None
    if not is_varying.all():
        cube, is_kept = cube.compress(is_varying, axis=2), is_kept[..., is_varying]
        bands = bands[is_varying]
    spectra, observed, is_outlier, has_impulses = repair_spectra(cube, is_valid, is_kept)
    pixels, outlier_bands = np.unravel_index(np.flatnonzero(is_outlier), is_outlier.shape)
    index = (*np.argwhere(is_valid)[pixels].T, outlier_bands)
    excess = cube[index] - spectra[pixels, outlier_bands]
    mean = spectra.mean(axis=0)
    cube[is_valid], cube[~is_valid] = spectra - mean, 0
    sigma = correct_band_sigma(cube, is_valid, remove_stripes(cube, is_valid, observed), observed)
    outliers = index, excess / sigma[outlier_bands]
    cube /= sigma
    return WhitenedTile(
        cube, bands, is_valid, is_kept, mean * unit, sigma * unit, observed, outliers, has_impulses
    )


def denoise_by_patches(whitened: WhitenedTile, seed: int) -> tuple[HostArray, int]:
    """Return the signal at every pixel, and the number of spectral components."""
    cube, is_valid = whitened.cube, whitened.is_valid
    modes = compute_smooth_modes(whitened.sigma)
    basis, gains = estimate_smooth_subspace(cube, is_valid, whitened.observed_fraction, modes)
    scores = whitened.compute_score_images(basis)
    slopes = _fit_variance_slopes(cube[is_valid], basis)
    if len(gains):
        score_sigma = 1 / np.sqrt(whitened.observed_fraction @ basis**2)[:, None, None]
        variance_weights = (slopes * np.mean(basis**2, axis=1)) @ basis
        variance = np.maximum(1 + np.tensordot(variance_weights, scores, 1), 0.1)
        scores = denoise_images(scores / score_sigma, variance, gains, seed) * score_sigma
    signal = np.tensordot(scores, basis, (0, 1))
    noise_scale = np.sqrt(np.maximum(1 + slopes * signal, 1), dtype=np.float32)
    residual, (index, excess) = cube - signal, whitened.outliers
    residual[index] += excess
    residual /= noise_scale
    residual[~is_valid] = 0
    is_target, target_spectra = recover_targets(residual, basis, modes, whitened.has_impulses)
    signal[is_target] += target_spectra * noise_scale[is_target]
    signal *= whitened.sigma
    signal += whitened.mean
    return signal, len(gains)


def _fit_variance_slopes(spectra: HostArray, basis: HostArray) -> HostArray:
    """Fit ``variance = 1 + slope * signal`` in each band: photon noise grows with brightness.

    ``spectra`` is overwritten.
    """
    signal = spectra @ basis @ basis.T
    squares = np.subtract(spectra, signal, out=spectra)
    np.minimum(np.square(squares, out=squares), 36, out=squares)
    # The 1 is for bands without signal, whose slope nothing determines.
    power = np.einsum("pb,pb->b", signal, signal) / len(signal) + 1
    return np.asarray(np.einsum("pb,pb->b", squares, signal) / len(signal) / power)

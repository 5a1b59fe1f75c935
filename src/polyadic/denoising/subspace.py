"""Estimation of each band's noise and of the spectral subspace that holds the signal."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil, sqrt

import numpy as np
from scipy import fft, linalg, ndimage

from polyadic.kernels.arrays import HostArray

#: Above this many bands, no bands x bands matrix is factorised: the cost would be cubic.
MAX_DENSE_BANDS = 800
#: Noise below this fraction of a band's standard deviation is not resolved.
_MIN_RELATIVE_NOISE = 1e-5
#: The half-power point of the spatial low-pass weights, relative to the Nyquist frequency.
_SPATIAL_CUTOFF = 0.3


@dataclass(frozen=True, eq=False)
class Subspace:
    """Probabilistic PCA of centred spectra: ``spectrum / sigma = basis @ scores + white noise``."""

    sigma: HostArray
    #: Orthonormal, bands x components, strongest first.
    basis: HostArray
    #: The variance along each component, including the noise's 1.
    variances: HostArray

    def predict_signal(self, centred: HostArray, is_unknown: HostArray) -> HostArray:
        """Return the posterior mean of ``pixels x bands`` spectra, given their known cells."""
        gains, counts = 1 - 1 / self.variances, np.count_nonzero(is_unknown, axis=1)
        scores = centred @ (self.basis * gains / self.sigma[:, None])
        for count in np.unique(counts[counts > 0]):
            pixels = np.flatnonzero(counts == count)
            batch_count = min(ceil(len(pixels) * count * (len(gains) + 1) / 2**20), len(pixels))
            for rows in np.array_split(pixels, batch_count):
                bands = np.nonzero(is_unknown[rows])[1].reshape(-1, count)
                loadings = self.basis[bands]
                whitened = centred[rows[:, None], bands] / self.sigma[bands]
                residual = whitened[..., None] - loadings @ scores[rows, :, None]
                # (I - G U'U)^-1 G U' = G U' (I - U G U')^-1: solve the smaller of the two systems.
                shrunk = (loadings * gains).mT
                identity = np.eye(min(count, len(gains))) * (1 + 1e-12)
                if count > len(gains):
                    correction = np.linalg.solve(identity - shrunk @ loadings, shrunk @ residual)
                else:
                    correction = shrunk @ np.linalg.solve(identity - loadings @ shrunk, residual)
                scores[rows] -= correction[..., 0]
        return np.asarray(scores @ (self.basis.T * self.sigma))


@dataclass(frozen=True, eq=False)
class _Covariance:
    """The matrix ``samples' samples / divisor``, which is formed only if it is small."""

    samples: HostArray
    divisor: float

    @cached_property
    def _matrix(self) -> HostArray:
        return np.asarray(self.samples.T @ self.samples / self.divisor)

    def get_block(self, bands: slice) -> HostArray:
        if self.samples.shape[1] <= MAX_DENSE_BANDS:
            return self._matrix[bands, bands]
        return _Covariance(self.samples[:, bands], self.divisor)._matrix

    def compute_eigenpairs(self, scale: HostArray, edge: float) -> tuple[HostArray, HostArray]:
        """Return the eigenvectors and eigenvalues above ``edge`` after division by ``scale``."""
        if len(scale) <= MAX_DENSE_BANDS:
            values, vectors = np.linalg.eigh(self._matrix / np.outer(scale, scale))
        else:  # Randomised subspace iteration, on ever more vectors until some are below the edge.
            values, rng = np.zeros(0), np.random.default_rng(0)
            while np.sum(values <= edge) < 8 and len(values) < len(scale):
                vectors = rng.standard_normal((len(scale), max(3 * len(values), 32)))
                scores = self.samples @ (vectors / scale[:, None])
                for _ in range(4):
                    vectors = np.linalg.qr((scores.T @ self.samples / scale).T)[0]
                    scores = self.samples @ (vectors / scale[:, None])
                values, rotation = np.linalg.eigh(scores.T @ scores / self.divisor)
                vectors = vectors @ rotation
        kept = np.flatnonzero(values > edge)[::-1]
        return vectors[:, kept], values[kept]


def estimate_subspace(centred: HostArray, dof: int, observed_fraction: HostArray) -> Subspace:
    """Fit ``pixels x bands`` spectra that have ``dof`` degrees of freedom per band.

    The residual of a band's regression on the others has variance ``sigma^2 / (1 - leverage)``,
    and the signal is what exceeds the Marchenko-Pastur edge. Only ``observed_fraction`` of each
    band's cells has noise; the rest were predicted.
    """
    covariance, band_count = _Covariance(centred, dof), centred.shape[1]
    residual_sigma = _compute_regression_sigma(covariance, dof)
    edge = (1 + sqrt(band_count / dof)) ** 2
    basis, variances = covariance.compute_eigenpairs(residual_sigma, edge)
    leverage = basis**2 @ (1 - 1 / variances)
    sigma = residual_sigma * np.sqrt(np.maximum(1 - leverage, 0.1) / observed_fraction)
    return Subspace(sigma, *covariance.compute_eigenpairs(sigma, edge))


def estimate_smooth_subspace(
    whitened: HostArray, is_valid: HostArray, observed_fraction: HostArray, modes: HostArray
) -> tuple[HostArray, HostArray]:
    """Return a basis for a centred, whitened cube, and each component's shrinkage gain.

    Scenes are smoother than noise, in space and along the spectrum. Weighting low spatial
    frequencies reveals components that plain PCA cannot detect, and Wiener filtering in the
    smooth spectral ``modes`` removes noise from the basis itself.
    """
    height, width, band_count = whitened.shape
    frequency = np.hypot(np.arange(height)[:, None] / height, np.arange(width) / width).ravel()
    weights = 1 / (1 + (frequency / _SPATIAL_CUTOFF) ** 2)
    weights /= weights.sum()
    coefficients = fft.dctn(whitened, axes=(0, 1), norm="ortho").reshape(-1, band_count)
    coefficients *= np.sqrt(weights / is_valid.mean())[:, None]
    edge = _compute_weighted_edge(weights, band_count / is_valid.mean())
    noise_scale = np.sqrt(observed_fraction)
    basis, variances = _Covariance(coefficients, 1).compute_eigenpairs(noise_scale, edge)
    aspect = (sqrt(edge) - 1) ** 2  # Bands per pixel of an unweighted sample with the same edge.
    # The shrinker of Gavish and Donoho, divided by the Wiener gain of the spatial filter.
    gains = np.sqrt(np.maximum((variances - aspect - 1) ** 2 - 4 * aspect, 0)) / (variances - 1)
    loadings = modes.T @ (basis * noise_scale[:, None])
    error = variances / (variances - 1) ** 2 * aspect / band_count
    energy = ndimage.uniform_filter1d(loadings**2, 15, axis=0)
    loadings *= 1 - error / np.maximum(energy, error)
    return np.linalg.qr(modes @ loadings)[0], gains


def compute_smooth_modes(sigma: HostArray) -> HostArray:
    """Return the eigenvectors of ``S D'D S``, with ``S = diag(sigma)`` and first differences ``D``.

    They are an orthonormal basis of whitened spectra, smoothest first in the data's units.
    """
    scale = sigma / sigma.max()
    diagonal = scale**2 * np.r_[1, np.full(len(sigma) - 2, 2), 1]
    return np.asarray(linalg.eigh_tridiagonal(diagonal, -scale[1:] * scale[:-1])[1])


def compute_row_medians(rows: HostArray) -> HostArray:
    """Return each row's median without its NaN, or 0; many times faster than ``nanmedian``."""
    middle = np.count_nonzero(~np.isnan(rows), axis=1) // 2
    return np.asarray(np.nan_to_num(np.sort(rows)[np.arange(len(rows)), middle]))


def _compute_regression_sigma(covariance: _Covariance, dof: int) -> HostArray:
    """Return each band's residual standard deviation; a small sample uses nearby bands only."""
    band_count = covariance.samples.shape[1]
    runs = np.array_split(range(band_count), ceil(band_count / min(dof / 3, MAX_DENSE_BANDS)))
    blocks = [covariance.get_block(slice(run[0], run[-1] + 1)) for run in runs]
    floor = 1e-9 * sqrt(max(block.max() for block in blocks)) + 1e-100
    sigmas = []
    for block in blocks:
        std = np.maximum(np.sqrt(np.diag(block)), floor)
        correlation = block / np.outer(std, std) + _MIN_RELATIVE_NOISE**2 * np.eye(len(block))
        precision = np.diag(np.linalg.inv(correlation))
        sigmas.append(std * np.sqrt(dof / (dof - len(block) + 1) / precision))
    return np.concatenate(sigmas)


def _compute_weighted_edge(weights: HostArray, band_count: float) -> float:
    """Return the top eigenvalue of ``sum_i weights[i] x_i x_i'`` for white noise ``x_i``."""
    u = np.linspace(0.02, 0.98, 25) / (band_count * weights.max())
    return float(np.min(1 / u + (weights / (1 - band_count * weights * u[:, None])).sum(axis=1)))

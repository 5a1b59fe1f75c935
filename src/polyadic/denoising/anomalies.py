"""The principal components of a denoised scene, and the RX anomaly detector on them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from polyadic.denoising.scene import Scene
from polyadic.denoising.subspace import Subspace
from polyadic.kernels.arrays import HostArray

_IMPUTATION_ROUNDS = 10


@dataclass(frozen=True, eq=False)
class SignalStatistics:
    """The mean and covariance of ``scene[..., bands] / sigma``, accumulated strip by strip."""

    scene: Scene
    bands: HostArray
    sigma: HostArray
    mean: HostArray
    #: The eigenvectors of the covariance, strongest first, and their eigenvalues plus 1.
    axes: HostArray
    variances: HostArray
    #: The number of leading axes from which missing cells are predicted.
    dimension: int

    def iterate_spectra(self) -> Iterator[tuple[HostArray, HostArray, bool]]:
        """Yield each strip's pixel mask, its centred spectra, and whether cells were imputed."""
        leading = slice(self.dimension)
        subspace = Subspace(
            np.ones_like(self.sigma), self.axes[:, leading], self.variances[leading]
        )
        for has_spectrum, spectra in _iterate_strips(self.scene, self.bands, self.sigma):
            spectra -= self.mean
            is_missing = np.isnan(spectra)
            if has_missing := bool(is_missing.any()):
                predicted = subspace.predict_signal(np.nan_to_num(spectra), is_missing)
                spectra[is_missing] = predicted[is_missing]
            yield has_spectrum, spectra, has_missing

    def compute_rx_scores(self) -> HostArray:
        """Return each pixel's squared Mahalanobis distance, or NaN if it has no spectrum."""
        strips = []
        for has_spectrum, spectra, _ in self.iterate_spectra():
            strips.append(np.full(has_spectrum.shape, np.nan, self.scene.precision))
            strips[-1][has_spectrum] = (spectra @ self.axes) ** 2 @ (1 / self.variances)
        return np.concatenate(strips)


def compute_statistics(scene: Scene, band_sigma: HostArray, dimension: int) -> SignalStatistics:
    """Analyse the bands with ``band_sigma > 0``; missing cells are imputed by iterated PCA."""
    bands = np.flatnonzero(band_sigma)
    sigma, (sums, counts) = band_sigma[bands], np.zeros((2, len(bands)))
    for _, spectra in _iterate_strips(scene, bands, sigma):
        sums += np.nansum(spectra, axis=0)
        counts += np.sum(~np.isnan(spectra), axis=0)
    mean, no_axes = sums / np.maximum(counts, 1), np.empty((len(bands), 0))
    statistics = SignalStatistics(scene, bands, sigma, mean, no_axes, np.empty(0), dimension)
    for _ in range(_IMPUTATION_ROUNDS):
        scatter, sums, count, is_imputed = np.zeros((len(bands),) * 2), 0 * sums, 0, False
        for _, spectra, has_missing in statistics.iterate_spectra():
            scatter += spectra.T @ spectra
            sums, count = sums + spectra.sum(axis=0), count + len(spectra)
            is_imputed |= has_missing
        shift = sums / count
        values, vectors = np.linalg.eigh(scatter / count - np.outer(shift, shift))
        variances, mean = 1 + np.maximum(values[::-1], 0), statistics.mean + shift
        statistics = replace(statistics, mean=mean, axes=vectors[:, ::-1], variances=variances)
        if not is_imputed:
            break
    return statistics


def _iterate_strips(
    scene: Scene, bands: HostArray, sigma: HostArray
) -> Iterator[tuple[HostArray, HostArray]]:
    """Yield each strip's mask of pixels with more than one value, and their whitened spectra."""
    for rows in scene.iterate_strips():
        strip = scene.read(rows).take(bands, axis=2)
        has_spectrum = np.fmax.reduce(strip, axis=2) > np.fmin.reduce(strip, axis=2)
        yield has_spectrum, strip[has_spectrum] / sigma

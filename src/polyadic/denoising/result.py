"""What denoising returns."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from polyadic.checks import require_memory
from polyadic.denoising.anomalies import SignalStatistics, compute_statistics
from polyadic.denoising.scene import ALL, Scene
from polyadic.kernels.arrays import HostArray
from polyadic.model.cp_model import CPModel
from polyadic.model.labels import Labels

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Denoised:
    """A cube split into signal and noise.

    Attributes
    ----------
    signal
        The denoised cube, in the input's shape, axis order and units.
    band_sigma
        The standard deviation of each band's random noise, excluding impulses and stripes. It is
        0 for a band that was not changed.
    dimension
        How many spectra span the signal; for a tiled scene, the most in any tile.
    model
        The CP model of ``method="global"``, else None.
    labels
        The input's mode names and coordinates.
    source
        The input, which is not copied.
    note
        The text of the `FitWarning` that was issued, or an empty string.
    """

    signal: Any
    band_sigma: HostArray
    dimension: int
    model: CPModel | None
    labels: Labels
    source: Scene
    note: str

    @cached_property
    def noise(self) -> HostArray:
        """All that was removed, ``cube - signal``; computed on first use. NaN where no data."""
        shape, dtype = tuple(self.signal.shape), self.source.precision
        size = prod(shape) * dtype.itemsize
        require_memory(size, "the noise", "use write_noise with an array on disk")
        noise = np.empty(shape, dtype)
        self.write_noise(noise)
        return noise

    @cached_property
    def spectral_basis(self) -> HostArray:
        """Orthonormal spectra, bands x ``dimension``, that span the signal less its mean.

        They are the signal's principal components after division by ``band_sigma``, strongest
        first, orthonormalised in the data's units. Rows of unchanged bands are 0.
        """
        statistics, basis = self._statistics, np.zeros((len(self.band_sigma), self.dimension))
        spectra = statistics.axes[:, : self.dimension] * statistics.sigma[:, None]
        basis[statistics.bands] = np.linalg.qr(spectra / statistics.sigma.max())[0]
        return basis

    def compute_anomaly_scores(self) -> HostArray:
        """Return the RX detector's score of each pixel; a high score is an unusual spectrum.

        The score of a denoised spectrum ``x`` is ``(x - m)' (C + diag(band_sigma^2))^-1 (x - m)``,
        with the signal's mean ``m`` and covariance ``C``. Without the noise term, ``C`` would be
        singular. Missing cells are predicted from the pixel's other bands.

        Returns
        -------
        ndarray
            Rows x columns; NaN for a pixel without data, or with one value in every band.

        References
        ----------
        .. [1] Reed and Yu (1990), Adaptive multiple-band CFAR detection of an optical pattern
           with unknown spectral distribution.
        """
        return self._statistics.compute_rx_scores()

    @cached_property
    def _statistics(self) -> SignalStatistics:
        return compute_statistics(self.scene, self.band_sigma, self.dimension)

    @property
    def scene(self) -> Scene:
        """The signal as rows x columns x bands."""
        return Scene(self.signal, self.source.band_axis)

    def write_noise(self, out: Any) -> None:
        """Write ``cube - signal`` into an array of the cube's shape, a strip at a time."""
        target = Scene(out, self.source.band_axis)
        for rows in self.source.iterate_strips():
            target.write(rows, ALL, self.source.read(rows) - self.scene.read(rows))

    def plot(self, band: int | None = None) -> Figure:
        """Draw the cube before and after and what was removed, with spectra and each band's noise.

        ``band`` is the index of the band to show; by default it is a very noisy one.
        """
        from polyadic.plot.denoising import plot_denoised

        return plot_denoised(self, band)

    def __repr__(self) -> str:
        sigma = self.band_sigma[self.band_sigma > 0]
        method = f"one CP model of rank {self.model.rank}" if self.model else "patch CP models"
        return (
            "{} x {} pixels, {} bands, ".format(*self.source.shape)
            + f"denoised by {method}\n{self.dimension} spectral components; "
            f"noise per band {sigma.min():.3g} to {sigma.max():.3g}, median {np.median(sigma):.3g}"
            + (self.note and f"\n{self.note}")
        )

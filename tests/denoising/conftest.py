from dataclasses import dataclass

import numpy as np
import pytest
from scipy import ndimage


@dataclass(frozen=True)
class PlantedScene:
    """Four materials with smooth spectra and abundances, under noise that differs by band."""

    clean: np.ndarray
    noisy: np.ndarray
    sigma: np.ndarray

    @classmethod
    def create(cls, height=48, width=56, bands=60):
        rng = np.random.default_rng(0)
        abundances = np.exp(
            6 * ndimage.gaussian_filter(rng.standard_normal((height, width, 4)), (2, 2, 0))
        )
        spectra = ndimage.gaussian_filter1d(rng.standard_normal((4, bands)), 3)
        clean = abundances / abundances.sum(axis=2, keepdims=True) @ spectra
        clean = 0.1 + 0.8 * (clean - clean.min()) / np.ptp(clean)
        sigma = rng.uniform(0.02, 0.08, bands)
        noisy = clean + sigma * rng.standard_normal(clean.shape)
        noisy.flags.writeable = False
        return cls(clean, noisy, sigma)

    def psnr(self, cube, where=...):
        errors = np.nanmean((np.asarray(cube) - self.clean)[where] ** 2, axis=(0, 1))
        return np.mean(-10 * np.log10(errors))


@pytest.fixture(scope="session")
def planted():
    return PlantedScene.create


@pytest.fixture(scope="session")
def scene():
    return PlantedScene.create()


@pytest.fixture(scope="session")
def result(scene):
    import polyadic as pa

    return pa.denoise(scene.noisy)

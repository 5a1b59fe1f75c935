"""The spectral basis and the RX detector."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import polyadic as pa


def test_the_basis_is_orthonormal_and_spans_the_planted_spectra(scene):
    cube = scene.noisy.copy()
    cube[..., 5] = 1
    result = pa.denoise(np.moveaxis(cube, 2, 0), band_axis=0)
    basis = result.spectral_basis
    np.testing.assert_allclose(basis.T @ basis, np.eye(result.dimension), atol=1e-12)
    assert not basis[5].any()
    centred = (scene.clean - scene.clean.mean(axis=(0, 1))) * (np.arange(60) != 5)
    assert np.linalg.norm(centred - centred @ basis @ basis.T) < 0.05 * np.linalg.norm(centred)


@pytest.mark.parametrize("unit", [1, 1e200])
def test_scores_are_squared_mahalanobis_distances(scene, monkeypatch, unit):
    monkeypatch.setattr("polyadic.denoising.scene._STRIP_CELLS", 10 * 56 * 60)
    result = pa.denoise(scene.noisy * unit)
    spectra = result.signal.reshape(-1, 60) / unit
    covariance = np.cov(spectra.T, bias=True) + np.diag((result.band_sigma / unit) ** 2)
    distances = cdist(spectra, [spectra.mean(axis=0)], "mahalanobis", VI=np.linalg.inv(covariance))
    np.testing.assert_allclose(result.compute_anomaly_scores(), distances.reshape(48, 56) ** 2)


def test_missing_cells_and_a_blank_border_are_not_anomalies(scene):
    cube = scene.noisy.copy()
    cube[20, 30] += 0.3 * np.sin(np.arange(60) / 2)
    expected = pa.denoise(cube[5:]).compute_anomaly_scores()
    cube[np.random.default_rng(0).random(cube.shape) < 0.1] = np.nan
    cube[:5], cube[40, 40] = -9999, np.nan
    scores = pa.denoise(cube).compute_anomaly_scores()
    assert np.isnan(scores).sum() == np.isnan(scores[:5]).sum() + 1 == 5 * 56 + 1
    assert np.nanargmax(scores) == 20 * 56 + 30
    assert np.nanmean(scores) == pytest.approx(expected.mean(), rel=0.15)

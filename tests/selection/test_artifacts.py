import numpy as np
import pytest
import xarray as xr
from planted import compute_min_congruence, create_planted, reconstruct_tensor

import polyadic as pa

EMISSION, EXCITATION = np.arange(280, 520, 4.0)[:, None], np.arange(240, 400, 5.0)[:, None]


def create_fluorescence(sample_count=6):
    rng = np.random.default_rng(0)
    peaks = (EMISSION - [350, 440]) / 30, (EXCITATION - [275, 340]) / 25
    factors = [rng.random((sample_count, 2)), *(np.exp(-(peak**2)) for peak in peaks)]
    X = reconstruct_tensor(factors)
    return X + rng.normal(0, 0.01, X.shape), factors


def test_a_spike_is_reported_and_not_counted():
    X = create_planted((20, 20, 20), 2, noise=0.05)[0]
    X[3, 4, 5] += 0.1 * np.linalg.norm(X)
    scan = pa.select_rank(X, n_starts=2)
    assert scan.rank == 2
    assert "Component 2 is the single cell (3, 4, 5)" in repr(scan)
    X[3, 4, 5] = np.nan
    scan = pa.select_rank(X, n_starts=2)
    assert (scan.rank, scan.notes) == (2, ())


@pytest.mark.parametrize("amplitude", [0.3, 2.5])
def test_a_contaminant_of_two_samples_is_reported_and_not_counted(amplitude):
    X, factors = create_planted((12, 24, 10), 2, noise=0.05)
    rng = np.random.default_rng(1)
    X[:, [4, 17]] += amplitude * X.std() * rng.standard_normal((12, 1, 1)) * rng.standard_normal(10)
    data = xr.DataArray(X, {"id": [f"s{index}" for index in range(24)]}, ("a", "id", "c"))
    scan = pa.select_rank(data, mode="id", n_starts=2)
    assert (scan.rank, scan.clear) == (2, True)
    assert "outlying samples s4, s17" in repr(scan)
    assert compute_min_congruence(scan.model.factors, factors) > 0.95


def test_a_dominant_contaminant_does_not_displace_a_true_component():
    X, factors = create_planted((24, 30, 20), 2, noise=0.05)
    rng = np.random.default_rng(1)
    X[7] += 6 * X.std() * np.outer(rng.standard_normal(30), rng.standard_normal(20))
    scan = pa.select_rank(X, n_starts=2)
    assert "1 is not counted" in scan.reason
    assert (scan.rank, scan.model.rank, scan.has_artifacts) == (2, 2, True)
    assert scan.model.report.relative_error == pytest.approx(scan.model.relative_error(X))
    assert compute_min_congruence(scan.model.factors, factors) > 0.95


def test_one_component_per_sample_is_structure():
    _, (_, B, C) = create_planted((12, 11, 10), 4)
    X = reconstruct_tensor([np.eye(12, 4), B, C])
    assert pa.select_rank(X + np.random.default_rng(0).normal(0, 0.01, X.shape)).rank == 4


def test_a_diagonal_tensor_keeps_its_rank():
    assert pa.select_rank(reconstruct_tensor([np.eye(9, 3) * [3, 2, 1]] * 3)).rank == 3


def test_noisy_bands_are_reported_and_not_counted():
    X = create_planted((20, 30, 20), 2, noise=0.05)[0]
    X[:, 3:7] += np.random.default_rng(1).normal(0, X.std(), (20, 4, 20))
    scan = pa.select_rank(X, range(1, 5), n_starts=2)
    assert scan.rank == 2
    assert "uneven noise, strongest in some rows of mode 1" in repr(scan)


@pytest.mark.parametrize("constraints", [None, pa.NonNegative()])
def test_scatter_is_reported_and_not_counted(constraints):
    X, factors = create_fluorescence()
    assert not pa.select_rank(X, [1, 2], constraints=constraints).notes
    X += np.exp(-(((EMISSION - EXCITATION.T) / 5) ** 2))
    scan = pa.select_rank(X, constraints=constraints, n_starts=2)
    assert scan.rank == 2
    assert "scatter" in scan.notes[0]
    assert compute_min_congruence(scan.model.factors, factors) > 0.99


def test_scatter_that_is_already_missing_is_not_reported():
    X = create_fluorescence()[0]
    X[:, EMISSION < EXCITATION.T + 60] = np.nan
    assert "scatter" not in repr(pa.select_rank(X, [1, 2], n_starts=1))

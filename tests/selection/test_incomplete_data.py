"""Centring and warm starts with missing cells."""

import numpy as np
import pytest
from planted import add_noise, create_planted, hide_cells, reconstruct_tensor

import polyadic as pa


def create_offset_data():
    """Return a rank-2 tensor plus an offset that is constant along mode 0, with 40% missing."""
    factors = create_planted((10, 14, 12), 2)[1]
    factors[0] -= factors[0].mean(axis=0)
    offset = 3 * np.random.default_rng(1).standard_normal((14, 12))
    return hide_cells(add_noise(reconstruct_tensor(factors), 0.02) + offset, 0.4)


def test_rank_scan_estimates_the_means_with_the_factors():
    X = create_offset_data()
    scan = pa.select_rank(X, center=0)
    assert (scan.rank, scan.clear) == (2, True)
    assert scan.model.report.relative_error < 0.025
    assert scan.model.relative_error(X) == pytest.approx(scan.model.report.relative_error)
    assert pa.cp(X, "auto", center=0).report.relative_error < 0.025


def test_split_half_estimates_the_means_with_the_factors():
    result = pa.split_half(create_offset_data(), 2, center=0)
    assert result.models[0].report.relative_error < 0.025


def test_warm_start_crosses_a_flat_valley():
    datasets = pytest.importorskip("tensorly.datasets")
    X = datasets.load_IL2data().tensor
    optimum = pa.cp(X, 3, constraints=pa.NonNegative(), tol=1e-11, max_sweeps=5000)
    scan = pa.select_rank(X, constraints=pa.NonNegative())
    assert pa.factor_match_score(scan.model, optimum) > 0.9999

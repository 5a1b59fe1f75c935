"""Fits of data with holes."""

import numpy as np
import pytest
import scipy.io
import xarray as xr
from planted import compute_min_congruence, create_planted, hide_cells, reconstruct_tensor

import polyadic as pa


def gap(found, truth):
    return np.linalg.norm(found - truth) / np.linalg.norm(truth)


@pytest.mark.parametrize("shape", [(12, 11, 10), (50, 40, 30)])
@pytest.mark.parametrize("filler", [np.nan, -9999, 0, np.inf])
def test_every_way_to_mark_holes_gives_one_fit(shape, filler):
    X = hide_cells(create_planted(shape, noise=0.1)[0], 0.3)
    seen, expected = ~np.isnan(X), pa.cp(X, 3).to_array()
    filled = np.where(seen, X, filler)
    np.testing.assert_array_equal(pa.cp(filled, 3, mask=seen).to_array(), expected)
    np.testing.assert_array_equal(pa.cp(np.ma.array(filled, mask=~seen), 3).to_array(), expected)


@pytest.mark.parametrize("shape", [(12, 11, 10), (50, 40, 30), (9, 8, 7, 6), (40, 30)])
def test_the_error_is_on_the_observed_cells_and_the_holes_are_filled(shape):
    X, truth = create_planted(shape, noise=0.05)
    holed = hide_cells(X, 0.3)
    model, seen = pa.cp(holed, 3), ~np.isnan(holed)
    error = gap(model.to_array()[seen], X[seen])
    assert model.report.relative_error == pytest.approx(error, rel=1e-6)
    assert model.relative_error(holed) == pytest.approx(error, rel=1e-10)
    assert gap(model.to_array()[~seen], reconstruct_tensor(truth)[~seen]) < 0.05


def test_a_tensor_is_recovered_from_a_tenth_of_its_cells():
    X, truth = create_planted((80, 80, 80), 5)
    model = pa.cp(hide_cells(X, 0.9), 5)
    assert gap(model.to_array(), X) < 1e-6
    assert compute_min_congruence(model.factors, truth) > 0.9999


def test_a_row_with_no_cell_is_named():
    X = xr.DataArray(create_planted()[0], {"site": list("abcdefghijk")}, ("day", "site", "hour"))
    X[:, 4] = np.nan
    with pytest.warns(pa.FitWarning, match="In site, row e has no observed cell"):
        model = pa.cp(X, 3)
    assert model.report.unobserved == ((1, 4),)
    assert np.isfinite(model.to_array()).all()
    assert model.relative_error(X) < 1e-6


@pytest.mark.parametrize("cells", [1, 2, 3, 4])
def test_a_row_with_few_cells_does_not_blow_up(cells):
    for seed in range(5):
        X = create_planted(noise=0.2, seed=seed)[0]
        holed = X.copy()
        holed[0].flat[np.random.default_rng(seed).permutation(110)[cells:]] = np.nan
        assert abs(pa.cp(holed, 3).to_array()[0]).max() < 2 * abs(X).max()


@pytest.mark.parametrize("noise", [0, 0.05])
@pytest.mark.parametrize("seed", range(3))
def test_spare_components_do_not_fill_a_large_hole_with_nonsense(noise, seed):
    X, truth = create_planted((50, 40, 30), 3, noise, seed)
    X[:25, :13] = np.nan
    assert gap(pa.cp(X, 5).to_array()[:25, :13], reconstruct_tensor(truth)[:25, :13]) < 0.05


def test_a_needed_component_that_lies_in_a_hole_is_kept_and_named():
    truth = create_planted((20, 20, 20), 2)[1]
    truth[0][:10, 1] *= 8
    truth[1][:10, 1] *= 8
    X = reconstruct_tensor(truth)
    X[:10, :10] = np.nan
    with pytest.warns(pa.FitWarning, match="almost wholly in missing cells"):
        model = pa.cp(X, 2, init=(None, truth))
    assert (model.report.hidden, model.report.spare) == ((0,), ())


def test_sugar_avoids_the_poor_minimum(shared):
    X = scipy.io.loadmat(shared / "data" / "sugar.mat")["X"]
    # Masked TensorLy reaches 0.0315; ALS from a random start sticks at 0.040.
    assert pa.cp(X, 4).report.relative_error < 0.0315


@pytest.mark.parametrize("shape", [(1, 25, 20), (25, 1, 20), (25, 20, 1)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_the_error_is_true_with_a_mode_of_length_one_in_extreme_units(shape, order):
    X, truth = create_planted(shape, noise=0.2)
    X = np.asarray(hide_cells(X, 0.3), order=order)
    expected = np.sqrt(np.nansum((X - reconstruct_tensor(truth)) ** 2) / np.nansum(X**2))
    model = pa.CPModel(np.full(3, 1e-200), truth)
    assert model.relative_error(X * 1e-200) == pytest.approx(expected)


def test_float32_with_a_large_offset_reaches_the_noise():
    signal = create_planted((30, 25, 20), 2)[0]
    noise = np.random.default_rng(0).normal(0, 0.01, signal.shape)
    X = hide_cells(500 + signal / signal.std() + noise, 0.1).astype("f4")
    assert np.sqrt(np.nanmean((X - pa.cp(X, 3).to_array()) ** 2)) < 0.011


@pytest.mark.parametrize("seed", range(3))
def test_weak_components_are_recovered(seed):
    truth = create_planted((30, 35, 40), 4, seed=seed)[1]
    X = reconstruct_tensor(truth, np.geomspace(1, 0.003, 4))
    X += np.random.default_rng(seed).normal(0, 1e-4 * X.std(), X.shape)
    assert compute_min_congruence(pa.cp(hide_cells(X, 0.4), 4).factors, truth) > 0.999


@pytest.mark.filterwarnings("ignore::polyadic.FitWarning")
@pytest.mark.parametrize("constraints", [None, pa.NonNegative(), {2: pa.Smooth(0.1)}])
def test_missing_days_at_a_high_rank_stay_near_the_data(shared, constraints):
    X = scipy.io.loadmat(shared / "data" / "Hangzhou_tensor.mat")["tensor"][:, :, ::4] * 1.0
    missing_mask = np.broadcast_to(np.random.default_rng(3).random((80, 25, 1)) < 0.4, X.shape)
    filled = pa.cp(X, 20, mask=~missing_mask, constraints=constraints).to_array()
    assert np.sqrt(np.mean((filled - X)[missing_mask] ** 2)) < 0.6 * X.std()
    assert filled.max() < 2 * X.max()


def test_a_determined_fit_is_the_least_squares_one():
    X = hide_cells(create_planted((20, 15, 10), 3, 0.3)[0], 0.2)
    model = pa.cp(X, 3)
    refined = pa.cp(X, 3, init=model, method="als", tol=1e-10)
    assert model.report.relative_error == pytest.approx(refined.report.relative_error, rel=1e-4)


@pytest.mark.parametrize("scale", [None, 1])
def test_means_are_estimated_with_the_factors(scale):
    rng, signal = np.random.default_rng(0), create_planted((14, 12, 8), 2)[0]
    expected = signal / signal.std() + rng.normal(0, 20, (12, 8))
    X = np.where(rng.random((14, 1, 8)) < 0.3, np.nan, expected + rng.normal(0, 0.01, signal.shape))
    model = pa.cp(X, 2, center=0, scale=scale)
    assert np.sqrt(np.mean((model.to_array() - expected) ** 2)) < 0.01
    assert model.relative_error(X) == pytest.approx(model.report.relative_error)

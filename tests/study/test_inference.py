"""Bootstrap intervals, scores of new samples, and known spectra."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure

import polyadic as pa
from polyadic.plot.components import plot_components


def create_data(shape=(30, 14, 9), rank=2, seed=0):
    rng = np.random.default_rng(seed)
    factors = [0.05 + rng.random((size, rank)) ** 2 for size in shape]
    truth = pa.CPModel(None, [factor / np.linalg.norm(factor, axis=0) for factor in factors])
    X = truth.to_array()
    return X + 0.05 * X.std() * rng.standard_normal(shape), truth


def test_intervals_cover_planted_loadings():
    is_covered = []
    for seed in range(12):
        X, truth = create_data(seed=seed)
        intervals = pa.bootstrap_factors(X, pa.align(pa.cp(X, 2, tol=1e-9), truth))
        for k in (1, 2):
            expected = truth.factors[k]
            is_covered += [
                *((intervals.lower[k] <= expected) & (expected <= intervals.upper[k])).flat
            ]
    assert 0.9 <= np.mean(is_covered) <= 0.98


@pytest.mark.parametrize("missing_shape", [None, (1, 6, 5, 1), (7, 6, 5, 48)])
@pytest.mark.parametrize("constraint", [None, pa.NonNegative()])
def test_bootstrap_matches_separate_fits(missing_shape, constraint):
    X = create_data((7, 6, 5, 48))[0]
    if missing_shape:
        is_missing = np.random.default_rng(0).random(missing_shape) < 0.1
        X = np.where(is_missing, np.nan, X)
    model = pa.cp(X, 2, constraints=constraint, tol=1e-10)
    estimates = []
    for rows in np.random.default_rng(0).integers(48, size=(10, 48)):
        start = (model.weights, [*model.factors[:3], model.factors[3][rows]])
        refit = pa.cp(X[..., rows], 2, constraints=constraint, init=start, tol=1e-10)
        estimates.append(pa.align(refit, model, skip_mode=3).factors[1])
    intervals = pa.bootstrap_factors(X, model, 3, resample_count=10)
    assert intervals.lower[3] is None
    np.testing.assert_allclose(intervals.standard_error[1], np.std(estimates, 0, ddof=1), rtol=0.1)


def test_bootstrap_matches_labels_and_keeps_other_constraints():
    X = xr.DataArray(create_data()[0], {"sample": range(30), "nm": range(14), "time": range(9)})
    model = pa.cp(X, 2, constraints={"nm": pa.Smooth(0.01)}, scale="time")
    first, second = (
        pa.bootstrap_factors(data, model, "sample", resample_count=10)
        for data in (X, X.T.isel(nm=slice(None, None, -1)))
    )
    np.testing.assert_allclose(first.upper[1], second.upper[1], atol=1e-6)
    assert (first.to_dataframe("nm").eval("upper_0 - lower_0") > 0).all()
    axes = plot_components(model, intervals=first, figure=Figure()).axes[1]
    assert axes.dataLim.y1 == pytest.approx(first.upper[1][:, 0].max())
    with pytest.raises(ValueError, match="Smooth ties the rows of nm"):
        pa.bootstrap_factors(X, model, "nm")


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_interferent_is_flagged(unit):
    X = create_data((60, 14, 9))[0]
    model, new = pa.cp(unit * X[:40], 2), X[40:].copy()
    new[3] += 0.4 * X.std() * np.outer(np.sin(np.arange(14)), np.cos(np.arange(9)))
    new[5], new[7, :4] = np.nan, np.nan
    table = pa.score_samples(unit * new, model)
    assert np.flatnonzero(table["is_flagged"]).tolist() == [3, 5]
    fitted = pa.CPModel(model.weights, [table.iloc[:3, :2].to_numpy(), *model.factors[1:]])
    expected = np.sqrt(((unit * new[:3] - fitted.to_array()) ** 2).mean(axis=(1, 2)))
    np.testing.assert_allclose(table["residual"][:3], expected, rtol=1e-6)
    assert table["residual_ratio"].median() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("has_missing", [False, True])
@pytest.mark.parametrize("others", [[], [pa.NonNegative()]])
def test_known_spectrum_stays_first_while_the_rest_is_fitted(others, has_missing, tmp_path):
    X, truth = create_data(rank=3)
    X[::3, ::4, 2] = np.nan if has_missing else X[::3, ::4, 2]
    X = xr.DataArray(X, {"sample": range(30), "nm": range(300, 314), "time": range(9)})
    known = pd.Series(500 * truth.factors[1][:, 2], range(300, 314))[::-1]
    model = pa.cp(X, 3, constraints={"all": others, "nm": pa.FixedColumns(known)})
    np.testing.assert_allclose(model.factors[1][:, 0], truth.factors[1][:, 2], atol=1e-12)
    assert pa.factor_match_score(model, truth) > 0.99
    model.save(tmp_path / "m.npz")
    np.testing.assert_array_equal(
        pa.load(tmp_path / "m.npz").constraints[1][-1].matrix[:, 0], known[::-1]
    )


def test_fit_command_takes_fewer_known_spectra_than_components(cli, tmp_path):
    X, truth = create_data(rank=3)
    np.save(tmp_path / "x.npy", X)
    pd.DataFrame(truth.factors[1][:, :2], columns=["a", "b"]).to_csv(tmp_path / "known.csv")
    options = ["--rank", 3, "--fixed", f"1={tmp_path / 'known.csv'}", "-o", tmp_path / "m.npz"]
    assert cli("fit", tmp_path / "x.npy", *options)[0] == 0
    np.testing.assert_allclose(
        pa.load(tmp_path / "m.npz").factors[1][:, :2], truth.factors[1][:, :2]
    )


def test_bootstrap_follows_the_loss_and_the_cell_weights():
    X = create_data()[0]
    is_corrupt = np.random.default_rng(1).random(X.shape) < 0.02
    corrupt = X + 20 * X.std() * is_corrupt

    def compute_mean_error(data, loss="gaussian", **weighting):
        model = pa.cp(data, 2, loss=loss, **weighting)
        return (
            pa.bootstrap_factors(data, model, resample_count=10, **weighting)
            .standard_error[1]
            .mean()
        )

    clean = compute_mean_error(X)
    assert compute_mean_error(corrupt, "huber") < 2 * clean
    assert compute_mean_error(corrupt, cell_weights=1 / (1 + 1e6 * is_corrupt)) < 2 * clean


def test_binary_sample_of_another_pattern_is_flagged():
    rng = np.random.default_rng(0)
    logits = 8 * np.einsum("i,j,k->ijk", 1 + rng.random(31), *rng.standard_normal((2, 12)))
    X = 1.0 * (rng.logistic(size=logits.shape) < logits)
    X[30] = X[30].T
    table = pa.score_samples(X[20:], pa.cp(X[:20], 1, loss="bernoulli"), threshold=1.5)
    assert np.flatnonzero(table["is_flagged"]).tolist() == [10]

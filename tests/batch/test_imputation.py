"""`impute_missing` and ``polyadic impute``."""

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.signal
import scipy.sparse
import xarray as xr
from planted import create_planted, hide_cells, reconstruct_tensor

import polyadic as pa


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


def compute_coverage(result, expected, missing_mask):
    return np.mean((abs(result.filled - expected) <= 1.96 * result.standard_error)[missing_mask])


@pytest.fixture
def labelled():
    X = hide_cells(create_planted((9, 8, 7), 2, 0.02)[0], 0.2)
    coords = {"day": pd.date_range("2024-01-01", periods=9), "site": list("abcdefgh")}
    return xr.DataArray(X, coords | {"depth": np.arange(7) + 0.5}, name="oxygen")


@pytest.mark.parametrize("gap_shape", [(30, 25, 20), (30, 25, 1)])
def test_planted_cells_are_recovered_with_calibrated_errors(gap_shape):
    X, truth = create_planted((30, 25, 20), 3, 0.1)
    missing_mask = np.broadcast_to(np.random.default_rng(1).random(gap_shape) < 0.3, X.shape)
    result, signal = pa.impute_missing(X, mask=~missing_mask), reconstruct_tensor(truth)
    assert compute_rms((result.filled - signal)[missing_mask]) < 0.5 * compute_rms(X - signal)
    assert 0.92 < compute_coverage(result, X, missing_mask) < 0.98
    np.testing.assert_array_equal(result.filled[~missing_mask], X[~missing_mask])
    np.testing.assert_array_equal(result.standard_error > 0, missing_mask)
    error = result.model.relative_error(X, mask=~missing_mask)
    assert result.model.report.relative_error == pytest.approx(error)


def test_standard_errors_follow_the_units_and_noise_of_each_column():
    rng, units = np.random.default_rng(0), np.geomspace(1e-3, 1e3, 12)
    X = rng.standard_normal((300, 2)) @ rng.standard_normal((2, 12)) + 10
    X = (X + rng.normal(0, 0.1, X.shape)) * units
    incomplete = hide_cells(X, 0.2)
    result, missing_mask = pa.impute_missing(incomplete), np.isnan(incomplete)
    assert compute_rms(((result.filled - X) / units)[missing_mask]) < 0.16
    assert 0.05 < np.median((result.standard_error / units)[missing_mask]) < 0.2


def test_autocorrelated_noise_is_predicted_from_neighbours():
    signal, rng = reconstruct_tensor(create_planted((20, 15, 60), 2)[1]), np.random.default_rng(0)
    noise = scipy.signal.lfilter([1], [1, -0.8], rng.standard_normal((20, 15, 60)))
    noise *= 0.1 * compute_rms(signal) / compute_rms(noise)
    incomplete = hide_cells(signal + noise, 0.1)
    result, missing_mask = pa.impute_missing(incomplete, 2), np.isnan(incomplete)
    assert compute_rms((result.filled - signal - noise)[missing_mask]) < 0.7 * compute_rms(noise)
    assert 0.92 < compute_coverage(result, signal + noise, missing_mask) < 0.98


@pytest.mark.parametrize("seed", range(2))
def test_missing_spectra_of_few_samples_stay_on_the_scale_of_the_data(shared, seed):
    X = np.asarray(pa.read(shared / "data" / "claus.mat"), float)
    missing_mask = np.broadcast_to(np.random.default_rng(0).random((5, 201, 1)) < 0.3, X.shape)
    with pytest.warns(pa.FitWarning, match="no observed cell"):
        result = pa.impute_missing(X, mask=~missing_mask, seed=seed)
    assert compute_rms((result.filled - X)[missing_mask]) < compute_rms(X)


def test_complete_data_is_returned_unchanged():
    X = create_planted((9, 8, 7), 2, 0.02)[0]
    result = pa.impute_missing(X, 2)
    np.testing.assert_array_equal(result.filled, X)
    assert not result.standard_error.any()


def test_missing_days_of_real_traffic(shared):
    X = scipy.io.loadmat(shared / "data" / "Hangzhou_tensor.mat")["tensor"][:, :, ::4] * 1.0
    missing_mask = np.broadcast_to(np.random.default_rng(0).random((80, 25, 1)) < 0.3, X.shape)
    incomplete = np.where(missing_mask, np.nan, X)
    result, usual_day = pa.impute_missing(incomplete), np.nanmean(incomplete, 1, keepdims=True)
    errors = [compute_rms((fill - X)[missing_mask]) for fill in (result.filled, usual_day)]
    assert errors[0] < 0.7 * errors[1]
    assert result.filled.min() >= 0
    assert 0.9 < compute_coverage(result, X, missing_mask) < 0.98


def test_containers_dtype_and_units_are_kept(labelled):
    expected = pa.impute_missing(labelled.values, 2)
    result = pa.impute_missing(labelled, 2)
    xr.testing.assert_identical(result.filled, labelled.copy(data=expected.filled))
    assert (result.model.rank, result.model.labels.dims) == (2, labelled.dims)
    scaled = pa.impute_missing(labelled.values * 2.0**-600, 2)
    np.testing.assert_array_equal(scaled.standard_error * 2.0**600, expected.standard_error)
    table = labelled[:, :, 0].astype("f4").to_pandas()
    filled = pa.impute_missing(table).filled
    pd.testing.assert_frame_equal(filled.where(table.notna()), table)
    assert filled.notna().all(axis=None)


def test_unobserved_row_is_filled_with_a_warning_and_a_wide_interval(labelled):
    labelled[:, 4] = np.nan
    with pytest.warns(pa.FitWarning, match="In site, row e has no observed cell"):
        error = pa.impute_missing(labelled).standard_error
    assert error[:, 4].mean() > 5 * error[:, 3].where(error[:, 3] > 0).mean()


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (np.full((9, 9), np.nan), "0 observed cells"),
        (np.ones((40, 1)), "two modes longer than 1"),
        (np.zeros((9, 9)), "every observed cell"),
        (np.full((9, 9), np.inf), "infinity"),
        (scipy.sparse.eye_array(30), "cannot be sparse"),
        (np.broadcast_to(1.0, (10**5,) * 3), "impute parts"),
    ],
)
def test_unsuitable_data_is_refused(X, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        pa.impute_missing(X)


@pytest.mark.parametrize("suffix", [".nc", ".npz", ".mat", ".npy", ".csv"])
def test_command_writes_each_format(cli, labelled, tmp_path, suffix):
    source, output, errors = (tmp_path / f for f in ("in.nc", f"out{suffix}", "errors.nc"))
    labelled.to_netcdf(source)
    cli("impute", source, output, "--standard-error", errors, "--rank", 2)
    expected = pa.impute_missing(labelled, 2)
    actual = pa.read_table(output, labelled.dims, "oxygen") if suffix == ".csv" else pa.read(output)
    np.testing.assert_allclose(actual, expected.filled, rtol=1e-12)
    xr.testing.assert_allclose(pa.read(errors), expected.standard_error)
    if suffix != ".npy":
        np.testing.assert_array_equal(actual["depth"], labelled["depth"])


def test_command_keeps_a_wide_table_wide(cli, labelled, tmp_path):
    table = labelled[:, :, 0].to_pandas().rename(columns={"a": "=a"})
    table.to_csv(tmp_path / "in.csv")
    cli("impute", tmp_path / "in.csv", tmp_path / "out.csv")
    actual = pd.read_csv(tmp_path / "out.csv", index_col="day")
    assert [*actual.columns[:2], actual.index[0]] == ["'=a", "b", "2024-01-01"]
    np.testing.assert_allclose(np.where(table.isna(), np.nan, actual), table, rtol=1e-12)
    assert actual.notna().all(axis=None)


@pytest.mark.parametrize("value", ["oxygen", "oxygen,double"])
def test_command_adds_the_absent_rows_of_a_long_table(cli, labelled, tmp_path, value):
    table = labelled.to_dataframe().assign(double=lambda rows: 2 * rows.oxygen)
    table.dropna().to_csv(tmp_path / "in.csv")
    options = "--modes", "day,site,depth", "--value", value
    cli("impute", tmp_path / "in.csv", tmp_path / "out.csv", *options)
    actual = pd.read_csv(tmp_path / "out.csv")
    assert list(actual) == ["day", "site", "depth", *value.split(",")]
    expected = create_planted((9, 8, 7), 2, 0.02)[0].ravel()
    assert compute_rms(actual.oxygen - expected) < 0.03 * compute_rms(expected)

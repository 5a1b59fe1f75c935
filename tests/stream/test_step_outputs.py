"""The reconstruction, residual and outlier mask of a step."""

import numpy as np
import pytest
import scipy.sparse
import xarray as xr

import polyadic as pa


def create_stream(noise=0.01, shape=(60, 9, 8), seed=0):
    rng = np.random.default_rng(seed)
    clean = np.einsum("tr,ir,jr->tij", *(rng.normal(size=(n, 2)) for n in shape))
    return clean, clean + noise * rng.normal(size=shape)


@pytest.mark.parametrize("scale", [1, 1e-90])
def test_reconstruction_and_residual_add_up_to_the_slice(tracker_class, scale):
    clean, X = (scale * array for array in create_stream())
    tracker = tracker_class(2).fit(X[:50])
    for x, expected in ((X[50], clean[50]), (X[51:], clean[51:])):
        step = tracker.update(x)
        np.testing.assert_allclose(step.reconstruction + step.residual, x)
        np.testing.assert_allclose(step.reconstruction, expected, atol=0.03 * scale)
        ratios = np.linalg.norm(step.residual, axis=(-2, -1)) / np.linalg.norm(x, axis=(-2, -1))
        np.testing.assert_allclose(ratios, step.relative_error)


def test_outlier_mask_marks_spikes_but_not_missing_cells(tracker_class):
    X = create_stream(shape=(51, 30, 40))[1]
    tracker, x = tracker_class(2).fit(X[:50]), X[50]
    x[3, 4], x[7, 1], x[0] = x[3, 4] + 0.3, x[7, 1] - 0.3, np.nan
    step = tracker.update(x)
    assert step.outlier_mask.dtype == bool
    assert np.argwhere(step.outlier_mask).tolist() == [[3, 4], [7, 1]]
    np.testing.assert_array_equal(np.isnan(step.residual), np.isnan(x))
    assert np.isfinite(step.reconstruction).all()


def test_exact_and_blank_slices_have_no_outliers(tracker_class):
    X = create_stream(noise=0)[1]
    tracker = tracker_class(2).fit(X[:50])
    for x in (X[50:], 0 * X[0], np.nan * X[0]):
        assert not tracker.update(x).outlier_mask.any()


def test_outputs_have_the_labels_and_dtype_of_filled(tracker_class):
    X = xr.DataArray(create_stream()[1].astype("float32"), dims=("time", "y", "x"))
    X = X.assign_coords(y=[*"abcdefghi"], time=range(60)).transpose("y", "time", "x")
    tracker = tracker_class(2, time_axis="time")
    warmup, step = tracker.update(X[:, :5]), tracker.update(X[:, 5:])
    assert warmup.reconstruction.isnull().all()
    assert not warmup.outlier_mask.any()
    xr.testing.assert_allclose(step.reconstruction + step.residual, X[:, 5:], atol=1e-5)
    assert step.residual.dtype == np.float32
    assert step.outlier_mask.coords.equals(step.filled().coords)


def test_sparse_slices_get_dense_outputs(general_tracker_class):
    X = create_stream()[1].clip(0)
    tracker = general_tracker_class(2, grow=True).fit(scipy.sparse.coo_array(X[:50]))
    step = tracker.update(scipy.sparse.coo_array(X[50]))
    np.testing.assert_allclose(step.reconstruction + step.residual, X[50], atol=1e-12)


def test_outliers_among_counts_are_relative_to_their_rate():
    rng = np.random.default_rng(0)
    rates = np.outer(np.geomspace(0.1, 30, 12), np.geomspace(0.1, 30, 10))
    X = rng.poisson(rates, (41, 12, 10)).astype(float)
    X[40, 0, 0] = 15
    step = pa.StreamingCP(1, loss="poisson").fit(X[:40]).update(X[40])
    assert np.argwhere(step.outlier_mask).tolist() == [[0, 0]]


def test_history_keeps_the_error_before_the_update(tracker_class):
    X = create_stream(noise=0.3)[1]
    tracker = tracker_class(2).fit(X[:5])
    components = np.einsum("ir,jr->ijr", *tracker.model.factors[1:]).reshape(-1, 2)
    expected = np.sqrt(np.linalg.lstsq(components, X[5].ravel())[1]) / np.linalg.norm(X[5])
    np.testing.assert_allclose(tracker.update(X[5]).relative_error_before_update, expected)
    np.testing.assert_allclose(tracker.history.relative_error[-1:], expected)


@pytest.mark.parametrize("missing_fraction", [0.1, 0.8])
@pytest.mark.parametrize("shape", [(52, 30, 40), (52, 5, 6, 7), (52, 300)])
@pytest.mark.parametrize("is_block", [True, False])
def test_missing_cells_get_the_least_squares_fit_of_the_others(missing_fraction, shape, is_block):
    rng = np.random.default_rng(0)
    time, *others = (rng.normal(size=(size, 2)) for size in shape)
    X = pa.CPModel(None, [time, *others]).to_array() + 1e-3 * rng.normal(size=shape)
    components = pa.CPModel(None, [np.eye(2), *others]).to_array().reshape(2, -1).T
    x, is_missing = X[51].ravel(), rng.random(len(components)) < missing_fraction
    model = components @ np.linalg.lstsq(components[~is_missing], x[~is_missing])[0]
    tracker = pa.OnlineCP(2).fit(X[:50], (None, [time[:50], *others]))
    step = tracker.update(np.where(is_missing, np.nan, x).reshape([1] * is_block + [*shape[1:]]))
    np.testing.assert_allclose(step.filled().ravel(), np.where(is_missing, model, x), atol=1e-6)

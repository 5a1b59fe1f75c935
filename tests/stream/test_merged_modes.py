"""Trackers with ``merge_modes``, against the same tracker on data that was reshaped by hand."""

import numpy as np
import pytest
import scipy.sparse
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import polyadic as pa


def create_video(shape=(70, 6, 5, 3), noise=0.01, seed=0):
    """Return time x height x width x channel data of rank 2 whose images have full rank."""
    rng = np.random.default_rng(seed)
    time, images, channels = (rng.random((*size, 2)) for size in (shape[:1], shape[1:3], shape[3:]))
    return np.einsum("tr,yxr,cr->tyxc", time, images, channels) + noise * rng.normal(size=shape)


def add_labels(X):
    coords = {"time": range(len(X)), "y": [*"abcdef"], "x": [10, 20, 30, 40, 50], "c": [*"rgb"]}
    return xr.DataArray(X, coords, attrs={"crs": "EPSG:4326"})


@pytest.mark.parametrize(
    ("axes", "time_axis", "merge_modes"),
    [
        ((0, 1, 2, 3), 0, (1, 2)),
        ((0, 1, 3, 2), 0, (1, 3)),
        ((1, 0, 2, 3), 1, (0, 2)),
        ((1, 3, 2, 0), -1, (2, 0)),
    ],
)
def test_merging_equals_reshaping(tracker_class, axes, time_axis, merge_modes):
    X = create_video()
    X[55, 2, 3] = np.nan
    permuted, reshaped = X.transpose(axes), X.reshape(70, 30, 3)
    merged = tracker_class(2, time_axis=time_axis, merge_modes=merge_modes)
    reference = tracker_class(2)
    for t in range(60):
        step, expected = merged.update(permuted.take(t, time_axis)), reference.update(reshaped[t])
    np.testing.assert_allclose(step.scores, expected.scores)
    step, expected = (
        merged.update(permuted.take(range(60, 70), time_axis)),
        reference.update(reshaped[60:]),
    )
    for actual, flat in [
        (step.filled(), reshaped[60:]),
        (step.reconstruction, expected.reconstruction),
        (step.outlier_mask, expected.outlier_mask),
        (step.expected, expected.expected),
        (merged.forecast(2), reference.forecast(2)),
        (merged.model.to_array(), reference.model.to_array()),
    ]:
        np.testing.assert_allclose(actual, flat.reshape(-1, 6, 5, 3).transpose(axes), atol=1e-9)
    assert merged.layout.shape == permuted.take(0, time_axis).shape
    assert merged.model.shape[merged.time_mode] == 70


@pytest.mark.parametrize("options", [{}, {"forgetting": 0.95}])
def test_every_tracker_merges_all_modes_of_a_slice(tracker_class, options):
    X = create_video()[..., 0]
    tracker = tracker_class(2, merge_modes=(1, 2), **options)
    errors = [tracker.update(x).relative_error[0] for x in X]
    singular_values = np.linalg.svd(X.reshape(70, 30), compute_uv=False)
    optimum = np.linalg.norm(singular_values[2:]) / np.linalg.norm(X)
    assert np.median(errors[20:]) < 1.2 * optimum
    assert tracker.model.shape == (70, 30)
    assert tracker.model.to_maps().shape == (6, 5, 2)
    assert tracker.model.relative_error(X) < 1.1 * optimum


@pytest.mark.parametrize("is_labelled", [True, False])
def test_alerts_name_the_modes_of_the_input(tracker_class, is_labelled):
    X = create_video()
    X[-1, 4, 1, 2] += 1
    X = add_labels(X).transpose("time", "y", "c", "x")
    X = X if is_labelled else X.values
    tracker = tracker_class(2, merge_modes=(1, 3)).fit(X[:-1])
    step = tracker.update(X[-1])
    expected = {"y": "e", "c": "b", "x": 20} if is_labelled else {1: 4, 2: 2, 3: 1}
    assert step.get_top_cells(1)[0].labels == tuple(expected.values())
    assert {row.mode: row.row for row in step.top_rows(3)} == expected
    assert {mode: rows[0].row for mode, rows in tracker.incidents[-1].top_rows.items()} == expected


@pytest.mark.parametrize("count", [5, 40])
def test_checkpoint_resumes_with_labels(tracker_class, count, tmp_path, assert_trackers_equal):
    X = add_labels(create_video())
    tracker = tracker_class(2, time_axis="time", merge_modes=("y", "x"))
    tracker.update(X[:count])
    tracker.save(tmp_path / "state.npz")
    resumed = pa.load(tmp_path / "state.npz")
    tracker.update(X[count:])
    step = resumed.update(X[count:].transpose("x", "c", "time", "y")[::-1])
    assert_trackers_equal(tracker, resumed)
    xr.testing.assert_allclose(step.filled(), X[count:])
    assert resumed.model.merge.attrs == {"crs": "EPSG:4326"}
    assert resumed.forecast(2).dims == X.dims


def test_merged_modes_grow(general_tracker_class):
    X = create_video()
    tracker = general_tracker_class(2, merge_modes=(1, 2), grow=True).fit(X[:30, :5, :3])
    tracker.update(X[30:45, :, :4])
    tracker.update(X[45:60])
    assert tracker.update(X[60:]).relative_error.max() < 0.15
    assert tracker.model.relative_error(X) < 0.04


@pytest.mark.parametrize("mode", ["y", "x", "c"])
@pytest.mark.parametrize("count", [10, 60])
def test_corrections_take_the_modes_of_the_input(mode, count):
    X = add_labels(create_video()).transpose("y", "c", "time", "x")
    damaged = X[:, :, :count].copy()
    damaged[{mode: 1}] = np.random.default_rng(1).uniform(0, 0.2, damaged[{mode: 1}].shape)
    damaged[:, :, 3] = 0.5
    tracker = pa.StreamingCP(2, time_axis="time", merge_modes=("y", "x"))
    tracker.update(damaged)
    tracker.drop_rows(mode, [X[mode].values[1]])
    X = X.drop_isel({mode: 1})
    step = tracker.replace_slice(3, X[:, :, 3])
    assert step.residual.dims == ("y", "c", "x")
    tracker.drop_rows(2, [5])
    tracker.update(X[:, :, count:])
    assert tracker.model.relative_error(X.drop_isel(time=5)) < 0.04


def test_start_from_a_merged_batch_model(tracker_class):
    X = create_video()
    model = pa.cp(X[:30].reshape(30, 30, 3), 2)
    tracker = tracker_class(2, merge_modes=(1, 2)).fit(X[:30], model=model)
    np.testing.assert_allclose(tracker.model.to_array().ravel(), model.to_array().ravel())


def test_sparse_slices_and_pixels_without_data():
    X = create_video()[..., 0]
    tracker = pa.OnlineCP(2, merge_modes=(1, 2), grow=True).fit(scipy.sparse.coo_array(X[:60]))
    np.testing.assert_array_equal(tracker.update(scipy.sparse.coo_array(X[60])).filled(), X[60])
    X[:, 2, 3] = np.nan
    maps = pa.OnlineCP(2, merge_modes=(1, 2)).fit(X).model.to_maps()
    assert np.argwhere(np.isnan(maps[..., 0])).tolist() == [[2, 3]]


@pytest.mark.parametrize(
    ("merge_modes", "message"),
    [((0, 1), "time mode"), ((1, 1), "different"), ((1, 7), "7"), ("yx", "two"), (1, "two")],
)
def test_invalid_modes_are_refused(tracker_class, merge_modes, message):
    with pytest.raises(ValueError, match=message):
        tracker_class(2, merge_modes=merge_modes).fit(create_video())


def test_subspace_trackers_refuse_a_merge_that_leaves_three_modes():
    with pytest.raises(ValueError, match="merge more modes"):
        pa.SDT(2, merge_modes=(1, 2)).update(np.ones((2, 3, 4, 5)))


@pytest.mark.parametrize("name", ["StreamingCP", "OnlineCP", "SDT", "RLST"])
@settings(max_examples=6)
@given(axes=st.permutations(range(4)), exponent=st.sampled_from([-100, 0, 3, 100]))
def test_mode_order_and_units_do_not_matter(name, axes, exponent):
    X, scale = create_video((40, 6, 5, 3)), 10.0**exponent
    X[35, 1, 2] += 1
    options = {"time_axis": axes.index(0), "merge_modes": (axes.index(1), axes.index(2))}
    permuted = scale * X.transpose(axes)
    trackers = getattr(pa, name)(2, merge_modes=(1, 2)), getattr(pa, name)(2, **options)
    expected, actual = (
        tracker.fit(Y.take(range(30), axis)).update(Y.take(range(30, 40), axis))
        for tracker, Y, axis in zip(trackers, (X, permuted), (0, axes.index(0)), strict=True)
    )
    residual = expected.residual.transpose(axes)
    np.testing.assert_allclose(actual.residual / scale, residual, atol=2e-3)
    assert actual.outlier_mask.transpose(np.argsort(axes))[5, 1, 2].all()

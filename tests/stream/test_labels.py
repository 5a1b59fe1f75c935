"""Labels survive a tracker exactly, and labelled inputs are matched by name and label."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from planted import create_planted

import polyadic as pa

X, TRUTH = create_planted((32, 4, 3), 2)


@pytest.mark.parametrize("first_count", [0, 30])
def test_time_zone_survives_blocks_slices_and_a_restart(tracker_class, tmp_path, first_count):
    times = pd.date_range("2024-10-26 12:00", periods=32, freq="h", tz="Europe/Oslo")
    data, tracker = xr.DataArray(X, {"time": times}, ("time", "a", "b")), tracker_class(2)
    if first_count:
        tracker.fit(data[:first_count])
    for index in range(first_count, 31):
        tracker.update(data[index])
    tracker.save(tmp_path / "state.npz")
    tracker = pa.load(tmp_path / "state.npz")
    assert tracker.update(data[31:]).filled().indexes["time"].equals(times[31:])
    pd.testing.assert_index_equal(
        tracker.model.labels.get_zoned_coords(0), pd.DatetimeIndex(times, freq=None)
    )


def test_sparse_slices_keep_their_dates(tracker_class):
    days = np.datetime64("2024-01-01", "s") + np.arange(32) * np.timedelta64(1, "D")
    labels = pa.CPModel(None, TRUTH).labels.remove_mode(0).insert_mode(0, "day", days)
    tracker = tracker_class(2)
    for day in pa.SparseTensor(np.nonzero(X), X.ravel(), X.shape, labels).slices():
        tracker.update(day)
    assert tracker.model.labels.dims[0] == "day"
    np.testing.assert_array_equal(tracker.history.times, days)


@pytest.mark.parametrize(
    ("known", "new"),
    [
        (np.array([2**62 + 1, 2**62 + 2, 5], np.int64), np.array([2**63 + 1], np.uint64)),
        (np.array(["007", "07", "7"]), np.array(["0007"])),
        (np.array([b"\xff", b"a", b"b"]), np.array([b"\xfe\x01"])),
    ],
)
def test_new_labels_are_appended_exactly(general_tracker_class, known, new):
    def label_rows(array, rows):
        return xr.DataArray(array, {"id": rows}, ("time", "id", "band"))

    tracker = general_tracker_class(2, grow=True).fit(label_rows(X[:30, :3], known))
    given = np.concatenate([new, known[::-1].astype(new.dtype)])
    step = tracker.update(label_rows(X[30:, ::-1], given))
    assert tracker.model.labels.coords[1].tolist() == [*known.tolist(), *new.tolist()]
    np.testing.assert_array_equal(step.filled(), X[30:])


def test_float32_labels_match_their_float64_originals(general_tracker_class):
    data = xr.DataArray(X, {"band": [0.1, 0.2, 0.3]}, ("time", "sensor", "band"))
    tracker = general_tracker_class(2, grow=True).fit(data[:30])
    tracker.update(data[30].assign_coords(band=np.float32([0.1, 0.2, 0.3])))
    assert tracker.model.shape == (31, 4, 3)


def test_initial_model_is_matched_by_name_and_label(tracker_class):
    coords = {"time": np.arange(32), "sensor": list("abcd"), "band": list("xyz")}
    data = xr.DataArray(X, coords)
    model = pa.cp(data[::-1, ::-1].transpose("band", "time", "sensor"), 2)
    assert tracker_class(2).fit(data, model).model.relative_error(data) < 1e-5
    with pytest.raises(ValueError, match="different labels in sensor"):
        tracker_class(2).fit(data.assign_coords(sensor=list("abce")), model)


def test_slice_with_other_mode_names_is_refused(tracker_class):
    data = xr.DataArray(X, dims=("time", "sensor", "band"))
    with pytest.raises(ValueError, match="rename 'site'"):
        tracker_class(2).fit(data).update(data[0].rename(sensor="site"))


def test_declared_missing_cells_are_imputed(tracker_class):
    is_stored = np.random.default_rng(0).random(X.shape) > 0.1
    data = pa.SparseTensor(np.nonzero(is_stored), X[is_stored], X.shape, absent="missing")
    assert tracker_class(2).fit(data).model.relative_error(X) < 1e-3


def test_smooth_uses_uneven_coordinates(general_tracker_class):
    """A factor that is linear in the coordinate has no curvature, whatever the spacing."""
    wavelengths = np.array([1.0, 2, 3, 4, 20, 21, 22, 23])
    values = np.einsum("t,i,j->tij", TRUTH[0][:, 0], TRUTH[1][:, 0], wavelengths)
    data = xr.DataArray(values, {"band": wavelengths}, ("time", "sensor", "band"))
    tracker = general_tracker_class(1, constraints={"band": pa.Smooth(1.0)}).fit(data[:20])
    tracker.update(data[20:])
    assert tracker.model.relative_error(data) < 0.005

"""`replace_slice`, `replace_range`, `drop_rows` and `set_rank`, against the corrected data."""

import datetime

import numpy as np
import pandas as pd
import pytest
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st
from planted import create_planted

import polyadic as pa

OPTIONS = {
    "plain": {},
    "warmup": {"warmup": 1000},
    "forgetting": {"forgetting": 0.95},
    "window": {"window": 30},
    "nonnegative": {"constraints": pa.NonNegative()},
    "incomplete": {},
    "sparse": {"grow": True},
}


def create_stream(shape=(90, 9, 8), rank=3):
    rng = np.random.default_rng(0)
    return np.einsum("tr,ir,jr->tij", *(rng.random((size, rank)) ** 3 for size in shape))


def convert_slice(x, kind):
    if kind == "sparse":
        return pa.SparseTensor(np.nonzero(x), x[x != 0], x.shape)
    rng = np.random.default_rng(int(abs(x.sum()) * 1e6))
    return np.where(rng.random(x.shape) < 0.1, np.nan, x) if kind == "incomplete" else x


def track_slices(X, kind="plain", rank=3, **options):
    tracker = pa.StreamingCP(rank, **OPTIONS[kind], **options)
    for x in X:
        tracker.update(convert_slice(x, kind))
    return tracker


def compute_error(tracker, X):
    return np.linalg.norm(tracker.model.to_array() - X) / np.linalg.norm(X)


@pytest.mark.parametrize("kind", OPTIONS)
def test_replaced_slices_leave_no_trace(kind):
    X = create_stream()
    wrong, times = X.copy(), [3, 40, 41, 75, 89]
    wrong[times] = X[times] * np.array([0, 3, 0.5, 2, 0])[:, None, None]
    wrong[75] += 0 if kind == "sparse" else 0.2 * np.eye(9, 8)
    tracker = track_slices(wrong, kind)
    assert compute_error(tracker, X) > 0.1
    steps = [tracker.replace_slice(t, convert_slice(X[t], kind)) for t in times]
    assert [step.index for step in steps] == times
    assert compute_error(tracker, X) < 0.02


@pytest.mark.parametrize("kind", OPTIONS)
@pytest.mark.parametrize("mode", [0, 1, 2])
def test_dropped_rows_are_forgotten_and_the_stream_continues(kind, mode):
    X = create_stream()
    tracker = track_slices(X[:70], kind)
    tracker.drop_rows(mode, [1, -2])
    X = np.delete(X, [1, 68 if mode == 0 else -2], mode)
    assert compute_error(tracker, X[:-20]) < 0.02
    for x in X[-20:]:
        tracker.update(convert_slice(x, kind))
    assert compute_error(tracker, X) < 0.02
    assert len(tracker.history.anomaly) == tracker.slices == len(X)


@pytest.mark.parametrize("kind", OPTIONS)
def test_a_higher_rank_is_reached_and_a_lower_one_is_fitted(kind):
    X = create_stream((200, 9, 8), 4)
    tracker = track_slices(X[:50], kind, rank=2)
    tracker.set_rank(4)
    for x in X[50:]:
        step = tracker.update(convert_slice(x, kind))
    assert (tracker.rank, tracker.model.rank, step.scores.shape) == (4, 4, (1, 4))
    start = 50 if kind in ("sparse", "incomplete") else 0  # Their past was stored at rank 2.
    assert np.linalg.norm((tracker.model.to_array() - X)[start:]) < 0.05 * np.linalg.norm(X)
    tracker.set_rank(2)
    assert compute_error(tracker, X) < 1.25 * pa.cp(X, 2).report.relative_error


def test_set_rank_keeps_the_order_of_the_strongest_components():
    rng = np.random.default_rng(0)
    A, B = (np.linalg.qr(rng.standard_normal((size, 3)))[0] for size in (9, 8))
    tracker = track_slices(np.einsum("tr,ir,jr->tij", rng.normal(size=(60, 3)) * [9, 1, 4], A, B))
    before = tracker.model
    kept = np.sort(np.argsort(-before.weights)[:2])
    for rank in (2, 3):
        tracker.set_rank(rank)
        cosines = (tracker.model.factors[1][:, :2] * before.factors[1][:, kept]).sum(axis=0)
        np.testing.assert_allclose(cosines, 1, atol=0.01)


@pytest.mark.parametrize("operation", ["replace", "drop_slices", "drop_rows"])
def test_a_component_that_modelled_the_wrong_data_is_reused(operation):
    X = create_planted((120, 12, 10), 3, noise=0.1)[0]
    wrong, times = X.copy(), np.arange(5, 120, 10)
    wrong[times, 4] += 6 * X.std() * np.arange(10)
    tracker = track_slices(wrong)
    if operation == "replace":
        for t in times:
            tracker.replace_slice(t, X[t])
    else:
        mode, rows = (0, times) if operation == "drop_slices" else (1, 4)
        tracker.drop_rows(mode, rows)
        X = np.delete(X, rows, mode)
    assert compute_error(tracker, X) < 1.02 * pa.cp(X, 3).report.relative_error


@settings(max_examples=20)
@given(st.data(), st.sampled_from([*OPTIONS]))
def test_any_sequence_of_corrections_survives_a_checkpoint(tmp_path, data, kind):
    pool = create_stream((200, 6, 5), 2) * (np.arange(200) % 7 > 0)[:, None, None]
    times = [*range(data.draw(st.sampled_from([2, 24, 60])))]
    tracker = track_slices(pool[times], kind, rank=2)
    operations = st.sampled_from(["range", "range", "row", "slice", "update", "rank", "load"])
    for operation in data.draw(st.lists(operations, max_size=6)):
        index, source = data.draw(st.integers(0, len(times) - 1)), data.draw(st.integers(0, 99))
        if operation == "range":
            stop, count = min(index + source % 3, len(times)), data.draw(st.sampled_from([1, 90]))
            times[index:stop] = range(source, source + count)
            tracker.replace_range(index, stop, convert_slice(pool[source:][:count], kind))
        elif operation == "row" and pool.shape[1] > 4:
            tracker.drop_rows(1, source % 4)
            pool = np.delete(pool, source % 4, 1)
        elif operation == "slice" and len(times) > 2:
            tracker.drop_rows(0, index)
            del times[index]
        elif operation == "update":
            tracker.update(convert_slice(pool[source], kind))
            times.append(source)
        elif operation == "rank":
            tracker.set_rank(2 + source % 2)
        elif operation == "load":
            tracker.save(tmp_path / "state.npz")
            expected, tracker = tracker.model.to_array(), pa.load(tmp_path / "state.npz")
            np.testing.assert_array_equal(tracker.model.to_array(), expected)
    if pool[times].any():
        assert compute_error(tracker, pool[times]) < (0.2 if kind == "incomplete" else 0.03)


def test_forgetting_and_window_weigh_a_replacement_by_its_age():
    X = create_stream(rank=1)
    intruder = 10 * X.max(axis=0) * (1 + np.arange(8) % 2)
    for options in ({"forgetting": 0.7}, {"window": 30}):
        tracker = track_slices(X, rank=1, **options)
        tracker.replace_slice(5, intruder / 10)
        np.testing.assert_allclose(tracker.model.to_array()[-30:], X[-30:], atol=1e-3)
        tracker.replace_slice(-1, intruder / 10)
        assert abs(tracker.model.to_array()[-30:-1] - X[-30:-1]).max() > 1e-3


def create_labelled_stream():
    times = pd.date_range("2024-03-01", periods=40, freq="D", tz="Europe/Oslo")
    coords = {"site": [*"abcdefghi"], "day": times, "nm": 400 + 10 * np.arange(8)}
    return xarray.DataArray(create_stream((40, 9, 8)).swapaxes(0, 1), coords, [*coords])


@pytest.mark.parametrize("warmup", [20, 100])
def test_times_and_rows_are_found_by_label(warmup):
    X = create_labelled_stream()
    tracker = pa.StreamingCP(3, time_axis="day", warmup=warmup)
    tracker.update(X)
    label = X.indexes["day"][4]
    forms = ["2024-03-05", datetime.date(2024, 3, 5), label, label.to_datetime64(), 4, -36]
    X[:, 4] *= 2
    assert {tracker.replace_slice(time, X[::-1, 4].T).index for time in forms} == {4}
    tracker.replace_slice(X["day"][4], X[:, 4].values)
    tracker.drop_rows("site", {"b", "e"})
    tracker.drop_rows("nm", 410)
    tracker.drop_rows(2, [0])
    tracker.drop_rows("day", X["day"][:2])
    tracker.drop_rows(1, np.arange(38) == 37)
    X = X.drop_sel(site=["b", "e"], nm=[400, 410])[:, 2:-1]
    assert compute_error(tracker, X.values) < 0.01
    for mode, name in enumerate(X.dims):
        assert [*tracker.model.labels.get_zoned_coords(mode)] == [*X.indexes[name]]


def test_a_replacement_may_bring_new_rows():
    X = create_labelled_stream()
    tracker = pa.StreamingCP(3, time_axis="day", grow=True).fit(X[:8])
    tracker.replace_slice(7, X[:, 7])
    np.testing.assert_allclose(tracker.model.to_array()[:, 7], X[:, 7], atol=0.02)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("replace_slice", (40, np.ones((9, 8))), "day has no row 40"),
        ("replace_slice", ("2025-01-01", np.ones((9, 8))), "day has no row 2025-01-01"),
        ("replace_slice", (3, np.ones((9, 7))), "expected a slice of shape"),
        ("replace_slice", (3, np.ones((9, 2, 8))), "x holds 2"),
        ("replace_slice", (3, np.full((9, 8), np.inf)), "infinity|too large"),
        ("replace_slice", (3, create_labelled_stream()[:, 4]), "x has the time label"),
        ("replace_range", (3, 2, np.ones((9, 8))), "stop"),
        ("drop_rows", ("site", ["a", "z"]), "site has no row z"),
        ("drop_rows", ("site", slice(None)), "keep at least one"),
        ("drop_rows", ("site", [True]), "needs 9 values"),
        ("drop_rows", ("nm", 1.5), "nm has no row 1.5"),
        ("drop_rows", ("depth", 0), "no mode 'depth'"),
        ("set_rank", (0,), "rank"),
        ("update", (create_labelled_stream()[:, 4],), "already has a slice at 2024-03-04T23"),
    ],
)
@pytest.mark.parametrize("warmup", [20, 100])
def test_a_refused_correction_changes_nothing(tmp_path, warmup, method, arguments, message):
    tracker = pa.StreamingCP(3, time_axis="day", warmup=warmup)
    tracker.update(create_labelled_stream())
    expected = tracker.model.to_array()
    with pytest.raises(ValueError, match=message):
        getattr(tracker, method)(*arguments)
    tracker.save(tmp_path / "state.npz")
    np.testing.assert_array_equal(pa.load(tmp_path / "state.npz").model.to_array(), expected)


def test_without_history_only_rows_and_rank_can_change():
    X = create_stream()
    tracker = track_slices(X, rank=2, keep_history=False)
    tracker.set_rank(3)
    tracker.drop_rows(1, 0)
    assert compute_error(tracker, X[-1:, 1:]) < 0.01
    for method, arguments in (("replace_slice", (89, X[0, 1:])), ("drop_rows", (0, 89))):
        with pytest.raises(ValueError, match="keep_history=True"):
            getattr(tracker, method)(*arguments)


def test_a_fixed_factor_keeps_its_rows_and_rank():
    tracker = track_slices(create_stream(), constraints={1: pa.Fixed(np.eye(9, 3))})
    tracker.drop_rows(2, 0)
    with pytest.raises(ValueError, match="Fixed"):
        tracker.drop_rows(1, 0)
    with pytest.raises(ValueError, match=r"9.*3"):
        tracker.set_rank(4)
    assert (tracker.model.shape, tracker.rank) == ((90, 9, 7), 3)


@pytest.mark.parametrize("tracker_class", [pa.OnlineCP, pa.SDT, pa.RLST])
def test_other_trackers_refuse_corrections(tracker_class):
    tracker = tracker_class(2).fit(X := create_stream())
    for name, arguments in {
        "replace_slice": (0, X[0]),
        "drop_rows": (1, 0),
        "set_rank": (3,),
    }.items():
        with pytest.raises(ValueError, match=f"{name}.*use StreamingCP"):
            getattr(tracker, name)(*arguments)

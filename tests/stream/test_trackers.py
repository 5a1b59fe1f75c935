"""The contract of every tracker."""

import pickle
import tracemalloc

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from planted import compute_min_congruence, create_planted, hide_cells, reconstruct_tensor

import polyadic as pa

X, TRUTH = create_planted((240, 11, 10), 3, noise=0.05)
CLEAN = reconstruct_tensor(TRUTH)
NOISE = np.linalg.norm(X - CLEAN, axis=(1, 2)) / np.linalg.norm(X, axis=(1, 2))


def start_tracker(tracker_class, **options):
    return tracker_class(3, **options).fit(X[:40])


def test_planted_stream_is_recovered(tracker_class, feed_slices):
    tracker = start_tracker(tracker_class)
    feed_slices(tracker, X[40:])
    assert tracker.model.shape == X.shape
    assert tracker.model.relative_error(X) < 0.051
    assert compute_min_congruence(tracker.model.factors, TRUTH) > 0.998
    np.testing.assert_allclose([np.linalg.norm(f, axis=0) for f in tracker.model.factors], 1)


def test_a_step_reports_its_own_residual(tracker_class):
    tracker = start_tracker(tracker_class)
    before = tracker.model.factors[1:]
    step = tracker.update(X[40])
    # StreamingCP's model is refitted when it is read, but its step has waited for a merge.
    factors = before if tracker_class is pa.StreamingCP else tracker.model.factors[1:]
    error = np.linalg.norm(X[40] - reconstruct_tensor([step.scores, *factors])) / np.linalg.norm(
        X[40]
    )
    assert (step.index, step.scores.shape, step.anomaly.shape) == (40, (1, 3), (1,))
    np.testing.assert_allclose(step.relative_error, [error], rtol=1e-8)


def test_update_alone_completes_the_warm_up(tracker_class):
    tracker = tracker_class(3)
    steps = [tracker.update(x) for x in X[:60]]
    assert [step.ready for step in steps] == [False] * 19 + [True] * 41
    assert np.isnan(steps[0].scores).all()
    assert tracker.model.relative_error(X[:60]) < 0.055


def test_has_a_model_while_it_warms_up(tracker_class, feed_slices):
    tracker = tracker_class(3)
    with pytest.raises(ValueError, match="no data yet"):
        _ = tracker.model
    feed_slices(tracker, X[:8])
    assert "warming up: 8 of 20" in repr(tracker)
    assert tracker.model.relative_error(X[:8]) < np.linalg.norm((X - CLEAN)[:8]) / np.linalg.norm(
        X[:8]
    )


def test_chooses_its_rank_in_the_warm_up(tracker_class, feed_slices):
    tracker = tracker_class("auto")
    feed_slices(tracker, X[:60])
    assert tracker.rank == tracker.model.rank == 3
    assert compute_min_congruence(tracker.model.factors[1:], TRUTH[1:]) > 0.99


def test_starts_from_a_model_as_it_is(tracker_class):
    factors = [TRUTH[0][:40].copy(), TRUTH[1].copy(), TRUTH[2].copy()]
    tracker = tracker_class(3).fit(X[:40], model=(np.ones(3), factors))
    np.testing.assert_allclose(tracker.model.to_array(), CLEAN[:40], atol=1e-12)
    tracker.update(X[40:80])
    np.testing.assert_array_equal(factors[1], TRUTH[1])
    with pytest.raises(ValueError, match="tracker needs shape"):
        tracker.fit(X[:39], model=(None, factors))


@pytest.mark.parametrize("axis", [1, 2, -1])
def test_time_may_be_any_axis(tracker_class, axis):
    moved = tracker_class(3, time_axis=axis).fit(np.moveaxis(X[:40], 0, axis))
    moved.update(X[40])
    assert moved.update(np.moveaxis(X[41:80], 0, axis)).scores.shape == (39, 3)
    assert moved.model.relative_error(np.moveaxis(X[:80], 0, axis)) < 0.052


def test_components_keep_their_order_and_sign(tracker_class, feed_slices):
    tracker = start_tracker(tracker_class, forgetting=0.98)
    first = tracker.model.factors[1:]
    scores = feed_slices(tracker, X[40:], "scores")
    for old, new in zip(first, tracker.model.factors[1:], strict=True):
        assert np.diag(old.T @ new).min() > 0.99
    rows = (tracker.model.factors[0] * tracker.model.weights)[40:]
    assert np.linalg.norm(scores - rows) < 0.02 * np.linalg.norm(rows)


def test_reading_the_model_changes_nothing(tracker_class, feed_slices, assert_trackers_equal):
    read, unread = start_tracker(tracker_class), start_tracker(tracker_class)
    for x in X[40:90]:
        read.update(x)
        assert read.model.rank == 3
    feed_slices(unread, X[40:90])
    assert_trackers_equal(read, unread)


@given(exponent=st.sampled_from([-200, -12, 12, 200]), seed=st.integers(0, 1))
def test_units_do_not_matter(tracker_class, feed_slices, exponent, seed):
    data, scale = hide_cells(X[:70], 0.1 * seed), 10.0**exponent
    plain, scaled = tracker_class(3).fit(data[:40]), tracker_class(3).fit(data[:40] * scale)
    anomalies = feed_slices(scaled, data[40:] * scale, "anomaly")
    np.testing.assert_allclose(anomalies, feed_slices(plain, data[40:], "anomaly"), atol=0.02)
    np.testing.assert_allclose(scaled.model.to_array() / scale, plain.model.to_array(), atol=1e-2)


def make_read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        make_read_only,
        np.ndarray.tolist,
        lambda x: x.astype(np.int16),
        lambda x: x.astype(">f8"),
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    ],
)
def test_storage_does_not_matter(tracker_class, feed_slices, assert_trackers_equal, convert):
    integers = np.round(100 * X[:60])
    plain, other = tracker_class(3), tracker_class(3)
    feed_slices(plain, integers)
    feed_slices(other, map(convert, integers))
    assert_trackers_equal(plain, other)


def test_float32_gives_float32(tracker_class):
    tracker = tracker_class(3).fit(X[:40].astype(np.float32))
    step = tracker.update(X[40].astype(np.float32))
    assert step.scores.dtype == step.filled().dtype == tracker.model.factors[1].dtype == np.float32


def test_labels_reach_the_model_and_align_the_rows(tracker_class):
    times = np.datetime64("2024-01-01") + np.arange(80)
    coords = {"day": times, "sensor": list("abcdefghijk"), "band": np.arange(10) / 4}
    data = xr.DataArray(X[:80], coords).transpose("sensor", "day", "band")
    tracker = tracker_class(3, time_axis="day").fit(data.isel(day=slice(40)))
    for day in range(40, 80):
        shuffled = data.isel(day=day, sensor=np.random.default_rng(day).permutation(11))
        step = tracker.update(shuffled.transpose("band", "sensor"))
    xr.testing.assert_allclose(step.filled(), data.isel(day=79, drop=True))
    assert tracker.model.labels.dims == data.dims
    np.testing.assert_array_equal(tracker.model.labels.coords[1], times)
    assert tracker.model.relative_error(data) < 0.052


@pytest.mark.parametrize(
    "time", [("Time", np.arange(30)), ("day", np.datetime64("2024-01-01") + np.arange(30))]
)
def test_a_first_update_that_is_labelled_with_time_is_a_block(general_tracker_class, time):
    data = xr.DataArray(X[:30], [time, ("row", np.arange(11)), ("column", np.arange(10))])
    assert general_tracker_class(3).update(data).scores.shape == (30, 3)
    assert general_tracker_class(3, order=4).update(data).scores.shape == (1, 3)


def test_forgetting_follows_a_drift(tracker_class, feed_slices):
    other = create_planted((240, 11, 10), 3, seed=1)[1]
    fraction = np.linspace(0, 0.6, 240)
    drift = np.array(
        [
            reconstruct_tensor(
                [TRUTH[0][[t]], *(a + s * b for a, b in zip(TRUTH[1:], other[1:], strict=True))]
            )[0]
            for t, s in enumerate(fraction)
        ]
    )
    errors = [
        feed_slices(tracker_class(3, forgetting=rate).fit(drift[:20]), drift[20:])[-50:].mean()
        for rate in (0.9, 1.0)
    ]
    assert errors[0] < 0.3 * errors[1]


def test_memory_is_constant_without_history(tracker_class, feed_slices):
    tracker, sizes = start_tracker(tracker_class, keep_history=False), []
    tracemalloc.start()
    for _ in range(2):
        for _ in range(4):
            feed_slices(tracker, X[:192], "anomaly")
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    # The history of those slices would take 43 kB at the least.
    assert sizes[1] - sizes[0] < 15_000
    tracker.update(X[:7])
    assert tracker.model.relative_error(X[:7]) < 0.07
    assert list(tracker.history.index) == list(range(tracker.slices - 7, tracker.slices))


# Missing data


def test_fills_in_missing_cells(tracker_class):
    observed = hide_cells(X, 0.3)
    tracker = tracker_class(3).fit(observed[:40])
    filled = np.array([tracker.update(x).filled() for x in observed[40:]])
    missing_mask = np.isnan(observed[40:])
    np.testing.assert_array_equal(filled[~missing_mask], X[40:][~missing_mask])
    assert np.linalg.norm((filled - CLEAN[40:])[missing_mask]) < 0.03 * np.linalg.norm(
        CLEAN[40:][missing_mask]
    )


def test_error_counts_observed_cells_and_a_masked_array_is_nan(tracker_class):
    x = hide_cells(X[40], 0.4)
    step = start_tracker(tracker_class).update(x)
    masked = start_tracker(tracker_class).update(
        np.ma.masked_equal(np.nan_to_num(x, nan=-9999), -9999)
    )
    noise = np.linalg.norm((X - CLEAN)[40][~np.isnan(x)]) / np.sqrt(np.nansum(x**2))
    assert 0.85 * noise < step.relative_error[0] < 1.15 * noise
    np.testing.assert_array_equal(masked.scores, step.scores)


@pytest.mark.parametrize(
    "missing_index",
    [np.s_[60, 3, 4], np.s_[60], np.s_[60:140], np.s_[0], np.s_[:, 2], np.s_[:100, 2]],
    ids=["cell", "slice", "outage", "first slice", "dead sensor", "late sensor"],
)
def test_missing_data_does_not_degrade_later_fits(tracker_class, feed_slices, missing_index):
    data = X.copy()
    data[missing_index] = np.nan
    tracker = tracker_class(3, forgetting=0.97)
    errors = feed_slices(tracker, data)
    assert np.isfinite(errors[25:]).all()
    assert np.isfinite(tracker.history.anomaly).all()
    assert np.median(errors[-40:] / NOISE[-40:]) < 1.2


@pytest.mark.parametrize("options", [{"forgetting": 0.5}, {"forgetting": 0.9}, {"window": 20}])
def test_recovers_after_a_long_outage(tracker_class, feed_slices, options):
    if tracker_class is pa.OnlineCP and "window" in options:
        options = {}
    tracker = start_tracker(tracker_class, **options)
    assert not feed_slices(tracker, np.zeros((600, 11, 10))).any()
    assert not tracker.update(np.zeros((2000, 11, 10))).scores.any()
    assert np.median(feed_slices(tracker, X[40:100])) < 0.07


def test_blank_slices_neither_end_the_warm_up_nor_fill_the_memory(tracker_class, feed_slices):
    data, blank = create_planted((40, 100, 100), 3)[0], np.zeros((100, 100))
    tracker = tracker_class(3).fit(np.zeros((5, 100, 100)))
    assert not tracker.model.to_array().any()
    feed_slices(tracker, data[:10])
    tracemalloc.start()
    feed_slices(tracker, [blank] * 100)
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert grown < 5 * blank.nbytes
    assert not tracker.ready
    errors = tracker.update(np.array([data[10], blank, *data[11:30]])).relative_error
    assert max(*errors, *feed_slices(tracker, data[30:])) < 1e-6
    expected = np.insert(data, [0] * 5 + [10] * 100 + [11], 0, axis=0)
    assert tracker.model.relative_error(expected) < 1e-6


def test_a_warm_up_that_cannot_fit_in_memory_is_refused_at_once(tracker_class):
    with pytest.raises(ValueError, match="shorter warmup"):
        tracker_class(3, warmup=10**12).update(X[0])


def test_orthogonal_columns(tracker_class, feed_slices):
    factors = [TRUTH[0][:80], np.eye(11, 3), np.eye(10, 3)]
    data = reconstruct_tensor(factors)
    tracker = tracker_class(3).fit(data[:20], model=(None, [factors[0][:20], *factors[1:]]))
    assert feed_slices(tracker, data[20:]).max() < 1e-12


@pytest.mark.parametrize("data", [np.ones((60, 3, 4)), CLEAN[:60, :1], CLEAN[:60, :2, :1]])
def test_an_excess_rank_fits_exactly(tracker_class, feed_slices, data):
    assert feed_slices(tracker_class(4).fit(data[:30]), data[30:]).max() < 1e-5


# Bad input


@pytest.mark.parametrize("observed", [10, 40], ids=["warming up", "running"])
def test_bad_input_leaves_the_state_untouched(
    tracker_class, feed_slices, assert_trackers_equal, observed
):
    tracker, reference = tracker_class(3), tracker_class(3)
    feed_slices(tracker, X[:observed])
    late = X[:3].copy()
    late[2, 0, :2] = np.nan, -np.inf
    for bad, cause in [
        (X[0].T, "expected a slice of shape"),
        (X[0, 0], "expected a slice of shape"),
        (np.zeros((12, 10)), "expected a slice of shape"),
        (X[:0], "no cells"),
        (np.where(X[0] > 1, np.inf, X[0]), "infinity"),
        (late, "infinity"),
        (X[0] * 1j, "complex"),
        (X[0].astype(str), "text"),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            tracker.update(bad)
    with pytest.raises(ValueError, match="infinity"):
        tracker.fit(late)
    feed_slices(tracker, X[observed:80])
    feed_slices(reference, X[:80])
    assert_trackers_equal(tracker, reference)


def test_a_slice_that_would_overflow_is_refused(tracker_class, feed_slices, assert_trackers_equal):
    tracker, reference = start_tracker(tracker_class), start_tracker(tracker_class)
    for bad in (X[0] * 1e200, hide_cells(X[0], 0.2) * 1e200):
        with pytest.raises(ValueError, match="too large"):
            tracker.update(bad)
    for instance in (tracker, reference):
        feed_slices(instance, X[40:60])
    assert_trackers_equal(tracker, reference)


def test_a_misplaced_time_axis_is_named(tracker_class):
    with pytest.raises(ValueError, match=r"time axis seems to be 2.*time_axis"):
        start_tracker(tracker_class).update(np.moveaxis(X[40:45], 0, 2))


@pytest.mark.parametrize("shape", [(11, 10), (5, 11, 10), (70, 70)])
def test_the_caller_may_reuse_its_buffer(tracker_class, assert_trackers_equal, shape):
    tracker, reference, given = (
        tracker_class(3, order=3),
        tracker_class(3, order=3),
        np.empty(shape),
    )
    data = create_planted((60, *shape[-2:]), 3, noise=0.05)[0]
    data[::7, 2, 3] = np.nan
    for block in data.reshape(-1, *shape):
        given[:] = block
        step, expected = tracker.update(given), reference.update(block.copy())
        np.testing.assert_array_equal(given, block)
        given[:] = 1e6
        np.testing.assert_array_equal(step.relative_error, expected.relative_error)
        step.scores[:] = step.anomaly[:] = step.filled()[:] = 1e6
    assert_trackers_equal(tracker, reference)


@pytest.mark.parametrize(
    ("tracker_name", "options"),
    [
        ("OnlineCP", {"window": 10}),
        ("OnlineCP", {"published": True}),
        ("StreamingCP", {"published": True}),
        ("SDT", {"constraints": pa.NonNegative()}),
        ("SDT", {"order": 4}),
        ("RLST", {"grow": True}),
    ],
)
def test_an_unsupported_option_is_refused(tracker_name, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        getattr(pa, tracker_name)(3, **options)


@pytest.mark.parametrize(
    "options",
    [{"rank": 0}, {"rank": 2.5}, {"forgetting": 0}, {"forgetting": 1.1}, {"absent": "nan"}],
)
def test_a_bad_option_is_named(tracker_class, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        tracker_class(**{"rank": 3, **options})


# Alerts


def test_a_burst_raises_an_alert_that_names_its_rows(tracker_class, feed_slices):
    tracker = start_tracker(tracker_class)
    baseline = feed_slices(tracker, X[40:200], "anomaly")
    assert abs(np.median(baseline)) < 0.5
    assert np.mean(baseline > 5) < 0.02
    x = X[200].copy()
    x[7, 2] += 1.5
    step = tracker.update(x)
    assert step.anomaly[0] > max(baseline.max(), 10)
    assert {(row.mode, row.row) for row in step.top_rows(2)} == {(1, 7), (2, 2)}
    assert sum(row.share for row in step.top_rows(21)) == pytest.approx(2)


def test_a_high_volume_slice_raises_no_alert(tracker_class, feed_slices):
    level = np.tile([1, 1, 3, 30.0], 60)[:, None, None]
    counts = np.random.default_rng(0).poisson(
        10 * level * reconstruct_tensor([abs(f) + 0.3 for f in TRUTH])
    )
    anomalies = feed_slices(tracker_class(3).fit(counts[:80]), counts[80:], "anomaly")
    assert np.median(anomalies[3::4]) < 1.5


# Restarts


@pytest.mark.parametrize("stop", [0, 7, 53])
@pytest.mark.parametrize("options", [{}, {"forgetting": 0.9, "keep_history": False}])
def test_a_checkpoint_resumes_bit_for_bit(
    tracker_class, feed_slices, assert_trackers_equal, tmp_path, stop, options
):
    data, tracker = hide_cells(X[:130], 0.005), tracker_class(3, **options)
    for x in data[:stop]:
        tracker.update(x)
    tracker.metadata["note"] = [1, "é"]
    tracker.save(tmp_path / "state.npz")
    resumed, pickled = pa.load(tmp_path / "state.npz"), pickle.loads(pickle.dumps(tracker))
    assert (type(resumed), resumed.metadata) == (tracker_class, tracker.metadata)
    expected = feed_slices(tracker, data[stop:], "scores")
    for copy in (resumed, pickled):
        np.testing.assert_array_equal(feed_slices(copy, data[stop:], "scores"), expected)
        assert_trackers_equal(copy, tracker)


# Options and resources


def test_fit_selects_an_automatic_rank_again(tracker_class, tmp_path):
    tracker = tracker_class("auto").fit(create_planted((40, 12, 11), 2, noise=0.01)[0])
    assert tracker.rank == 2
    tracker.save(tmp_path / "state.npz")
    resumed = pa.load(tmp_path / "state.npz")
    assert resumed.rank == 2
    assert resumed.fit(create_planted((40, 12, 11), 4, noise=0.01)[0]).rank == 4


@pytest.mark.parametrize(("name", "value"), [("rank", 6), ("forgetting", 0.5), ("window", 9)])
def test_changing_an_option_is_refused(tracker_class, name, value):
    with pytest.raises(AttributeError, match=f"{name}={value}.*new tracker"):
        setattr(tracker_class(3), name, value)


def test_step_shares_no_memory_with_the_history(tracker_class):
    tracker = tracker_class(3)
    steps = [tracker.update(x) for x in X[:22]][19:]
    expected = [(step.scores, step.anomaly, step.relative_error) for step in steps]
    history = tracker._state.history
    history.scores.array[:] = history.statistics.array[:] = 0
    np.testing.assert_equal([(s.scores, s.anomaly, s.relative_error) for s in steps], expected)


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
def test_memory_limit_below_the_peak_refuses_the_first_slice(
    tracker_class, monkeypatch, missing_fraction
):
    data = hide_cells(create_planted((24, 150, 140), 2, noise=0.05)[0], missing_fraction)

    def run_stream():
        tracker = tracker_class(2)
        for x in data:
            tracker.update(x)
        return tracker.model

    run_stream()  # Loads the compiled code.
    tracemalloc.start()
    run_stream()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    monkeypatch.setattr("polyadic.checks.get_memory_limit", lambda: peak)
    with pytest.raises(ValueError, match="GB of memory"):
        tracker_class(2).update(data[0])


def test_sparse_growth_beyond_memory_is_refused(general_tracker_class):
    tracker = general_tracker_class(3, grow=True).fit(
        pa.SparseTensor(np.nonzero(X), X.ravel(), X.shape)
    )
    with pytest.raises(ValueError, match="GB of memory"):
        tracker.update(pa.SparseTensor([[0], [0]], [1.0], (10**12, 10)))
    assert tracker.model.shape == X.shape

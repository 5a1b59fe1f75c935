"""Periods, seasonal alerts, incidents and forecasts, on streams with a planted cycle."""

import copy
import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from planted import create_planted
from scipy.io import loadmat
from scipy.signal import lfilter

import polyadic as pa
from polyadic.stream.period import find_period

WEEK = 168
HOURS = pd.date_range("2024-01-01", periods=9 * WEEK, freq="h")


def create_rates(hours=HOURS):
    """Return the mean counts of three daily peaks, of which weekends change the mixture."""
    rng, hour = np.random.default_rng(0), hours.hour.to_numpy()[:, None]
    weekend = np.where(hours.day_of_week.to_numpy()[:, None] > 4, [0.3, 1.0, 0.8], 1)
    scores = (0.05 + np.exp(-((hour - [8, 13, 18]) ** 2) / 12)) * weekend
    rates = np.einsum("tr,ir,jr->tij", scores, rng.gamma(2, 3, (9, 3)), rng.gamma(2, 1, (8, 3)))
    return rates * rng.lognormal(0, 0.3, (9, 8))


RATES = create_rates()
COUNTS = np.random.default_rng(1).poisson(RATES).astype(float)


def label_slices(counts, hours=HOURS):
    coords = {"hour": hours[: len(counts)], "origin": list("abcdefghi"), "dest": list("stuvwxyz")}
    return xr.DataArray(counts, coords)


def start_tracker(tracker_class=pa.OnlineCP, count=4 * WEEK, **options):
    tracker = tracker_class(3, **options).fit(COUNTS[:48])
    tracker.update(COUNTS[48:count])
    return tracker


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


@pytest.mark.parametrize("coefficients", [[1], [1, -0.9], [1, -1]])
def test_noise_and_random_walks_have_no_period(coefficients):
    rng = np.random.default_rng(0)
    for count in (30, 200, 1500):
        assert find_period(lfilter([1], coefficients, rng.normal(size=(count, 4)), 0)) is None


def test_a_week_is_found_after_the_warm_up(tracker_class, feed_slices):
    tracker = tracker_class(3)
    feed_slices(tracker, COUNTS[:WEEK], "anomaly")
    assert tracker.detected_period == 24
    anomalies = feed_slices(tracker, COUNTS[WEEK : 5 * WEEK], "anomaly")
    assert tracker.detected_period == WEEK
    assert np.mean(anomalies[2 * WEEK :] > 5) < 0.02


def test_a_signed_cycle_is_not_mistaken_for_its_half():
    angle = 2 * np.pi * np.arange(330) / 30
    X = np.einsum("t,i,j->tij", np.sin(angle), [1, -2, 3], [2, 1.0])
    X += np.random.default_rng(0).normal(0, 0.05, X.shape)
    tracker = pa.OnlineCP(1).fit(X[:300])
    assert tracker.detected_period == 30
    assert compute_rms(tracker.forecast(30) - X[300:]) < 0.1


@pytest.mark.parametrize("period", [0, 1, "daily", 2.5, 10**9])
def test_an_invalid_period_is_refused(period):
    with pytest.raises((ValueError, TypeError), match="period"):
        pa.OnlineCP(3, period=period)


@pytest.mark.parametrize("period", [None, 12])
def test_a_given_period_is_kept(period):
    assert start_tracker(period=period).detected_period == period


def test_volume_changes_and_a_silent_row_raise_alerts(tracker_class):
    tracker = start_tracker(tracker_class, count := 4 * WEEK + 13)
    x, row = COUNTS[count], COUNTS[count].sum(axis=1).argmax()
    for factor in (0, 0.25, 0.5, 2, 3):
        step = copy.deepcopy(tracker).update(factor * x)
        assert step.anomaly[0] > 5
        assert step.incidents[0].direction == ("up" if factor > 1 else "down")
    step = copy.deepcopy(tracker).update(x * (np.arange(9) != row)[:, None])
    assert step.anomaly[0] > 5
    assert step.incidents[0].top_rows[1][0].row == row
    assert [cell.labels[0] for cell in step.get_top_cells(2)] == [row, row]
    for missing in (np.arange(9) == row, np.ones(9, bool)):
        assert copy.deepcopy(tracker).update(np.where(missing[:, None], np.nan, x)).anomaly[0] < 5


def test_a_collapse_is_one_incident_and_is_learned():
    tracker, start, stop = start_tracker(count=5 * WEEK + 10), 5 * WEEK + 10, 7 * WEEK + 10
    collapsed = np.random.default_rng(2).poisson(RATES[start:stop] / 20)
    alerts = tracker.update(collapsed).anomaly > 5
    assert alerts[:12].all()
    assert alerts[4 * 24 :].mean() < 0.05
    assert tracker.forecast(24).sum() < 0.15 * RATES[stop : stop + 24].sum()
    assert np.mean(tracker.update(COUNTS[stop:]).anomaly[48:] > 5) < 0.02
    incident = max(tracker.incidents, key=lambda incident: incident.alert_count)
    assert (incident.start, incident.direction, incident.is_lasting) == (start, "down", True)
    assert abs(incident.end - stop) < 12


def test_a_small_lasting_shift_is_an_incident_without_alerts():
    days = pd.date_range("2024-01-01", periods=100)
    counts = np.random.default_rng(0).poisson(create_rates(days + pd.Timedelta("9h")))
    counts[:, 2, :3] = 0
    counts[70:, 2, :3] = 1
    (shift,) = (i for i in pa.OnlineCP(3).fit(label_slices(counts, days)).incidents if i.is_lasting)
    assert (shift.start, shift.direction, shift.alert_count) == (days[70], "up", 0)
    assert (shift.observed, shift.expected) == (30, 0)
    assert [row.row for row in shift.top_rows["origin"]] == ["c"]
    assert {row.row for row in shift.top_rows["dest"]} == set("stu")


def test_the_forecast_beats_last_week_and_is_the_next_expectation(tracker_class):
    tracker = start_tracker(tracker_class, count := 5 * WEEK + 96)
    forecast, actual = tracker.forecast(72), COUNTS[count : count + 72]
    last_week = COUNTS[count - WEEK : count - WEEK + 72]
    assert compute_rms(forecast - actual) < 0.85 * compute_rms(last_week - actual)
    step = tracker.update(actual[0])
    tracker.update(COUNTS[count + 1 : count + 2 * WEEK])
    np.testing.assert_array_equal(step.expected, forecast[0])


def test_a_holiday_is_not_expected_again():
    counts = COUNTS[: 5 * WEEK].copy()
    counts[4 * WEEK : 4 * WEEK + 24] = COUNTS[5 * 24 : 6 * 24] / 2
    forecast = pa.OnlineCP(3).fit(counts).forecast(24)
    assert compute_rms(forecast - RATES[:24]) < 0.1 * compute_rms(RATES[:24])


@pytest.mark.parametrize("max_size", [2000, 1000])
def test_slices_too_large_for_weekly_profiles_are_forecast_by_their_scores(monkeypatch, max_size):
    """The first limit allows the profiles of one day, and the second none."""
    monkeypatch.setattr("polyadic.stream.season._MAX_PROFILE_SIZE", max_size)
    forecast = start_tracker().forecast(WEEK)
    limit = 0.12 if max_size == 2000 else 0.35
    assert compute_rms(forecast - RATES[:WEEK]) < limit * compute_rms(RATES[:WEEK])


def test_without_a_period_a_random_walk_is_forecast_at_its_last_value():
    walk = 50 + np.random.default_rng(0).normal(size=400).cumsum()
    tracker = pa.OnlineCP(1, time_axis=2).fit(np.multiply.outer(np.ones((2, 2)), walk))
    assert tracker.forecast(3).shape == (2, 2, 3)
    assert tracker.forecast(1)[0, 0, 0] == pytest.approx(walk[-1], abs=0.5)


def test_labels_keep_the_phase_across_gaps_and_daylight_saving():
    hours = pd.date_range("2024-02-20", periods=6 * WEEK + 24, freq="h", tz="Europe/Oslo")
    rates = create_rates(hours)
    data = label_slices(np.random.default_rng(0).poisson(rates), hours)[:-24]
    data = data.drop_isel(hour=[*range(200, 205), *range(700, 731)])
    tracker = pa.OnlineCP(3, time_axis="hour").fit(data[: 3 * WEEK])
    assert np.mean(tracker.update(data[3 * WEEK :]).anomaly > 5) < 0.02
    forecast = tracker.forecast(24)
    assert forecast.dims == data.dims
    assert list(forecast.indexes["hour"]) == list(hours[-24:])
    assert compute_rms(forecast.values - rates[-24:]) < 0.1 * compute_rms(rates[-24:])


@pytest.mark.parametrize("frequency", ["MS", "ME", "QS", "D", "W", "15min"])
@pytest.mark.parametrize("zone", [None, "America/New_York"])
def test_future_labels_follow_the_calendar(frequency, zone):
    times = pd.date_range("2024-02-05", periods=40, freq=frequency, tz=zone)
    tracker = pa.OnlineCP(1).fit(label_slices(COUNTS[:30], times))
    assert list(tracker.forecast(10).indexes["hour"]) == list(times[30:])


def test_sparse_slices_are_scored_and_forecast(feed_slices):
    tracker = pa.OnlineCP(3, grow=True)
    feed_slices(tracker, map(scipy.sparse.coo_array, COUNTS[: 3 * WEEK + 12]), "anomaly")
    assert tracker.layout.sparse
    assert compute_rms(tracker.forecast(24) - RATES[12:36]) < 0.15 * compute_rms(RATES[12:36])
    assert tracker.update(scipy.sparse.coo_array((9, 8))).anomaly[0] > 5


def test_a_block_and_single_slices_and_a_checkpoint_agree(tmp_path, feed_slices):
    counts = COUNTS[: 4 * WEEK].copy()
    counts[500:530] /= 5
    block, single = (pa.StreamingCP(3).fit(counts[:48]) for _ in range(2))
    block.update(counts[48:510])
    feed_slices(single, counts[48:510])
    np.testing.assert_allclose(block.forecast(24), single.forecast(24), rtol=0.05, atol=0.5)
    single.save(tmp_path / "state.npz")
    resumed = pa.load(tmp_path / "state.npz")
    np.testing.assert_array_equal(
        *(feed_slices(t, counts[510:], "anomaly") for t in (single, resumed))
    )
    np.testing.assert_array_equal(single.forecast(200), resumed.forecast(200))
    assert single.incidents == resumed.incidents != []


def test_the_state_follows_corrections():
    counts = COUNTS[: 4 * WEEK].copy()
    counts[[516, 540]] = 0
    tracker = pa.StreamingCP(3).fit(counts)
    assert {516, 540} <= {incident.start for incident in tracker.incidents}
    assert tracker.replace_slice(516, COUNTS[516]).anomaly[0] < 5
    assert tracker.replace_slice(564, COUNTS[564] / 3).anomaly[0] > 5
    tracker.drop_rows(0, range(10))
    tracker.drop_rows(1, [0, 4, 5])
    tracker.set_rank(4)
    assert {i.start for i in tracker.incidents} & {506, 530, 554} == {530, 554}
    rates, counts = (np.delete(a[4 * WEEK : 5 * WEEK], [0, 4, 5], 1) for a in (RATES, COUNTS))
    assert compute_rms(tracker.forecast(WEEK) - rates) < 0.12 * compute_rms(rates)
    assert np.mean(tracker.update(counts).anomaly > 5) < 0.03


@pytest.mark.parametrize(
    ("index", "value"),
    [
        (np.s_[100:130, 2, 3], -9999),
        (np.s_[100:, 2], 65535),
        (np.s_[5:15, 2, 3], -9999),
        (np.s_[100:300], -9999),
        (np.s_[100:110], 1e4 * np.random.default_rng(0).normal(size=(10, 12, 11))),
    ],
)
def test_sentinels_and_outliers_do_not_damage_the_factors(tracker_class, feed_slices, index, value):
    clean = create_planted((400, 12, 11), 3, noise=0.05)[0]
    X, tracker = clean.copy(), tracker_class(3)
    X[index] = value
    feed_slices(tracker, X, "anomaly")
    assert tracker.update(clean[-20:]).relative_error.mean() < 0.08


def test_the_commands_show_the_same_incident_and_forecast(tmp_path, cli):
    counts = COUNTS[: 4 * WEEK].copy()
    counts[3 * WEEK + 10 : 3 * WEEK + 15] = 0
    label_slices(counts).to_netcdf(source := tmp_path / "trips.nc", engine="scipy")
    state, table, page = (tmp_path / name for name in ("state.npz", "next.csv", "page.html"))
    arguments = "track", source, "--rank", 3, "--period", 168, "--checkpoint", state, "--json"
    _, lines, summary = cli(*arguments)
    records = {i["id"]: i for x in lines.splitlines() for i in json.loads(x).get("incidents", [])}
    incidents = pa.load(state).incidents
    assert [(r["start_index"], r["end_index"]) for r in records.values()] == [
        (incident.start_index, incident.end_index) for incident in incidents
    ]
    cli("report", state, "-o", page)
    for text in (summary, page.read_text("utf-8")):
        assert "2024-01-22 10:00 to 2024-01-22 14:00" in text
    cli("forecast", state, "--steps", 24, "-o", table)
    forecast = pa.read_table(table, ["hour", "origin", "dest"], "forecast")
    xr.testing.assert_allclose(forecast, pa.load(state).forecast(24))


def test_taxi_trips_raise_few_alerts_and_are_forecast(shared):
    X = np.moveaxis(loadmat(shared / "data" / "NYC_tensor.mat")["tensor"], 2, 0).astype(float)
    tracker, errors = pa.StreamingCP(10).fit(X[:WEEK]), []
    for hour in range(WEEK, len(X), 24):
        errors.append(tracker.forecast(24) - X[hour : hour + 24])
        tracker.update(X[hour : hour + 24])
    assert np.mean(tracker.history.anomaly[504:] > 5) < 0.02
    assert compute_rms(errors[28:]) < 0.85 * compute_rms(X[840:] - X[840 - WEEK : -WEEK])


def test_flights_show_the_blizzard_and_the_routes_from_laguardia(shared):
    table = pd.read_csv(shared / "data" / "flights.csv.zip", usecols=[1, 2, 3, 12, 13])
    table = table[(table.month < 4) & table.dep_time.notna()]
    table["date"] = pd.to_datetime(table[["month", "day"]].assign(year=2013))
    counts = table.groupby(["date", "origin", "dest"]).size().to_xarray().fillna(0)
    tracker = pa.StreamingCP(3, time_axis="date")
    for day in counts:
        tracker.update(day)
    incidents = {(str(i.start)[:10], i.direction): i for i in tracker.incidents}
    assert incidents["2013-02-08", "down"].alert_count >= 2
    (launch,) = (
        incident
        for (start, direction), incident in incidents.items()
        if "2013-03-01" <= start < "2013-03-08" and direction == "up"
        if incident.top_rows["origin"][0].row == "LGA"
    )
    assert {"CVG", "GSO"} <= {row.row for row in launch.top_rows["dest"]}


def test_replacing_an_outage_restores_the_forecast():
    rates = 100 + 50 * np.sin(2 * np.pi * np.arange(400) / 24)
    X = np.random.default_rng(0).poisson(rates[:, None, None] * np.ones((5, 4))).astype(float)
    outage_hours, tracker = [336, 360, 384], pa.StreamingCP(2, period=24)
    for hour, x in enumerate(X):
        tracker.update(x * (hour not in outage_hours))
    assert tracker.forecast(9)[8].mean() < 50
    for hour in outage_hours:
        tracker.replace_slice(hour, X[hour])
    assert tracker.forecast(9)[8].mean() == pytest.approx(100, rel=0.1)

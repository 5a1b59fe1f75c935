"""Alerts under a varying level, the merging of incidents, and forecasts that adapt to a stream."""

from copy import deepcopy

import numpy as np
import pytest

import polyadic as pa
from polyadic.stream.period import find_period

WEEK = 168
HOURS = np.arange(7 * WEEK)
IS_WEEKEND = HOURS // 24 % 7 > 4
VOLUMES = 0.1 + np.exp(-((HOURS % 24 - np.where(IS_WEEKEND, 15, 12)) ** 2) / 40)
RATES = VOLUMES[:, None, None] * np.outer(np.arange(4, 10), np.arange(6, 11))
COUNTS = np.random.default_rng(0).poisson(RATES).astype(float)
NOON = 4 * WEEK + 12


def create_tracker(counts):
    tracker = pa.StreamingCP(2, period=WEEK).fit(counts[:48])
    tracker.update(counts[48:])
    return tracker


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


def create_counts_with_daily_levels():
    rng = np.random.default_rng(1)
    levels = rng.lognormal(0, 0.4, len(HOURS) // 24).repeat(24)
    return rng.poisson(RATES * levels[:, None, None]).astype(float)


def test_half_and_double_volumes_alert_although_daily_levels_vary_more():
    counts, alerts = create_counts_with_daily_levels(), []
    tracker = create_tracker(counts[:NOON])
    for hour in range(NOON, NOON + 20 * 24, 24):
        alerts += [deepcopy(tracker).update(f * counts[hour]).anomaly[0] > 5 for f in (0.5, 2)]
        tracker.update(counts[hour : hour + 24])
    assert np.mean(alerts) >= 0.95
    assert np.mean(tracker.history.anomaly[2 * WEEK :] > 5) < 0.02


def test_a_week_is_found_despite_changes_of_the_level():
    levels = np.array([1, 3, 9]).repeat(WEEK)
    volumes = np.sqrt(np.random.default_rng(0).poisson(1000 * VOLUMES[: 3 * WEEK] * levels))
    assert find_period(volumes[:, None]) == (WEEK, 24)


def test_the_forecast_follows_a_timetable_that_changes():
    rng = np.random.default_rng(0)
    days = [rng.poisson(RATES[:24] / 20)]
    for _ in range(41):  # A twentieth of the entries change each day, and stay changed.
        days.append(
            np.where(rng.random(days[0].shape) < 0.05, rng.poisson(RATES[:24] / 20), days[-1])
        )
    forecast = create_tracker(np.concatenate(days[:-1]).astype(float)).forecast(24)
    assert compute_rms(forecast - days[-1]) < 0.6 * compute_rms(days[-8] - days[-1])


def test_a_holiday_in_the_first_week_is_not_expected_again():
    counts = COUNTS[: 2 * WEEK].copy()
    counts[:24] = COUNTS[:24, ::-1] / 2
    forecast = create_tracker(counts).forecast(24)
    assert compute_rms(forecast - RATES[:24]) < 0.13 * compute_rms(RATES[:24])


def test_a_holiday_and_an_outage_on_the_next_day_are_not_forecast_to_last():
    counts = COUNTS[: NOON + 36].copy()
    counts[NOON - 12 : NOON + 12] /= 2
    counts[NOON + 23 : NOON + 26] = 0
    tracker = create_tracker(counts)
    volumes = tracker.forecast(48).sum(axis=(1, 2))
    np.testing.assert_allclose(volumes, RATES[len(counts) :][:48].sum(axis=(1, 2)), rtol=0.15)
    assert not any(incident.is_lasting for incident in tracker.incidents)


def test_a_short_outage_on_three_days_is_no_level_shift():
    counts = COUNTS[: 5 * WEEK].copy()
    for day in range(3):
        counts[NOON + 24 * day :][:3] = 0
    counts[NOON + 47] = 0
    incidents = create_tracker(counts).incidents
    assert [i.start for i in incidents] == [NOON, NOON + 24, NOON + 47]
    assert not any(incident.is_lasting for incident in incidents)


def test_consecutive_alerts_within_a_level_shift_are_one_incident():
    counts, start = COUNTS[: NOON + 120].copy(), NOON + 96
    counts[NOON:] /= 5
    counts[start : start + 4] *= 20
    shift, peak = create_tracker(counts).incidents
    assert (shift.start, shift.direction, shift.is_lasting) == (NOON, "down", True)
    assert shift.end > start + 12
    assert (peak.start, peak.end, peak.direction, peak.alert_count) == (start, start + 3, "up", 4)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_an_incident_shrinks_and_ends_as_its_slices_are_replaced(order):
    counts, remaining = COUNTS[: NOON + 24].copy(), {NOON, NOON + 1, NOON + 2}
    counts[sorted(remaining)] = 0
    tracker = create_tracker(counts)
    for offset in order:
        (incident,) = tracker.incidents
        assert (incident.start, incident.end) == (min(remaining), max(remaining))
        assert incident.alert_count == len(remaining)
        tracker.replace_slice(NOON + offset, COUNTS[NOON + offset])
        remaining.remove(NOON + offset)
    assert tracker.incidents == []


def test_a_weak_cycle_is_found_after_many_days():
    noise = np.random.default_rng(0).normal(size=len(HOURS))
    values = 20 + noise + 0.95 * np.sin(2 * np.pi * HOURS / 24)
    assert find_period(values[:, None]) == (24, 24)


def test_a_lasting_halving_is_one_incident_until_it_ends():
    counts = COUNTS.copy()
    counts[NOON : NOON + 2 * WEEK] /= 2
    (incident,) = create_tracker(counts[: NOON + 2 * WEEK + 48]).incidents
    assert (incident.start, incident.direction, incident.is_lasting) == (NOON, "down", True)
    assert incident.end == NOON + 2 * WEEK - 1
    assert incident.observed == pytest.approx(counts[NOON : NOON + 2 * WEEK].sum(), rel=0.03)
    assert incident.expected == pytest.approx(RATES[NOON : NOON + 2 * WEEK].sum(), rel=0.03)


def test_an_outage_and_a_later_collapse_do_not_outvote_the_ordinary_weeks():
    counts, start = COUNTS[: 6 * WEEK + 60].copy(), 4 * WEEK
    counts[3 * WEEK + 60] = 0
    counts[start : start + 2 * WEEK] /= 5
    step = create_tracker(counts).update(COUNTS[len(counts)])
    assert step.anomaly[0] < 5
    assert step.expected.sum() == pytest.approx(RATES[60].sum(), rel=0.1)


def test_a_weekly_event_is_learned():
    counts = np.concatenate([COUNTS, COUNTS[: 2 * WEEK]])
    counts[3 * WEEK + 60 :: WEEK] *= 3
    alerts = create_tracker(counts).history.anomaly[3 * WEEK + 60 :: WEEK] > 5
    assert alerts[0]
    assert not alerts[4:].any()


def test_the_forecast_of_counts_is_not_negative():
    counts = np.random.default_rng(0).poisson(RATES[: 4 * WEEK] / 100).astype(float)
    assert create_tracker(counts).forecast(WEEK).min() >= 0


def test_the_recovery_from_a_collapse_raises_no_alert():
    X = RATES * np.random.default_rng(0).normal(1, 0.1, RATES.shape)
    X[NOON : NOON + 2 * WEEK] /= 5
    assert (create_tracker(X).history.anomaly[NOON + 2 * WEEK :] < 5).all()


def test_the_timeline_of_a_complex_stream_shows_magnitudes():
    X = COUNTS[:100] * np.exp(0.3j * HOURS[:100, None, None])
    axes = pa.OnlineCP(1).fit(X).plot().axes[0]
    assert "|component 0|" in [axes.get_ylabel(), *(text.get_text() for text in axes.texts)]


def test_the_summary_counts_corrections(tmp_path, cli):
    (source := tmp_path / "slices").mkdir()
    arguments = "track", source, "--rank", 1, "--checkpoint", tmp_path / "state.npz"
    for index in {*range(40)} - {20}:
        np.save(source / f"{index:02}.npy", COUNTS[index])
    cli(*arguments)
    np.save(source / "20.npy", COUNTS[20])
    assert "after 39 in its checkpoint, inserted 1" in cli(*arguments)[1]

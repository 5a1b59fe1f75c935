"""Alerts, incidents and forecasts of hourly streams, and corrections beside a batch fit."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

import polyadic as pa
from benchmarks import data
from benchmarks.harness import print_header, print_row
from polyadic.kernels.arrays import HostArray

TRACKER_CLASSES = pa.StreamingCP, pa.OnlineCP, pa.SDT, pa.RLST
VOLUME_FACTORS = {"zero": 0, "quarter": 0.25, "half": 0.5, "double": 2, "triple": 3}


class Stream(NamedTuple):
    """Time-first ``slices``, the number of them in a day, and the daytime indices within a day."""

    name: str
    slices: HostArray
    day_length: int
    daytime: range


def count_flights(frequency: str, modes: Sequence[str]) -> HostArray:
    """Return the scheduled flights in each interval, in UTC, and each cell of ``modes``."""
    table = pd.read_csv(data.DATA / "flights.csv.zip", usecols=["time_hour", *modes])
    times = pd.to_datetime(table["time_hour"]).dt.floor(frequency)
    indices = [((times - times.min()) // pd.Timedelta(1, frequency)).to_numpy()]
    indices += [pd.factorize(table[mode], sort=True)[0] for mode in modes]
    return np.asarray(scipy.sparse.coo_array((np.ones(len(table)), indices)).toarray())


def load_taxis() -> Stream:
    return Stream("NYC taxis", np.moveaxis(data.load_nyc(), 2, 0).copy(), 24, range(8, 22))


def load_streams() -> Iterator[Stream]:
    """Yield the real streams that the seasonal model was tuned on."""
    yield load_taxis()
    metro = data.load_hangzhou().reshape(80, 25 * 18, 6)
    yield Stream("Hangzhou metro", np.moveaxis(metro, 1, 0), 18, range(2, 16))
    bikes = data.load_oslo()[:, 0, 4:10].reshape(18, 15, -1)
    yield Stream("Oslo bikes, a week per month", np.moveaxis(bikes, 2, 0), 24, range(8, 22))
    yield Stream("flights by hour", count_flights("h", ["origin", "dest"])[:2400], 24, range(2, 15))


def measure_stream(tracker: pa.Tracker, stream: Stream, probe_interval: int = 11) -> list[Any]:
    """Return a table row, measured from the third week on."""
    _, X, day, daytime = stream
    week, alerts, errors = 7 * day, [], []
    tracker.fit(X[:week]).update(X[week : 2 * week])
    for t, x in enumerate(X[2 * week :], 2 * week):
        if t % day in daytime and t % probe_interval == 0:
            silent = x.copy()
            silent[x.reshape(len(x), -1).sum(axis=1).argmax()] = 0
            probes = *(factor * x for factor in VOLUME_FACTORS.values()), silent
            alerts.append([deepcopy(tracker).update(probe).anomaly[0] > 5 for probe in probes])
        if t % day == 0 and t + day <= len(X):
            errors.append([tracker.forecast(day), X[t - week :][:day]] - X[t : t + day])
        tracker.update(x)
    own, naive = (np.linalg.norm([pair[k] for pair in errors]) for k in range(2))
    rates = *np.mean(alerts, axis=0), np.mean(tracker.history.anomaly[2 * week :] > 5)
    return [*(f"{rate:.1%}" for rate in rates), float(own / naive)]


def measure_alerts(tracker_classes: Sequence[type[pa.Tracker]]) -> None:
    """Alert rates of changed daytime slices and of ordinary ones, and the forecast a day ahead."""
    titles = *VOLUME_FACTORS, "silent row", "ordinary", "forecast RMSE / last week's"
    print_header("stream", "tracker", *titles)
    for stream in load_streams():
        for tracker_class in tracker_classes:
            cells = measure_stream(tracker_class(10), stream, 11 if len(stream.slices) > 500 else 5)
            print_row(stream.name, tracker_class.__name__, *cells)


def measure_collapse() -> None:
    """NYC taxis, of which a twentieth remain for two weeks."""
    print_header("tracker", "alerts", "incidents with an alert", "slices in the longest one")
    X, start, stop = load_taxis().slices, 850, 850 + 336
    X[start:stop] = np.random.default_rng(0).binomial(X[start:stop].astype(int), 0.05)
    for tracker_class in TRACKER_CLASSES:
        tracker = tracker_class(10).fit(X[:168])
        for x in X[168:]:
            tracker.update(x)
        spans = [
            incident.end_index - incident.start_index + 1
            for incident in tracker.incidents
            if incident.alert_count and incident.start_index < stop and incident.end_index >= start
        ]
        alert_count = int(np.sum(tracker.history.anomaly[start:stop] > 5))
        print_row(tracker_class.__name__, alert_count, len(spans), max(spans))


def measure_corrected_errors(X: HostArray, convert: Callable[[HostArray], Any]) -> list[float]:
    """Return the error of each corrected model at rank 8, divided by that of a batch fit."""

    def track_slices(tracker: pa.StreamingCP, slices: HostArray) -> pa.StreamingCP:
        for x in slices:
            tracker.update(convert(x))
        return tracker

    def compute_error(model: pa.CPModel, target: HostArray) -> float:
        return float(np.linalg.norm(model.to_array() - target))

    rng, is_sparse = np.random.default_rng(0), convert is not np.asarray
    times, rows = (rng.choice(size, size // 10, replace=False) for size in X.shape[:2])
    trackers = []
    for wrong in (X[times] * 3, X[times, ::-1, ::-1]):
        corrupted = X.copy()
        corrupted[times] = wrong
        trackers.append(track_slices(pa.StreamingCP(8, grow=is_sparse), corrupted))
        for time in times:
            trackers[-1].replace_slice(time, convert(X[time]))
    growing = track_slices(pa.StreamingCP(4, grow=is_sparse), X[: len(X) // 2])
    growing.set_rank(8)
    trackers.append(track_slices(growing, X[len(X) // 2 :]))
    reduced, kept = track_slices(pa.StreamingCP(8, grow=is_sparse), X), np.delete(X, rows, axis=1)
    reduced.drop_rows(1, rows)
    batch_error = compute_error(pa.cp(X, 8), X)
    ratios = [compute_error(tracker.model, X) / batch_error for tracker in trackers]
    return [*ratios, compute_error(reduced.model, kept) / compute_error(pa.cp(kept, 8), kept)]


def measure_corrections() -> None:
    """A tenth of the slices replaced, the rank raised from 4 halfway, a tenth of rows dropped."""
    print_header("data", "tripled slices", "reversed slices", "set_rank", "dropped rows")
    flights = count_flights("D", ["dest", "carrier"])
    for name, X, convert in (
        ("NYC taxis", load_taxis().slices, np.asarray),
        ("flights, day x dest x carrier", flights, np.asarray),
        ("the same, kept sparse", flights, scipy.sparse.coo_array),
    ):
        print_row(name, *(f"{ratio:.3f}" for ratio in measure_corrected_errors(X, convert)))


CASES: dict[str, Callable[[], None]] = {
    "rates": lambda: measure_alerts(TRACKER_CLASSES[:1]),
    "trackers": lambda: measure_alerts(TRACKER_CLASSES[1:]),
    "collapse": measure_collapse,
    "corrections": measure_corrections,
}

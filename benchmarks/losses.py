"""Poisson, Huber and weighted fits against pyttb and GenTen. A peer runs once per case."""

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np

import polyadic as pa
from benchmarks import data
from benchmarks.harness import print_header, print_row, run_in_genten_process, time_call
from polyadic.kernels.arrays import HostArray
from polyadic.tensors import sparse_loss

#: Neither peer stops by itself in useful time, so both are capped where their gains level off.
CP_APR_DENSE = {"maxiters": 25, "maxinneriters": 10}
CP_APR_SPARSE = {"maxiters": 60, "maxinneriters": 2}
GCP = {"type": "poisson", "sampling": "stratified", "hash": True, "printitn": 0}
GCP_SGD = GCP | {"rate": 3e-3, "gnzs": 1500, "gzs": 2500, "epochiters": 600, "maxiters": 10}
#: Dense counts are sampled uniformly, which is three times as fast, and need a larger step.
GCP_SGD_DENSE = GCP_SGD | {"sampling": "uniform", "rate": 3e-2, "gnzs": 4000, "maxiters": 20}
ONLINE_GCP = GCP | {"streaming-solver": "sgd", "gnzs": 300, "gzs": 300, "fnzs": 300, "fzs": 300}
ONLINE_GCP |= {"maxiters": 1, "epochiters": 10, "window-method": "reservoir", "window-size": 10}


def load_flights(*columns: str) -> pa.SparseTensor:
    """Return the number of flights for each combination of ``columns``."""
    import pandas as pd

    table = pd.read_csv(data.DATA / "flights.csv.zip")
    day = pd.to_datetime(table[["year", "month", "day"]]).dt.day_of_year - 1
    table = table.assign(day=day, week=day // 7, slot=24 * day + table.hour)
    table = table[list(columns)].dropna()
    coords = np.array([pd.factorize(table[column], sort=True)[0] for column in columns])
    return pa.SparseTensor(coords, np.ones(len(table)), (coords.max(axis=1) + 1).tolist())


load_five_way_flights = partial(load_flights, "origin", "dest", "carrier", "hour", "day")
#: The data and rank of each case. The search was tuned on the first four.
COUNT_CASES: dict[str, tuple[Callable[[], Any], int]] = {
    "nyc": (data.load_nyc, 10),
    "oslo": (data.load_oslo, 10),
    "flights5": (load_five_way_flights, 10),
    "flights3": (partial(load_flights, "tailnum", "dest", "week"), 10),
    "nyc-rank5": (data.load_nyc, 5),
    "oslo-rank20": (data.load_oslo, 20),
    "hangzhou": (data.load_hangzhou, 10),
    "flight-numbers": (partial(load_flights, "flight", "dest", "month"), 10),
}


def _to_sparse(X: Any) -> pa.SparseTensor:
    return pa.SparseTensor(np.nonzero(X), X[X != 0], X.shape) if isinstance(X, np.ndarray) else X


def _to_pyttb(X: Any) -> Any:
    import pyttb

    if isinstance(X, np.ndarray):
        return pyttb.tensor(X)
    return pyttb.sptensor(X.coords.T.astype(np.int64), X.values[:, None].copy(), X.shape)


def _to_genten(X: Any) -> Any:
    import pygenten
    from pygenten.helpers import make_gt_tensor

    if isinstance(X, np.ndarray):
        return make_gt_tensor(_to_pyttb(X), copy=True)
    coords = np.ascontiguousarray(X.coords.T, np.int64)
    return pygenten.Sptensor(X.shape, coords, X.values[:, None].copy(), copy=True)


def _from_genten(model: Any, order: int) -> pa.CPModel:
    factors = [np.array(model[mode]) for mode in range(order)]
    return pa.CPModel(np.array(model.weights), factors, loss="poisson")


def _run_cp_apr(X: Any, rank: int) -> tuple[float, pa.CPModel]:
    import pyttb

    rng = np.random.default_rng(0)
    start = pyttb.ktensor([rng.random((size, rank)) for size in X.shape])
    limits = CP_APR_DENSE if isinstance(X, np.ndarray) else CP_APR_SPARSE
    fit = partial(pyttb.cp_apr, _to_pyttb(X), rank, "mu", init=start, printitn=0, **limits)
    seconds, (model, *_) = time_call(fit, 1)
    return seconds, pa.CPModel(model.weights, model.factor_matrices, loss="poisson")


def _run_gcp_sgd(X: Any, rank: int) -> tuple[float, pa.CPModel]:
    import pygenten

    options = GCP_SGD_DENSE if isinstance(X, np.ndarray) else GCP_SGD
    fit = partial(pygenten.solvers.gcp_sgd, _to_genten(X), rank=rank, **options)
    seconds, (model, *_) = time_call(fit, 1)
    return seconds, _from_genten(model, X.ndim)


def compare_poisson(load: Callable[[], Any], rank: int) -> None:
    """Seconds and deviance in thousands. Each peer gets its faster layout."""
    print_header("layout", "cp_apr", "gcp_sgd", "polyadic", "speed-up", "deviance ratio")
    X = load()
    peers = [_run_cp_apr(X, rank), run_in_genten_process(_run_gcp_sgd, X, rank)]
    times, deviances = zip(*((t, m.compute_deviance(X)) for t, m in peers), strict=True)
    texts = [f"{t:.1f} / {d / 1e3:,.1f}" for t, d in zip(times, deviances, strict=True)]
    layouts = {"dense": X} if isinstance(X, np.ndarray) else {}
    for layout, counts in (layouts | {"sparse": _to_sparse(X)}).items():
        seconds, model = time_call(partial(pa.cp, counts, rank, loss="poisson"), budget=60)
        deviance = model.compute_deviance(X)
        ours, ratio = f"{seconds:.2f} / {deviance / 1e3:,.1f}", deviance / min(deviances)
        print_row(layout, *texts, ours, min(times) / seconds, f"{ratio:.4f}")


def _run_online_gcp(X: pa.SparseTensor, start: pa.CPModel) -> tuple[float, pa.CPModel]:
    import pygenten
    import pyttb
    from pygenten.helpers import make_gt_ktensor

    count = start.shape[-1]
    slices = [_to_genten(X[:, :, :, :, t : t + 1]) for t in range(count, X.shape[-1])]
    factors = [(f * start.weights ** (1 / X.ndim)) for f in start.factors]
    model = make_gt_ktensor(pyttb.ktensor(factors), copy=True)
    rates = ONLINE_GCP | {"rate": 0.1}, ONLINE_GCP | {"rate": 1e-4}
    arguments = slices, _to_genten(X[:, :, :, :, :count]), model, *rates
    track = partial(pygenten.online_gcp, *arguments, rank=start.rank, **ONLINE_GCP)
    seconds, (model, *_) = time_call(track, 1)
    return seconds / len(slices), _from_genten(model, X.ndim)


def compare_poisson_stream(rank: int = 10, count: int = 30) -> None:
    """Milliseconds per day of the five-way flights, and the deviance of those days."""
    print_header("batch", "online_gcp", "StreamingCP", "speed-up", "deviance ratio to batch")
    X, times = load_five_way_flights(), []
    start = pa.cp(X[:, :, :, :, :count], rank, loss="poisson")
    slices = [X[:, :, :, :, t] for t in range(count, X.shape[-1])]
    for _ in range(3):
        tracker = pa.StreamingCP(rank, time_axis=-1, loss="poisson").fit(
            X[:, :, :, :, :count], start
        )
        begin = time.perf_counter()
        for x in slices:
            tracker.update(x)
        times.append((time.perf_counter() - begin) / len(slices))
    peer_seconds, peer = run_in_genten_process(_run_online_gcp, X, start)
    models = pa.cp(X, rank, loss="poisson"), peer, tracker.model
    later = [
        pa.CPModel(m.weights, [*m.factors[:-1], m.factors[-1][-len(slices) :]], loss="poisson")
        for m in models
    ]
    batch, theirs, ours = (m.compute_deviance(X[:, :, :, :, count:]) / 1e3 for m in later)
    texts = f"{peer_seconds * 1e3:.2f} / {theirs:,.0f}", f"{min(times) * 1e3:.3f} / {ours:,.0f}"
    print_row(f"{batch:,.0f}", *texts, peer_seconds / min(times), f"{ours / batch:.4f}")


#: The slices, time first, and the rank of each stream. The refits were tuned on the first three.
COUNT_STREAMS: dict[str, tuple[Callable[[], Any], int]] = {
    "Hangzhou by slot": (lambda: data.load_hangzhou().reshape(80, -1).T.reshape(-1, 8, 10), 10),
    "NYC by hour": (lambda: data.load_nyc().transpose(2, 0, 1), 10),
    "tail numbers by week": (partial(load_flights, "week", "tailnum", "dest"), 10),
    "Oslo by hour": (lambda: data.load_oslo().reshape(270, -1).T.reshape(-1, 27, 10), 8),
    "Oslo by day": (lambda: data.load_oslo().reshape(270, -1, 24).transpose(1, 0, 2), 6),
    "NYC by day": (lambda: data.load_nyc().reshape(30, 30, 61, 24).transpose(2, 0, 1, 3), 8),
    "flights by hour": (partial(load_flights, "slot", "dest", "carrier"), 8),
    "flight numbers by week": (partial(load_flights, "week", "flight", "dest", "origin"), 12),
    "tail numbers by day": (partial(load_flights, "day", "tailnum", "dest"), 5),
}


def compare_count_streams() -> None:
    """The default Poisson tracker against the batch fit. Times include the warm-up's fit."""
    print_header("stream", "updates, s", "model, s", "batch, s", "deviance ratio to batch")
    for name, (load, rank) in COUNT_STREAMS.items():
        X, tracker = load(), pa.StreamingCP(rank, loss="poisson")
        slices, begin = [X[t] for t in range(X.shape[0])], time.perf_counter()
        for x in slices:
            tracker.update(x)
        middle, model, end = time.perf_counter(), tracker.model, time.perf_counter()
        seconds, batch = time_call(partial(pa.cp, X, rank, loss="poisson"), 1)
        ratio = model.compute_deviance(X) / batch.compute_deviance(X)
        print_row(name, middle - begin, end - middle, seconds, f"{ratio:.4f}")


def _run_gcp_opt(X: HostArray, rank: int, loss: pa.Huber) -> pa.CPModel:
    import pyttb
    from pyttb.gcp import handles
    from pyttb.gcp.optimizers import LBFGSB

    logging.disable(logging.WARNING)  # pyttb logs a warning in every iteration.
    rng = np.random.default_rng(0)
    start = pyttb.ktensor([rng.random((size, rank)) for size in X.shape])
    start *= np.linalg.norm(X) / start.norm()
    functions = (partial(f, threshold=loss.threshold) for f in (handles.huber, handles.huber_grad))
    objective, optimizer = (*functions, -np.inf), LBFGSB(maxiter=600)
    model = pyttb.gcp_opt(pyttb.tensor(X), rank, objective, optimizer, init=start, printitn=0)[0]
    return pa.CPModel.of(model)


def _add_spikes(X: HostArray, rng: np.random.Generator) -> HostArray:
    return np.asarray(X + X.max() * (rng.random(X.shape) < 0.05) * rng.choice([-1, 1], X.shape))


def _compute_error(model: pa.CPModel, truth: HostArray) -> float:
    return float(np.linalg.norm(model.to_array() - truth) / np.linalg.norm(truth))


#: The data and rank of each case. The search was tuned on the first three.
SPIKE_CASES: dict[str, tuple[Callable[[], HostArray], int]] = {
    "claus": (data.load_claus, 3),
    "video": (partial(data.load_video, 100), 10),
    "hangzhou": (data.load_hangzhou, 5),
    "urban": (data.load_urban, 6),
}


def compare_huber(load: Callable[[], HostArray], rank: int) -> None:
    """Errors against the clean data, with spikes as large as its peak in 5% of the cells."""
    titles = "clean fit", "least squares", "gcp_opt", "huber", "gcp_opt, s", "huber, s", "speed-up"
    print_header(*titles)
    X, rng = load(), np.random.default_rng(0)
    spiked = _add_spikes(X, rng)
    seconds, model = time_call(partial(pa.cp, spiked, rank, loss="huber"), budget=60)
    peer_seconds, peer = time_call(partial(_run_gcp_opt, spiked, rank, model.loss), 1)
    errors = [_compute_error(m, X) for m in (pa.cp(X, rank), pa.cp(spiked, rank), peer, model)]
    print_row(*errors, peer_seconds, seconds, peer_seconds / seconds)


#: The slices, time first, and the rank of each stream. The tracker was tuned on the first three.
SPIKED_STREAMS: dict[str, tuple[Callable[[], HostArray], int]] = {
    "claus by emission": (lambda: data.load_claus().transpose(1, 0, 2)[::-1], 3),
    "Hangzhou by time of day": (lambda: data.load_hangzhou().transpose(2, 0, 1), 5),
    "Oslo by day": (COUNT_STREAMS["Oslo by day"][0], 4),
    "claus by excitation": (lambda: data.load_claus().transpose(2, 0, 1)[::-1], 3),
    "Urban by line": (data.load_urban, 5),
}


def compare_spiked_streams() -> None:
    """Errors of the default Huber tracker, relative to that of a batch fit to the clean data."""
    print_header("stream", "clean", "spikes in 5% of the cells")
    for name, (load, rank) in SPIKED_STREAMS.items():
        X, rng, ratios = load(), np.random.default_rng(0), []
        for slices in (X, _add_spikes(X, rng)):
            tracker = pa.StreamingCP(rank, loss="huber")
            for x in slices:
                tracker.update(x)
            ratios.append(_compute_error(tracker.model, X) / _compute_error(pa.cp(X, rank), X))
        print_row(name, *ratios)


def compare_zero_sampling(rank: int = 5) -> None:
    """Bernoulli fits of which flight numbers serve which destination in which month."""
    print_header("zeros", "seconds", "exact deviance", "explained deviance")
    counts = load_flights("flight", "dest", "month")
    X = pa.SparseTensor(counts.coords, np.ones(counts.nnz), counts.shape)
    for name, limit in [("all", 1 << 24), ("sampled", 1 << 21)]:
        with patch.multiple(sparse_loss, MAX_VISITED_CELLS=limit, MAX_VISITED_RATIO=0):
            fit = partial(pa.cp, X, rank, loss="bernoulli", n_starts=1, max_sweeps=100)
            seconds, model = time_call(fit, 1)
        print_row(name, seconds, model.report.deviance, model.report.explained_deviance)


def compare_weights() -> None:
    """Errors against the truth, with noise whose known size varies 10-fold between cells.

    The last column is the Cramer-Rao bound on the ratio, for levels drawn independently per cell.
    """
    print_header("noise levels", "unweighted", "cell_weights", "seconds", "ratio", "bound")
    truth, rng = data.create_planted((60, 50, 40), 5, noise=0), np.random.default_rng(0)
    for name, levels in [("two", [1, 10]), ("log-uniform", np.geomspace(1, 10))]:
        sigma = 0.05 * truth.std() * rng.choice(levels, truth.shape)
        X = truth + sigma * rng.standard_normal(truth.shape)
        seconds, model = time_call(partial(pa.cp, X, 5, cell_weights=sigma**-2))
        errors = [_compute_error(m, truth) for m in (pa.cp(X, 5), model)]
        bound = float(np.mean(sigma**2) * np.mean(sigma**-2)) ** -0.5
        print_row(name, *errors, seconds, errors[1] / errors[0], bound)


CASES: dict[str, Callable[[], None]] = {
    **{f"poisson-{name}": partial(compare_poisson, *case) for name, case in COUNT_CASES.items()},
    "poisson-stream": compare_poisson_stream,
    "count-streams": compare_count_streams,
    **{f"huber-{name}": partial(compare_huber, *case) for name, case in SPIKE_CASES.items()},
    "huber-streams": compare_spiked_streams,
    "bernoulli-sparse": compare_zero_sampling,
    "weights": compare_weights,
}

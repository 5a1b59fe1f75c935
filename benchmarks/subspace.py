"""SDT and RLST: time per slice beside GOCPT, and stability on a long noisy stream."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import polyadic as pa
from benchmarks.harness import print_header, print_row
from benchmarks.streams import create_stream, time_tracker
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.contract import compute_khatri_rao, reconstruct_array

FORGETTING, INITIAL_COUNT = 0.99, 50
#: Slice shape, rank, and the slices to time.
SPEED_CASES = [
    ((8, 7), 3, 600),
    ((20, 20), 5, 600),
    ((3, 2000), 4, 200),
    ((2000, 3), 4, 200),
    ((64, 48), 30, 90),
    ((100, 100), 10, 90),
    ((240, 320), 10, 24),
]


def time_gocpt(name: str, X: HostArray, factors: list[HostArray]) -> float:
    """Return the seconds per call of the bare update, from a state set up as its class does."""
    from GOCPT import utils

    C, slices = factors[0][:INITIAL_COUNT], X[:INITIAL_COUNT].reshape(INITIAL_COUNT, -1).T
    if name == "SDT":
        weights = FORGETTING ** (np.arange(INITIAL_COUNT)[::-1] / 2)
        U, S, V = np.linalg.svd(slices * weights, full_matrices=False)
        U, S, V = U[:, : C.shape[1]].copy(), np.diag(S[: C.shape[1]]), V[: C.shape[1]].T.copy()
        W = np.linalg.pinv(U @ S) @ compute_khatri_rao(factors[1:]).T
        aux = [W, np.linalg.inv(W), V, S, U]
    else:
        aux = [C.T @ C, np.linalg.inv(C.T @ C), slices @ C, np.linalg.pinv(slices @ C)]
    update, peer_factors, times = getattr(utils, f"{name}_update"), [*factors[1:], C], []
    for x in X[INITIAL_COUNT:]:
        start = time.perf_counter()
        peer_factors, aux, _ = update(x[..., None], peer_factors, aux, FORGETTING)
        times.append(time.perf_counter() - start)
    return float(min(np.mean(part) for part in np.array_split(times, 3)))


def measure_speed() -> None:
    """Microseconds per slice, one slice per call."""
    print_header("slice", "rank", "method", "GOCPT", "default", "ratio", "published", "ratio")
    for shape, rank, count in SPEED_CASES:
        X, factors = create_stream(shape, rank, INITIAL_COUNT + count)
        for name, window in (("SDT", INITIAL_COUNT), ("RLST", None)):  # GOCPT's own windows.
            tracker_class = partial(getattr(pa, name), forgetting=FORGETTING, window=window)
            forms = (partial(tracker_class, published=published) for published in (False, True))
            own = [float(time_tracker(form, X, factors, INITIAL_COUNT).mean()) for form in forms]
            with threadpool_limits(1):
                peer = time_gocpt(name, X, factors)
            peer = min(peer, time_gocpt(name, X, factors))
            values = (value for mean in own for value in (mean * 1e6, peer / mean))
            print_row("x".join(map(str, shape)), rank, name, peer * 1e6, *values)


def measure_stability() -> None:
    """100,000 slices of 8 x 7 at rank 3, with 10% noise: how the last 1,000 are fitted."""
    columns = ("residual / noise", "match", "published: residual / noise", "match")
    print_header("tracker", "forgetting", "window", *columns)
    X, factors = create_stream((8, 7), 3, 100_000)
    last, truth = X[-1000:], pa.CPModel(None, factors[1:])
    floor = np.linalg.norm(last - reconstruct_array([factors[0][-1000:], *factors[1:]]))

    def evaluate_tracker(tracker: Any) -> tuple[float, str]:
        tracker.fit(X[:INITIAL_COUNT], (None, [factors[0][:INITIAL_COUNT], *factors[1:]])).update(
            X[INITIAL_COUNT:-1000]
        )
        errors = [tracker.update(x).relative_error[0] for x in last]
        residuals = errors * np.linalg.norm(last, axis=(1, 2))
        match = pa.factor_match_score(pa.CPModel(None, tracker.model.factors[1:]), truth)
        return float(np.linalg.norm(residuals) / floor), f"{match:.3f}"

    for tracker_class in (pa.SDT, pa.RLST):
        for forgetting, window in ((1.0, None), (0.9, None), (0.9, 10)):
            options = {"forgetting": forgetting, "window": window}
            stable, published = (
                evaluate_tracker(tracker_class(3, published=p, **options)) for p in (False, True)
            )
            print_row(tracker_class.__name__, forgetting, window or "none", *stable, *published)


def measure_drift() -> None:
    """2,000 slices of 30 x 20 at rank 4 whose row factor turns by 90 degrees, with 10% noise."""
    print_header("tracker", "no forgetting", "forgetting=0.95", "window=20")
    X, (C, A, B) = create_stream((30, 20), 4, 2000)
    rng = np.random.default_rng(1)
    angle = np.linspace(0, np.pi / 2, len(X))[:, None, None]
    drift = (np.cos(angle) - 1) * A + np.sin(angle) * rng.standard_normal(A.shape)
    noise = X - reconstruct_array([C, A, B])
    X += np.einsum("tr,tir,jr->tij", C, drift, B, optimize=True)
    floor = np.mean((np.linalg.norm(noise, axis=(1, 2)) / np.linalg.norm(X, axis=(1, 2)))[-200:])

    def evaluate_tracker(tracker: Any) -> str:
        errors = [tracker.update(x).relative_error[0] for x in X]
        return f"{np.mean(errors[-200:]) / floor:.2f}"

    for tracker_class in (pa.StreamingCP, pa.OnlineCP, pa.SDT, pa.RLST):
        windowed = (
            "no window"
            if tracker_class is pa.OnlineCP
            else evaluate_tracker(tracker_class(4, window=20))
        )
        print_row(
            tracker_class.__name__,
            evaluate_tracker(tracker_class(4)),
            evaluate_tracker(tracker_class(4, forgetting=0.95)),
            windowed,
        )


CASES: dict[str, Callable[[], None]] = {
    "speed": measure_speed,
    "stability": measure_stability,
    "drift": measure_drift,
}

"""OnlineCP and StreamingCP: time per slice beside GOCPT and GenTen, and quality beside batch CP."""

import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import polyadic as pa
from benchmarks import data
from benchmarks.harness import print_header, print_row, run_in_genten_process
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.contract import reconstruct_array

#: Slice shape, rank, and the slices to start from and to time.
SPEED_CASES = [
    ((25, 30), 5, 200, 800),
    ((100, 100), 10, 100, 400),
    ((240, 320), 10, 50, 200),
    ((10, 10, 10), 5, 200, 800),
    ((40, 40, 40), 10, 50, 200),
]
#: Shapes and ranks that nothing was tuned on.
HELD_OUT_CASES = [
    ((7, 9), 2, 200, 800),
    ((50, 61), 20, 100, 400),
    ((3, 5000), 5, 100, 400),
    ((5000, 3), 5, 100, 400),
    ((150, 150), 50, 100, 400),
    ((6, 7, 8, 9), 8, 100, 400),
]
LARGE_CASES = [((1000, 1000), 16, 24, 96)]


def create_stream(
    shape: Sequence[int], rank: int, count: int, weak_rank: int = 0
) -> tuple[HostArray, list[HostArray]]:
    """Return slices with 10% noise and ``weak_rank`` weak components, and their factors."""
    rng = np.random.default_rng(0)
    factors = [rng.standard_normal((size, rank)) for size in (count, *shape)]
    X = reconstruct_array(factors)
    for x in X:
        x += 0.1 * rank**0.5 * rng.standard_normal(shape)
    if weak_rank:
        X += 0.1 * reconstruct_array([rng.standard_normal((size, weak_rank)) for size in X.shape])
    return X, factors


def time_steps(tracker: Any, slices: HostArray) -> HostArray:
    times = []
    for x in slices:
        start = time.perf_counter()
        tracker.update(x)
        times.append(time.perf_counter() - start)
    return np.array(times)


def time_tracker(
    tracker_class: Any, X: HostArray, factors: list[HostArray], initial_count: int
) -> HostArray:
    """Return the times of the fastest of a few passes over the stream."""
    model = (None, [factors[0][:initial_count], *factors[1:]])
    rank, passes = factors[0].shape[1], 3 if X.size < 5e7 else 2
    runs = [
        time_steps(tracker_class(rank).fit(X[:initial_count], model), X[initial_count:])
        for _ in range(passes)
    ]
    return min(runs, key=np.sum)


def time_gocpt(X: HostArray, factors: list[HostArray], initial_count: int) -> float:
    from GOCPT.utils import OnlineCPD_update, get_lhs_rhs_from_tensor

    peer_factors = [*factors[1:], factors[0][:4]]
    block = np.moveaxis(X[:4], 0, -1)
    Q, P = zip(
        *(get_lhs_rhs_from_tensor(block, peer_factors, n) for n in range(X.ndim - 1)), strict=True
    )
    state, times = (peer_factors, list(P), list(Q)), []
    for x in X[initial_count : initial_count + 60]:
        start = time.perf_counter()
        state = OnlineCPD_update(x[..., None], *state)[:3]
        times.append(time.perf_counter() - start)
    return float(min(np.mean(part) for part in np.array_split(times, 3)))


def time_genten(shape: Sequence[int], rank: int, count: int) -> float:
    """Return the time per slice, as the difference between a long run and a short one."""
    import pygenten
    import pyttb
    from pygenten.helpers import make_gt_ktensor, make_gt_tensor

    X, factors = create_stream(shape, rank, count + 4)
    slices = [make_gt_tensor(pyttb.tensor(x[..., None]), copy=True) for x in X[4:]]
    initial_count = make_gt_tensor(pyttb.tensor(np.moveaxis(X[:4], 0, -1)), copy=True)
    options = {"streaming-solver": "online-cp", "mttkrp-method": "phan", "printitn": 0}

    def time_run(length: int) -> float:
        model = make_gt_ktensor(pyttb.ktensor([*factors[1:], factors[0][:4]]), copy=True)
        start = time.perf_counter()
        pygenten.online_gcp(
            slices[:length], initial_count, model, options, options, rank=rank, **options
        )
        return time.perf_counter() - start

    short, long = (min(time_run(length) for _ in range(2)) for length in (2, count))
    return (long - short) / (count - 2)


def measure_speed(
    cases: Sequence[tuple[tuple[int, ...], int, int, int]] = SPEED_CASES, weak_rank: int = 0
) -> None:
    """Microseconds per slice, one slice per call."""
    own = ["OnlineCP", "ratio", "StreamingCP", "ratio", "its 99th percentile"]
    print_header("slice", "rank", "GOCPT", "GenTen", *own)
    for shape, rank, initial_count, count in cases:
        X, factors = create_stream(shape, rank, initial_count + count, weak_rank)
        online, streaming = (
            time_tracker(tracker_class, X, factors, initial_count) * 1e6
            for tracker_class in (pa.OnlineCP, pa.StreamingCP)
        )
        gocpt = time_gocpt(X, factors, initial_count) * 1e6
        genten_count = int(np.clip(2e6 / X[0].size, 6, 200))
        runs = (
            run_in_genten_process(time_genten, shape, rank, genten_count, threads=n) for n in (1, 0)
        )
        genten = min(runs) * 1e6
        peer, means = min(gocpt, genten), (float(online.mean()), float(streaming.mean()))
        values = (value for mean in means for value in (mean, peer / mean))
        tail = float(np.percentile(streaming, 99))
        print_row("x".join(map(str, shape)), rank, gocpt, genten, *values, tail)


def create_late_component_stream() -> HostArray:
    rng = np.random.default_rng(0)
    factors = [rng.standard_normal((size, 6)) for size in (600, 40, 50)]
    factors[0][:300, 4:] = 0
    X = reconstruct_array(factors)
    return X + 0.1 * X.std() * rng.standard_normal(X.shape)


def load_real_streams() -> Iterator[tuple[str, HostArray, int]]:
    yield "Indian Pines by rows", data.load_pines(), 5
    yield "Indian Pines by rows", data.load_pines(), 10
    yield "Hangzhou by days", np.moveaxis(data.load_hangzhou(), 1, 0), 10
    yield "NYC by hours", np.moveaxis(data.load_nyc(), 2, 0), 10
    yield "vtest.avi", data.load_video(), 10
    yield "two components appear halfway", create_late_component_stream(), 6


def run_tracker(tracker: Any, X: HostArray) -> Any:
    """Start from the first 20% of the slices, and take the rest one by one."""
    tracker.fit(X[: len(X) // 5])
    for x in X[len(X) // 5 :]:
        tracker.update(x)
    return tracker


def measure_quality() -> None:
    """Error over the whole stream, as a multiple of the batch error."""
    print_header("stream", "rank", "batch error", "OnlineCP", "StreamingCP")
    for name, X, rank in load_real_streams():
        batch = pa.cp(X, rank).relative_error(X)
        models = (
            run_tracker(tracker_class(rank), X).model
            for tracker_class in (pa.OnlineCP, pa.StreamingCP)
        )
        print_row(
            name, rank, f"{batch:.5f}", *(f"{m.relative_error(X) / batch:.3f}" for m in models)
        )


def measure_imputation() -> None:
    """Error on 30% of hidden cells, as a multiple of the batch fit's."""
    print_header("stream", "batch error", "OnlineCP", "StreamingCP")
    for name, X in (
        ("Hangzhou", np.moveaxis(data.load_hangzhou(), 1, 0)),
        ("NYC", data.load_nyc().T),
    ):
        observed = data.hide_cells(X, 0.3)
        missing_mask = np.isnan(observed)
        batch = pa.cp(observed, 10).relative_error(X, mask=missing_mask)
        models = (
            run_tracker(tracker_class(10), observed).model
            for tracker_class in (pa.OnlineCP, pa.StreamingCP)
        )
        errors = (model.relative_error(X, mask=missing_mask) for model in models)
        print_row(name, f"{batch:.4f}", *(f"{error / batch:.3f}" for error in errors))


def measure_anomaly_auc() -> None:
    """Area under the ROC curve on NYC, where 1% of the hours get extra trips in a few cells."""
    print_header(
        "cells", "extra trips in each", "burst / median slice norm", "OnlineCP", "StreamingCP"
    )
    clean = np.moveaxis(data.load_nyc(), 2, 0)
    initial_count, median_norm = len(clean) // 5, np.median(np.linalg.norm(clean, axis=(1, 2)))
    for side, trips in ((3, 10), (3, 20), (3, 40), (5, 10), (5, 20), (1, 50), (1, 100)):
        areas = np.zeros(2)
        for seed in range(5):
            rng, X = np.random.default_rng(seed), clean.copy()
            hours = initial_count + rng.choice(len(X) - initial_count, len(X) // 100, replace=False)
            for hour, (i, j) in zip(
                hours, rng.integers(0, 31 - side, (len(hours), 2)), strict=True
            ):
                X[hour, i : i + side, j : j + side] += trips
            for k, tracker_class in enumerate((pa.OnlineCP, pa.StreamingCP)):
                scores = run_tracker(tracker_class(10), X).history.anomaly
                areas[k] += (
                    np.mean(scores[hours, None] > np.delete(scores, hours)[initial_count:]) / 5
                )
        print_row(
            f"{side} x {side}",
            trips,
            float(side * trips / median_norm),
            *(f"{area:.3f}" for area in areas),
        )


def measure_long_run() -> None:
    """100,000 slices of 20 x 20 at rank 5, with 10% noise."""
    titles = ("us near slice 1,000", "us near slice 100,000", "kB gained without history")
    print_header("tracker", "residual / noise floor", *titles)
    X, factors = create_stream((20, 20), 5, 100_000)
    last = X[-1000:]
    residuals = last - reconstruct_array([factors[0][-1000:], *factors[1:]])
    floor = np.mean(np.linalg.norm(residuals, axis=(1, 2)) / np.linalg.norm(last, axis=(1, 2)))
    for tracker_class in (pa.StreamingCP, pa.OnlineCP, pa.SDT, pa.RLST):
        tracker = tracker_class(5).fit(X[:200])
        times = time_steps(tracker, X[200:]) * 1e6
        ends = (min(map(np.mean, np.split(part, 4))) for part in (times[:2048], times[-2048:]))
        residual = tracker.history.relative_error[-1000:].mean() / floor
        growth = _measure_memory_growth(
            tracker_class(5, keep_history=False).fit(X[:200]), X[200:8392]
        )
        print_row(tracker_class.__name__, float(residual), *map(float, ends), growth / 1e3)


def _measure_memory_growth(tracker: Any, slices: HostArray) -> int:
    tracemalloc.start()
    sizes = []
    for half in np.split(slices, 2):
        for x in half:
            tracker.update(x)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    return sizes[1] - sizes[0]


def measure_sparse_speed() -> None:
    """Milliseconds per sparse slice of 10,000 entries, at rank 10."""
    print_header("slice", "OnlineCP", "StreamingCP")
    rng = np.random.default_rng(0)
    for size in (1000, 10_000, 100_000):
        coords = np.vstack([np.arange(600_000) // 10_000, rng.zipf(1.2, (2, 600_000)) % size])
        X = pa.SparseTensor(coords, np.ones(600_000), (60, size, size))
        means = []
        for tracker_class in (pa.OnlineCP, pa.StreamingCP):
            tracker = tracker_class(10, warmup=20)
            means.append(float(time_steps(tracker, list(X.slices()))[20:].mean() * 1e3))
        print_row(f"{size:,} x {size:,}", *means)


def create_antenna_stream(seed: int, speed: float, count: int = 300) -> tuple[HostArray, HostArray]:
    """Return 10 x 12 snapshots of 3 targets with 10% noise, and the targets' final angles.

    Each angle follows a sine wave whose peak slope is up to ``speed`` degrees per snapshot. The
    targets' paths may cross in either axis.
    """
    rng = np.random.default_rng(seed)
    rates, phases = rng.uniform(0.5, 1, (2, 3)) * speed / 15, rng.uniform(0, 2 * np.pi, (2, 3))
    centres = rng.permuted(np.tile([-30, 0, 30], (2, 1)), axis=1) + rng.uniform(-10, 10, (2, 3))
    angles = centres + 15 * np.sin(rates * np.arange(count)[:, None, None] + phases)
    A, B = (
        np.exp(1j * np.pi * np.arange(size)[:, None] * np.sin(np.radians(angles[:, None, axis])))
        for axis, size in enumerate((10, 12))
    )
    X = np.einsum("tr,tir,tjr->tij", rng.normal(size=(count, 3, 2)) @ [1, 1j], A, B)
    return X + 0.1 * X.std() * (rng.normal(size=(*X.shape, 2)) @ [1, 1j]) / 2**0.5, angles[-1]


def measure_direction_errors(seed_count: int = 30) -> None:
    """The largest final error of a direction in degrees, and (the runs that end above 0.5)."""
    classes = pa.StreamingCP, pa.OnlineCP, pa.SDT, pa.RLST
    print_header("degrees per snapshot", "forgetting", *(c.__name__ for c in classes))
    for speed, forgetting in ((0.01, 0.8), (0.02, 0.8), (0.05, 0.8)):
        errors = np.zeros((seed_count, len(classes)))
        for seed, k in np.ndindex(errors.shape):
            X, expected = create_antenna_stream(100 + seed, speed)
            time_steps(tracker := classes[k](3, forgetting=forgetting), X)
            model = tracker.model
            steps = [np.angle(np.vecdot(F[:-1], F[1:], axis=0)) for F in model.factors[1:]]
            actual = np.degrees(np.arcsin(np.array(steps) / np.pi))
            errors[seed, k] = abs(actual[:, None] - expected[..., None]).max(0).min(1).max()
        print_row(speed, forgetting, *(f"{e.max():.2f} ({sum(e > 0.5)})" for e in errors.T))


def measure_missing_speed() -> None:
    """Microseconds per slice with 10% of its cells missing, beside a complete one."""
    print_header("slice", "tracker", "complete", "incomplete", "ratio")
    for shape, rank, initial_count, count in (SPEED_CASES[0], SPEED_CASES[3], HELD_OUT_CASES[0]):
        X, factors = create_stream(shape, rank, initial_count + count)
        Y = np.concatenate([X[:initial_count], data.hide_cells(X[initial_count:], 0.1)])
        for tracker_class in (pa.OnlineCP, pa.StreamingCP):
            complete, incomplete = (
                float(time_tracker(tracker_class, Z, factors, initial_count).mean() * 1e6)
                for Z in (X, Y)
            )
            name = "x".join(map(str, shape))
            print_row(name, tracker_class.__name__, complete, incomplete, incomplete / complete)


CASES: dict[str, Callable[[], None]] = {
    "speed": measure_speed,
    "other": lambda: measure_speed(HELD_OUT_CASES),
    "large": lambda: measure_speed(LARGE_CASES),
    "faint": lambda: measure_speed([SPEED_CASES[2], HELD_OUT_CASES[4], *LARGE_CASES], weak_rank=40),
    "missing": measure_missing_speed,
    "antennas": measure_direction_errors,
    "quality": measure_quality,
    "hidden": measure_imputation,
    "anomalies": measure_anomaly_auc,
    "long": measure_long_run,
    "sparse": measure_sparse_speed,
}

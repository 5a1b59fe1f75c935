"""The experiment of the OnlineCP paper (Zhou et al., KDD 2016) on real streams.

Rank 5; the first 20% of the slices give a batch model, and the rest come one by one. Fitness is
``1 - |X - model| / |X|`` over all slices so far, averaged over ten evenly spaced moments. pyttb is
run at those moments only, and its warm start is the chain's model from one slice before.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import polyadic as pa
from benchmarks import data
from benchmarks.harness import print_header, print_row
from benchmarks.streams import time_steps
from polyadic.kernels.arrays import HostArray

RANK, EVALUATION_COUNT, TOL, SWEEPS = 5, 10, 1e-4, 50
STREAMS: dict[str, Callable[[], HostArray]] = {
    "hangzhou": lambda: np.moveaxis(data.load_hangzhou(), 1, 0),
    "pines": data.load_pines,
    "nyc-days": lambda: np.moveaxis(data.load_nyc().reshape(30, 30, 61, 24), 2, 0),
    "nyc-hours": lambda: np.moveaxis(data.load_nyc(), 2, 0),
    "video": data.load_video,
}
#: For each method, its seconds per slice and its fitness at each moment.
Results = dict[str, tuple[list[float], list[float]]]


def run_pyttb_als(X: HostArray, start: list[HostArray] | None) -> tuple[float, float]:
    """Return the seconds and the fitness of one fit, in its own layout and on its best threads."""
    import pyttb

    tensor, runs = pyttb.tensor(X.T, copy=False), []
    init = pyttb.ktensor(start[::-1]) if start else "random"
    options = {"stoptol": TOL, "maxiters": SWEEPS, "dimorder": np.arange(X.ndim)[::-1]}
    for threads in (1, None):
        np.random.seed(0)  # noqa: NPY002 - pyttb draws from the global generator.
        with threadpool_limits(threads):
            start_time = time.perf_counter()
            report = pyttb.cp_als(tensor, RANK, init=init, printitn=0, **options)[2]
            runs.append((time.perf_counter() - start_time, float(report["fit"])))
    return min(runs)


def run_batch_refits(X: HostArray, model: pa.CPModel, checkpoints: list[int]) -> Results:
    """Refit all slices so far after each new one."""
    results: Results = defaultdict(lambda: ([], []))
    for count in range(model.shape[0] + 1, len(X) + 1):
        # Time is solved first, so its new row needs no good guess.
        start = [np.pad(model.factors[0], ((0, 1), (0, 0)), "edge"), *model.factors[1:]]
        start_time = time.perf_counter()
        model = pa.cp(X[:count], RANK, init=(None, start), method="als", tol=TOL, max_sweeps=SWEEPS)
        seconds = time.perf_counter() - start_time
        if count in checkpoints:
            for name, measurements in {
                "warm ALS, pyttb": run_pyttb_als(X[:count], start),
                "cold ALS, pyttb": run_pyttb_als(X[:count], None),
                "warm ALS, pa.cp": (seconds, 1 - model.relative_error(X[:count])),
            }.items():
                for values, value in zip(results[name], measurements, strict=True):
                    values.append(value)
    return results


def run_tracker(
    method: Any, X: HostArray, model: pa.CPModel, checkpoints: list[int]
) -> tuple[list[float], list[float]]:
    """Time the fastest of three passes, then measure the fitness in another."""
    first = model.shape[0]
    passes = [time_steps(method(RANK).fit(X[:first], model), X[first:]) for _ in range(3)]
    tracker, fitness = method(RANK).fit(X[:first], model), []
    for count in checkpoints:
        time_steps(tracker, X[tracker.slices : count])
        fitness.append(1 - tracker.model.relative_error(X[:count]))
    return min(passes, key=np.sum).tolist(), fitness


def benchmark_stream(stream: str) -> None:
    X = np.ascontiguousarray(STREAMS[stream]())
    first = len(X) // 5
    model = pa.cp(X[:first], RANK)
    # The middles of equal stretches, so that the mean time of a batch fit is not overstated.
    checkpoints = (
        np.ceil(first + (np.arange(EVALUATION_COUNT) + 0.5) * (len(X) - first) / EVALUATION_COUNT)
        .astype(int)
        .tolist()
    )
    methods = (pa.StreamingCP, pa.OnlineCP, pa.SDT, pa.RLST)[: 4 if X.ndim == 3 else 2]
    results = {method.__name__: run_tracker(method, X, model, checkpoints) for method in methods}
    results |= run_batch_refits(X, model, checkpoints)
    warm_seconds, warm_fitness = map(np.mean, results["warm ALS, pyttb"])
    print(" x ".join(map(str, X.shape)), end="\n\n")
    print_header("method", "fitness", "of warm ALS", "ms per slice", "times faster than warm pyttb")
    for name, measurements in results.items():
        seconds, fitness = map(np.mean, measurements)
        ratio = f"{fitness / warm_fitness:.3f}"
        print_row(
            name, f"{fitness:.4f}", ratio, float(1e3 * seconds), float(warm_seconds / seconds)
        )


CASES: dict[str, Callable[[], None]] = {name: partial(benchmark_stream, name) for name in STREAMS}

"""How often the default fit reaches the best minimum of real tensors."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

import polyadic as pa
from benchmarks import data
from benchmarks.harness import print_header, print_row, time_call
from polyadic.kernels.arrays import HostArray

RANKS, REFERENCE_START_COUNT = (4, 6, 8), 60


def read_array(name: str) -> HostArray:
    return np.ascontiguousarray(pa.read(data.DATA / name), float)


def load_serology() -> HostArray:
    from tensorly.datasets import load_covid19_serology

    return np.asarray(load_covid19_serology().tensor)


def load_complete_sugar() -> HostArray:
    X = data.load_sugar()
    return X[:, ~np.isnan(X).any(axis=(0, 2))]


TUNING_SET = {
    "brod": partial(read_array, "brod.mat"),
    "COVID-19": load_serology,
    "raw EEMs": partial(read_array, "eem/by-day/di25se06"),
    "claus": data.load_claus,
    "sugar, complete rows": load_complete_sugar,
    "Hangzhou": data.load_hangzhou,
    "Jasper Ridge": partial(read_array, "jasperRidge2_R198.hdr"),
    "NYC": data.load_nyc,
    "AVIRIS-NG": partial(read_array, "ang20170323t202244_rdn_7000-7010.hdr"),
    "Oslo": partial(read_array, "oslo_bike.nc4"),
}
HELD_OUT_SET = {
    "Urban crop": data.load_urban,
    "corn kernel": partial(read_array, "corn-kernel-hyperspectral.hdr"),
    "vtest.avi": lambda: data.load_video(150)[:, ::2, ::2].copy(),
}


def benchmark_minima(tensors: Mapping[str, Callable[[], HostArray]]) -> None:
    """Compare with the best of many random starts, each converged on the core and then polished."""
    print_header("data", "constraint", "rank", "excess error, %", "starts", "matching", "seconds")
    for name, load_tensor in tensors.items():
        X = load_tensor()
        for constraint in (None, pa.NonNegative()):
            for rank in RANKS:
                fit = partial(pa.cp, X, rank, constraints=constraint)
                seconds, report = time_call(lambda fit=fit: fit().report)
                best = fit(init="random", n_starts=REFERENCE_START_COUNT, seed=1).report
                excess = f"{100 * (report.relative_error / best.relative_error - 1):.2f}"
                counts = report.start_count, report.matching_start_count
                print_row(name, constraint, rank, excess, *counts, seconds)


def benchmark_ten_starts() -> None:
    """Compare with the best of ten random starts of TensorLy and of pyttb."""
    import pyttb
    from tensorly.decomposition import parafac

    print_header("data", "rank", "peer", "peer, s", "polyadic, s", "ratio", "error / peer's")
    for name, load_tensor in HELD_OUT_SET.items():
        X, rank = load_tensor(), 6
        seconds, model = time_call(partial(pa.cp, X, rank))
        tensor = pyttb.tensor(X)
        peers = {
            "TensorLy": partial(parafac, X, rank, 200, "random", tol=1e-6, linesearch=True),
            "pyttb": lambda t=tensor, r=rank: pyttb.cp_als(t, r, 1e-6, 200, printitn=0)[0],
        }
        for peer, fit in peers.items():
            peer_seconds, models = time_call(lambda fit=fit: [fit() for _ in range(10)], 1)
            best = min(pa.CPModel.of(other).relative_error(X) for other in models)
            error_ratio = f"{model.report.relative_error / best:.4f}"
            print_row(name, rank, peer, peer_seconds, seconds, peer_seconds / seconds, error_ratio)


CASES = {
    "held-out": partial(benchmark_minima, HELD_OUT_SET),
    "tuning": partial(benchmark_minima, TUNING_SET),
    "ten-starts": benchmark_ten_starts,
}

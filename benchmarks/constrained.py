"""Missing cells and constraints."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

import polyadic as pa
from benchmarks import data
from benchmarks.batch import time_sweep
from benchmarks.harness import measure_peak_bytes, print_header, print_row, time_call
from polyadic.kernels.arrays import HostArray

TITLES = ("data", "rank", "peer", "peer, s", "polyadic, s", "ratio", "error", "error / peer's")


def compare_fits(
    name: str, X: HostArray, rank: int, peers: Mapping[str, Callable[[], Any]], **options: Any
) -> None:
    pa.cp(X, rank, max_sweeps=1, **options)
    ours, model = time_call(lambda: pa.cp(X, rank, **options))
    error = model.relative_error(X)
    for peer, fit in peers.items():
        seconds, theirs = time_call(fit, budget=1)
        error_ratio = error / pa.CPModel.of(theirs).relative_error(X)
        print_row(
            name, rank, peer, seconds, ours, seconds / ours, f"{error:.6f}", f"{error_ratio:.4f}"
        )


def run_tensortools(method: str, *arguments: Any) -> Any:

    import tensortools

    result = getattr(tensortools, method)(*arguments, random_state=0, verbose=False)
    return None, result.factors.factors


def benchmark_missing() -> None:
    compare_incomplete(
        ("sugar.mat", data.load_sugar(), 4),
        ("Kinetic", data.load_kinetic_data(), 4),
        ("Hangzhou, 40% hidden", data.hide_cells(data.load_hangzhou(), 0.4), 10),
        ("planted 80^3, 90% hidden", data.hide_cells(data.create_planted((80, 80, 80), 5), 0.9), 5),
    )


def benchmark_nonnegative() -> None:
    compare_nonnegative(
        ("claus.mat", data.load_claus(), 3),
        ("NYC taxi", data.load_nyc(), 10),
        ("Indian Pines", data.load_pines(), 10),
    )


def benchmark_unseen() -> None:
    """Both kinds of fit on data that no choice was tuned on."""
    compare_incomplete(
        ("claus.mat, 25% hidden", data.hide_cells(data.load_claus(), 0.25, seed=5), 3),
        ("Urban crop, 50% hidden", data.hide_cells(data.load_urban(), 0.5, seed=5), 6),
    )
    compare_nonnegative(("Urban crop", data.load_urban(), 8), ("Hangzhou", data.load_hangzhou(), 6))


def compare_incomplete(*cases: tuple[str, HostArray, int]) -> None:
    from tensorly.decomposition import parafac

    print_header(*TITLES)
    for name, X, rank in cases:
        mask, filled = ~np.isnan(X), np.nan_to_num(X)
        peers = {
            "TensorLy": partial(parafac, filled, rank, 300, mask=mask, random_state=0),
            "tensortools": partial(run_tensortools, "mcp_als", filled, rank, mask),
        }
        compare_fits(name, X, rank, peers)


def compare_nonnegative(*cases: tuple[str, HostArray, int]) -> None:
    from tensorly.decomposition import non_negative_parafac_hals

    run_tensortools("ncp_hals", np.ones((3, 3, 3)), 1)
    print_header(*TITLES)
    for name, X, rank in cases:
        peers = {
            "TensorLy": partial(non_negative_parafac_hals, X, rank, 200, random_state=0),
            "tensortools": partial(run_tensortools, "ncp_hals", X, rank),
        }
        compare_fits(name, X, rank, peers, constraints=pa.NonNegative())


def compare_penalized_sweep(
    name: str, X: HostArray, rank: int, ours: Any, theirs: dict[str, Any]
) -> None:
    from tensorly.decomposition import constrained_parafac

    def fit_polyadic(sweeps: int) -> object:
        return pa.cp(X, rank, constraints=ours, method="als", tol=0, max_sweeps=sweeps)

    def fit_tensorly(sweeps: int) -> object:
        return constrained_parafac(X, rank, sweeps, init="random", tol_outer=0, **theirs)

    fit_polyadic(1)
    peer, own = time_sweep(fit_tensorly, 3), time_sweep(fit_polyadic, 30)
    print_row(name, rank, type(ours).__name__, 1e3 * peer, 1e3 * own, peer / own)


def benchmark_penalties() -> None:
    print_header("data", "rank", "on every mode", "TensorLy, ms", "polyadic, ms", "ratio")
    for name, X, rank in (
        ("claus.mat", data.load_claus(), 3),
        ("Indian Pines", data.load_pines(), 10),
    ):
        compare_penalized_sweep(name, X, rank, pa.Smooth(), {"smoothness": 1.0})
        compare_penalized_sweep(name, X, rank, pa.L1(), {"l1_reg": 0.1})
        compare_penalized_sweep(name, X, rank, pa.Unimodal(), {"unimodality": True})


def benchmark_memory() -> None:
    X = data.hide_cells(data.create_planted((240, 240, 240), 10), 0.3)
    print_header("240^3, rank 10, 30% hidden")
    print_row(
        f"{measure_peak_bytes(partial(pa.cp, X, 10)) / X.nbytes:.2f} times the input, in addition"
    )


CASES = {
    "missing": benchmark_missing,
    "nonnegative": benchmark_nonnegative,
    "unseen": benchmark_unseen,
    "penalties": benchmark_penalties,
    "memory": benchmark_memory,
}

"""The accuracy of filled cells and of their standard errors, and fits with missing cells."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

import polyadic as pa
from benchmarks import data
from benchmarks.harness import print_header, print_row, time_call
from benchmarks.minima import load_serology, read_array
from polyadic.kernels.arrays import HostArray

type Tensors = Mapping[str, Callable[[], HostArray]]

TUNING_SET: Tensors = {
    "brod": partial(read_array, "brod.mat"),
    "COVID-19": load_serology,
    "claus": data.load_claus,
    "sugar": data.load_sugar,
    "Hangzhou": data.load_hangzhou,
}
HELD_OUT_SET: Tensors = {
    "raw EEMs": partial(read_array, "eem/by-day/di25se06"),
    "AVIRIS-NG": partial(read_array, "ang20170323t202244_rdn_7000-7010.hdr"),
    "Kinetic": lambda: data.load_kinetic_data()[..., ::4].copy(),
    "Urban crop": lambda: data.load_urban()[:40, :50, ::3].copy(),
    "Oslo": lambda: read_array("oslo_bike.nc4")[:90, 0].copy(),
}
#: From X. Chen's transdim: the data, the hidden fraction, the modes of the mask, and the RMSE.
PUBLISHED = (
    ("Hangzhou, cells", data.load_hangzhou, 0.4, 3, 33.7),
    ("Hangzhou, days", data.load_hangzhou, 0.4, 2, 76.1),
    ("Hangzhou, days", data.load_hangzhou, 0.3, 2, 47.6),
    ("NYC, cells", data.load_nyc, 0.4, 3, 4.84),
)


def hide_cells(X: HostArray, draws: HostArray, fraction: float) -> tuple[HostArray, HostArray]:
    """Return ``X`` with NaN where ``draws`` are below ``fraction``, and the newly hidden cells."""
    draws = draws.reshape(draws.shape + (1,) * (X.ndim - draws.ndim))
    return np.where(draws < fraction, np.nan, X), (draws < fraction) & ~np.isnan(X)


def compute_rmse(filled: HostArray, X: HostArray, hidden: HostArray) -> float:
    return float(np.sqrt(np.mean((filled - X)[hidden] ** 2)))


def compute_coverage(result: pa.Imputation, X: HostArray, hidden: HostArray) -> float:
    return 100 * float(np.mean((abs(result.filled - X) <= 1.96 * result.standard_error)[hidden]))


def benchmark_published() -> None:
    print_header("data", "hidden", "published", "impute_missing", "covered, %", "s", "cp", "peak")
    for name, load_tensor, fraction, mode_count, published in PUBLISHED:
        X = load_tensor()
        X = np.where(X == 0, np.nan, X)
        draws = np.random.RandomState(1000).rand(*X.shape[:mode_count])
        incomplete, hidden = hide_cells(X, draws, fraction)
        seconds, result = time_call(partial(pa.impute_missing, incomplete), 1)
        fitted = pa.cp(incomplete, 30).to_array()
        rmse, cp_rmse = (compute_rmse(filled, X, hidden) for filled in (result.filled, fitted))
        peak = float(max(result.filled.max(), fitted.max()) / np.nanmax(X))
        coverage = compute_coverage(result, X, hidden)
        print_row(name, fraction, published, rmse, coverage, seconds, cp_rmse, peak)


def benchmark_coverage(tensors: Tensors) -> None:
    """Hide 30% of the cells, or of the fibres along the last mode."""
    print_header("data", "hidden", "rank", "RMSE / cp's at rank 8", "covered, %", "s")
    for name, load_tensor in tensors.items():
        X = load_tensor()
        for unit, shape in (("cells", X.shape), ("fibres", X.shape[:-1])):
            incomplete, hidden = hide_cells(X, np.random.default_rng(0).random(shape), 0.3)
            seconds, result = time_call(partial(pa.impute_missing, incomplete), 1)
            baseline = compute_rmse(pa.cp(incomplete, 8).to_array(), X, hidden)
            ratio = compute_rmse(result.filled, X, hidden) / baseline
            coverage = compute_coverage(result, X, hidden)
            print_row(name, unit, result.model.rank, ratio, coverage, seconds)


def benchmark_tensorly(rank: int = 6) -> None:
    """Compare with the best of three masked TensorLy starts, on cells hidden from both."""
    from tensorly.decomposition import parafac

    print_header("data", "TensorLy, s", "polyadic, s", "ratio", "hidden error / TensorLy's")
    for name, load_tensor in HELD_OUT_SET.items():
        X = load_tensor()
        incomplete, hidden = hide_cells(X, np.random.default_rng(0).random(X.shape), 0.3)
        seconds, model = time_call(partial(pa.cp, incomplete, rank))
        zero_filled, mask = np.nan_to_num(incomplete), ~np.isnan(incomplete)
        fit = partial(parafac, zero_filled, rank, 300, "random", mask=mask)
        peer_seconds, fits = time_call(lambda fit=fit: [fit(random_state=k) for k in range(3)], 1)
        _, index = min((pa.CPModel.of(f).relative_error(incomplete), k) for k, f in enumerate(fits))
        peer_error = compute_rmse(pa.CPModel.of(fits[index]).to_array(), X, hidden)
        error_ratio = f"{compute_rmse(model.to_array(), X, hidden) / peer_error:.4f}"
        print_row(name, peer_seconds, seconds, peer_seconds / seconds, error_ratio)


CASES = {
    "published": benchmark_published,
    "held-out": partial(benchmark_coverage, HELD_OUT_SET),
    "tuning": partial(benchmark_coverage, TUNING_SET),
    "tensorly": benchmark_tensorly,
}

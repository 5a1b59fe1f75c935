"""Sparse tensors, files on disk and Dask clusters."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import scipy.sparse

import polyadic as pa
from benchmarks.harness import (
    measure_peak_bytes,
    print_header,
    print_row,
    run_in_genten_process,
    time_call,
)
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.contract import reconstruct_array

SWEEPS = 25
#: Shape, draws and rank. Nine in ten draws, or more, are distinct cells.
SPARSE = (
    ((12_000, 9_000, 28_000), 1_000_000, 8),
    ((12_000, 9_000, 28_000), 3_000_000, 16),
    ((12_000, 9_000, 28_000), 10_000_000, 32),
    ((6_000, 5_700, 40_000, 1_100), 1_000_000, 32),
    ((6_000, 5_700, 40_000, 1_100), 3_000_000, 16),
    ((6_000, 5_700, 40_000, 1_100), 10_000_000, 8),
)


def create_skewed_tensor(shape: Sequence[int], draws: int) -> scipy.sparse.coo_array:
    """Return distinct entries in random order; a tenth of each mode's rows holds 46% of them."""
    rng = np.random.default_rng(0)
    coords = [rng.permutation(size)[(size * rng.random(draws) ** 3).astype(int)] for size in shape]
    X = pa.SparseTensor(coords, 1 + rng.poisson(2, draws), shape)
    order = rng.permutation(X.nnz)
    return scipy.sparse.coo_array((X.values[order], tuple(X.coords[:, order])), shape)


def run_als(X: Any, rank: int, sweeps: int, **options: Any) -> pa.CPModel:
    return pa.cp(X, rank, method="als", init="random", max_sweeps=sweeps, tol=0, **options)


def time_sweep(X: Any, rank: int, sweeps: int = 9) -> float:
    """Return the least time per sweep over any two in a row, as passes repeat every two."""
    end_times: list[float] = []
    run_als(X, rank, sweeps, callback=lambda *_: end_times.append(time.perf_counter()))
    return float(np.min(np.subtract(end_times[2:], end_times[:-2]))) / 2


def iterate_sparse_cases() -> Iterator[tuple[str, scipy.sparse.coo_array, int, float]]:
    """Yield each case with our time for 25 sweeps, from unsorted COO input."""
    for shape, draws, rank in SPARSE:
        X = create_skewed_tensor(shape, draws)
        run_als(create_skewed_tensor((99,) * len(shape), 99_999), rank, 1)  # Loads the kernels.
        yield "x".join(map(str, shape)), X, rank, time_call(partial(run_als, X, rank, SWEEPS))[0]


def benchmark_genten() -> None:
    print_header("shape", "non-zeros", "rank", "polyadic s", "GenTen s", "its method", "ratio")
    for name, X, rank, seconds in iterate_sparse_cases():
        # Its sparse loops use OpenMP, and are a little faster with no BLAS threads beside them.
        with patch.dict(os.environ, OPENBLAS_NUM_THREADS="1"):
            peer, method = run_in_genten_process(_time_genten, X, rank)
        print_row(name, X.nnz, rank, seconds, peer, method, peer / seconds)


def benchmark_pyttb() -> None:
    print_header(
        "shape", "non-zeros", "rank", "polyadic s", "pyttb s", "ratio", "memory / int32 COO"
    )
    for name, X, rank, seconds in iterate_sparse_cases():
        peer, memory = _time_pyttb(X, rank), measure_peak_bytes(partial(run_als, X, rank, 2))
        print_row(
            name, X.nnz, rank, seconds, peer, peer / seconds, memory / (X.nnz * (8 + 4 * X.ndim))
        )


def _time_genten(X: scipy.sparse.coo_array, rank: int) -> tuple[float, str]:
    """Return the time of GenTen's best MTTKRP method: 3 sweeps, and the rest at its fastest."""
    import pygenten

    coords = np.stack(X.coords, axis=1, dtype=np.int64)

    def time_method(method: str) -> float:
        data = pygenten.Sptensor(X.shape, coords, X.data[:, None], copy=True)  # Not yet sorted.
        options = {"rank": rank, "maxiters": 3, "tol": 0, "mttkrp-method": method}
        seconds, (*_, log) = time_call(
            partial(pygenten.solvers.cp_als, data, printitn=0, **options), 1
        )
        sweeps = np.diff([log[k].cum_time for k in range(4)])
        return seconds + float(sweeps.min()) * (SWEEPS - 3)

    return min((time_method(method), method) for method in ("duplicated", "perm"))


def _time_pyttb(X: scipy.sparse.coo_array, rank: int) -> float:
    """Return the time of the MTTKRPs of one pyttb sweep, scaled up. Its solves are left out."""
    import pyttb

    coords, factors = np.array(X.coords, np.int64).T, [np.ones((n, rank)) for n in X.shape]
    pyttb.sptensor(coords[:99], X.data[:99, None], X.shape).mttkrp(factors, 0)  # It compiles.
    data = pyttb.sptensor(coords, X.data[:, None], X.shape)
    return time_call(lambda: [data.mttkrp(factors, mode) for mode in range(X.ndim)], 1)[0] * SWEEPS


def create_planted_slabs(side: int, rank: int, rows: slice) -> HostArray:
    """Return some rows of a cube of ``rank`` components with 10% noise."""
    first, *others = np.random.default_rng(0).standard_normal((3, side, rank))
    slabs = reconstruct_array([first[rows], *others])
    noise = np.random.default_rng(rows.start + 1).random(slabs.shape)
    return np.asarray(slabs + (noise - 0.5) * (0.1 * (12 * rank) ** 0.5))


@contextmanager
def open_on_disk(X: HostArray, file_format: str) -> Iterator[Any]:
    """Yield an array from a temporary file, with no compression."""
    import h5py
    import zarr

    slabs = (4, *X.shape[1:])
    with tempfile.TemporaryDirectory() as name, h5py.File(Path(name, "X.h5"), "w") as file:
        if file_format == "memmap":
            np.save(Path(name, "X.npy"), X)
            stored = np.load(Path(name, "X.npy"), mmap_mode="r")
        elif file_format == "Zarr":
            stored = zarr.create_array(Path(name, "X"), data=X, chunks=slabs, compressors=None)
        else:
            stored = file.create_dataset(
                "X", data=X, chunks=slabs if "chunked" in file_format else None
            )
            file.flush()
        os.sync()
        yield stored


def benchmark_disk(file_formats: Sequence[str], side: int = 800, rank: int = 16) -> None:
    """A file (4 GB by default) that the system has cached, against the same array in memory."""
    loaded = np.empty((side,) * 3)
    for start in range(0, side, 4):
        loaded[start : start + 4] = create_planted_slabs(side, rank, slice(start, start + 4))
    print_header("data", "s per sweep", "ratio", "default fit s", "ratio", "error", "allocated GB")
    in_memory = time_sweep(loaded, rank, 5)
    fit_in_memory = time_call(partial(pa.cp, loaded, rank), 2)[0]

    def measure(name: str, X: Any, sweep: float) -> None:
        seconds, model = time_call(partial(pa.cp, X, rank), 2)
        peak = measure_peak_bytes(partial(pa.cp, X, rank))
        print_row(
            name,
            sweep,
            sweep / in_memory,
            seconds,
            seconds / fit_in_memory,
            f"{model.report.relative_error:.6f}",
            peak / 1e9,
        )

    measure("in memory", loaded, in_memory)
    for file_format in file_formats:
        with open_on_disk(loaded, file_format) as X:
            measure(file_format, X, time_sweep(X, rank, 4))


def benchmark_cluster(side: int = 630, rank: int = 16) -> None:
    """A 2 GB Dask array on two one-thread workers, against the same array in memory."""
    import dask.array
    from distributed import Client, futures_of, wait

    shape = (side,) * 3
    in_memory = time_sweep(np.random.default_rng(0).random(shape), rank)
    print_header("chunks", "s per sweep", "in memory", "ratio", "kB per sweep", "twice the formula")
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=2, threads_per_worker=1, **loopback) as client:
        for chunks in ((side // 2, side, side), "auto", (40, side, side)):
            X = dask.array.random.default_rng(0).random(shape, chunks=chunks).persist()
            wait(X)
            holders = client.who_has(futures_of(X)).items()
            touched = {
                (addresses[0], k, key[k + 1]) for key, addresses in holders for k in range(3)
            }
            formula = 8 * rank * 3 * sum(X.chunks[mode][index] for _, mode, index in touched)
            sweep, name = time_sweep(X, rank), "x".join(map(str, X.chunksize))
            print_row(
                name,
                sweep,
                in_memory,
                sweep / in_memory,
                _measure_traffic(X, rank) / 1e3,
                formula / 500,
            )
            del X


def _measure_traffic(X: Any, rank: int) -> float:
    """Return the bytes per sweep on the loopback interface, to the scheduler and on from it."""
    import psutil

    counts: list[int] = []

    def count(sweep: int, error: float) -> None:
        counts.append(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)

    run_als(X, rank, 5, callback=count)
    return float(np.median(np.diff(counts)))


CASES: dict[str, Callable[[], None]] = {
    "genten": benchmark_genten,
    "pyttb": benchmark_pyttb,
    "disk": partial(benchmark_disk, ("memmap", "HDF5")),
    "chunked": partial(benchmark_disk, ("chunked HDF5", "Zarr"), 500),
    "cluster": benchmark_cluster,
}

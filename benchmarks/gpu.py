"""Float32 cubes on a CUDA device, against TensorLy's PyTorch back end."""

from collections.abc import Callable
from functools import partial
from typing import Any

import polyadic as pa
from benchmarks.batch import time_sweep
from benchmarks.harness import print_header, print_row, time_call

RANK, SWEEP_COUNT = 16, 10


def compare_on_cube(side: int, device: str) -> None:
    import tensorly
    import torch
    from tensorly.decomposition import parafac

    torch.manual_seed(0)
    X = torch.einsum("ir,jr,kr->ijk", *torch.rand(3, side, RANK, device=device))
    X += 0.1 * X.std() * torch.randn_like(X)

    # Each call ends by reading a number, which waits for the device.
    def run_sweeps(constraints: Any, count: int) -> float:
        options = {"init": "random", "method": "als", "tol": 0, "max_sweeps": count}
        return float(pa.cp(X, RANK, constraints=constraints, **options).weights[0])

    def run_peer(count: int) -> float:
        with tensorly.backend_context("pytorch"):
            return float(parafac(X, RANK, count, init="random", return_errors=True)[1][-1])

    free, nonnegative = (
        time_sweep(partial(run_sweeps, c), SWEEP_COUNT) for c in (None, pa.NonNegative())
    )
    read, peer = time_call(lambda: float(X.sum()), 5)[0], time_sweep(run_peer, SWEEP_COUNT)
    seconds, error = time_call(lambda: pa.cp(X, RANK).report.relative_error)
    peer_seconds, peer_error = time_call(partial(run_peer, 100))
    sweep = 1e3 * free, f"{1.5 * read / free:.0%}", peer / free, nonnegative / free
    print_row(side, *sweep, seconds, peer_seconds / seconds, error / peer_error)


def benchmark_cubes() -> None:
    import torch

    if not torch.cuda.is_available():
        print("no CUDA device: skipped")
        return
    sweep_titles = "ms per sweep", "of bandwidth", "ratio", "non-negative / free"
    print_header("side", *sweep_titles, "default call, s", "ratio", "error / peer's")
    for side in (500, 1000):
        compare_on_cube(side, "cuda")


CASES: dict[str, Callable[[], None]] = {"cubes": benchmark_cubes}

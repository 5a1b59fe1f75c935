"""Dense batch CP: the sweep, the whole default call, memory and start-up."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np

import polyadic as pa
from benchmarks import data
from benchmarks.harness import (
    measure_peak_bytes,
    print_header,
    print_row,
    run_in_genten_process,
    time_call,
)
from polyadic.kernels.arrays import HostArray

Shape = tuple[int, ...]
LARGE = [
    ((145, 145, 200), 5),
    ((145, 145, 200), 10),
    ((145, 145, 200), 50),
    ((300, 300, 300), 16),
    ((64, 64, 64, 64), 16),
    ((50, 40, 60, 45), 50),
    ((25, 25, 25, 25, 25), 8),
]
TINY = [((12, 11, 10), 3), ((8, 8, 8, 8), 3), ((30, 30, 30), 5), ((5, 201, 61), 3)]
WIDE = [
    ((3, 100_000, 20), 5),
    ((100_000, 3, 20), 20),
    ((2000, 50, 50), 1),
    ((160, 160, 160), 200),
    ((13,) * 6, 10),
]
DEFAULT_CASES = [
    ((12, 11, 10), 3, "float64", "C"),
    ((40, 50, 60), 6, "float64", "C"),
    ((3, 100_000, 10), 3, "float64", "C"),
    ((2000, 50, 50), 1, "float64", "C"),
    ((200, 150, 180), 12, "float32", "F"),
    ((40, 30, 50, 35), 7, "float64", "F"),
    ((10,) * 6, 8, "float64", "C"),
    ((100, 110, 120), 80, "float64", "C"),
    ((7, 15, 9), 2, "float64", "C"),
    ((130, 90, 170), 1, "float64", "C"),
    ((75, 35, 55), 4, "float64", "C"),
    ((110, 95, 80), 9, "float64", "C"),
    ((22, 28, 19, 25), 5, "float64", "C"),
]


def time_sweep(fit: Callable[[int], object], sweeps: int) -> float:
    """Return the seconds of one more sweep, so that nobody's set-up counts."""
    long, short = (time_call(partial(fit, count), budget=1.5)[0] for count in (sweeps + 1, 1))
    return (long - short) / sweeps


def time_genten_sweep(shape: Shape, rank: int, sweeps: int) -> float:
    import pyttb
    from pygenten.helpers import make_gt_tensor
    from pygenten.solvers import cp_als

    X = make_gt_tensor(pyttb.tensor(data.create_planted(shape, rank)), copy=True)
    options = {"rank": rank, "tol": 0, "printitn": 0, "mttkrp-method": "phan"}
    return time_sweep(lambda n: cp_als(X, maxiters=n, **options), sweeps)


def time_peer_sweeps(X: HostArray, rank: int, sweeps: int) -> list[float]:
    import pyttb
    from tensorly.decomposition import parafac

    theirs, threads = pyttb.tensor(X), (int(X.size < 100_000), 0)
    return [
        time_sweep(lambda n: parafac(X, rank, n, init="random", tol=0, random_state=0), sweeps),
        time_sweep(lambda n: pyttb.cp_als(theirs, rank, 0, n, printitn=0), sweeps),
        # GenTen's speed differs from one process to the next, so it gets two.
        min(
            run_in_genten_process(time_genten_sweep, X.shape, rank, sweeps, threads=n)
            for n in threads
        ),
    ]


def time_polyadic_sweep(X: HostArray, rank: int, sweeps: int) -> float:
    pa.cp(X, rank, method="als", tol=0, max_sweeps=1)
    return time_sweep(lambda n: pa.cp(X, rank, method="als", tol=0, max_sweeps=n), sweeps)


def measure_machine_limits() -> tuple[float, float]:
    """Return the machine's flops per second in GEMM, and bytes per second read from memory."""
    square, long = np.ones((1500, 1500)), np.ones(1 << 26)
    flops = 2 * 1500**3 / time_call(lambda: square @ square, 5)[0]
    return flops, long.nbytes / time_call(lambda: long @ long, 5)[0]


def benchmark_sweeps(cases: list[tuple[Shape, int]]) -> None:
    flops, bandwidth = measure_machine_limits()
    print(f"GEMM {flops / 1e9:.0f} GFLOP/s, memory {bandwidth / 1e9:.0f} GB/s; ms per sweep\n")
    print_header(
        "shape", "rank", "TensorLy", "pyttb", "GenTen", "polyadic", "ratio", "of limit", "of ideal"
    )
    for shape, rank in cases:
        X = data.create_planted(shape, rank)
        count = int(np.clip(1e8 / (X.size * (rank + 10)), 6, 200))
        ours, peers = time_polyadic_sweep(X, rank, max(count, 12)), time_peer_sweeps(X, rank, count)
        one_pass = max(2 * X.size * rank / flops, X.nbytes / bandwidth)
        # A dimension tree in little memory makes 1.5 passes at order 3 and two above it. With
        # unlimited memory, order N needs N / (N - 1).
        passes = (1.5 if X.ndim == 3 else 2, X.ndim / (X.ndim - 1))
        fractions = [f"{count * one_pass / ours:.0%}" for count in passes]
        times = [1e3 * seconds for seconds in (*peers, ours)]
        print_row("x".join(map(str, shape)), rank, *times, min(peers) / ours, *fractions)


def compare_default_fit(name: str, X: HostArray, rank: int) -> None:
    import pytensorlab
    from tensorly.decomposition import parafac

    ours, model = time_call(lambda: pa.cp(X, rank))
    error = model.relative_error(X)
    peers = {
        "TensorLy": lambda: parafac(X, rank, 200, tol=1e-12, linesearch=True, random_state=0),
        "pyTensorlab": lambda: (None, pytensorlab.cpd(X, rank, print_steps=False)[0].factors),
    }
    for peer, fit in peers.items():
        seconds, theirs = time_call(fit)
        error_ratio = error / pa.CPModel.of(theirs).relative_error(X)
        print_row(
            name, rank, peer, seconds, ours, seconds / ours, f"{error:.6f}", f"{error_ratio:.4f}"
        )


def benchmark_default_fit(name: str, load: Callable[[], HostArray], rank: int) -> None:
    print_header(
        "data", "rank", "peer", "peer, s", "polyadic, s", "ratio", "error", "error / peer's"
    )
    compare_default_fit(name, load(), rank)


def benchmark_unseen() -> None:
    """The sweep and the whole call on shapes and data that no choice was tuned on."""
    benchmark_sweeps([((190, 230, 110), 23), ((410, 70, 170), 7), ((37, 45, 52, 61), 12)])
    benchmark_default_fit("Urban crop", data.load_urban, 8)
    compare_default_fit("Hangzhou", data.load_hangzhou(), 6)
    compare_default_fit(
        "collinear", data.create_planted((120, 170, 200), 6, cosine=0.85, noise=0.03, seed=11), 6
    )


def benchmark_small() -> None:
    """The whole call on small parts of real data that the search was not tuned on."""
    from tensorly.decomposition import parafac

    corn = np.asarray(pa.read(data.DATA / "corn-kernel-hyperspectral.hdr"), float)
    tensors = {
        "Urban crop": data.load_urban()[::4, ::4, ::4],
        "corn kernel": corn[:, :, ::10],
        "vtest.avi": data.load_video(40)[:, ::4, ::4],
        "Indian Pines": data.load_pines()[:25, :25, ::8],
    }
    print_header("data", "shape", "rank", "TensorLy", "polyadic", "ratio", "error / peer's")
    for (name, part), rank in product(tensors.items(), (2, 3, 5)):
        X = np.ascontiguousarray(part)
        peer = partial(parafac, X, rank, 200, tol=1e-12, linesearch=True, random_state=0)
        (seconds, theirs), (ours, model) = time_call(peer), time_call(partial(pa.cp, X, rank))
        error_ratio = model.relative_error(X) / pa.CPModel.of(theirs).relative_error(X)
        print_row(
            name, X.shape, rank, 1e3 * seconds, 1e3 * ours, seconds / ours, f"{error_ratio:.4f}"
        )


def benchmark_defaults() -> None:
    """Whole calls with everyone's default options, on planted data of awkward kinds."""
    import pyttb
    from tensorly.decomposition import parafac

    print_header(
        "shape", "rank", "stored", "TensorLy", "pyttb", "polyadic", "ratio", "error / best peer's"
    )
    for shape, rank, dtype, order in DEFAULT_CASES:
        X = np.asarray(
            data.create_planted(shape, rank, cosine=0.5, noise=0.1, seed=3), dtype, order
        )
        theirs = pyttb.tensor(X)
        fits = (
            partial(parafac, X, rank, init="random", random_state=0),
            lambda X=theirs, rank=rank: pyttb.cp_als(X, rank, printitn=0)[0],
            partial(pa.cp, X, rank),
        )
        times, models = zip(*(time_call(fit, budget=0.5) for fit in fits), strict=True)
        *errors, ours = (pa.CPModel.of(model).relative_error(X) for model in models)
        case = ("x".join(map(str, shape)), rank, f"{dtype}, {order}")
        print_row(
            *case, *(1e3 * t for t in times), min(times[:2]) / times[2], f"{ours / min(errors):.3f}"
        )


def benchmark_memory() -> None:
    print_header("shape", "order", "rank", "memory beyond the input")
    for shape, order in (((240, 240, 240), "C"), ((60, 60, 60, 60), "F"), ((13, 1000, 1000), "C")):
        X = np.asarray(data.create_planted(shape, 16), order=order)
        print_row(
            "x".join(map(str, shape)),
            order,
            16,
            f"{measure_peak_bytes(partial(pa.cp, X, 16)) / X.nbytes:.0%}",
        )


def benchmark_startup() -> None:
    file = str(data.DATA / "claus.mat")
    script = (
        "import scipy.io; from tensorly.decomposition import parafac; "
        f"parafac(scipy.io.loadmat({file!r})['X'], 3)"
    )
    commands = {
        "import numpy": ["-c", "import numpy"],
        "import polyadic": ["-c", "import polyadic"],
        "polyadic --help": ["-m", "polyadic", "--help"],
        "TensorLy script on claus.mat": ["-c", script],
        "polyadic fit claus.mat --rank 3": ["-m", "polyadic", "fit", file, "--rank", "3"],
    }
    print_header("whole process", "seconds")
    for name, command in commands.items():
        run = partial(subprocess.run, [sys.executable, *command], check=True, capture_output=True)
        print_row(name, time_call(run, 7)[0])


CASES: dict[str, Callable[[], None]] = {
    "large": partial(benchmark_sweeps, LARGE),
    "tiny": partial(benchmark_sweeps, TINY),
    "wide": partial(benchmark_sweeps, WIDE),
    "pines": partial(benchmark_default_fit, "Indian Pines", data.load_pines, 10),
    "video": partial(benchmark_default_fit, "vtest.avi", partial(data.load_video, 400), 10),
    "collinear": partial(
        benchmark_default_fit,
        "collinear",
        partial(data.create_planted, (150,) * 3, 8, cosine=0.9),
        8,
    ),
    "unseen": benchmark_unseen,
    "small": benchmark_small,
    "defaults": benchmark_defaults,
    "memory": benchmark_memory,
    "start": benchmark_startup,
}

"""Choosing a rank: its accuracy, and its speed beside TensorLy with TLViz."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import polyadic as pa
from benchmarks import data
from benchmarks.harness import measure_peak_bytes, print_header, print_row, time_call
from polyadic.kernels.arrays import HostArray

RANKS, STARTS = range(1, 9), 5


def generate_problems(
    count: int, seed: int, heteroscedastic: bool = False
) -> Iterator[tuple[HostArray, int]]:
    """Yield planted tensors and their ranks; a tenth of them have no noise.

    ``heteroscedastic`` noise is proportional to each cell's value.
    """
    rng = np.random.default_rng(seed)
    for _ in range(count):
        rank = int(rng.integers(2, 9))
        shape = rng.integers(15, 41, 3) if rng.random() < 0.5 else rng.integers(9, 17, 4)
        cosine, noise = rng.uniform(0, 0.7), rng.uniform(0, 0.3) * (rng.random() > 0.1)
        data_seed = int(rng.integers(1 << 30))
        X = data.create_planted(
            shape.tolist(), rank, cosine=cosine, noise=noise * (not heteroscedastic), seed=data_seed
        )
        if heteroscedastic:
            X *= 1 + noise * rng.standard_normal(X.shape)
        yield data.hide_cells(X, rng.choice([0.0, 0.2]), data_seed + 1), rank


def measure_accuracy(seed: int, heteroscedastic: bool = False) -> None:
    """Count correct ranks, beside thresholds on the CORCONDIA of ranks 1 to 10."""
    correct_counts: Counter[str] = Counter()
    for X, rank in generate_problems(100, seed, heteroscedastic):
        correct_counts["select_rank"] += pa.select_rank(X).rank == rank
        table = pa.select_rank(X, range(1, 11)).table
        for limit in (50, 80, 90, 99):
            highest = max((entry.rank for entry in table if entry.corcondia >= limit), default=0)
            correct_counts[f"highest rank with CORCONDIA >= {limit}"] += highest == rank
    print_header("rule", "right of 100")
    for name, score in correct_counts.items():
        print_row(name, score)


def generate_defective_problems(count: int, seed: int) -> Iterator[tuple[str, HostArray, int]]:
    """Yield ``count`` planted fluorescence tensors with each defect, and their ranks."""
    rng = np.random.default_rng(seed)
    emission, excitation = np.arange(280, 560, 4.0)[:, None], np.arange(240, 440, 5.0)[:, None]
    for _ in range(count):
        rank, sample_count = int(rng.integers(2, 5)), int(rng.integers(16, 41))
        centers = rng.permutation(np.linspace(270, 390, 4))[:rank]
        spectra = [
            np.exp(-(((axis - centers - shift) / rng.uniform(20, 45, rank)) ** 2))
            for axis, shift in ((emission, rng.uniform(70, 110, rank)), (excitation, 0))
        ]
        clean = np.einsum("ir,jr,kr->ijk", rng.random((sample_count, rank)), *spectra)
        noise = 0.01 * rng.standard_normal(clean.shape)
        X, rows = clean + noise, rng.choice(sample_count, rng.integers(1, 3), replace=False)
        yield "none", X, rank
        contaminated, noisy = X.copy(), X.copy()
        for row in rows:
            contaminated[row] += rng.uniform(0.3, 3) * np.outer(
                *(rng.random(n) for n in X.shape[1:])
            )
        yield "contaminated samples", contaminated, rank
        noisy[rows] += rng.uniform(5, 30) * noise[rows]
        yield "noisy samples", noisy, rank
        band_noise = np.where(rng.random(emission.shape) < 0.1, rng.uniform(5, 20), 1)
        yield "noisy bands", clean + noise * band_noise, rank
        ridge = np.exp(-(((emission - excitation.T) / rng.uniform(3, 8)) ** 2))
        heights = rng.uniform(0.2, 2) * rng.uniform(0.7, 1.3, (sample_count, 1, 1))
        yield "scatter", X + heights * ridge, rank


def measure_defect_accuracy(seed: int, count: int = 20) -> None:
    """Count correct ranks by the kind of defect, in free and non-negative scans by turns."""
    correct_counts: Counter[str] = Counter()
    for index, (defect, X, rank) in enumerate(generate_defective_problems(count, seed)):
        constraints = pa.NonNegative() if index % 2 else None
        correct_counts[defect] += pa.select_rank(X, constraints=constraints).rank == rank
    print_header("defect", f"right of {count}")
    for defect, score in correct_counts.items():
        print_row(defect, score)


def measure_stability() -> None:
    """List the ranks of real tensors over 8 seeds and sample orders, and under 1% of noise."""
    print_header("data", "constraint", "seeds and orders", "perturbed")
    rng = np.random.default_rng(0)
    for load in (data.load_claus, data.load_sugar, data.load_hangzhou, data.load_urban):
        X = load()
        for name, constraints in (("none", None), ("non-negative", pa.NonNegative())):
            scan = partial(pa.select_rank, constraints=constraints)
            permuted = {scan(rng.permutation(X), seed=seed).rank for seed in range(8)}
            perturbed = {scan(X * rng.normal(1, 0.01, X.shape)).rank for _ in range(4)}
            print_row(load.__name__, name, str(permuted), str(perturbed))


def run_peer_scan(X: HostArray, starts: int, tol: float) -> list[float]:
    """Run the loop that users write, and return the best error by rank."""
    from tensorly.decomposition import parafac
    from tlviz.factor_tools import degeneracy_score, factor_match_score
    from tlviz.model_evaluation import core_consistency

    errors = []
    for rank in RANKS:
        fits = [
            parafac(X, rank, init="random", tol=tol, random_state=seed, return_errors=True)
            for seed in range(starts)
        ]
        (best, history), *others = sorted(fits, key=lambda fit: fit[1][-1])
        core_consistency(best, X), degeneracy_score(best)
        for other, _ in others:
            factor_match_score(best, other)
        errors.append(float(history[-1]))
    return errors


def time_scan(load: Callable[[], HostArray], peer_starts: int) -> None:
    """Time a scan. The peer runs ``peer_starts`` starts per rank, and its time is scaled up."""
    X = load()
    run_peer_scan(X[:9, :9, :9], 1, 0.1)
    pa.select_rank(X, [1, 2])
    seconds, result = time_call(lambda: pa.select_rank(X, RANKS, n_starts=STARTS), repeats=5)
    print_header(
        "data", "TensorLy's tol", "its seconds", "ours", "speed-up", "our error / its, at worst"
    )
    for tol in (1e-8, 1e-5):
        peer_seconds, errors = time_call(partial(run_peer_scan, X, peer_starts, tol), budget=3)
        peer_seconds *= STARTS / peer_starts
        worst = max(entry.error / error for entry, error in zip(result.table, errors, strict=True))
        print_row(load.__name__, tol, peer_seconds, seconds, peer_seconds / seconds, f"{worst:.4f}")


def time_corcondia() -> None:
    print_header(
        "data", "rank", "TLViz, ms", "polyadic, ms", "speed-up", "peak / data: TLViz", "ours"
    )
    _time_corcondia_case((300, 300, 300), 5)
    _time_corcondia_case((300, 300, 300), 16)
    _time_corcondia_case((300, 300, 300), 5, "float32")
    _time_corcondia_case((250, 300, 350), 8, order="F")
    _time_corcondia_case((64, 64, 64, 64), 6)
    _time_corcondia_case((100_000, 60, 3), 3)
    _time_corcondia_case((5, 201, 61), 3)


def _time_corcondia_case(
    shape: tuple[int, ...], rank: int, dtype: str = "float64", order: str = "C"
) -> None:
    from tlviz.model_evaluation import core_consistency

    X, model = _create_noisy_model(shape, rank, dtype)
    X = np.require(X, requirements=order)
    calls = (lambda: core_consistency(model, X)), (lambda: pa.corcondia(X, model))
    (peer_seconds, expected), (seconds, value) = (time_call(call, repeats=9) for call in calls)
    assert abs(value - expected) < 1e-3
    peaks = (measure_peak_bytes(call) / X.nbytes for call in calls)
    name = f"{'x'.join(map(str, shape))}, {dtype}, {order}"
    print_row(name, rank, 1e3 * peer_seconds, 1e3 * seconds, peer_seconds / seconds, *peaks)


def time_diagnostics() -> None:
    from tlviz.factor_tools import factor_match_score, permute_cp_tensor
    from tlviz.outliers import compute_outlier_info

    print_header("work", "shape", "rank", "TLViz, ms", "polyadic, ms", "speed-up")
    for shape, rank in [((5, 201, 61), 3), ((2000, 150, 60), 40)]:
        X, model = _create_noisy_model(shape, rank)
        other = (model[0], [factor[:, ::-1].copy() for factor in model[1]])
        for name, calls, arguments in [
            ("factor match score", (factor_match_score, pa.factor_match_score), (model, other)),
            ("alignment", (lambda a, b: permute_cp_tensor(a, None, b), pa.align), (model, other)),
            ("outliers", (lambda X, m: compute_outlier_info(m, X), pa.outliers), (X, model)),
        ]:
            peer_seconds, seconds = (
                time_call(partial(call, *arguments), 20, 1)[0] for call in calls
            )
            print_row(
                name,
                "x".join(map(str, shape)),
                rank,
                1e3 * peer_seconds,
                1e3 * seconds,
                peer_seconds / seconds,
            )


def time_report() -> None:
    print_header("rank", "seconds")
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        for rank in (3, 200):
            model = (None, [rng.random((size, rank)) for size in (300, 40, 50)])
            print_row(
                rank, time_call(partial(pa.write_report, f"{directory}/report.html", model))[0]
            )


def _create_noisy_model(
    shape: tuple[int, ...], rank: int, dtype: str = "float64"
) -> tuple[HostArray, tuple[HostArray, list[HostArray]]]:
    rng = np.random.default_rng(0)
    factors = [np.linalg.qr(rng.standard_normal((size, rank), dtype))[0] for size in shape]
    model = (np.full(rank, 100.0, dtype), factors)
    return pa.CPModel(*model).to_array() + rng.standard_normal(shape, dtype), model


CASES: dict[str, Callable[[], None]] = {
    "accuracy": partial(measure_accuracy, 90210),
    "uneven": partial(measure_accuracy, 90211, heteroscedastic=True),
    "artifacts": partial(measure_defect_accuracy, 90212),
    "stability": measure_stability,
    "claus": partial(time_scan, data.load_claus, STARTS),
    "pines": partial(time_scan, data.load_pines, 1),
    "corcondia": time_corcondia,
    "diagnostics": time_diagnostics,
    "report": time_report,
}

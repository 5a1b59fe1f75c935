"""A laboratory study: reading EEMs, masking scatter, and bootstrap intervals."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import polyadic as pa
from benchmarks.data import load_sugar
from benchmarks.harness import print_header, print_row, time_call
from polyadic.kernels.arrays import HostArray

#: Emission peak, emission width and excitation peak in nm, like those of common fluorophores.
ANALYTES = np.array(
    [(305, 14, 272), (350, 24, 281), (410, 28, 312), (455, 36, 352), (505, 32, 392), (385, 18, 255)]
)
#: The seeds on which `mask_scatter` was tuned, and those that are reported.
TUNING_SEEDS, TEST_SEEDS = range(30), range(100, 130)


class Mixtures(NamedTuple):
    eems: Any
    concentrations: HostArray
    scatter: HostArray
    noise: float


def create_mixtures(seed: int) -> Mixtures:
    """Return EEMs of two to five analytes, with a random grid, slit width, scatter and noise."""
    import xarray

    rng = np.random.default_rng(seed)
    emission, excitation = np.arange(270, 600, rng.choice([2, 4, 5])), np.arange(240, 425, 5)
    peaks, widths, optima = rng.permutation(ANALYTES)[: rng.integers(2, 6)].T
    concentrations = rng.uniform(0.05, 1, (rng.integers(12, 40), len(peaks)))
    spectra = (
        _compute_gaussian(emission[:, None] - peaks, widths),
        _compute_gaussian(excitation[:, None] - optima, 0.55 * widths + 5),
    )
    signal = np.einsum("ir,jr,kr->ijk", concentrations, *spectra)
    raman, slit = 1 / (1 / excitation - 3.4e-4), rng.uniform(2, 6)
    rayleigh = 10 ** rng.uniform(0, 1.5)
    bands = [(excitation, rayleigh, 1), (2 * excitation, rayleigh / 4, 1.3)]
    bands += [(raman, 0.3, 1.3), (2 * raman, 0.04, 1.6)]
    scatter = sum(
        rng.uniform(0.5, 1.5, (len(signal), 1, 1))
        * height
        * (300 / excitation) ** 2
        * _compute_gaussian(emission[:, None] - centre, slit * broadening)
        for centre, height, broadening in bands
    )
    noise = 10 ** rng.uniform(-2.7, -1.7)
    values = signal + scatter + noise * rng.standard_normal(signal.shape)
    coords = {"sample": np.arange(len(signal)), "emission": emission, "excitation": excitation}
    return Mixtures(xarray.DataArray(values, coords), concentrations, np.asarray(scatter), noise)


def _compute_gaussian(distance: HostArray, width: Any) -> HostArray:
    return np.asarray(np.exp(-0.5 * (distance / width) ** 2))


def benchmark_mixtures(seeds: range = TEST_SEEDS) -> None:
    print_header("data sets", "true rank found", "lowest correlation", "scatter left / noise")
    correct_count, correlations, leaks = 0, [], []
    for mixtures in map(create_mixtures, seeds):
        masked, rank = pa.mask_scatter(mixtures.eems), mixtures.concentrations.shape[1]
        model = pa.cp(masked, "auto", constraints=pa.NonNegative())
        correct_count += model.rank == rank
        matrix = np.corrcoef(mixtures.concentrations.T, model.factors[0].T)[:rank, rank:]
        correlations.append(np.nanmax(matrix, axis=1).min())
        leaks.append(np.sqrt(np.mean(mixtures.scatter[masked.notnull()] ** 2)) / mixtures.noise)
    print_row(len(seeds), correct_count, f"{min(correlations):.4f}", float(max(leaks)))


def compute_coverage(
    shape: tuple[int, ...], rank: int, seed: int, constraints: Any = None, missing: float = 0.0
) -> float:
    """Return the fraction of a planted model's loadings that lie within their intervals."""
    rng = np.random.default_rng(seed)
    factors = [0.05 + rng.random((size, rank)) ** 2 for size in shape]
    truth = pa.CPModel(None, [factor / np.linalg.norm(factor, axis=0) for factor in factors])
    X = truth.to_array()
    X += 0.1 * X.std() * rng.standard_normal(shape)
    X[rng.random(shape) < missing] = np.nan
    model = pa.align(pa.cp(X, rank, constraints=constraints, tol=1e-8), truth)
    intervals = pa.bootstrap_factors(X, model, seed=seed)
    lower, upper, expected = (
        np.concatenate([np.ravel(array) for array in arrays[1:] if array is not None])
        for arrays in (intervals.lower, intervals.upper, truth.factors)
    )
    return float(np.mean((lower <= expected) & (expected <= upper)))


def benchmark_coverage() -> None:
    print_header("shape", "rank", "constraint", "missing", "coverage of 95% intervals")
    for shape, rank, constraint, missing in [
        ((12, 25, 15), 2, None, 0.0),
        ((20, 25, 15), 3, None, 0.0),
        ((60, 25, 15), 3, None, 0.0),
        ((40, 25, 15), 3, pa.NonNegative(), 0.2),
        ((40, 8, 7, 6), 4, None, 0.0),
    ]:
        values = [compute_coverage(shape, rank, seed, constraint, missing) for seed in range(10)]
        print_row(shape, rank, constraint or "", f"{missing:.0%}", f"{np.mean(values):.1%}")


def benchmark_bootstrap() -> None:
    """Time 200 resamples. TensorLy's refits are capped at its default of 100 sweeps."""
    from tensorly.cp_tensor import CPTensor
    from tensorly.decomposition import parafac

    X, rng = load_sugar(), np.random.default_rng(0)
    model = pa.cp(X, 4)

    def refit_with_tensorly() -> None:
        rows = rng.integers(len(X), size=len(X))
        start = CPTensor((model.weights, [model.factors[0][rows], *model.factors[1:]]))
        parafac(np.nan_to_num(X[rows]), 4, init=start.cp_copy(), mask=np.isfinite(X[rows]) * 1.0)

    own_seconds = time_call(partial(pa.bootstrap_factors, X, model), 3, 6)[0]
    peer_seconds = 20 * time_call(lambda: [refit_with_tensorly() for _ in range(10)], 2, 6)[0]
    print_header("sugar, rank 4", "polyadic s", "TensorLy s (20 x 10 refits)", "ratio")
    print_row("200 resamples", own_seconds, peer_seconds, peer_seconds / own_seconds)


def benchmark_reading() -> None:
    import pandas

    print_header("500 files", "polyadic s", "pandas s", "ratio")
    for shape in [(104, 46), (250, 60)]:
        X = np.random.default_rng(0).random((500, *shape)).round(6)
        axes = 290 + 2 * np.arange(shape[0]), 230 + 3 * np.arange(shape[1])
        with tempfile.TemporaryDirectory() as directory:
            paths = [Path(directory, f"s{k}.csv") for k in range(len(X))]
            for path, matrix in zip(paths, X, strict=True):
                pandas.DataFrame(matrix, *axes).to_csv(path)
            own_seconds, eems = time_call(partial(pa.read_eems, directory), 3, 5)
            peer_seconds, _ = time_call(partial(_read_with_pandas, paths), 3, 5)
        assert np.array_equal(eems, X)
        print_row("{} x {}".format(*shape), own_seconds, peer_seconds, peer_seconds / own_seconds)


def _read_with_pandas(paths: list[Path]) -> HostArray:
    import pandas

    return np.stack([pandas.read_csv(path, index_col=0) for path in paths])


CASES: dict[str, Callable[[], None]] = {
    "mixtures": benchmark_mixtures,
    "coverage": benchmark_coverage,
    "bootstrap": benchmark_bootstrap,
    "reading": benchmark_reading,
}

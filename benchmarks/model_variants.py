"""Fits with merged modes, and fits of complex data."""

from functools import partial

import numpy as np

import polyadic as pa
from benchmarks import data
from benchmarks.harness import print_header, print_row, time_call
from benchmarks.minima import read_array


def benchmark_merged(rank: int = 4) -> None:
    print_header("non-negative fit", "error", "s", "merged: error", "s")
    cubes = {"Jasper Ridge": read_array("jasperRidge2_R198.hdr"), "Urban": data.load_urban()}
    for name, cube in cubes.items():
        cells: list[float] = []
        for modes in (None, (0, 1)):
            fit = partial(pa.cp, cube, rank, constraints=pa.NonNegative(), merge_modes=modes)
            seconds, model = time_call(fit)
            cells += [model.relative_error(cube), seconds]
        print_row(name, *cells)


def benchmark_complex() -> None:
    """Compare default calls on planted data with 10% noise."""
    from tensorly.decomposition import parafac

    print_header("shape", "rank", "TensorLy, s", "error", "polyadic, s", "error", "ratio")
    rng = np.random.default_rng(0)
    for shape, rank in (((10, 12, 200), 3), ((64, 64, 64), 8), ((150, 150, 150), 10)):
        factors = [rng.standard_normal((size, 2 * rank)).view(complex) for size in shape]
        X = pa.CPModel(None, factors).to_array()
        X += 0.1 * X.std() / 2**0.5 * rng.standard_normal((*shape, 2)).view(complex)[..., 0]
        peer_seconds, peer = time_call(partial(parafac, X, rank))
        seconds, model = time_call(partial(pa.cp, X, rank))
        errors = [pa.CPModel.of(fit).relative_error(X) for fit in (peer, model)]
        print_row(shape, rank, peer_seconds, errors[0], seconds, errors[1], peer_seconds / seconds)


CASES = {"merged": benchmark_merged, "complex": benchmark_complex}

"""Every public operation on arrays and models, on planted inputs of three sizes.

Readers, trackers, losses, PARAFAC2 and the denoiser meet their peers in their own topics.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import polyadic as pa
from benchmarks import data
from benchmarks.harness import print_header, print_row, time_call

SHAPES, RANK = {"tiny": (14, 9, 11), "usual": (90, 70, 60), "large": (200, 150, 126)}, 4


class Inputs:
    """Non-negative planted data with 20% noise, and what the operations need besides."""

    def __init__(self, size: str, directory: str) -> None:
        rng = np.random.default_rng(2027)
        self.truth = pa.CPModel(None, [rng.random((n, RANK)) ** 2 for n in SHAPES[size]])
        clean = self.truth.to_array()
        self.X = clean + 0.2 * clean.std() * rng.standard_normal(clean.shape)
        self.incomplete = data.hide_cells(self.X, 0.3, seed=2027)
        self.counts = rng.poisson(5 * clean).astype(float)
        self.pair, self.directory = tuple(self.truth), Path(directory)

    @cached_property
    def model(self) -> pa.CPModel:
        return pa.cp(self.X, RANK)

    def track(self, tracker: pa.Tracker) -> None:
        for x in self.X:
            tracker.update(x)


def get_operations(i: Inputs) -> dict[str, Callable[[], object]]:
    X, path = i.X, i.directory / "model.npz"
    return {
        "cp": lambda: pa.cp(X, RANK),
        "cp, non-negative": lambda: pa.cp(X, RANK, constraints=pa.NonNegative()),
        "cp, smooth": lambda: pa.cp(X, RANK, constraints={1: pa.Smooth(0.01)}),
        "cp, missing cells": lambda: pa.cp(i.incomplete, RANK),
        "cp, Poisson": lambda: pa.cp(i.counts, RANK, loss="poisson"),
        "cp, Huber": lambda: pa.cp(X, RANK, loss="huber"),
        "cp, merged modes": lambda: pa.cp(
            X, RANK, merge_modes=(0, 1), constraints=pa.NonNegative()
        ),
        "select_rank": lambda: pa.select_rank(X, range(1, 7)),
        "split_half": lambda: pa.split_half(X, RANK),
        "impute_missing": lambda: pa.impute_missing(i.incomplete),
        "bootstrap_factors": lambda: pa.bootstrap_factors(X, i.model),
        "fit_parafac2": lambda: pa.fit_parafac2(list(X), RANK),
        "denoise": lambda: pa.denoise(X),
        "corcondia": lambda: pa.corcondia(X, i.truth),
        "outliers": lambda: pa.outliers(X, i.truth),
        "factor_match_score": lambda: pa.factor_match_score(i.truth, i.truth),
        "align": lambda: pa.align(i.truth, i.truth),
        "to_array": i.truth.to_array,
        "relative_error": lambda: i.truth.relative_error(X),
        "transform": lambda: i.truth.transform(X),
        "save and load": lambda: (i.truth.save(path), pa.load(path)),
        "write_report": lambda: pa.write_report(i.directory / "report.html", i.model, X),
        "StreamingCP": lambda: i.track(pa.StreamingCP(RANK)),
        "OnlineCP": lambda: i.track(pa.OnlineCP(RANK)),
    }


def get_peers(i: Inputs) -> dict[str, list[Callable[[], Any]]]:
    import pyttb
    import tensorly as tl
    from tensorly.decomposition import non_negative_parafac_hals, parafac, parafac2
    from tlviz import factor_tools, model_evaluation, outliers

    from benchmarks.constrained import run_tensortools

    X, pair, tensor, mask = i.X, i.pair, pyttb.tensor(i.X), ~np.isnan(i.incomplete)
    options, filled = {"init": "random", "random_state": 0}, np.nan_to_num(i.incomplete)
    return {
        "cp": [
            lambda: pyttb.cp_als(tensor, RANK, printitn=0),
            lambda: parafac(X, RANK, **options),
        ],
        "cp, non-negative": [
            lambda: run_tensortools("ncp_hals", X, RANK),
            lambda: non_negative_parafac_hals(X, RANK, **options),
        ],
        "cp, missing cells": [lambda: parafac(filled, RANK, mask=mask, **options)],
        "cp, Poisson": [
            lambda: pyttb.cp_apr(pyttb.tensor(i.counts), RANK, maxiters=50, printitn=0)
        ],
        "fit_parafac2": [lambda: parafac2(list(X), RANK, 100, init="svd", random_state=0)],
        "corcondia": [lambda: model_evaluation.core_consistency(pair, X)],
        "outliers": [lambda: outliers.compute_outlier_info(pair, X)],
        "factor_match_score": [lambda: factor_tools.factor_match_score(pair, pair)],
        "align": [lambda: factor_tools.permute_cp_tensor(pair, reference_cp_tensor=pair)],
        "to_array": [lambda: tl.cp_to_tensor(pair)],
        "relative_error": [lambda: tl.norm(X - tl.cp_to_tensor(pair)) / tl.norm(X)],
    }


def time_first_call(name: str) -> float:
    """Return the seconds of the first call in a new process, with compiled code in the cache."""
    command = [sys.executable, "-W", "ignore", "-m", "benchmarks.survey", name]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


def benchmark_operations() -> None:
    print_header("operation", "first call, tiny, ms", *(f"{size}, ms (ratio)" for size in SHAPES))
    with TemporaryDirectory() as directory:
        inputs = [Inputs(size, directory) for size in SHAPES]
        for name in get_operations(inputs[0]):
            cells = []
            for i in inputs:
                (operation := get_operations(i)[name])()
                seconds = time_call(operation, 5, 0.3)[0]
                peers = get_peers(i).get(name, [])
                ratios = [time_call(peer, 5, 0.3)[0] / seconds for peer in peers]
                cells.append(
                    f"{float(f'{1e3 * seconds:.2g}'):g}"
                    + (f" ({min(ratios):.1f})" if peers else "")
                )
            print_row(name, round(1e3 * time_first_call(name)), *cells)


CASES: dict[str, Callable[[], None]] = {"operations": benchmark_operations}

if __name__ == "__main__":
    with TemporaryDirectory() as output_directory:
        first_call = get_operations(Inputs("tiny", output_directory))[sys.argv[1]]
        start = time.perf_counter()
        first_call()
        print(time.perf_counter() - start)

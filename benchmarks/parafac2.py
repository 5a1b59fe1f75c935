"""PARAFAC2 against TensorLy and MatCoupLy, and its growth with the number of samples.

Times are CPU seconds of whole default calls; errors are relative and squared.
"""

import time
from functools import cache, partial

import numpy as np

import polyadic as pa
from benchmarks.data import DATA, load_hangzhou, load_sugar
from benchmarks.harness import measure_peak_bytes, print_header, print_row


@cache
def load_vowels(*parts):
    """Utterances of 7 to 29 frames by 12 coefficients."""
    texts = [(DATA / f"JapaneseVowels_{part}.ts").read_text() for part in parts]
    lines = [line for text in texts for line in text.split("@data\n")[1].split()]
    return [np.array([d.split(",") for d in line.split(":")[:-1]], float).T for line in lines]


@cache
def load_bikes():
    """The stations of three cities by hours."""
    from matcouply.data import get_bike_data

    data = get_bike_data()
    return [data[city].to_numpy(float) for city in ("oslo", "bergen", "trondheim")]


#: The last two were not used for tuning.
DATASETS = {
    "vowels": lambda: load_vowels("TRAIN", "TEST"),
    "bikes": load_bikes,
    "Hangzhou metro": lambda: list(np.ascontiguousarray(load_hangzhou().transpose(1, 2, 0))),
    "sugar": lambda: list(np.nan_to_num(load_sugar()[::4]).transpose(0, 2, 1).copy()),
}


def fit_polyadic(matrices, rank, **options):
    return pa.fit_parafac2(matrices, rank, **options).to_arrays()


def fit_tensorly(matrices, rank):
    from tensorly.decomposition import parafac2
    from tensorly.parafac2_tensor import parafac2_to_slices

    return parafac2_to_slices(parafac2(matrices, rank, init="svd", random_state=0))


def fit_matcouply(matrices, rank):
    from matcouply.decomposition import parafac2_aoadmm

    return parafac2_aoadmm(matrices, rank, non_negative=True, random_state=0).to_matrices()


def measure_fit(fit, matrices, rank):
    """Return the seconds and the error of one call."""
    start = time.process_time()
    fitted = fit(matrices, rank)
    seconds = time.process_time() - start
    squares = sum(((x - y) ** 2).sum() for x, y in zip(matrices, fitted, strict=True))
    return seconds, squares / sum((x**2).sum() for x in matrices)


def compare_fits(fit, peer, jobs):
    fit(load_vowels("TRAIN")[:20], 2)
    print_header("data", "rank", "seconds", "peer", "speed-up", "error", "peer's error")
    for name, rank in jobs:
        matrices = DATASETS[name]()
        (seconds, error), (peer_seconds, peer_error) = (
            measure_fit(function, matrices, rank) for function in (fit, peer)
        )
        errors = f"{error:.6g}", f"{peer_error:.6g}"
        print_row(name, rank, seconds, peer_seconds, peer_seconds / seconds, *errors)


def compare_tensorly():
    jobs = [(name, rank) for rank in (3, 7) for name in DATASETS]
    compare_fits(fit_polyadic, fit_tensorly, jobs)


def compare_matcouply():
    fit = partial(fit_polyadic, constraints=pa.NonNegative())
    compare_fits(fit, fit_matcouply, [("Hangzhou metro", 3), ("bikes", 4)])


def measure_growth():
    print_header("samples", "seconds", "peak MB")
    fit_polyadic(load_vowels("TRAIN")[:20], 2)
    for copy_count in (1, 10):
        matrices = load_vowels("TRAIN") * copy_count
        megabytes = measure_peak_bytes(partial(pa.fit_parafac2, matrices, 3)) / 1e6
        print_row(len(matrices), measure_fit(fit_polyadic, matrices, 3)[0], megabytes)


CASES = {"tensorly": compare_tensorly, "nonnegative": compare_matcouply, "growth": measure_growth}

"""The real and planted tensors that the benchmarks run on."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import scipy.io

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.contract import reconstruct_array

DATA = Path(os.environ.get("POLYADIC_SHARED", Path(__file__).parents[2] / "shared")) / "data"


def load_matlab(name: str, variable: str) -> HostArray:
    return np.ascontiguousarray(scipy.io.loadmat(DATA / name)[variable], dtype=float)


def load_claus() -> HostArray:
    return load_matlab("claus.mat", "X")


def load_sugar() -> HostArray:
    return load_matlab("sugar.mat", "X")


def load_hangzhou() -> HostArray:
    """Station x day x time of day."""
    return load_matlab("Hangzhou_tensor.mat", "tensor")


def load_oslo() -> HostArray:
    """Station x year x month x day of the week x hour."""
    with scipy.io.netcdf_file(DATA / "oslo_bike.nc4", mmap=False) as file:
        return np.array(next(v.data for v in file.variables.values() if v.data.ndim == 5), float)


def load_nyc() -> HostArray:
    """From x to x hour."""
    return load_matlab("NYC_tensor.mat", "tensor")


def load_urban() -> HostArray:
    return load_matlab("HYDICE-urban.mat", "data")


def load_pines() -> HostArray:
    from tensorly.datasets import load_indian_pines

    return np.ascontiguousarray(load_indian_pines().tensor, dtype=float)


def load_kinetic_data() -> HostArray:
    from tensorly.datasets import load_kinetic

    data = load_kinetic()
    return np.where(data.missing_values_position, np.nan, data.tensor)


@cache
def load_video(frames: int = 795) -> HostArray:
    """vtest.avi in grey: frame x 96 x 128."""
    import av

    with av.open(str(DATA / "vtest.avi")) as file:
        pairs = zip(range(frames), file.decode(video=0), strict=False)
        grey = [f.reformat(128, 96, "gray", interpolation="AREA").to_ndarray() for _, f in pairs]
    return np.array(grey, dtype=float)


def create_planted(
    shape: Sequence[int], rank: int, *, cosine: float = 0.0, noise: float = 0.05, seed: int = 0
) -> HostArray:
    """Return a CP tensor whose columns meet at ``cosine``, plus ``noise`` times its norm."""
    rng = np.random.default_rng(seed)
    mix = np.linalg.cholesky(cosine + (1 - cosine) * np.eye(rank)).T
    draws = [rng.standard_normal((size, rank)) for size in shape]
    X = reconstruct_array([(np.linalg.qr(d)[0] if len(d) >= rank else d) @ mix for d in draws])
    return X + noise * np.linalg.norm(X) / np.sqrt(X.size) * rng.standard_normal(shape)


def hide_cells(X: HostArray, fraction: float, seed: int = 0) -> HostArray:
    """Return a copy of ``X`` with about ``fraction`` of its cells set to NaN."""
    return np.where(np.random.default_rng(seed).random(X.shape) < fraction, np.nan, X)

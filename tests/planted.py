"""Tensors with known factors, and naive arithmetic to check results against."""

import numpy as np
from scipy.optimize import linear_sum_assignment


def reconstruct_tensor(factors, weights=None):
    """Build a CP tensor with one einsum."""
    order = len(factors)
    weights = np.ones(factors[0].shape[1]) if weights is None else weights
    operands = [x for k, factor in enumerate(factors) for x in (factor, [k, order])]
    return np.einsum(weights, [order], *operands, list(range(order)), optimize=True)


def compute_naive_mttkrp(X, factors, mode):
    operands = [x for k, f in enumerate(factors) if k != mode for x in (f.conj(), [k, X.ndim])]
    return np.einsum(X, list(range(X.ndim)), *operands, [mode, X.ndim])


def draw_normal(rng, shape, dtype=float):
    real = rng.standard_normal(shape)
    return real + 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else real


def add_noise(X, noise, seed=0):
    """Add Gaussian noise of `noise` times the norm."""
    extra = draw_normal(np.random.default_rng(seed + 1000), X.shape, X.dtype)
    return X + noise * np.linalg.norm(X) / np.linalg.norm(extra) * extra


def create_planted(shape=(12, 11, 10), rank=3, noise=0.0, seed=0, nonnegative=False, dtype=float):
    """Return a tensor and the factors that it was made from."""
    rng = np.random.default_rng(seed)
    factors = [draw_normal(rng, (size, rank), dtype) for size in shape]
    factors = [np.abs(factor) for factor in factors] if nonnegative else factors
    return add_noise(reconstruct_tensor(factors), noise, seed), factors


def hide_cells(X, fraction, seed=0):
    """Return a copy with about `fraction` of the cells set to NaN."""
    return np.where(np.random.default_rng(seed + 2000).random(X.shape) < fraction, np.nan, X)


def compute_min_congruence(factors, truth):
    """Return the worst, over matched components, product of the modes' column cosines."""
    score = 1.0
    for a, b in zip(factors, truth, strict=True):
        score = (
            score
            * abs(a.conj().T @ b)
            / np.outer(np.linalg.norm(a, axis=0), np.linalg.norm(b, axis=0))
        )
    return score[linear_sum_assignment(-score)].min()

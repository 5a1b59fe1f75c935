"""The elementwise loss pass, on every kind of data, against naive arithmetic."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from planted import compute_naive_mttkrp, hide_cells, reconstruct_tensor

import polyadic as pa
from polyadic.losses.builtin import Bernoulli, Gaussian, Poisson
from polyadic.tensors import loss_pass, sparse_loss
from polyadic.tensors.conversion import to_tensor
from polyadic.tensors.loss_pass import LossQuery

LOSSES = [Gaussian(), Poisson(), Bernoulli(), pa.Huber(0.4)]


def create_example(shape, rank=3):
    rng = np.random.default_rng(len(shape))
    return (rng.random(shape) < 0.4) * 1.0, [0.1 + rng.random((size, rank)) for size in shape]


def compute_naive_sums(X, query, factors):
    weights = np.isfinite(X) * (query.weights[0] if query.weights else 1)
    terms = query.loss.compute_terms(np.nan_to_num(X), reconstruct_tensor(factors), 2)
    values, gradient, curvature = (weights * term for term in terms)
    if query.mode is None:
        return [values.sum(), *(compute_naive_mttkrp(gradient, factors, k) for k in range(X.ndim))]
    left, right = np.triu_indices(factors[0].shape[1])
    return [
        values.sum(tuple(k for k in range(X.ndim) if k != query.mode)),
        compute_naive_mttkrp(gradient, factors, query.mode),
        compute_naive_mttkrp(curvature, [f[:, left] * f[:, right] for f in factors], query.mode),
    ]


def assert_sums_match(tensor, X, query, factors):
    expected = compute_naive_sums(X, query, factors)
    for actual_sum, expected_sum in zip(tensor.compute_loss(query, factors), expected, strict=True):
        assert_allclose(actual_sum, expected_sum, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
def test_every_kind_gives_the_naive_sums(make, kind, absent, missing_fraction):
    X, factors = create_example((12, 11, 10))
    X = hide_cells(X, missing_fraction)
    tensor, weights = to_tensor(make(kind, X), absent=absent), np.random.default_rng(0).random
    for index, loss in enumerate(LOSSES):
        assert_sums_match(tensor, X, LossQuery(loss, 1, None, (weights((12, 1, 10)),)), factors)
        assert_sums_match(tensor, X, LossQuery(loss, 2, index % 3), factors)


@pytest.mark.parametrize("kind", ["dense", "fortran", "sparse"])
@pytest.mark.parametrize("shape", [(31, 22), (40, 3, 2), (7, 6, 1, 9), (3, 4, 5, 2, 3)], ids=str)
def test_any_order_tiling_and_broadcast(make, kind, shape, monkeypatch):
    monkeypatch.setattr(loss_pass, "TILE_CELLS", 40)
    monkeypatch.setattr(loss_pass, "MAX_TILE_WIDTH", 7)
    monkeypatch.setattr(loss_pass, "MIN_THREAD_CELLS", 20)
    monkeypatch.setattr(sparse_loss, "MIN_THREAD_CELLS", 20)
    X, factors = create_example(shape, rank=6)
    tensor, rng = to_tensor(make(kind, X)), np.random.default_rng(0)
    for loss in LOSSES[:3]:
        for mode in [None, *range(X.ndim)]:
            weights = rng.random([size if rng.random() < 0.5 else 1 for size in shape])
            query = LossQuery(loss, 1 if mode is None else 2, mode, (weights,))
            assert_sums_match(tensor, X, query, factors)


@pytest.mark.parametrize("loss", LOSSES, ids=str)
def test_gradient_matches_finite_differences(loss):
    X, factors = create_example((5, 4, 3))
    tensor = to_tensor(hide_cells(X, 0.2))
    query = LossQuery(loss, 1, None, (np.linspace(0.5, 2, 4)[None, :, None],))
    for factor, gradient in zip(factors, tensor.compute_loss(query, factors)[1:], strict=True):
        for index in np.ndindex(factor.shape):
            factor[index] += 1e-6
            above = tensor.compute_loss(query, factors)[0]
            factor[index] -= 2e-6
            below = tensor.compute_loss(query, factors)[0]
            factor[index] += 1e-6
            assert (above - below) / 2e-6 == pytest.approx(gradient[index], abs=1e-5)


def test_a_sample_represents_the_zeros_of_a_large_sparse_tensor(make, monkeypatch):
    monkeypatch.setattr(sparse_loss, "MAX_VISITED_CELLS", 0)
    monkeypatch.setattr(sparse_loss, "MAX_VISITED_RATIO", 0)
    monkeypatch.setattr(sparse_loss, "MIN_ZERO_SAMPLE", 50_000)
    X, factors = create_example((30, 20, 25))
    X[:10], X[10:12] = 0, np.nan
    query = LossQuery(Bernoulli(), 1)
    actual = to_tensor(make("sparse", X)).compute_loss(query, factors)
    expected = compute_naive_sums(X, query, factors)
    assert actual[0] == pytest.approx(expected[0], rel=0.02)
    assert np.linalg.norm(actual[2] - expected[2]) < 0.1 * np.linalg.norm(expected[2])

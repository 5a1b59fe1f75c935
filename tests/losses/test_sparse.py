"""Losses that do not vanish at a zero, on sparse data with too many zeros to visit."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from planted import reconstruct_tensor

import polyadic as pa
from polyadic.kernels.compiled.sparse import evaluate_model
from polyadic.losses.builtin import Bernoulli
from polyadic.losses.kernels.bernoulli import compute_bernoulli_terms
from polyadic.tensors import sparse_loss
from polyadic.tensors.absent_cells import find_large_cells
from polyadic.tensors.conversion import to_tensor
from polyadic.tensors.loss_pass import LossQuery


def create_blocks(density):
    """Return the coordinates of entries in two blocks of a 2000^3 tensor, and of the blocks."""
    rng, grid = np.random.default_rng(0), np.indices((12, 12, 12)).reshape(3, -1)
    cells = np.hstack([grid * 150 + 1, grid * 100 + 7])
    return cells[:, rng.random(cells.shape[1]) < density], cells


def evaluate_at(model, coords):
    factors = [model.factors[0] * model.weights, *model.factors[1:]]
    return model.loss.compute_mean(evaluate_model(coords, factors))


@given(st.integers(0, 99))
def test_branch_and_bound_finds_exactly_the_large_cells(seed):
    rng = np.random.default_rng(seed)
    factors = [rng.standard_normal((n, 3)) ** 3 for n in rng.integers(1, 7, rng.integers(2, 5))]
    radius = 10 ** rng.uniform(-2, 3)
    expected = np.argwhere(abs(reconstruct_tensor(factors)) > radius).T
    assert_array_equal(find_large_cells(factors, radius, 10_000), expected)
    assert not expected.size or find_large_cells(factors, radius, expected.shape[1] - 1) is None


def test_the_huber_pass_is_exact_or_else_an_upper_bound(monkeypatch):
    for name in ("MAX_VISITED_CELLS", "MAX_VISITED_RATIO", "MAX_LARGE_RATIO"):
        monkeypatch.setattr(sparse_loss, name, 0)
    rng = np.random.default_rng(0)
    X = rng.choice([0, 0, 0, 2.5, np.nan], (9, 8, 7))
    factors = [rng.standard_normal((size, 2)) for size in X.shape]
    sparse = to_tensor(pa.SparseTensor(np.nonzero(X), X[X != 0], X.shape))
    query = LossQuery(pa.Huber(0.3), 2, 1, (rng.random((9, 1, 7)),))
    expected = to_tensor(X).compute_loss(query, factors)
    for pair in zip(sparse.compute_loss(query, factors), expected, strict=True):
        assert_allclose(*pair, atol=1e-9)
    monkeypatch.setattr(sparse_loss, "MAX_LARGE_CELLS", 80)
    excess = sparse.compute_loss(query, factors)[0] - expected[0]
    assert excess.min() >= 0
    assert excess.max() > 0.1


def test_huber_recovers_blocks_despite_spikes_and_dropouts():
    (coords, cells), rng = create_blocks(0.95), np.random.default_rng(1)
    count = coords.shape[1]
    values = 1 + 0.05 * rng.standard_normal(count) + 1e4 * (rng.random(count) < 0.05)
    model = pa.cp(pa.SparseTensor(coords, values, (2000,) * 3), 2, loss="huber")
    assert_allclose(evaluate_at(model, cells), 1, atol=0.05)


def test_bernoulli_recovers_blocks_and_predicts_no_ones_elsewhere(monkeypatch):
    monkeypatch.setattr(sparse_loss, "MIN_ZERO_SAMPLE", 0)
    coords, cells = create_blocks(0.6)
    model = pa.cp(
        pa.SparseTensor(coords, np.ones(coords.shape[1]), (2000,) * 3), 3, loss="bernoulli"
    )
    assert np.median(evaluate_at(model, cells)) == pytest.approx(0.6, abs=0.05)
    rows = np.union1d(cells[0], np.arange(0, 2000, 50))
    factors = [factor[rows] for factor in model.factors]
    total = pa.CPModel(model.weights, factors, loss="bernoulli").to_array().sum()
    assert total == pytest.approx(coords.shape[1], rel=0.1)
    assert model.report.deviance == pytest.approx(2 * 0.673 * cells.shape[1], rel=0.25)


def test_the_compiled_bernoulli_terms_match_numpy():
    model = np.append(np.random.default_rng(0).standard_normal(500) * 20, [0, 1e-300, -1e9, 1e9])
    data = np.resize([0.0, 1.0, 1.0], len(model))
    expected = Bernoulli().compute_terms(data, model, 2)
    assert_allclose(compute_bernoulli_terms(data, model), expected, rtol=1e-13)

"""The built-in losses compute in the library of the data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from planted import hide_cells
from planted_losses import Gamma, create_counts

import polyadic as pa
from polyadic.losses.builtin import Bernoulli, Gaussian, Poisson
from polyadic.tensors import loss_pass
from polyadic.tensors.loss_pass import LossQuery, compute_array_loss

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("loss", [Gaussian(), Poisson(), Bernoulli(), pa.Huber(0.4)], ids=str)
def test_the_pass_matches_numpy_and_never_converts_a_tile(loss, dtype, monkeypatch):
    rng = np.random.default_rng(0)
    X = (rng.random((7, 6, 5, 4)) < 0.4).astype(dtype)
    factors = [0.1 + rng.random((size, 3)) for size in X.shape]
    weights = rng.random((7, 1, 5, 1)), rng.random(X.shape) < 0.8
    monkeypatch.setattr(loss_pass, "TILE_CELLS", 200)
    monkeypatch.setattr(torch.Tensor, "__array__", lambda *_: pytest.fail("an implicit copy"))
    for order, mode in [(0, None), (1, None), (2, 0), (2, 3)]:
        query = LossQuery(loss, order, mode, weights, dtype)
        expected = compute_array_loss(X, range(4), query, factors)
        with torch.autocast("cpu"):
            actual = compute_array_loss(torch.from_numpy(X), range(4), query, factors)
        for pair in zip(actual, expected, strict=True):
            assert_allclose(*pair, rtol=1e3 * np.finfo(dtype).eps, atol=1e3 * np.finfo(dtype).eps)


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
@pytest.mark.parametrize("loss", ["poisson", "huber", "bernoulli", Gamma()], ids=str)
def test_a_default_fit_matches_numpy(loss, missing_fraction):
    X = create_counts((10, 9, 8), 1 if loss == "bernoulli" else 2, scale=3)[0]
    X = hide_cells((X > 0) * 1.0 if loss == "bernoulli" else X + 1.0, missing_fraction)
    model, expected = (pa.cp(data, 1, loss=loss, n_starts=1) for data in (torch.tensor(X), X))
    assert isinstance(model.factors[0], torch.Tensor)
    assert model.report.deviance == pytest.approx(expected.report.deviance, rel=0.02)
    assert_allclose(model.to_array().numpy(), expected.to_array(), rtol=0.01, atol=0.01)

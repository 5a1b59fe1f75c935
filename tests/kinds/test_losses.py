"""A fit under a loss gives the same model on every kind of data."""

import numpy as np
import pytest
from planted import hide_cells
from planted_losses import create_counts

import polyadic as pa


@pytest.mark.parametrize("kind", ["fortran", "sparse", "completion", "memmap", "torch"])
@pytest.mark.parametrize(
    ("loss", "missing_fraction", "is_weighted"),
    [
        ("poisson", 0, False),
        ("poisson", 0.2, False),
        ("poisson", 0.2, True),
        ("bernoulli", 0, False),
        (pa.Huber(1.0), 0.2, False),
        ("gaussian", 0, True),
    ],
    ids=str,
)
def test_same_deviance(make, kind, absent, loss, missing_fraction, is_weighted):
    X = create_counts((10, 9, 8), 1 if loss == "bernoulli" else 2, scale=3)[0]
    X = hide_cells((X > 0) * 1.0 if loss == "bernoulli" else X, missing_fraction)
    weights = np.linspace(0.5, 2, 9)[:, None] if is_weighted else None
    options = {"loss": loss, "cell_weights": weights, "n_starts": 1, "tol": 1e-5}
    expected = pa.cp(np.ma.masked_invalid(X), 2, max_sweeps=10, **options)
    options |= {"init": expected, "max_sweeps": 5}
    model = pa.cp(make(kind, X), 2, absent=absent, **options)
    deviance = pa.cp(np.ma.masked_invalid(X), 2, **options).report.deviance
    assert model.report.deviance == pytest.approx(deviance, rel=1e-3)
    assert model.compute_deviance(X, cell_weights=weights) == pytest.approx(model.report.deviance)


@pytest.mark.parametrize("loss", ["poisson", "huber"])
@pytest.mark.parametrize("kind", ["sparse", "memmap"])
def test_the_default_search_finds_the_same_minimum(make, kind, loss):
    X = create_counts((10, 9, 8), 2, scale=10)[0]
    expected = pa.cp(make("completion", X), 2, loss=loss, absent="missing", n_starts=2)
    model = pa.cp(make(kind, X), 2, loss=loss, n_starts=2, tol=1e-4)
    assert pa.factor_match_score(model, expected) > 0.99

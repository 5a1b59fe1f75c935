"""The public calls give the dense result on every kind of data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from planted import create_planted, hide_cells, reconstruct_tensor

import polyadic as pa
from polyadic.kernels.arrays import to_host

X, TRUTH = create_planted(noise=0.1, nonnegative=True)
START = (None, create_planted(seed=1, nonnegative=True)[1])
CONSTRAINTS = {0: pa.NonNegative(), 1: pa.Smooth(0.1), 2: pa.Fixed(TRUTH[2])}


def assert_same(model, expected, tol=1e-8):
    model = model.to_host()
    assert_allclose(model.weights, expected.weights, rtol=tol)
    for factor, other in zip(model.factors, expected.factors, strict=True):
        assert_allclose(factor, other, atol=tol)
    assert_allclose(model.report.history, expected.report.history, rtol=tol)


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
@pytest.mark.parametrize("constraints", [None, CONSTRAINTS], ids=["free", "constrained"])
def test_fit_error_and_scores(make, kind, absent, missing_fraction, constraints):
    dense = hide_cells(X, missing_fraction)
    data, options = make(kind, dense), {"init": START, "max_sweeps": 3, "tol": 0}
    expected = pa.cp(dense, 3, constraints=constraints, **options)
    model = pa.cp(data, 3, constraints=constraints, absent=absent, **options)
    assert_same(model, expected)
    residual = np.nan_to_num(dense - reconstruct_tensor(expected.factors, expected.weights))
    error = np.linalg.norm(residual) / np.linalg.norm(np.nan_to_num(dense))
    assert model.relative_error(data, absent=absent) == pytest.approx(error, rel=1e-8)
    scores = model.transform(data, absent=absent)
    assert_allclose(to_host(scores), expected.transform(dense), atol=1e-8)


def test_scores_of_one_sample(make, kind, absent):
    model = pa.CPModel(None, TRUTH)
    scores = model.transform(
        make(kind, hide_cells(reconstruct_tensor(TRUTH)[:, 4], 0.2)), mode=1, absent=absent
    )
    assert_allclose(to_host(scores), TRUTH[1][4], atol=1e-8)


def test_default_fit_reaches_the_dense_error(make, kind, absent):
    dense = create_planted((20, 11, 10), rank=2, noise=0.05)[0]
    model = pa.cp(make(kind, dense), 2, absent=absent, max_sweeps=8)
    assert model.report.relative_error == pytest.approx(pa.cp(dense, 2).report.relative_error, 1e-3)


def test_matrix_gives_its_svd(make, kind, absent):
    matrix = create_planted((30, 20), rank=4, noise=0.3)[0]
    model = pa.cp(make(kind, matrix), 3, absent=absent).to_host()
    assert_allclose(model.weights, np.linalg.svd(matrix)[1][:3], rtol=1e-8)


@pytest.mark.parametrize(("dtype", "unit"), [("f4", 1), ("i2", 100), ("f8", 1e200), ("f8", 1e-200)])
def test_types_and_units(make, kind, absent, dtype, unit):
    dense, options = (X * unit).astype(dtype), {"init": START, "max_sweeps": 2, "tol": 0}
    model = pa.cp(make(kind, dense), 3, absent=absent, **options).to_host()
    assert model.factors[0].dtype == ("f4" if dtype == "f4" else "f8")
    assert_same(model, pa.cp(dense, 3, **options), 2e-4 if dtype == "f4" else 1e-8)


@pytest.mark.parametrize("kind", ["memmap", "hdf5", "dask", "cluster", "torch"])
def test_mask_of_the_same_kind_hides_any_value(make, kind):
    dense, options = hide_cells(X, 0.3), {"init": START, "max_sweeps": 2, "tol": 0}
    data, mask = make(kind, np.nan_to_num(dense, nan=np.inf)), make(kind, dense == dense)
    assert_same(pa.cp(data, 3, mask=mask, **options), pa.cp(dense, 3, **options))
    with pytest.raises(ValueError, match="only True"):
        pa.cp(data, 3, mask=np.full(X.shape, 2))


def test_errors_name_the_invalid_data(make, kind, absent):
    with pytest.raises(ValueError, match="infinity"):
        pa.cp(make(kind, np.where(X > 3, np.inf, X)), 2, absent=absent)
    with pytest.raises(ValueError, match="every cell"):
        pa.cp(make(kind, X * np.nan), 2, absent=absent)

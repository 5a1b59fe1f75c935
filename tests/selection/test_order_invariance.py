import numpy as np
import pytest
import scipy.io
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from planted import create_planted, hide_cells

import polyadic as pa


def assert_equal_scans(actual, expected):
    assert (actual.rank, actual.clear) == (expected.rank, expected.clear)
    np.testing.assert_allclose(np.array(actual.table), np.array(expected.table), rtol=1e-6)


@settings(max_examples=6)
@given(st.integers(0, 99), st.sampled_from([0, 0.2]), st.sampled_from([None, 0]))
def test_scan_is_independent_of_seed_and_row_order(seed, missing, scale):
    X = hide_cells(create_planted((9, 8, 7), 2, noise=0.5, seed=seed)[0], missing)
    orders = [np.random.default_rng(seed).permutation(size) for size in X.shape]
    expected = pa.select_rank(X, [1, 2, 3], scale=scale, n_starts=2)
    actual = pa.select_rank(X[np.ix_(*orders)], [1, 2, 3], scale=scale, n_starts=2, seed=seed)
    assert_equal_scans(actual, expected)
    reconstruction = expected.models[2].to_array()[np.ix_(*orders)]
    np.testing.assert_allclose(actual.models[2].to_array(), reconstruction, atol=1e-6)


@pytest.mark.parametrize("absent", ["zero", "missing"])
def test_sparse_scan_is_independent_of_sample_order(absent):
    rng = np.random.default_rng(0)
    X = rng.poisson(3 * create_planted((20, 12, 10), 2, nonnegative=True)[0])
    expected, actual = (
        pa.select_rank(
            pa.SparseTensor(np.array(Y.nonzero()), Y[Y > 0], Y.shape), [1, 2], absent=absent
        )
        for Y in (X, rng.permutation(X))
    )
    assert_equal_scans(actual, expected)


def test_models_keep_the_labels_and_the_unobserved_rows_of_the_data():
    X = create_planted(rank=2, noise=0.05)[0]
    X[5] = np.nan
    names = [f"s{index}" for index in range(12)]
    model = pa.select_rank(xr.DataArray(X, {"id": names}, ("id", "b", "c")), [1, 2]).models[2]
    assert list(model.labels.coords[0]) == names
    assert model.report.unobserved == ((0, 5),)
    assert "row s5 " in " ".join(model.report.notes)


def test_a_mode_with_an_order_dependent_constraint_is_not_sorted():
    X = create_planted(rank=2, noise=0.1, nonnegative=True)[0]
    scan = pa.select_rank(X, [2], constraints={1: pa.Unimodal()}, n_starts=1)
    for column in scan.models[2].factors[1].T:
        peak, steps = column.argmax(), np.diff(column)
        assert (steps[:peak] >= 0).all()
        assert (steps[peak:] <= 0).all()


def test_sugar_has_four_components_under_a_small_perturbation(shared):
    X = scipy.io.loadmat(shared / "data" / "sugar.mat")["X"]
    X = np.random.default_rng(0).permutation(X)[:-5]
    assert pa.select_rank(X, range(1, 7), constraints=pa.NonNegative()).rank == 4

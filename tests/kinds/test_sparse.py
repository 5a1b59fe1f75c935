"""Sparse data: its formats, its kernels, and completion."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import xarray
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from planted import compute_min_congruence, create_planted, hide_cells

import polyadic as pa
from polyadic.kernels import sorting
from polyadic.kernels.threads import bind_thread_count
from polyadic.model.labels import Labels
from polyadic.tensors.conversion import to_tensor

FIXED_SWEEPS = {"init": "random", "max_sweeps": 3, "tol": 0}
X = create_planted()[0].clip(0)


def compute_khatri_rao_rows(factors, coords):
    """Return the Khatri-Rao rows at the columns of `coords`."""
    return np.prod([factor[rows] for factor, rows in zip(factors, coords, strict=True)], axis=0)


def sample_coords(shape, count, seed=0):
    rng = np.random.default_rng(seed)
    return np.unique([rng.integers(size, size=count) for size in shape], axis=1), rng


def to_pydata(array, **options):
    """Build the array from its parts, since `from_numpy` compiles for seconds."""
    stored = np.nonzero((array == array) & (array != 0))
    options |= {"sorted": True, "has_duplicates": False}
    return pytest.importorskip("sparse").COO(stored, array[stored], array.shape, **options)


def to_pyttb(array):
    stored = np.argwhere(array)
    return pytest.importorskip("pyttb").sptensor(stored, array[array != 0][:, None], array.shape)


@pytest.mark.parametrize(
    ("convert", "dense"),
    [
        (to_pydata, X),
        (to_pyttb, X),
        (scipy.sparse.csc_matrix, X[0]),
        (scipy.sparse.dok_array, X[0]),
    ],
)
def test_other_libraries_give_the_dense_fit(convert, dense):
    assert_allclose(
        pa.cp(convert(dense), 2, **FIXED_SWEEPS).weights, pa.cp(dense, 2, **FIXED_SWEEPS).weights
    )


def test_a_labelled_array_filled_with_nan_is_completed_on_request():
    dense = hide_cells(create_planted()[0], 0.5)
    data = xarray.DataArray(to_pydata(dense, fill_value=np.nan), dims=["user", "item", "day"])
    with pytest.raises(ValueError, match="absent='missing'"):
        pa.cp(data, 3)
    model = pa.cp(data, 3, absent="missing", **FIXED_SWEEPS)
    assert model.labels.dims == data.dims
    assert_allclose(model.weights, pa.cp(dense, 3, **FIXED_SWEEPS).weights)


@given(st.lists(st.integers(1, 2**40), min_size=1, max_size=4), st.integers(0, 300), st.integers(0))
def test_entries_are_sorted_and_repeats_summed(shape, count, seed):
    rng = np.random.default_rng(seed)
    coords = np.array([rng.choice(rng.integers(size, size=4), count) for size in shape])
    values, totals = rng.integers(-100, 100, count, np.int8), {}
    for cell, value in zip(map(tuple, coords.T.tolist()), values.tolist(), strict=True):
        totals[cell] = totals.get(cell, 0) + value
    tensor = pa.SparseTensor(coords, values, shape)
    actual = zip(map(tuple, tensor.coords.T.tolist()), tensor.values, strict=True)
    assert list(actual) == sorted(totals.items())


@given(st.tuples(*(st.slices(n) | st.integers(-n, n - 1) for n in X.shape)), st.integers(1, 3))
def test_indexing_agrees_with_xarray(key, count):
    labelled = xarray.DataArray(X, {"a": np.arange(12) / 2, "b": np.arange(11), "c": np.arange(10)})
    tensor = pa.SparseTensor(np.nonzero(X), X[X != 0], X.shape, Labels.from_data(labelled, 3))
    actual, expected = tensor[key[:count]], labelled[key[:count]]
    assert_array_equal(actual.to_array() if expected.ndim else actual, expected)
    for mode, dim in enumerate(expected.dims):
        assert actual.labels.dims[mode] == dim
        assert_array_equal(actual.labels.coords[mode], expected[dim])
    with pytest.raises(IndexError):
        tensor[12]
    with pytest.raises(TypeError, match="slices or whole numbers"):
        tensor[[0, 1]]


def test_sort_order_agrees_with_lexsort(monkeypatch):
    monkeypatch.setattr(sorting, "CHUNK_ENTRIES", 64)
    shape = (3, 2**30, 5, 2**31)
    rows = [np.random.default_rng(size).integers(size, size=1000) for size in shape]
    assert_array_equal(sorting.compute_sort_order(rows, shape), np.lexsort(rows[::-1]))


@pytest.mark.parametrize("absent", ["zero", "missing"])
@pytest.mark.parametrize(("threads", "rank"), [(1, 3), (3, 35)])
def test_threads_share_heavy_rows_and_modes_without_a_sorted_copy(threads, rank, absent):
    shape = (2, 300, 20, 400)
    coords, rng = sample_coords(shape, 110_000)
    values = rng.standard_normal(coords.shape[1])
    factors = [rng.standard_normal((size, rank)) for size in shape]
    tensor = to_tensor(pa.SparseTensor(coords, values, shape), absent=absent)
    for mode, size in enumerate(shape):
        gram, rhs = bind_thread_count(threads, tensor.compute_normal_equations, mode, factors)()
        rows = compute_khatri_rao_rows(
            factors[:mode] + factors[mode + 1 :], np.delete(coords, mode, axis=0)
        )
        unfolding = scipy.sparse.csr_array((values, (coords[mode], np.arange(len(values)))))
        assert_allclose(rhs, unfolding @ rows, atol=1e-8)
        if absent == "missing":
            last = rows[coords[mode] == size - 1]
            assert_allclose(gram[-1], last.T @ last, atol=1e-8)


def measure_peak_memory(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("absent", ["zero", "missing"])
@pytest.mark.parametrize("init", ["auto", "svd"])
def test_a_tensor_of_trillions_of_cells_is_never_densified(init, absent):
    shape = (20_000,) * 3
    coords, rng = sample_coords(shape, 2000)
    data = scipy.sparse.coo_array((rng.random(2000), tuple(coords)), shape)

    def fit_and_score():
        model = pa.cp(data, 2, init=init, absent=absent, max_sweeps=1)
        return model, model.relative_error(data, absent=absent), model.transform(data, 1)

    pa.cp(scipy.sparse.coo_array(X), 2, absent=absent, **FIXED_SWEEPS)  # Loads the kernels.
    (model, error, scores), peak = measure_peak_memory(fit_and_score)
    assert peak < 40e6
    assert error == pytest.approx(model.report.relative_error, abs=1e-6)
    assert scores.shape == (20_000, 2)


def test_a_fit_of_order_four_takes_under_four_times_its_input():
    shape = (200, 300, 20, 400)
    coords, rng = sample_coords(shape, 200_000)
    coords = rng.permutation(coords.astype(np.int32), axis=1)
    data = scipy.sparse.coo_array((rng.random(coords.shape[1]), tuple(coords)), shape)
    pa.cp(data, 3, **FIXED_SWEEPS)  # Loads the kernels.
    assert measure_peak_memory(lambda: pa.cp(data, 3, **FIXED_SWEEPS))[1] < 3.2 * (
        coords.nbytes + data.data.nbytes
    )


@pytest.mark.parametrize("nonnegative", [False, True])
def test_the_default_fit_completes_a_tensor_from_three_cells_in_a_thousand(nonnegative):
    shape = (200, 210, 190)
    coords, rng = sample_coords(shape, 24_000)
    truth = [rng.standard_normal((size, 3)) for size in shape]
    truth = [abs(factor) for factor in truth] if nonnegative else truth
    data = pa.SparseTensor(coords, compute_khatri_rao_rows(truth, coords).sum(axis=1), shape)
    assert (
        compute_min_congruence(pa.cp(data, 3, absent="missing", max_sweeps=40).factors, truth)
        > 0.999
    )


def test_a_stored_zero_is_observed_and_a_stored_nan_is_not():
    data = pa.SparseTensor([[0, 0, 1], [0, 1, 0]], [0.0, np.nan, 2.0], (2, 3))
    assert to_tensor(data, absent="missing").observed_fraction == pytest.approx(2 / 6)
    assert to_tensor(data).observed_fraction == pytest.approx(5 / 6)


def test_a_tensor_with_no_entries_is_fitted_exactly():
    model = pa.cp(scipy.sparse.coo_array((5, 4, 3)), 2)
    assert not model.to_array().any()
    assert model.report.relative_error == 0


@pytest.mark.parametrize(
    ("coords", "values", "message"),
    [
        ([[0, 2], [0, 1]], [1, 1], "index 2 is outside mode 0"),
        ([[0, 1], [0, -1]], [1, 1], "index -1 is outside mode 1"),
        ([[0, 0], [1, 1], [0, 1]], [1, 1, 1], "transpose"),
        ([[0.5], [1]], [1], "whole numbers"),
        ([[0], [1]], ["a"], "real numbers"),
    ],
)
def test_errors_name_the_invalid_entry(coords, values, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pa.SparseTensor(coords, values, (2, 2))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((3, 3), {"mask": np.ones((3, 3), bool)}, "takes no mask"),
        ((3, 3), {"center": 0}, "need dense data"),
        ((3, 3), {"absent": "nan"}, "absent must be"),
        ((3, 2**40), {}, "renumber"),
    ],
)
def test_unsupported_options_are_rejected(shape, options, message):
    with pytest.raises(ValueError, match=message):
        pa.cp(pa.SparseTensor([[0], [1]], [1.0], shape), 1, **options)

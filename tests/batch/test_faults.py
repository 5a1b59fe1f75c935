"""Inputs on which other CP tools go wrong."""

import tracemalloc

import numpy as np
import pytest
from planted import create_planted, hide_cells, reconstruct_tensor

import polyadic as pa

X = create_planted(noise=0.01)[0]
OPTIONS = [{}, {"method": "als"}, {"constraints": pa.NonNegative()}]


def measure_peak_bytes(function):
    function()
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(
    ("data", "rank"),
    [
        (np.ones((2, 3, 4)), 2),
        (np.zeros((2, 3, 4)), 2),
        (np.ones((50, 40, 30)), 3),
        (np.zeros((50, 40, 30)), 3),
        (np.ones((1, 1, 1)), 2),
        (np.ones((3, 4)), 5),
    ],
)
def test_spare_components_are_reported(data, rank, options):
    model = pa.cp(data, rank, **options)
    np.testing.assert_allclose(model.to_array(), data, atol=1e-9)
    assert len(model.report.spare) == rank - data.any()
    assert "spare" in str(model)


@pytest.mark.parametrize(("shape", "rank"), [((2, 11, 10), 3), ((12, 1, 10), 3), ((3, 3, 2), 9)])
def test_short_modes_fit_exactly(shape, rank):
    data = create_planted(shape)[0]
    np.testing.assert_allclose(pa.cp(data, rank).to_array(), data, atol=1e-8)


def make_read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.filterwarnings("error", "ignore:.*degenerate")  # The boolean data is nearly constant.
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(
    "store",
    [
        *(lambda a, kind=kind: a.astype(kind) for kind in ("i2", "u2", "u1", "?", ">f8", ">i4")),
        np.asfortranarray,
        make_read_only,
        lambda a: np.repeat(a, 2, axis=1)[:, ::2],
        lambda a: a[::-1].copy()[::-1],
        np.ndarray.tolist,
    ],
)
def test_any_storage_gives_the_float64_result(store, options):
    cells = create_planted(nonnegative=True)[0]
    stored = store(np.floor(cells * 250 / cells.max() / 10) * 10)
    found, expected = (pa.cp(a, 2, **options) for a in (stored, np.array(stored, float, order="C")))
    assert found.weights.dtype == np.float64
    np.testing.assert_allclose(found.to_array(), expected.to_array(), atol=1e-7)


@pytest.mark.parametrize("unit", [1e-12, 1e12, 1e-200, 1e200])
@pytest.mark.parametrize(
    ("data", "options"),
    [
        *((X, options) for options in OPTIONS),
        (create_planted((50, 40, 30), noise=0.1)[0], {}),
        (hide_cells(X, 0.3), {}),
        (X, {"constraints": {0: pa.L1(), 1: pa.Smooth(), 2: pa.Orthogonal()}}),
        (X, {"constraints": {0: [pa.Unimodal(), pa.NonNegative()]}}),
    ],
)
def test_units_do_not_matter(data, options, unit):
    found, expected = pa.cp(data * unit, 3, **options), pa.cp(data, 3, **options)
    np.testing.assert_allclose(np.vstack(found.factors), np.vstack(expected.factors), atol=1e-6)
    np.testing.assert_allclose(found.weights / unit, expected.weights, rtol=1e-6)
    assert found.relative_error(data * unit) == pytest.approx(expected.report.relative_error)


def test_the_svd_start_needs_memory_of_the_order_of_the_data():
    data = create_planted((512, 3, 3, 512))[0]
    assert measure_peak_bytes(lambda: pa.cp(data, 3, init="svd", max_sweeps=2)) < data.nbytes


def test_missing_cells_need_less_than_two_and_a_half_times_the_data():
    data = hide_cells(create_planted((200, 200, 200))[0], 0.3)
    assert measure_peak_bytes(lambda: pa.cp(data, 3, max_sweeps=2)) < 2.5 * data.nbytes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": np.where(X.max() == X, np.inf, X)}, "infinity"),
        ({"X": np.where(X.max() == X, -np.inf, hide_cells(X, 0.1))}, "infinity"),
        ({"X": "claus.mat"}, "pa.read"),
        ({"X": [X[0], X[1, 1:]]}, "fit_parafac2"),
        ({"X": X.astype(str)}, "text"),
        ({"X": X[:0]}, "no cells"),
        ({"X": X[0, 0]}, "modes"),
        ({"X": X * np.nan}, "every cell"),
        ({"rank": 0}, "rank must be from 1"),
        ({"rank": 2.5}, "rank must be a whole number"),
        ({"rank": True}, "rank must be a whole number"),
        ({"rank": 10**6}, "rank must be from 1 to 5000"),
        ({"tol": np.nan}, "tol"),
        ({"method": "hals"}, "'auto', 'als'"),
        ({"init": "nvecs"}, "'svd'"),
        ({"init": (None, create_planted(rank=2)[1])}, "rank 2"),
        ({"mask": np.ones((2, 2))}, "mask must have"),
        ({"mask": X}, "mask must hold"),
        ({"constraints": pa.NonNegative}, r"write NonNegative\(\)"),
        ({"constraints": {3: pa.L1()}}, "mode must be"),
        ({"callback": 3}, "callback"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pa.cp(**{"X": X, "rank": 3} | change)


@pytest.mark.parametrize("seed", [35, 53])
def test_the_reported_error_is_accurate_despite_cancellation_in_float32(seed):
    data, truth = create_planted(rank=2, noise=0.05, seed=seed)
    perturbations = [1 + 1e-5 * np.random.default_rng(seed).standard_normal(len(f)) for f in truth]
    start = None, [np.c_[f, f[:, 0] * near] for f, near in zip(truth, perturbations, strict=True)]
    model = pa.cp(data.astype(np.float32), 3, init=start, max_sweeps=5)
    difference = data - reconstruct_tensor(
        [f.astype(float) for f in model.factors], model.weights.astype(float)
    )
    expected = np.linalg.norm(difference) / np.linalg.norm(data)
    assert model.report.relative_error == pytest.approx(expected, rel=3e-3)


def test_cancelling_components_are_reported():
    # A limit of rank-2 tensors that has rank 3, so no best rank-2 model exists.
    a, b, c = create_planted(rank=2)[1]
    border = reconstruct_tensor([a[:, [0, 0, 1]], b[:, [0, 1, 0]], c[:, [1, 0, 0]]])
    with pytest.warns(pa.FitWarning, match="degenerate.*lower rank"):
        assert pa.cp(border, 2).report.degenerate == ((0, 1),)
    assert not pa.cp(X, 3).report.degenerate


@pytest.mark.parametrize("options", OPTIONS)
def test_the_data_and_a_given_start_are_unchanged(options):
    data, start = hide_cells(X, 0.1), pa.cp(X, 3, max_sweeps=1)
    before = [array.copy() for array in (data, start.weights, *start.factors)]
    pa.cp(data, 3, init=start, **options)
    for old, new in zip(before, (data, start.weights, *start.factors), strict=True):
        np.testing.assert_array_equal(old, new)


@pytest.mark.parametrize("shape", [(12, 11, 10), (50, 40, 30)])
@pytest.mark.parametrize("method", ["auto", "als"])
def test_a_fit_that_reaches_max_sweeps_warns(shape, method):
    with pytest.warns(pa.FitWarning, match="limit of 3 sweeps"):
        report = pa.cp(
            create_planted(shape, 9, 0.01, nonnegative=True)[0], 6, method=method, max_sweeps=3
        ).report
    assert (report.converged, report.stop_reason) == (False, "max_sweeps")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shape", [(12, 11, 10), (50, 40, 30)])
def test_a_converged_fit_does_not_improve_with_more_sweeps(shape, seed):
    data = create_planted(shape, 4, 0.1, seed, nonnegative=True)[0]
    model = pa.cp(data, 4)
    further = pa.cp(data, 4, init=model, tol=0, max_sweeps=300)
    assert model.report.converged
    assert model.report.relative_error < 1.0002 * further.report.relative_error

"""Unconstrained fits of complete data, against TensorLy, the SVD and planted models."""

import numpy as np
import pytest
import scipy.io
import tensorly
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from planted import add_noise, compute_min_congruence, create_planted, reconstruct_tensor
from tensorly.decomposition import parafac

import polyadic as pa

shapes = st.lists(st.integers(4, 8), min_size=3, max_size=4)
seeds = st.integers(0, 1000)


@pytest.mark.parametrize(
    "shape", [(12, 11, 10), (6, 7, 5, 8), (5, 4, 6, 3, 5), (90, 80, 100), (30, 28, 29, 31)]
)
@pytest.mark.parametrize("order", ["C", "F"])
def test_als_gives_tensorlys_iterates(shape, order):
    X = np.asarray(create_planted(shape, 4, noise=0.3)[0], order=order)
    start = np.ones(4), create_planted(shape, 4, seed=1)[1]
    ours = pa.cp(X, 4, method="als", init=start, tol=0, max_sweeps=4)
    theirs = parafac(X, 4, 4, init=start, tol=0)
    np.testing.assert_allclose(ours.to_array(), tensorly.cp_to_tensor(theirs), atol=1e-9)
    assert (ours.report.sweeps, ours.report.stop_reason) == (4, "max_sweeps")


@pytest.mark.parametrize("shape", [(12, 11, 10), (20, 300, 70), (5, 200, 6)])
def test_als_from_the_svd_start_gives_tensorlys_iterates(shape):
    X = create_planted(shape, noise=0.3)[0]
    ours = pa.cp(X, 3, method="als", init="svd", tol=0, max_sweeps=3)
    theirs = tensorly.cp_to_tensor(parafac(X, 3, 3, init="svd", tol=0))
    np.testing.assert_allclose(tensorly.cp_to_tensor(ours), theirs, atol=1e-9)


def test_claus_gives_the_concentrations(shared):
    file = scipy.io.loadmat(shared / "data" / "claus.mat")
    model = pa.cp(file["X"], 3)
    assert model.report.relative_error == pytest.approx(0.025049, abs=1e-6)
    assert np.corrcoef(file["y"].T, model.factors[0].T)[:3, 3:].max(axis=1).min() >= 0.998


@pytest.mark.parametrize(
    ("shape", "rank"),
    [((12, 11, 10), 3), ((70, 60, 50), 6), ((3, 4000, 20), 3), ((9,) * 5, 4), ((6, 6, 6), 7)],
)
def test_exact_data_gives_the_planted_factors(shape, rank):
    X, truth = create_planted(shape, rank)
    model = pa.cp(X, rank, n_starts=4, max_sweeps=5000)
    assert model.relative_error(X) < 1e-8
    assert compute_min_congruence(model.factors, truth) > 0.9999


@pytest.mark.parametrize("seed", range(4))
def test_no_component_is_missed_among_many(seed):
    X, truth = create_planted((40, 40, 40), 30, 0.1, seed)
    assert compute_min_congruence(pa.cp(X, 30).factors, truth) > 0.99


def test_collinear_factors_are_found_through_the_core():
    rng = np.random.default_rng(0)
    truth = [rng.standard_normal((60, 5)) + 3 * rng.standard_normal((60, 1)) for _ in range(3)]
    X = add_noise(reconstruct_tensor(truth), 0.01)
    model = pa.cp(X, 5)
    assert compute_min_congruence(model.factors, truth) > 0.999
    error = np.linalg.norm(X - reconstruct_tensor(model.factors, model.weights)) / np.linalg.norm(X)
    assert model.report.relative_error == pytest.approx(error, rel=1e-8)


@pytest.mark.parametrize("shape", [(40, 30), (30, 2000), (1500, 1100)])
def test_a_matrix_gives_its_truncated_svd(shape):
    X = create_planted(shape, 6, noise=0.5)[0]
    u, values, vt = np.linalg.svd(X, full_matrices=False)
    model = pa.cp(X, 4)
    np.testing.assert_allclose(model.weights, values[:4], rtol=1e-11)
    np.testing.assert_allclose(model.to_array(), u[:, :4] * values[:4] @ vt[:4], atol=1e-9)
    np.testing.assert_allclose(model.factors[1].T @ model.factors[1], np.eye(4), atol=1e-12)


def test_more_starts_are_never_worse():
    X = np.random.default_rng(0).standard_normal((8, 8, 8))
    fits = [pa.cp(X, 5, init="random", max_sweeps=20, n_starts=n) for n in (1, 3, 9)]
    errors = [model.report.relative_error for model in fits]
    assert errors[0] >= errors[1] >= errors[2]
    assert errors[0] > errors[2]


@given(shapes, seeds)
def test_the_model_is_in_standard_form(shape, seed):
    model = pa.cp(create_planted(shape, 3, 0.1, seed)[0], 3)
    assert (np.diff(model.weights) <= 0).all()
    for factor in model.factors:
        np.testing.assert_allclose(np.linalg.norm(factor, axis=0), 1)
    for factor in model.factors[1:]:
        assert (factor[abs(factor).argmax(axis=0), range(3)] > 0).all()


@given(shapes, seeds, st.sampled_from(["als", "auto"]))
def test_the_error_never_rises(shape, seed, method):
    X = create_planted(shape, 4, 0.5, seed)[0]
    history = pa.cp(X, 3, method=method, init="random", tol=0, max_sweeps=30).report.history
    assert len(history) == 30
    assert (np.diff(history) <= 1e-12).all()


@given(shapes, seeds, st.data())
def test_mode_order_and_memory_layout_do_not_matter(shape, seed, data):
    X = create_planted(shape, 2, 0.05, seed)[0]
    modes = data.draw(st.permutations(range(len(shape))))
    expected = pa.cp(X, 2, tol=1e-12).to_array().transpose(modes)
    for moved in (X.transpose(modes), X.transpose(modes).copy()):
        found = pa.cp(moved, 2, tol=1e-12).to_array()
        assert np.linalg.norm(found - expected) < 1e-4 * np.linalg.norm(expected)


def test_the_same_call_gives_the_same_bits():
    X = create_planted((110, 100, 100), 4, 0.3)[0]
    first, second = (pa.cp(X, 4, n_starts=2) for _ in range(2))
    assert all(map(np.array_equal, first.factors, second.factors, strict=False))


@pytest.mark.parametrize("shape", [(12, 11, 10), (60, 50, 40)])
@pytest.mark.parametrize("method", ["auto", "als"])
def test_float32_gives_float32(shape, method):
    X, truth = create_planted(shape, 3, 0.01)
    model = pa.cp(X.astype(np.float32), 3, method=method, n_starts=3)
    assert {a.dtype for a in (model.weights, *model.factors, model.to_array())} == {np.dtype("f4")}
    assert compute_min_congruence(model.factors, truth) > 0.999
    assert model.report.relative_error == pytest.approx(model.relative_error(X), rel=1e-2)


def test_the_callback_sees_each_sweep_and_can_stop_the_fit():
    recorded = []

    def record_error(sweep, error):
        recorded.append(error)
        return sweep == 3

    report = pa.cp(create_planted(noise=0.3)[0], 3, tol=0, callback=record_error).report
    assert (report.stop_reason, report.converged, list(report.history)) == (
        "callback",
        False,
        recorded,
    )


def test_labels_reach_the_model_and_name_its_modes():
    X = xr.DataArray(create_planted()[0], {"nm": np.arange(11) + 0.5}, ("sample", "nm", "day"))
    model = pa.cp(X, 3, constraints={"day": pa.Orthogonal()})
    assert model.labels.dims == X.dims
    np.testing.assert_array_equal(model.labels.coords[1], X.nm)
    np.testing.assert_allclose(model.factor("day").T @ model.factor("day"), np.eye(3), atol=1e-10)
    with pytest.raises(ValueError, match="no mode 'week'"):
        model.factor("week")

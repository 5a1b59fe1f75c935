"""Fits under each loss, against planted models and independent optimisers."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from planted import compute_min_congruence, create_planted, hide_cells, reconstruct_tensor
from planted_losses import Gamma, add_spikes, create_binary, create_counts

import polyadic as pa
from polyadic.batch import loss_plan
from polyadic.tensors import sparse_loss


def compute_error(model, truth):
    return np.linalg.norm(model.to_array() - truth) / np.linalg.norm(truth)


def test_poisson_recovers_a_planted_model_that_least_squares_misses():
    X, factors = create_counts()
    model = pa.cp(X, 3, loss="poisson")
    assert model.loss == "poisson"
    assert compute_min_congruence(model.factors, factors) > 0.97
    truth = reconstruct_tensor(factors)
    assert compute_error(model, truth) < 0.9 * compute_error(pa.cp(X, 3), truth)
    log_ratio = scipy.stats.poisson.logpmf(X, X) - scipy.stats.poisson.logpmf(X, model.to_array())
    assert model.compute_deviance(X) == pytest.approx(2 * log_ratio.sum())
    assert model.report.deviance == pytest.approx(2 * log_ratio.sum())
    assert model.report.relative_error == pytest.approx(compute_error(model, X))


def test_poisson_deviance_matches_cp_apr():
    pyttb = pytest.importorskip("pyttb")
    X = create_counts((10, 9, 8), 2, scale=5)[0]
    start = pyttb.ktensor([np.random.default_rng(0).random((n, 2)) for n in X.shape])
    peer = pyttb.cp_apr(pyttb.tensor(X), 2, init=start, printitn=0)[0]
    expected = pa.CPModel(peer.weights, peer.factor_matrices, loss="poisson").compute_deviance(X)
    assert pa.cp(X, 2, loss="poisson").compute_deviance(X) == pytest.approx(expected, rel=1e-4)


def test_poisson_search_on_a_sample_ends_on_all_counts(monkeypatch):
    X = create_counts(scale=5)[0]
    expected = pa.cp(X, 3, loss="poisson").report.deviance
    monkeypatch.setattr(loss_plan, "MIN_SAMPLE_ENTRIES", 0)
    monkeypatch.setattr(loss_plan, "ENTRIES_PER_PARAMETER", 6)
    assert pa.cp(X, 3, loss="poisson").report.deviance == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e9])
def test_exact_rates_are_fitted_beyond_float32(scale):
    X = scale * create_planted(nonnegative=True)[0]
    assert pa.cp(X, 3, loss="poisson").report.relative_error < 1e-6


def test_bernoulli_recovers_planted_log_odds():
    X, probabilities, factors = create_binary()
    model = pa.cp(X, 2, loss="bernoulli")
    assert compute_min_congruence(model.factors, factors) > 0.97
    assert abs(model.to_array() - probabilities).mean() < 0.04
    log_likelihood = scipy.stats.bernoulli.logpmf(X, model.to_array()).sum()
    assert model.compute_deviance(X) == pytest.approx(-2 * log_likelihood)
    assert model.relative_error(X) == pytest.approx(compute_error(model, X))


@pytest.mark.parametrize("size", [1, 1e4])
@pytest.mark.parametrize("missing_fraction", [0, 0.2])
def test_huber_ignores_spikes(size, missing_fraction):
    truth, X = (create_planted((20, 18, 16), noise=noise)[0] for noise in (0, 0.02))
    X = hide_cells(X, missing_fraction)
    model = pa.cp(X + add_spikes(truth, size) - truth, 3, loss="huber")
    assert compute_error(model, truth) < 1.35 * compute_error(pa.cp(X, 3), truth)
    assert model.loss.threshold == pytest.approx(1.345 * 0.02 * truth.std(), rel=0.15)


@pytest.mark.parametrize("unit", [1, 1e-200])
def test_huber_recovers_exact_data_in_any_unit(unit):
    truth = create_planted((20, 18, 16))[0]
    model = pa.cp(unit * add_spikes(truth, 3), 3, loss="huber")
    assert_allclose(model.to_array() / unit, truth, atol=1e-5)


def test_a_huge_threshold_gives_least_squares():
    X = create_planted(noise=0.1)[0]
    model = pa.cp(X, 3, loss=pa.Huber(1e6))
    assert model.loss == pa.Huber(1e6)
    assert_allclose(model.to_array(), pa.cp(X, 3).to_array(), atol=1e-3)


def test_a_user_loss_reaches_the_optimum_that_scipy_finds():
    truth, factors = create_planted((8, 7, 6), 2, nonnegative=True)
    X = hide_cells(truth * np.random.default_rng(0).gamma(20, 1 / 20, truth.shape), 0.1)

    def compute_deviance(vector):
        ratio = X / reconstruct_tensor(np.split(vector.reshape(-1, 2), [8, 15]))
        return 2 * np.nansum(ratio - np.log(ratio) - 1)

    start = np.concatenate(factors).ravel()
    expected = scipy.optimize.minimize(compute_deviance, start, bounds=[(1e-9, None)] * 42).fun
    assert pa.cp(X, 2, loss=Gamma()).compute_deviance(X) == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("loss", ["gaussian", "poisson", "bernoulli", "huber"])
def test_unit_and_binary_weights_reproduce_the_plain_and_masked_fits(loss):
    X = create_counts((9, 8, 7), 2)[0]
    X, mask = X > 0 if loss == "bernoulli" else X, np.isfinite(hide_cells(X, 0.2))
    for weights, options in [(np.ones(7), {}), (mask * 1.0, {"mask": mask})]:
        model = pa.cp(X, 2, loss=loss, cell_weights=weights, n_starts=2)
        assert_allclose(model.to_array(), pa.cp(X, 2, loss=loss, n_starts=2, **options).to_array())


@pytest.mark.parametrize("loss", ["gaussian", "poisson", "bernoulli", pa.Huber(0.5)], ids=str)
def test_a_weight_of_two_equals_a_repeated_slice(loss):
    X = (
        create_binary((12, 16, 15))[0]
        if loss == "bernoulli"
        else create_counts((12, 9, 8), 2, 9)[0]
    )
    repeats = np.resize([1, 2], 12)
    weighted = pa.cp(X, 2, loss=loss, cell_weights=repeats[:, None, None])
    expected = pa.cp(X.repeat(repeats, axis=0), 2, loss=loss).compute_deviance(X.repeat(repeats, 0))
    actual = weighted.compute_deviance(X, cell_weights=repeats[:, None, None])
    assert actual == pytest.approx(expected, rel=1e-3)
    assert weighted.report.deviance == pytest.approx(actual)


def test_huber_with_inverse_variance_weights_rejects_the_spikes_of_precise_cells():
    rng = np.random.default_rng(0)
    truth = reconstruct_tensor([rng.random((size, 3)) for size in (100, 12, 12)])
    deviations = np.geomspace(0.02, 0.6, 12)[:, None]
    X = truth + deviations * rng.standard_normal(truth.shape) + 5 * (rng.random(truth.shape) < 0.05)
    whitened = pa.cp(X / deviations, 3, loss="huber").to_array() * deviations
    model = pa.cp(X, 3, loss="huber", cell_weights=deviations**-2)
    assert np.linalg.norm(model.to_array() - truth) < 1.2 * np.linalg.norm(whitened - truth)


def test_inverse_variance_weights_beat_the_unweighted_fit():
    truth, rng = create_planted((20, 18, 16))[0], np.random.default_rng(0)
    sigma = rng.choice([0.05, 0.5], truth.shape)
    X = truth + sigma * rng.standard_normal(truth.shape)
    error = compute_error(pa.cp(X, 3, cell_weights=sigma**-2), truth)
    assert error < 0.25 * compute_error(pa.cp(X, 3), truth)


@pytest.mark.parametrize("loss", ["poisson", "huber"])
@pytest.mark.parametrize(
    "constraint", [pa.Smooth(3), pa.L1(0.3), pa.Unimodal(), pa.NonNegative()], ids=repr
)
def test_constraints_hold(loss, constraint):
    rng, grid = np.random.default_rng(0), np.linspace(-3, 3, 30)[:, None]
    factors = [rng.gamma(1, size=(12, 2)), np.exp(-2 * (grid - [-1, 1]) ** 2), rng.random((8, 2))]
    X = rng.poisson(8 * reconstruct_tensor(factors))
    model = pa.cp(X, 2, loss=loss, constraints={1: constraint})
    factor, free = model.factors[1], pa.cp(X, 2, loss=loss).factors[1]
    assert compute_min_congruence(model.factors, factors) > 0.9
    match constraint:
        case pa.Smooth():
            assert np.linalg.norm(np.diff(factor, 2, 0)) < 0.7 * np.linalg.norm(np.diff(free, 2, 0))
        case pa.L1():
            assert (factor == 0).mean() > 0.5
        case pa.Unimodal():
            is_rising = np.arange(29)[:, None] < factor.argmax(axis=0)
            assert (np.diff(factor, axis=0) * np.where(is_rising, 1, -1)).min() >= -1e-7
        case _:
            assert factor.min() >= 0


@pytest.mark.parametrize("loss", ["poisson", "huber"])
def test_fixed_and_user_defined_factors_are_kept(loss):
    X, factors = create_counts(scale=20)
    box = pa.Proximal(lambda factor: factor.clip(1e-3, 1))
    for constraints in ({1: pa.Fixed(factors[1])}, {1: pa.Fixed(factors[1]), 2: box}):
        model = pa.cp(X, 3, loss=loss, constraints=constraints, n_starts=1)
        assert_allclose(model.factors[1], factors[1])
        assert compute_error(model, 20 * reconstruct_tensor(factors)) < 0.05
    assert 1e-3 <= model.factors[2].min() <= model.factors[2].max() <= 1


@pytest.mark.parametrize("loss", ["poisson", "bernoulli", "huber", "gaussian"])
def test_a_huge_sparse_tensor_is_never_made_dense(loss, monkeypatch):
    monkeypatch.setattr(sparse_loss, "MIN_ZERO_SAMPLE", 0)
    block = np.argwhere(np.random.default_rng(0).random((10, 10, 10)) < 0.8).T
    X = pa.SparseTensor(block * 200, np.ones(block.shape[1]), (2000,) * 3)
    weights = np.linspace(1, 2, 2000) if loss == "gaussian" else None
    model = pa.cp(X, 2, loss=loss, cell_weights=weights, max_sweeps=10, n_starts=2)
    assert model.report.explained_deviance > 0.5


@given(st.integers(0, 99), st.sampled_from(["poisson", "bernoulli", "huber"]), st.booleans())
def test_tiny_and_empty_data_gives_a_finite_model(seed, loss, is_sparse):
    rng = np.random.default_rng(seed)
    X = rng.random(rng.integers(1, 4, rng.integers(2, 5))) < rng.choice([0, 0.3, 1])
    data = scipy.sparse.coo_array(X * 1.0) if is_sparse else X
    model = pa.cp(data, int(rng.integers(1, 4)), loss=loss, n_starts=2, max_sweeps=20)
    assert np.isfinite(model.to_array()).all()
    assert model.report.deviance <= 1.4 * X.size

"""The default search over starts, and what the report says about it."""

import numpy as np
import pytest
import scipy.io
from planted import (
    add_noise,
    compute_min_congruence,
    create_planted,
    hide_cells,
    reconstruct_tensor,
)
from tensorly.datasets import load_covid19_serology
from tensorly.decomposition import non_negative_parafac_hals

import polyadic as pa

SEROLOGY = np.asarray(load_covid19_serology().tensor)


def test_the_model_does_not_depend_on_the_seed():
    first, *others = (pa.cp(SEROLOGY, 4, seed=seed) for seed in range(6))
    assert min(pa.factor_match_score(first, other) for other in others) > 0.98


def test_the_default_is_as_good_as_tensorlys_best_start(shared):
    X = scipy.io.loadmat(shared / "data" / "brod.mat")["X"].astype(float)
    fits = [non_negative_parafac_hals(X, 6, 60, "random", random_state=seed) for seed in range(5)]
    best = min(pa.CPModel.of(fit).relative_error(X) for fit in fits)
    assert pa.cp(X, 6, constraints=pa.NonNegative()).report.relative_error < 1.0001 * best


def test_easy_data_stops_once_the_first_starts_agree():
    report = pa.cp(create_planted(noise=0.1)[0], 3).report
    assert report.matching_start_count == report.start_count == 2
    assert not report.notes


@pytest.mark.parametrize("init", ["auto", "random"])
@pytest.mark.parametrize("shape", [(12, 11, 10), (50, 40, 30)])
def test_a_given_number_of_starts_is_reported(init, shape):
    X = create_planted(shape, noise=0.1)[0]
    assert [pa.cp(X, 3, init=init, n_starts=n).report.start_count for n in (1, 11)] == [1, 11]


def test_an_unconfirmed_model_is_reported():
    report = pa.cp(np.random.default_rng(0).standard_normal((15, 15, 15)), 10, n_starts=2).report
    assert report.matching_start_count == 1
    assert "No second start of the 2 confirms" in " ".join(report.notes)


def test_unimodal_alone_finds_upright_peaks():
    for seed in range(3):
        truth = create_planted((10, 1, 9), seed=seed)[1]
        truth[1] = np.exp(-(((np.arange(40)[:, None] - [8, 20, 32]) / 5) ** 2))
        X = add_noise(reconstruct_tensor(truth), 0.05)
        model = pa.cp(X, 3, constraints={1: pa.Unimodal()})
        assert compute_min_congruence(model.factors, truth) > 0.99


@pytest.mark.parametrize("hidden_fraction", [0, 0.3])
def test_explained_variance_is_each_components_product_with_the_data(hidden_fraction, tmp_path):
    X = hide_cells(create_planted(noise=0.1, nonnegative=True)[0], hidden_fraction)
    pa.cp(X, 3).save(tmp_path / "model.npz")
    model = pa.load(tmp_path / "model.npz")
    components = np.einsum("r,ir,jr,kr->rijk", model.weights, *model.factors)
    expected = np.nansum(components * X, axis=(1, 2, 3)) / np.nansum(X**2)
    np.testing.assert_allclose(model.report.explained_variance, expected, atol=2e-3)
    assert f"variance explained {model.report.explained_variance[0]:.1%}" in str(model)


def test_a_fit_that_explains_almost_nothing_says_so():
    noise = np.random.default_rng(0).standard_normal((30, 30, 30))
    assert "explains only" in str(pa.cp(noise, 1))


def test_nonnegative_is_suggested_only_for_nonnegative_data():
    a, b, c = (
        np.c_[f, f[:, 0] + 0.01 * f[:, 1]] for f in create_planted(rank=2, nonnegative=True)[1]
    )
    assert "NonNegative" in str(pa.CPModel([-5, 1, 6], [a, b, c]))
    signed = str(pa.CPModel([-5, 1, 6], [a * (-1) ** np.arange(12)[:, None], b, c]))
    assert "degenerate" in signed
    assert "NonNegative" not in signed


def test_the_verdict_on_degeneracy_does_not_depend_on_the_seed():
    assert all(pa.cp(SEROLOGY, 5, seed=seed).report.degenerate for seed in range(4))


@pytest.mark.parametrize("constraints", [None, pa.NonNegative()])
@pytest.mark.parametrize(("method", "noise"), [("auto", 0.1), ("auto", 0), ("als", 0.1)])
def test_compiled_runs_follow_the_general_loop(constraints, method, noise):
    X = create_planted((9, 8, 7), noise=noise, nonnegative=True)[0]
    options = {"constraints": constraints, "method": method, "init": "random", "n_starts": 1}
    found = pa.cp(X, 3, **options).report
    expected = pa.cp(X, 3, callback=lambda *_: False, **options).report
    assert found.stop_reason == expected.stop_reason
    np.testing.assert_allclose(found.history[:40], expected.history[:40], rtol=1e-6, atol=1e-9)
    assert found.sweeps == expected.sweeps or not noise


def test_rank_one_finds_the_largest_of_several_orthogonal_components():
    rng = np.random.default_rng(0)
    factors = [np.linalg.qr(rng.standard_normal((size, 4)))[0] for size in (30, 20, 25)]
    for weights in ([1, 0.95, 0.9, 0.85], [1, 0.3, 0.2, 0.1]):
        X = pa.CPModel(np.array(weights), factors).to_array()
        found = [pa.cp(X, 1, seed=seed).weights[0] for seed in range(8)]
        np.testing.assert_allclose(found, 1, rtol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_one_nonnegative_component_of_signed_data_is_the_largest_block(seed):
    X = -np.ones((12, 12, 12))
    for start, size in [(0, 3), (3, 3), (6, 4)]:
        X[(slice(start, start + size),) * 3] = 10
    model = pa.cp(X, 1, constraints=pa.NonNegative(), seed=seed)
    assert np.flatnonzero(model.factors[0] > 1e-6).tolist() == [6, 7, 8, 9]
